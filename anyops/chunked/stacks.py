"""An operator or a vectorized function on chunks of whole matrices: one task for each chunk."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from anyops.chunked import blockwise, chunking
from anyops.chunked.chunking import Chunks, Labelled
from anyops.core.aliases import Array
from anyops.core.axes import Label
from anyops.core.errors import Index
from anyops.core.shapes import Shape, shape_of
from anyops.core.task import Arrays, Runner, Task
from anyops.portable.backend import Backend
from anyops.registry.lookup import numpy_backend

_MAX_UNTHREADED_SIZE = 4096
"""Arrays of this size start no threads, and limiting the threads would outlast the call."""


@dataclass(frozen=True)
class HashableTask:
    task: Task = field(compare=False)
    dtype: str
    token: str


class _Layout(NamedTuple):
    """What the Dask arrays declare of their chunks."""

    dtypes: tuple[str, ...]
    labels: tuple[tuple[Label | None, ...], ...]
    """For each operand, with `None` for an axis of size 1."""
    batch_rank: int
    """Of each result, even if it is a sum over the batch."""
    is_one_chunk: bool
    """Then no other task of the call fills the cores, so this one may start threads."""


def map_task(
    call: HashableTask, operands: Sequence[Labelled], chunks: Mapping[Label, Chunks]
) -> Arrays:
    """Run a task on the `operands` in these `chunks`. Several results come from one call."""
    task, batch = call.task, chunking.batch_labels(chunks)
    operands = chunking.align(operands, chunks)
    arrays = [x for x, _ in operands]
    spans = tuple(
        tuple(name if size != 1 else None for name, size in zip(names, x.shape, strict=True))
        for x, names in operands
    )
    dtypes = tuple(numpy_backend().dtype_name(x.dtype) for x in arrays)
    # The mask of failures spans the first operand's batch, or in a program the whole batch.
    first_batch = arrays[0].chunks[: arrays[0].ndim - len(task.axes.operands[0])]
    mask_chunks = [chunks[label] for label in batch] if task.axes.sums_items else first_batch
    is_one_chunk = all(len(sizes) == 1 for sizes in chunks.values())
    run = partial(_run_on_chunks, call, _Layout(dtypes, spans, len(batch), is_one_chunk))
    function, inputs = blockwise.bind_origin(run, task, mask_chunks)
    inputs += [(x, _label_by_position(task, names)) for x, names in operands]
    if has_parts := len(task.dtypes) > 1:
        meta = np.empty((0,) * len(batch))
        tuples = blockwise.build(task.name, function, inputs, batch, chunks, meta, call.token)
        inputs = [(tuples, batch)]
    results = []
    for index, core in enumerate(task.axes.results):
        names = (*batch, *core)
        axes = _label_by_position(task, names)
        result_chunks = {axis: chunks[name] for axis, name in zip(axes, names, strict=True)}
        dropped_count, summed = 0, []
        if not task.axes.shares_batch:  # A chunk gives one partial sum along each summed axis.
            shape = task.result_shapes(list(map(shape_of, arrays)))[index]
            dropped_count = len(names) - len(shape)
            padded = (1,) * dropped_count + shape
            summed = [axis for axis in range(len(batch)) if padded[axis] == 1]
            result_chunks |= {batch[axis]: (1,) * len(chunks[batch[axis]]) for axis in summed}
        meta = blockwise.meta_like(arrays, len(names), task.dtypes[index])
        name = f"{task.name}-part" if has_parts else task.name
        function = operator.itemgetter(index) if has_parts else function
        token = f"{call.token}{index}"
        result = blockwise.build(name, function, inputs, axes, result_chunks, meta, token)
        if split_axes := tuple(axis for axis in summed if result.shape[axis] != 1):
            result = result.sum(axis=split_axes, keepdims=True, dtype=result.dtype)
        results.append(result[(0,) * dropped_count] if dropped_count else result)
    return tuple(results)


def _label_by_position(task: Task, names: Sequence[Label]) -> tuple[Label, ...]:
    # Merged axes are single chunks, so matching them by position lets Dask fuse the layer.
    return tuple(
        name if isinstance(name, int) or name in task.independent else f"axis{axis - len(names)}"
        for axis, name in enumerate(names)
    )


def _run_on_chunks(
    call: HashableTask, layout: _Layout, origin: Index | None, *chunks: Any
) -> Array | Arrays:
    arrays, results = blockwise.flatten_chunks(chunks), None
    types = [(x.shape, x.dtype) for x in arrays if type(x) is np.ndarray]
    if len(types) == len(arrays):
        try:  # noqa: SIM105  # `suppress` takes as long as a small operator.
            results = _select_numpy_runner(call, layout, numpy_backend(), *types)(*arrays)
        except (IndexError, ValueError):
            pass  # All chunks share that runner, so the index in its error lacks `origin`.
    if results is None:
        task = replace(call.task, origin=origin)
        results = blockwise.on_own_backend(partial(_run_task, task, call.dtype, layout), *arrays)
    return results if len(results) > 1 else results[0]


@lru_cache(256)
def _select_numpy_runner(
    call: HashableTask, layout: _Layout, backend: Backend, *types: tuple[tuple[int, ...], Any]
) -> Runner:
    shapes, dtypes = zip(*types, strict=True)
    run = _prepare_runner(call.task, call.dtype, layout, backend, shapes, dtypes)
    if layout.is_one_chunk or max(map(math.prod, shapes)) <= _MAX_UNTHREADED_SIZE:
        return run
    return partial(blockwise.on_own_backend, lambda _, *arrays: run(*arrays))


def _run_task(task: Task, dtype: str, layout: _Layout, backend: Backend, *chunks: Array) -> Arrays:
    shapes, dtypes = [tuple(x.shape) for x in chunks], [x.dtype for x in chunks]
    return _prepare_runner(task, dtype, layout, backend, shapes, dtypes)(*chunks)


def _prepare_runner(
    task: Task,
    dtype: str,
    layout: _Layout,
    backend: Backend,
    shapes: Sequence[Shape],
    dtypes: Sequence[Any],
) -> Runner:
    # Kernels trust their operands, but Dask never checks chunks against their array's metadata.
    sizes: dict[Label | None, int | None] = {None: 1}
    for shape, names in zip(shapes, layout.labels, strict=True):
        if any(sizes.setdefault(name, n) != n for name, n in zip(names, shape, strict=True)):
            raise ValueError(
                f"{task.name}: chunks that go together have shapes {list(shapes)}. "
                "Call compute_chunk_sizes() on the operands first"
            )
    run = backend.prepare(task, shapes, dtype)
    if task.axes.shares_batch and tuple(map(backend.dtype_name, dtypes)) == layout.dtypes:
        return run

    def run_with_conversions(*chunks: Array) -> Arrays:
        results = zip(
            run(*map(backend.cast, chunks, layout.dtypes)), task.axes.results, strict=True
        )
        return tuple(
            x[(*[None] * (layout.batch_rank + len(core) - x.ndim), ...)] for x, core in results
        )

    return run_with_conversions
