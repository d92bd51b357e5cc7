"""Running a task on cache-sized slices of an independent axis, on the threads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.axes import Label, labels
from anyops.core.task import Arrays, KernelResult, Task
from anyops.engine.cpu import threads
from anyops.engine.cpu.memory import allocate
from anyops.engine.planning.problem import MAX_LANES, ProblemSpec, ignore_fp_errors

SLICE_BYTES = 2 << 20
_MAX_COSTED_SIDE = 300
"""Beyond this, a long side is likely the sliced axis, and adds no work to each byte."""
_MAX_SUMMED_BYTES = SLICE_BYTES // 32
"""Each slice keeps a partial sum, so these must be small beside it."""

Writer = Callable[[Sequence[HostArray], Sequence[HostArray]], KernelResult | None]
"""Writes the results for slices of the operands into slices of the results."""


@lru_cache(1024)
def _find_axis(label: Label, core: str, shape: tuple[int, ...]) -> int | None:
    """Return the index of the axis `label`, or `None` if the array broadcasts along it."""
    pairs = enumerate(zip(labels(core, len(shape)), shape, strict=True))
    return next((axis for axis, (own, size) in pairs if own == label and size > 1), None)


@dataclass(frozen=True)
class SlicePlan:
    task: Task
    label: Label
    batch_slices: Sequence[slice]
    result_shapes: list[tuple[int, ...]]

    def has_axis(self, core: str, shape: tuple[int, ...]) -> bool:
        """Whether an array has the sliced axis, rather than broadcasting along it."""
        return _find_axis(self.label, core, shape) is not None

    def run(self, write: Writer, arrays: Arrays, outputs: Arrays = ()) -> KernelResult:
        axes = self.task.axes
        outputs = outputs or tuple(map(allocate, self.result_shapes, self.task.dtypes))
        operand_batch = arrays[0].shape[: arrays[0].ndim - len(axes.operands[0])]
        failed = np.zeros(operand_batch if self.task.failure else (), bool)
        pivots_index = self.task.pivots_index
        pivots = np.zeros(() if pivots_index is None else arrays[pivots_index].shape, bool)

        def make_slicer(x: HostArray, core: str) -> Callable[[slice], HostArray]:
            if (axis := _find_axis(self.label, core, x.shape)) is None:
                return lambda batch_slice: x
            leading_axes = (slice(None),) * axis
            return lambda batch_slice: x[*leading_axes, batch_slice]

        operands = list(map(make_slicer, arrays, axes.operands))
        results = list(map(make_slicer, outputs, axes.results))
        partial_sums: dict[int, dict[int, HostArray]] = {
            index: {}
            for index, core in enumerate(axes.results)
            if not self.has_axis(core, outputs[index].shape)
        }

        @ignore_fp_errors
        def run_slice(batch_slice: slice) -> None:
            targets = [slicer(batch_slice) for slicer in results]
            for index, terms in partial_sums.items():
                targets[index] = terms[batch_slice.start] = np.empty_like(outputs[index])
            result = write([slicer(batch_slice) for slicer in operands], targets)
            if result and result.failed is not None and self.task.failure:
                make_slicer(failed, "")(batch_slice)[result.failed] = True
            if result and result.invalid_pivots is not None:
                make_slicer(pivots, "k")(batch_slice)[...] = result.invalid_pivots

        threads.map_slices(run_slice, self.batch_slices, uses_blas=any(axes.operands))
        for index, terms in partial_sums.items():
            with np.errstate(all="ignore"):
                outputs[index][...] = sum(terms[start] for start in sorted(terms))
        return KernelResult(
            outputs, failed if self.task.failure else None, pivots if pivots.ndim else None
        )


def plan_slices(task: Task, problem: ProblemSpec, item_cost: float = 0) -> SlicePlan | None:
    """How to slice a task, or `None` if it is faster unsliced.

    `item_cost` is in nanoseconds, for work that takes longer than its size suggests.
    """
    if not task.axes.shares_batch:
        return None
    result_shapes = task.result_shapes(problem.shapes)
    cores, shapes = task.axes.operands + task.axes.results, (*problem.shapes, *result_shapes)
    itemsize = np.dtype(problem.dtype).itemsize
    arrays: list[tuple[dict[Any, int], int]] = [
        (dict(zip(labels(core, len(shape)), shape, strict=True)), math.prod(shape) * itemsize)
        for core, shape in zip(cores, shapes, strict=True)
    ]
    # `step_bytes` belong to one index of an axis. Every slice needs all of `shared_bytes`.
    choices: list[tuple[float, int, Label, int, float, float]] = []
    for label, size in arrays[0 if task.additive else -1][0].items():
        if size > 1 and (isinstance(label, int) or label in task.independent + task.additive):
            step_bytes = sum(total for sizes, total in arrays if sizes.get(label, 1) > 1) / size
            shared_bytes = sum(total for _, total in arrays) - step_bytes * size
            if str(label) in task.additive and shared_bytes > _MAX_SUMMED_BYTES:
                continue
            choices.append(
                (max(step_bytes, SLICE_BYTES), len(choices), label, size, step_bytes, shared_bytes)
            )
    if not choices:
        return None
    *_, label, size, step_bytes, shared_bytes = min(choices)
    if step_bytes > SLICE_BYTES and (
        size < threads.get_thread_count() or step_bytes > 32 * SLICE_BYTES
    ):
        return None  # BLAS's own threads are faster.
    # An elementwise operator does little arithmetic per byte, so it needs longer slices.
    budget = SLICE_BYTES * (1 if any(task.axes.operands) else 2)
    max_length = max(int(max(budget, 2 * shared_bytes) / step_bytes), 1)
    if shared_bytes > SLICE_BYTES and size < 2 * max_length:
        return None
    cost = step_bytes * (
        0.1 + (min(problem.n, _MAX_COSTED_SIDE) / 300 if any(task.axes.operands) else 0)
    )
    multiple = 2 * MAX_LANES if max_length >= 2 * MAX_LANES and size >= 8 * MAX_LANES else 1
    if shared_bytes > SLICE_BYTES:
        multiple = max(max_length // 2, 1)
    cost = max(cost / 2, item_cost * problem.count / size)
    batch_slices = threads.split_batch(size, cost, multiple=multiple, max_length=max_length)
    return SlicePlan(task, label, batch_slices, result_shapes) if len(batch_slices) > 1 else None
