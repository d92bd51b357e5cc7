"""An anyops operator as one node of a user's program."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from anyops.core.failure_sites import FailureSite
from anyops.core.task import Arrays, Runner, Task
from anyops.tracing.capture import memoize
from anyops.tracing.loops import map_leading_axes
from anyops.tracing.program import TracedBody, Variable
from anyops.tracing.scope import find_user_line, get_scope
from anyops.tracing.tracer import Tracer, record_many

_MAX_CALLS = 4096


@dataclass(frozen=True, eq=False)
class OperatorCall:
    """A task on operands of fixed core shapes. Equal calls are one object."""

    task: Task
    body: TracedBody

    def __repr__(self) -> str:
        return self.task.name


_calls: dict[Hashable, OperatorCall] = {}


def get_operator_call(task: Task, body: TracedBody) -> OperatorCall:
    if len(_calls) > _MAX_CALLS:
        _calls.clear()
    key = (task.name, task.failure, task.ignores_failures, task.pullback, body)
    return _calls.setdefault(key, OperatorCall(task, body))


@memoize(None)
def record_call(*arrays: Tracer, call: OperatorCall) -> list[Tracer]:
    task, (program, mask_names) = call.task, call.body
    results = [(x.shape, x.dtype) for x in program.outputs[: len(task.dtypes)]]
    results += [((), "bool")] * len(mask_names)

    def record_item(*operands: Tracer) -> list[Tracer]:
        return record_many("operator", operands, [Variable(*x) for x in results], call=call)

    outputs = map_leading_axes(record_item, arrays, list(map(len, task.axes.operands)))
    for index, core in enumerate(task.axes.results):
        if core.isdigit():  # It has the shape of an operand, which may have been broadcast.
            shape = arrays[int(core)].shape
            key = (*[0] * (outputs[index].ndim - len(shape)), *map(slice, shape))
            outputs[index] = outputs[index][key]
    return [*outputs[: len(task.dtypes)], *(mask.any() for mask in outputs[len(task.dtypes) :])]


def record_operator(call: OperatorCall, evaluate: Runner, *arrays: Tracer) -> Arrays:
    """Record a call. One without a pullback runs `evaluate`, so that its body is differentiated."""
    scope, task = get_scope(), call.task
    if task.pullback is None and not call.body.mask_names:
        return tuple(map_leading_axes(evaluate, arrays, list(map(len, task.axes.operands))))
    results: Sequence[Tracer] = record_call(*arrays, call=call)
    for name, mask in zip(call.body.mask_names, results[len(task.dtypes) :], strict=True):
        if name != "failed" or task.failure:
            failure = task.failure if name == "failed" else None
            site = FailureSite(find_user_line(), task.name, task.operands[0], failure)
            scope.add_failure(mask.variable, site)
    return tuple(results[: len(task.dtypes)])
