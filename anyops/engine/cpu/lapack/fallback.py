"""Running an optimistic shortcut, with the operator's body as its fallback."""

import math
from collections.abc import Callable

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.task import Arrays, KernelResult, Runner, Task
from anyops.engine.cpu.fp_errors import copy_ignoring_context
from anyops.engine.planning.problem import ProblemSpec
from anyops.portable.backend import Backend

type Shortcut = Callable[..., Arrays | None]
"""A replacement for an operator's body, which runs with floating-point errors ignored.

It returns `None` for values that the body must handle.
"""
type ShortcutFactory = Callable[[ProblemSpec], Shortcut | None]
"""Returns `None` for a problem that it does not support."""


def add_fallback(task: Task, shortcut: Shortcut, run_body: Runner) -> Runner:
    """Return a runner that calls `run_body` whenever `shortcut` returns `None`."""

    def run(*arrays: HostArray) -> Arrays:
        if outputs := copy_ignoring_context().run(shortcut, *arrays):
            return outputs
        outputs = run_body(*arrays)
        _recompute_finite_items(task, shortcut, arrays, outputs)
        return outputs

    return run


def evaluate_with_fallback(
    task: Task, shortcut: Shortcut, backend: Backend, *arrays: HostArray
) -> KernelResult:
    """Like a runner from `add_fallback`, but it returns its failures, as a slice must."""
    if outputs := shortcut(*arrays):
        return KernelResult(outputs)
    result = task.evaluate(backend, *arrays)
    _recompute_finite_items(task, shortcut, arrays, result.outputs)
    return result


def _recompute_finite_items(
    task: Task, shortcut: Shortcut, arrays: Arrays, outputs: Arrays
) -> None:
    """Overwrite the batch items that the body left finite with the shortcut's results for them.

    The body rounds differently, and a matrix's result must not depend on whether another failed.
    """
    batch = outputs[0].shape[: outputs[0].ndim - len(task.axes.results[0])]
    is_finite = np.ones(batch, bool)
    for x in outputs:
        is_finite &= np.isfinite(x).all(axis=tuple(range(len(batch), x.ndim)))
    if is_finite.all() or not is_finite.any():
        return
    # The same shapes and layouts select the same code, so replace the other items in a copy.
    finite_index, operands = np.unravel_index(is_finite.argmax(), batch), list(arrays)
    for index, (x, core) in enumerate(zip(arrays, task.axes.operands, strict=True)):
        batch_rank = x.ndim - len(core)
        if math.prod(x.shape[:batch_rank]) > 1:
            operand = operands[index] = np.empty_like(x, shape=batch + x.shape[batch_rank:])
            operand[...] = x
            operand[~is_finite] = operand[finite_index]
    if recomputed := copy_ignoring_context().run(shortcut, *operands):
        for output, source in zip(outputs, recomputed, strict=True):
            output[is_finite] = source[is_finite]
