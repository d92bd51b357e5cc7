"""Recording nested programs: loops, and maps over leading axes."""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from anyops.tracing.capture import memoize
from anyops.tracing.functions.conversion import astype
from anyops.tracing.functions.elementwise import where
from anyops.tracing.program import Loop, Program, Variable
from anyops.tracing.scope import FailureFlag, Scope, get_scope
from anyops.tracing.tracer import Tracer, record_many

type TracedFunction = Callable[..., Sequence[Tracer]]


@memoize(0)
def create_success_status() -> Tracer:
    """Return status 0. Any other status is the code of the first site at which an item failed."""
    return cast(Tracer, astype(0, "int32"))


@memoize(2)
def _merge_status(status: Tracer, failed: Tracer, code: int | None) -> Tracer:
    return where(status == 0, failed if code is None else where(failed, code, status), status)


def fold_failures(status: Tracer, scope: Scope) -> Tracer:
    for variable, code in scope.failures:
        status = _merge_status(status, Tracer(variable, scope), code)
    return status


def create_inputs(scope: Scope, types: Sequence[Variable]) -> list[Variable]:
    return [
        scope.trace.get_input((scope.depth, index), x.shape, x.dtype, x.is_weak)
        for index, x in enumerate(types)
    ]


def trace_nested(
    function: TracedFunction, types: Sequence[Variable]
) -> tuple[Program, list[Tracer]]:
    """Return the program of `function`, and the values that it needs from the current scope."""
    with get_scope().create_child() as scope:
        inputs = create_inputs(scope, types)
        outputs = [x.validate() for x in function(*map(Tracer, inputs))]
    program, captured = scope.trace.extract_program(inputs, outputs, hoists=True)
    return program, list(map(Tracer, captured))


def record_scan(step: TracedFunction, operands: Sequence[Tracer], loop: Loop) -> list[Tracer]:
    """Record `step(*carry, *x) -> (*carry, *y)` over `operands`, which are `(*carry, *xs)`."""
    carry, xs, _ = loop.split(operands)
    types = [*(x.variable for x in carry), *(Variable(x.shape[1:], x.variable.dtype) for x in xs)]
    with get_scope().create_child() as scope:
        inputs = create_inputs(scope, types)
        outputs = [x.validate() for x in step(*map(Tracer, inputs))]
        if scope.failures:  # The status joins the carry.
            inputs.insert(len(carry), scope.trace.get_input((scope.depth, -1), (), "int32"))
            status = fold_failures(Tracer(inputs[len(carry)]), scope)
            outputs.insert(len(carry), status.variable)
    if scope.failures:
        operands = [*carry, create_success_status(), *xs]
        loop = loop._replace(carry_count=len(carry) + 1)
    body, captured = scope.trace.extract_program(inputs, outputs, hoists=True)
    results = list(_record_loop(*operands, *map(Tracer, captured), body=body, loop=loop))
    if scope.failures:
        get_scope().failures.append(FailureFlag(results.pop(len(carry)).variable, None))
    return results


@memoize(None)
def _record_loop(*operands: Tracer, body: Program, loop: Loop) -> list[Tracer]:
    results = [
        Variable(x.shape if index < loop.carry_count else (loop.length, *x.shape), x.dtype)
        for index, x in enumerate(body.outputs)
    ]
    return record_many("scan", operands, results, body=body, loop=loop)


def map_leading_axes(
    function: TracedFunction, arrays: Sequence[Tracer], core_ranks: Sequence[int]
) -> list[Tracer]:
    """Apply `function` to the core axes of `arrays`, whose other axes broadcast."""
    leading = [x.shape[: x.ndim - rank] for x, rank in zip(arrays, core_ranks, strict=True)]
    if not any(leading):
        return list(function(*arrays))
    shape = np.broadcast_shapes(*leading)
    has_axis = [len(own) == len(shape) for own in leading]
    mapped = [i for i, x in enumerate(arrays) if has_axis[i] and len(x) == shape[0]]

    def step(*items: Tracer) -> list[Tracer]:
        by_index = dict(zip(mapped, items, strict=True))
        operands = [
            by_index[i] if i in by_index else x[0] if has_axis[i] else x
            for i, x in enumerate(arrays)
        ]
        return map_leading_axes(function, operands, core_ranks)

    return record_scan(step, [arrays[i] for i in mapped], Loop(0, len(mapped), shape[0]))
