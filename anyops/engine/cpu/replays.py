"""Replay a vectorized function that is not compiled, on slices of its batch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.task import Arrays, Runner
from anyops.engine.cpu import threads
from anyops.engine.cpu.fp_errors import copy_ignoring_context
from anyops.engine.cpu.memory import allocate
from anyops.engine.planning.problem import MAX_LANES
from anyops.portable.backend import Backend
from anyops.tracing.program_task import ProgramTask

type _Shape = tuple[int, ...]

# For the temporaries that are live at once.
_MIN_SLICE_BYTES = 4 << 20
_MAX_THREADED_SLICE_BYTES = 32 << 20
_MAX_SLICE_BYTES = 64 << 20
_MAX_LANE_ITEM_BYTES = 512 << 10
"""Kernels take larger items one at a time, so shorter slices balance the threads at no cost."""
_SLICE_BYTES_PER_NODE = 256 << 10
"""With less, the time that Python takes for each node would show."""


def make_replay_runner(
    backend: Backend,
    task: ProgramTask,
    batch: _Shape,
    item_bytes: float,
    result_shapes: Sequence[_Shape],
) -> Runner:
    """Short slices run on the threads. Long ones run in order, and only bound the temporaries."""
    nodes = task.body.program.nodes
    min_item_count = MAX_LANES if item_bytes <= _MAX_LANE_ITEM_BYTES else 2
    slice_bytes = max(
        _MIN_SLICE_BYTES, len(nodes) * _SLICE_BYTES_PER_NODE, min_item_count * item_bytes
    )
    is_threaded = (
        slice_bytes <= _MAX_THREADED_SLICE_BYTES
        and task.axes.shares_batch  # A sum needs a fixed order.
        and not any(node.primitive == "scan" for node in nodes)
    )
    item_count = max(int((slice_bytes if is_threaded else _MAX_SLICE_BYTES) / item_bytes), 1)
    if math.prod(batch) <= item_count:
        return partial(backend.run, task)
    if item_count > MAX_LANES:
        item_count -= item_count % MAX_LANES
    axis = next(i for i in range(len(batch)) if math.prod(batch[i + 1 :]) <= item_count)
    lengths = (*[1] * axis, item_count // math.prod(batch[axis + 1 :]), *batch[axis + 1 :])
    return partial(_replay_slices, backend, task, batch, lengths, is_threaded, result_shapes)


def _replay_slices(
    backend: Backend,
    task: ProgramTask,
    batch: _Shape,
    lengths: _Shape,
    is_threaded: bool,
    result_shapes: Sequence[_Shape],
    *arrays: HostArray,
) -> Arrays:
    grid = [-(-size // length) for size, length in zip(batch, lengths, strict=True)]
    outputs = tuple(map(allocate if is_threaded else np.zeros, result_shapes, task.dtypes))
    failures: dict[_Shape, HostArray] = {}

    def replay_slice(flat_index: int) -> None:
        position = np.unravel_index(flat_index, grid)
        starts = tuple(int(i) * length for i, length in zip(position, lengths, strict=True))
        slices = [slice(i, i + length) for i, length in zip(starts, lengths, strict=True)]
        result = task.evaluate(
            backend, *map(partial(_slice_batch, slices), arrays, task.axes.operands)
        )
        if result.failed is not None and result.failed.any():
            failures[starts] = result.failed
        for output, source, core in zip(outputs, result.outputs, task.axes.results, strict=True):
            target = _slice_batch(slices, output, core)
            if output.shape[: output.ndim - len(core)] == batch:
                target[...] = source
            else:
                target += source

    def replay_range(indices: slice) -> None:
        for flat_index in range(indices.start, indices.stop):
            copy_ignoring_context().run(replay_slice, flat_index)

    count = math.prod(grid)
    if is_threaded and 2 * count >= threads.get_thread_count():
        threads.map_slices(replay_range, threads.BatchSlices(range(count), count), uses_blas=True)
    else:
        replay_range(slice(0, count))
    for starts in sorted(failures):
        backend.check_matrices(replace(task, origin=task.locate(starts)), failures[starts])
    return outputs


def _slice_batch(slices: Sequence[slice], x: HostArray, core: str) -> HostArray:
    rank = x.ndim - len(core)
    pairs = zip(slices[len(slices) - rank :], x.shape, strict=False)
    key: tuple[Any, ...] = (*(own if size > 1 else slice(None) for own, size in pairs), ...)
    return cast(HostArray, x[key])
