"""Forward mode. A primitive without a rule of its own uses the transpose of its pullback."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import compress

import numpy as np

from anyops.tracing import namespace as xp
from anyops.tracing.capture import memoize
from anyops.tracing.derivatives.partials import PARTIALS, scale_by_partial
from anyops.tracing.derivatives.pullbacks import Primal
from anyops.tracing.derivatives.reverse import (
    Derivatives,
    add_derivatives,
    fill_zeros,
    find_active_inputs,
    find_active_variables,
    pull_back,
    pull_back_node,
)
from anyops.tracing.inlining import inline_program, record_node
from anyops.tracing.loops import map_leading_axes, record_scan, trace_nested
from anyops.tracing.program import VIEWS, Loop, Program
from anyops.tracing.tracer import Tracer

_LINEAR = (
    *VIEWS,
    "astype",
    "concat",
    "reshape",
    "swap_rows",
    "take",
    "take_rows",
    "update",
    "where",
)
_MAX_UNROLLED_DIRECTIONS = 8


def push_forward(
    program: Program,
    inputs: Sequence[Tracer],
    tangents: Derivatives,
    unit_index: tuple[int, ...] | None = None,
) -> tuple[list[Tracer], Derivatives]:
    """Record the outputs and their tangents.

    With `unit_index`, the first tangent is 1 there and 0 elsewhere, so that the other entries
    of the first input cost nothing.
    """
    values = inline_program(program, inputs)
    active = find_active_variables(program, [x is not None for x in tangents])
    known = dict(zip(program.inputs, tangents, strict=True))
    for node in program.nodes:
        own = [known.get(x) for x in node.operands]
        if active.isdisjoint(node.results) or all(x is None for x in own):
            continue
        primal = Primal(node, *([values[x] for x in xs] for xs in (node.operands, node.results)))
        is_entry = node.primitive == "index" and not node.results[0].shape
        if is_entry and unit_index is not None and node.operands[0] is program.inputs[0]:
            is_unit = node.attributes["key"] == unit_index
            results: Derivatives = [xp.ones_like(primal.results[0]) if is_unit else None]
        else:
            results = _push_node(primal, own, [x in active for x in node.results])
        known.update(
            compress(
                zip(node.results, results, strict=True), map(active.__contains__, node.results)
            )
        )
    return [values[x] for x in program.outputs], [known.get(x) for x in program.outputs]


def _push_node(primal: Primal, tangents: Derivatives, is_active: Sequence[bool]) -> Derivatives:
    node, operands = primal.node, primal.operands
    name = node.attributes.get("function")
    if node.primitive in _LINEAR or name in ("conj", "imag", "real", "sum"):
        pairs = zip(operands, fill_zeros(tangents, operands), strict=True)
        return record_node(node, [d if x.dtype.kind in "fc" else x for x, d in pairs])
    if node.primitive == "scan":
        return _push_scan(primal, tangents)
    if node.primitive == "matmul":
        (x, y), (dx, dy) = operands, tangents
        return [add_derivatives(None if dx is None else dx @ y, None if dy is None else x @ dy)]
    if node.primitive == "elementwise" and name in PARTIALS:
        terms = [
            scale_by_partial(tangent, partial(*primal.results, *operands))
            for tangent, partial in zip(tangents, PARTIALS[name], strict=True)
            if tangent is not None
        ]
        return [reduce(add_derivatives, terms)]
    needs = [x is not None for x in tangents]

    def compute_gradients(*cotangents: Tracer) -> list[Tracer]:
        own = [x if flag else None for x, flag in zip(cotangents, is_active, strict=True)]
        return list(compress(fill_zeros(pull_back_node(primal, own, needs), operands), needs))

    # The pullback is linear in the cotangents, so its own pullback is the derivative.
    linear, captured = trace_nested(compute_gradients, [x.variable for x in primal.results])
    inputs = [*map(xp.zeros_like, primal.results), *captured]
    flags = [*is_active, *[False] * len(captured)]
    return pull_back(linear, inputs, list(compress(tangents, needs)), flags)[: len(is_active)]


def _push_scan(primal: Primal, tangents: Derivatives) -> Derivatives:
    body: Program = primal.node.attributes["body"]
    loop: Loop = primal.node.attributes["loop"]
    (carry, xs, captured), count = loop.split(primal.operands), loop.carry_count
    is_active = find_active_inputs(body, loop, [x is not None for x in tangents])
    carried, mapped, _ = (
        [i for i in indices if is_active[i]] for indices in loop.split(range(len(is_active)))
    )
    filled, guard = fill_zeros(tangents, primal.operands), loop.guard
    if guard is not None and guard >= count:
        guard += len(carried)
    joint = Loop(count + len(carried), len(xs) + len(mapped), loop.length, loop.reverse, guard)

    def push_step(*arguments: Tracer) -> list[Tracer]:
        state, items, _ = joint.split(arguments)
        own = dict(zip(carried + mapped, state[count:] + items[len(xs) :], strict=True))
        directions = [*map(own.get, range(count + len(xs))), *loop.split(tangents)[2]]
        outputs, derivatives = push_forward(
            body, [*state[:count], *items[: len(xs)], *captured], directions
        )
        new = fill_zeros(derivatives, outputs)
        return [*outputs[:count], *(new[i] for i in carried), *new[count:]]

    operands = [*carry, *(filled[i] for i in carried), *xs, *(filled[i] for i in mapped)]
    results = record_scan(push_step, operands, joint)
    by_index = dict(zip(carried, results[count:], strict=False))
    return [*map(by_index.get, range(count)), *results[joint.carry_count :]]


@memoize(None)
def record_jacobians(x: Tracer, *captured: Tracer, program: Program, count: int) -> list[Tracer]:
    """Return the derivative by `x` of the first `count` outputs, and then the other outputs."""
    inputs, size = [x, *captured], math.prod(x.shape)
    outputs = list(map(inline_program(program, inputs).__getitem__, program.outputs))

    def push_direction(
        direction: Tracer, unit_index: tuple[int, ...] | None = None
    ) -> list[Tracer]:
        tangents = [direction.reshape(x.shape), *[None] * len(captured)]
        return fill_zeros(push_forward(program, inputs, tangents, unit_index)[1], outputs)[:count]

    basis = xp.eye(size, dtype=x.dtype)
    if 0 < size <= _MAX_UNROLLED_DIRECTIONS:
        columns = map(push_direction, basis, np.ndindex(x.shape))
        stacks = [xp.stack(own) for own in zip(*columns, strict=True)]
    else:
        stacks = map_leading_axes(push_direction, [basis], [1])
    jacobians = [xp.moveaxis(y, 0, -1).reshape(y.shape[1:] + x.shape) for y in stacks]
    return [*jacobians, *outputs[count:]]
