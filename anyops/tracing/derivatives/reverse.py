"""Reverse mode. A loop stores one carry for each step, and computes each step again."""

from collections.abc import Sequence
from itertools import compress

from anyops.core.dtypes import FLOATING
from anyops.core.task import Task
from anyops.tracing import namespace as xp
from anyops.tracing.backend import trace_body
from anyops.tracing.derivatives.pullbacks import BACKEND, PULLBACKS, Primal
from anyops.tracing.inlining import inline_program
from anyops.tracing.loops import record_scan
from anyops.tracing.operators import get_operator_call, record_call
from anyops.tracing.program import Loop, Program, Variable
from anyops.tracing.scope import TracingError, get_scope
from anyops.tracing.tracer import Tracer, trace_function

type Derivatives = Sequence[Tracer | None]
"""Tangents or cotangents, with `None` for zero."""


def find_active_variables(program: Program, is_active: Sequence[bool]) -> set[Variable]:
    """Return the floating variables that depend differentiably on the selected inputs."""
    active = {x for x in compress(program.inputs, is_active) if x.dtype in FLOATING}
    for node in program.nodes:
        if not active.isdisjoint(node.operands):
            constants = node.attributes["call"].task.constants if "call" in node.attributes else ()
            active.update(
                x for i, x in enumerate(node.results) if x.dtype in FLOATING and i not in constants
            )
    return active


def find_active_inputs(body: Program, loop: Loop, is_active: Sequence[bool]) -> list[bool]:
    """Return which inputs of a loop's body are active in some step."""
    flags = list(is_active)
    while True:
        active = find_active_variables(body, flags)
        carried = [flags[i] or x in active for i, x in enumerate(body.outputs[: loop.carry_count])]
        if carried == flags[: loop.carry_count]:
            return flags
        flags[: loop.carry_count] = carried


def fill_zeros(derivatives: Derivatives, values: Sequence[Tracer]) -> list[Tracer]:
    return [xp.zeros_like(x) if d is None else d for d, x in zip(derivatives, values, strict=True)]


def add_derivatives(x: Tracer | None, y: Tracer | None) -> Tracer | None:
    return y if x is None else x if y is None else x + y


def pull_back(
    program: Program,
    inputs: Sequence[Tracer],
    cotangents: Derivatives,
    needs_gradient: Sequence[bool],
    *,
    masks_nan: bool = False,
) -> Derivatives:
    """Record the gradients. With `masks_nan`, a result that is NaN passes no gradient on."""
    values, active = inline_program(program, inputs), find_active_variables(program, needs_gradient)
    totals: dict[Variable, Tracer | None] = {}

    def accumulate(variables: Sequence[Variable], terms: Derivatives) -> None:
        for x, term in zip(variables, terms, strict=False):
            if x in active:
                totals[x] = add_derivatives(totals.get(x), term)

    accumulate(program.outputs, cotangents)
    for node in reversed(program.nodes):
        own = [totals.get(x) for x in node.results]
        if any(x is not None for x in own):
            primal = Primal(
                node, *([values[x] for x in xs] for xs in (node.operands, node.results))
            )
            needs = [x in active for x in node.operands]
            accumulate(node.operands, pull_back_node(primal, own, needs, masks_nan=masks_nan))
    return [totals.get(x) for x in program.inputs]


def pull_back_node(
    primal: Primal, cotangents: Derivatives, needs: Sequence[bool], *, masks_nan: bool = False
) -> Derivatives:
    node, result = primal.node, primal.results[0]
    if node.primitive == "scan":
        return _pull_back_scan(primal, cotangents, needs, masks_nan)
    if node.primitive == "operator":
        task = node.attributes["call"].task
        count = len(task.dtypes)
        filled, results = fill_zeros(cotangents, primal.results)[:count], primal.results[:count]
        gradients = _pull_back_operator(task, [filled, results, primal.operands], needs)
    elif rule := PULLBACKS.get(node.primitive):
        (cotangent,) = fill_zeros(cotangents, primal.results)
        gradients = [rule(primal, i, cotangent) if x else None for i, x in enumerate(needs)]
    else:
        raise TracingError(f"a second derivative through {node.primitive} is not supported")
    if not masks_nan or node.primitive not in ("elementwise", "matmul", "operator", "reduce"):
        return gradients
    is_nan = xp.isnan(result)
    if node.primitive == "reduce":
        is_nan = xp.expand_dims(is_nan, node.attributes["axes"])
    elif node.primitive != "elementwise":
        is_nan = is_nan.any()
    return [x if x is None else xp.where(is_nan, 0, x) for x in gradients]


