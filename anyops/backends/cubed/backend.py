"""Cubed's backend. Cubed stores intermediate arrays, so a task is one operation of its plan."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from anyops.backends.cubed.blockwise import ArrayLayout, map_items
from anyops.backends.patched import Patched
from anyops.core.aliases import Array
from anyops.core.shapes import Shape
from anyops.core.task import Arrays, KernelResult, Runner, Task
from anyops.engine.cpu.dispatch import calls_lapack
from anyops.portable.backend import Backend, mask_buffers
from anyops.tracing.backend import trace_body
from anyops.tracing.program_task import ProgramTask


def _concat(xp: Any, arrays: Sequence[Array], *, axis: int) -> Array:
    # Cubed misreads a negative axis.
    return xp.concat(arrays, axis=axis % arrays[0].ndim)


def _take(xp: Any, x: Array, indices: Array, *, axis: int) -> Array:
    # The result comes in chunks as short as x, with which triu_indices gets wrong columns.
    taken = xp.take(x, indices, axis=axis)
    return taken.rechunk({axis: indices.chunksize[0]})


class CubedBackend(Backend):
    def __init__(self, xp: Any) -> None:
        # Cubed passes on NumPy's half-precision arrays, but has no name for their dtype.
        replacements = {"concat": partial(_concat, xp), "take": partial(_take, xp)}
        super().__init__(Patched(xp, float16=np.float16, **replacements))

    def prepare(self, task: Task, shapes: Sequence[Shape], dtype: str) -> Runner:
        cores = [task.axes.operands[int(x)] if x.isdigit() else x for x in task.axes.results]
        ranks = map(len, cores)
        results = list(map(ArrayLayout.from_shape, task.result_shapes(shapes), ranks, task.dtypes))
        function, sums_chunks = partial(_run_task, task, dtype), task.axes.sums_items

        def run(*arrays: Array) -> Arrays:
            operands = self._describe_operands(task, arrays)
            if _can_stream_tiles(task, arrays, operands):
                return self.run(task, *arrays)
            return map_items(
                task.name, function, arrays, operands, results, sums_chunks=sums_chunks
            )

        return run

    def pull_back(self, task: Task, needs_gradient: Sequence[bool], *arrays: Array) -> Arrays:
        layouts = self._describe_operands(task.derive_pullback(needs_gradient), arrays)
        operand_count = len(task.operands)
        if _can_stream_tiles(task, arrays[-operand_count:], layouts[-operand_count:]):
            return super().pull_back(task, needs_gradient, *arrays)
        for index, core in enumerate(task.axes.results):
            # A result with the shape of a broadcast operand is the same in several blocks.
            layouts[index] = layouts[index]._replace(counts_once=core.isdigit())
        function = partial(_run_pullback, task, needs_gradient)
        results = list(compress(layouts[-operand_count:], needs_gradient))
        return map_items(task.name, function, arrays, layouts, results, sums_chunks=True)

    def try_evaluate_any(self, mask: Array) -> None:
        """Evaluating would run the whole plan, so a failed matrix is NaN and never an error."""
        return None

    def _describe_operands(self, task: Task, arrays: Arrays) -> list[ArrayLayout]:
        return [
            ArrayLayout.from_shape(x.shape, len(core), self.dtype_name(x.dtype))
            for x, core in zip(arrays, task.axes.operands, strict=True)
        ]


def _can_stream_tiles(task: Task, arrays: Arrays, layouts: Sequence[ArrayLayout]) -> bool:
    """Return whether a matrix spans chunks, and Cubed's own functions need not merge them."""
    is_tiled = any(
        x.chunksize[len(layout.batch) :] != layout.core
        for x, layout in zip(arrays, layouts, strict=True)
    )
    if not is_tiled or isinstance(task, ProgramTask) or any(x.size == 0 for x in arrays):
        return False
    operands = tuple(zip((x.core for x in layouts), task.operand_dtypes, strict=True))
    return not calls_lapack(trace_body(task.body, tuple(task.options.items()), operands).program)


def _run_task(task: Task, dtype: str, backend: Backend, *chunks: Array) -> Arrays:
    mask_buffers.current = KernelResult(())  # Discards the masks instead of raising for them.
    try:
        return backend.prepare(task, [x.shape for x in chunks], dtype)(*chunks)
    finally:
        mask_buffers.current = None


def _run_pullback(
    task: Task, needs_gradient: Sequence[bool], backend: Backend, *chunks: Array
) -> Arrays:
    return backend.pull_back(task, needs_gradient, *chunks)
