"""Raising at compute time for a tiled matrix, before any tile of its result can be used."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from anyops.chunked import blockwise, chunking
from anyops.chunked.chunking import Labelled, labelled
from anyops.core.aliases import Array
from anyops.core.errors import Index
from anyops.core.task import Arrays, KernelResult, Task
from anyops.portable.backend import Backend


def gate(task: Task, result: KernelResult, arrays: Sequence[Array]) -> Arrays:
    """The results, with every tile waiting for the tasks that check its matrix."""
    checks = []
    if result.invalid_pivots is not None:
        pivots = [labelled(x.rechunk({-1: -1}), "k") for x in (result.invalid_pivots, arrays[1])]
        checks.append(_check(task, partial(_check_pivots, arrays[0].shape[-2]), pivots))
    if result.failed is not None and task.failure:
        checks.append(_check(task, _check_matrices, [labelled(result.failed, "")]))

    def after_checks(part: Array, core: str) -> Array:
        operands = [labelled(part, "ij"[: len(core)]), *checks]
        chunks = chunking.common_chunks(operands)
        aligned = chunking.align(operands, chunks)
        return blockwise.build(task.name, _first, aligned, operands[0][1], chunks, part._meta)

    return tuple(map(after_checks, result.outputs, task.axes.results)) if checks else result.outputs


def _check(task: Task, check: Callable[..., Array], masks: list[Labelled]) -> Labelled:
    chunks = chunking.common_chunks(masks)
    batch = chunking.batch_labels(chunks)
    run = partial(_run_check, check, task)
    function, origins = blockwise.bind_origin(run, task, [chunks[label] for label in batch])
    inputs, meta = origins + chunking.align(masks, chunks), np.empty((0,) * len(batch), bool)
    return blockwise.build(f"{task.name}-check", function, inputs, batch, chunks, meta), batch


def _run_check(
    check: Callable[..., Array], task: Task, origin: Index | None, *chunks: Array
) -> Array:
    return blockwise.on_own_backend(partial(check, replace(task, origin=origin)), *chunks)


def _check_pivots(rows: int, task: Task, backend: Backend, invalid: Array, pivots: Array) -> Array:
    backend.check_pivots(task, invalid, pivots, rows)
    return backend.xp.any(invalid, axis=-1)


def _check_matrices(task: Task, backend: Backend, failed: Array) -> Array:
    backend.check_matrices(task, failed)
    return failed


def _first(chunk: Array, *checked: Array) -> Array:
    return chunk
