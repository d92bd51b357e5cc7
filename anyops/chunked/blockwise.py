"""Mapping functions over chunks, each on the chunk's own backend."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.base import tokenize
from dask.layers import ArraySliceDep

from anyops.chunked import chunking
from anyops.chunked.chunking import Chunks, Labelled
from anyops.core.aliases import Array
from anyops.core.axes import Label, labels
from anyops.core.host_data import format_magnitude, has_masked_entries, reject_unit
from anyops.core.task import Task
from anyops.engine.cpu import threads
from anyops.engine.cpu.blas_threads import single_threaded_blas
from anyops.portable.backend import Backend
from anyops.registry.operands import collect_operands

USES_QUERY_PLANNING = da.array_expr_enabled()
"""Dask reads `array.query-planning` once, on import."""


def on_own_backend(function: Callable[..., Any], *chunks: Any) -> Any:
    """`function(backend, *chunks)` on one thread, since Dask's workers already fill the cores."""
    arrays = flatten_chunks(chunks)
    for chunk in arrays:
        validate_chunk("x", chunk, "a Dask operand x")
    backend, mixed, _, device = collect_operands(["a chunk"] * len(arrays), arrays)
    joined = [backend.from_numpy(x, device) if isinstance(x, np.ndarray) else x for x in mixed]
    with threads.single_threaded(), single_threaded_blas(), np.errstate(all="ignore"):
        return function(backend, *joined)


def validate_chunk(name: str, chunk: Array, subject: str) -> None:
    """Raise `TypeError` for a mask or unit in a chunk of `name`, described as `subject`."""
    if type(chunk) is np.ndarray:
        return
    if has_masked_entries(chunk):
        raise TypeError(
            f"{subject} has masked entries, and its mask would be lost. "
            f"Pass dask.array.ma.filled({name}, numpy.nan), or another fill value"
        )
    magnitude = format_magnitude("chunk", chunk)
    reject_unit(subject, chunk, f"{name}.map_blocks(lambda chunk: {magnitude})")


def flatten_chunks(chunks: Sequence[Any]) -> list[Any]:
    # Dask wraps a chunk in a list for each axis that the result lacks, and a step may give a tuple.
    arrays = []
    for chunk in chunks:
        arrays += flatten_chunks(chunk) if isinstance(chunk, (list, tuple)) else [chunk]
    return arrays


def meta_like(arrays: Sequence[Array], ndim: int, dtype: Any) -> Any:
    """An empty array of the chunks' library, which NumPy chunks join."""
    for x in arrays:
        if isinstance(x, da.Array) and not isinstance(x._meta, np.ndarray | np.generic):
            return meta_from_array(x._meta, ndim, dtype)
    return np.empty((0,) * ndim, dtype)


def convert_chunks(x: Array, model: Array) -> Array:
    """Return `x`, whose chunks are NumPy's, with chunks of the library that `model` has."""
    meta = meta_like([model], x.ndim, x.dtype)
    if isinstance(meta, np.ndarray):
        return x
    # CuPy's elementwise functions refuse NumPy operands.
    return x.map_blocks(partial(on_own_backend, _select_last, meta), meta=meta)


def _select_last(backend: Backend, *chunks: Array) -> Array:
    return chunks[-1]


def build(
    name: str,
    function: Callable[..., Any],
    operands: Sequence[Labelled],
    result: Sequence[Label],
    chunks: Mapping[Label, Chunks],
    meta: Any,
    token: str | None = None,
) -> Array:
    """One blockwise layer. An axis that only the operands have must be a single chunk.

    `token` identifies `function`, which takes longer to hash than the layer takes to build.
    """
    operand_labels = {label for _, names in operands for label in names}
    inputs = [(x.name if isinstance(x, da.Array) else x.chunks, names) for x, names in operands]
    name = f"{name}-{tokenize(token or function, repr((inputs, result)))}"
    return da.blockwise(
        function,
        tuple(map(str, result)),  # Dask sorts labels, so they must be of one type.
        *(item for x, names in operands for item in (x, tuple(map(str, names)))),
        new_axes={str(label): chunks[label] for label in result if label not in operand_labels},
        adjust_chunks={str(label): chunks[label] for label in result},
        align_arrays=False,
        meta=meta,
        # The query planner does not rewrite the operands of an expression whose name is fixed.
        **{"token" if USES_QUERY_PLANNING else "name": name},
    )


def apply(
    name: str,
    function: Callable[..., Any],
    operands: Sequence[Labelled],
    result: Sequence[Label],
    chunks: Mapping[Label, Chunks],
    dtype: Any,
) -> Array:
    """`function(backend, *chunks)` over operands that are already aligned."""
    meta = meta_like([x for x, _ in operands], len(result), dtype)
    return build(name, partial(on_own_backend, function), operands, result, chunks, meta)


class _OriginDep(ArraySliceDep):  # type: ignore[misc]
    def __getitem__(self, block: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(map(operator.getitem, self.starts, block))


def bind_origin(
    function: Callable[..., Any], task: Task, batch_chunks: Sequence[Chunks]
) -> tuple[Callable[..., Any], list[Labelled]]:
    """Supply the first argument of `function(origin, *chunks)`, which is as in `Task`.

    The second result holds the operand that must go first for it, or nothing if `origin` is the
    same for all chunks or no error can report it.
    """
    is_unknown = any(map(chunking.is_unknown, batch_chunks))
    can_raise = task.failure or task.pivots_index is not None
    if is_unknown or not can_raise or all(len(sizes) == 1 for sizes in batch_chunks):
        return partial(function, None if is_unknown else ()), []
    return function, [(_OriginDep(tuple(batch_chunks)), labels("", len(batch_chunks)))]