def _pull_back_operator(
    task: Task, groups: Sequence[Sequence[Tracer]], needs: Sequence[bool]
) -> Derivatives:
    """`groups` has the cotangents, the results and the operands."""
    assert task.pullback
    if get_scope().call:  # A user's program may be differentiated again, so it needs each step.
        return task.pullback(BACKEND, *map(tuple, groups), tuple(needs), **task.options)
    derived, arrays = task.derive_pullback(needs), [x for group in groups for x in group]
    operands = tuple((x.shape, x.variable.dtype) for x in arrays)
    body = trace_body(derived.body, tuple(derived.options.items()), operands)
    gradients = iter(record_call(*arrays, call=get_operator_call(derived, body)))
    return [next(gradients) if is_needed else None for is_needed in needs]


def _pull_back_scan(
    primal: Primal, cotangents: Derivatives, needs: Sequence[bool], masks_nan: bool
) -> Derivatives:
    body: Program = primal.node.attributes["body"]
    loop: Loop = primal.node.attributes["loop"]
    (carry, xs, captured), count = loop.split(primal.operands), loop.carry_count
    is_active = find_active_inputs(body, loop, needs)
    carried, mapped, summed = (
        [i for i in indices if is_active[i]] for indices in loop.split(range(len(is_active)))
    )
    ys = [i for i in range(count, len(cotangents)) if cotangents[i] is not None]

    def save_carry(*inputs: Tracer) -> list[Tracer]:
        values = inline_program(body, [*inputs, *captured])
        return [*(values[x] for x in body.outputs[:count]), *inputs[:count]]

    saved = record_scan(save_carry, carry + xs, loop)[count:] if count else []
    filled = fill_zeros(cotangents, primal.results)
    initial = [*(filled[i] for i in carried), *(xp.zeros_like(primal.operands[i]) for i in summed)]
    sequences = [*saved, *xs, *(filled[i] for i in ys)]
    guard = None if loop.guard is None else len(initial) + loop.guard
    backward = Loop(len(initial), len(sequences), loop.length, not loop.reverse, guard)

    def pull_back_step(*arguments: Tracer) -> list[Tracer]:
        state, items, _ = backward.split(arguments)
        inputs = [*items[: count + len(xs)], *captured]
        own = dict(zip(carried + ys, state[: len(carried)] + items[count + len(xs) :], strict=True))
        to_outputs = list(map(own.get, range(len(body.outputs))))
        gradients = fill_zeros(
            pull_back(body, inputs, to_outputs, is_active, masks_nan=masks_nan), inputs
        )
        sums = [x + gradients[i] for x, i in zip(state[len(carried) :], summed, strict=True)]
        return [*(gradients[i] for i in carried), *sums, *(gradients[i] for i in mapped)]

    results = record_scan(pull_back_step, initial + sequences, backward)
    by_operand = dict(zip(carried + summed + mapped, results, strict=True))
    return list(map(by_operand.get, range(len(needs))))


def derive_gradient_program(
    program: Program, result_count: int, needs_gradient: Sequence[bool]
) -> Program:
    """Return the program from the cotangents, the results and the operands to the gradients."""
    # Otherwise the NaN of one failed item would reach the gradient of a shared operand.
    masks_nan = any(
        node.attributes["call"].task.ignores_failures
        for node in program.walk_nodes()
        if node.primitive == "operator"
    )

    def compute_gradients(*arguments: Tracer) -> list[Tracer]:
        cotangents, inputs = arguments[:result_count], arguments[2 * result_count :]
        gradients = pull_back(program, inputs, cotangents, needs_gradient, masks_nan=masks_nan)
        return list(compress(fill_zeros(gradients, inputs), needs_gradient))

    types = [*program.outputs[:result_count] * 2, *program.inputs]
    inputs = [Variable(x.shape, x.dtype) for x in types]
    return trace_function(compute_gradients, inputs, keeps_operators=True)[0]
