"""One Cubed operation that applies a function to chunks of whole items."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import cubed
import numpy as np
from cubed.backend_array_api import namespace as chunk_namespace
from cubed.core.ops import general_blockwise
from cubed.primitive.blockwise import ChunkKey, FunctionArgs

from anyops.core.aliases import Array
from anyops.core.task import Arrays
from anyops.engine.cpu import threads
from anyops.engine.cpu.blas_threads import single_threaded_blas
from anyops.registry.lookup import backend_of_namespace

type _Sizes = tuple[int, ...]

_MEMORY_RATIO = 4
"""A task's memory over that of its chunks: two of Cubed's buffers, temporaries and a margin."""


class ArrayLayout(NamedTuple):
    batch: _Sizes
    core: _Sizes
    dtype: str
    counts_once: bool = False
    """Whether to pass zeros instead to all but the first of the blocks that share a chunk."""

    @classmethod
    def from_shape(cls, shape: _Sizes, core_rank: int, dtype: str) -> "ArrayLayout":
        batch_rank = len(shape) - core_rank
        return cls(shape[:batch_rank], shape[batch_rank:], dtype)

    @property
    def shape(self) -> _Sizes:
        return self.batch + self.core


@dataclass(frozen=True)
class _Grid:
    """The chunking of the broadcast batch. An empty axis has one chunk of length 0."""

    batch: _Sizes
    chunk_shape: _Sizes

    def list_chunks(self, batch: _Sizes) -> list[_Sizes]:
        """Return the chunk lengths of each axis of `batch`, which broadcasts to `self.batch`."""
        steps = self.chunk_shape[len(self.batch) - len(batch) :]
        return [
            tuple(min(step, size - start) for start in range(0, size, step)) or (0,)
            for size, step in zip(batch, steps, strict=True)
        ]

    def get_coordinates(self, batch: _Sizes, block_id: _Sizes) -> _Sizes:
        """Return which chunk of an operand with this `batch` belongs to a block of the grid."""
        indices = block_id[len(self.batch) - len(batch) : len(self.batch)]
        return tuple(index if size > 1 else 0 for size, index in zip(batch, indices, strict=True))

    def count_bytes(self, layouts: Sequence[ArrayLayout]) -> int:
        """Return the total size of one chunk of each array."""
        return sum(
            math.prod((*map(min, x.batch[::-1], self.chunk_shape[::-1]), *x.core))
            * np.dtype(x.dtype).itemsize
            for x in layouts
        )


def _plan_grid(
    arrays: Arrays, operands: Sequence[ArrayLayout], results: Sequence[ArrayLayout]
) -> _Grid:
    """Keep the operands' batch chunks, unless whole items would exceed `allowed_mem`."""
    batch = np.broadcast_shapes(*(x.batch for x in operands))
    lengths = [max(size, 1) for size in batch]
    for x, layout in zip(arrays, operands, strict=True):
        for axis, size in enumerate(layout.batch):
            if size > 1:
                index = axis - len(layout.batch)
                lengths[index] = min(lengths[index], x.chunksize[axis])
    spec = arrays[0].spec
    max_bytes = (spec.allowed_mem - spec.reserved_mem) // _MEMORY_RATIO
    while (grid := _Grid(batch, tuple(lengths))).count_bytes([*operands, *results]) > max_bytes:
        if max(lengths, default=1) == 1:
            break  # Cubed decides whether one item fits, and raises if not.
        lengths[lengths.index(max(lengths))] = (max(lengths) + 1) // 2
    return grid


def map_items(
    name: str,
    function: Callable[..., Arrays],
    arrays: Arrays,
    operands: Sequence[ArrayLayout],
    results: Sequence[ArrayLayout],
    *,
    sums_chunks: bool,
) -> Arrays:
    """Return the arrays whose chunks are `function(backend, *chunks)`.

    Along a batch axis that a result lacks, its chunks are partial sums if `sums_chunks` is set,
    and otherwise equal. Cubed can neither rechunk nor store an empty array, so none is passed.
    """
    grid, spec = _plan_grid(arrays, operands, results), arrays[0].spec
    inputs = [
        (x.rechunk((*grid.list_chunks(layout.batch), *layout.core)), layout)
        for x, layout in zip(arrays, operands, strict=True)
        if x.size
    ] or [(cubed.zeros((), spec=spec), ArrayLayout((), (), "float64"))]
    stored = [x for x in results if 0 not in x.shape]
    # The outputs of one operation must have the same number of chunks along each axis.
    core_rank = max([1, *(len(x.core) for x in stored)])
    chunks = [_list_output_chunks(grid, x, core_rank) for x in stored]
    outputs = stored and general_blockwise(
        partial(_run_block, function, grid, operands, results, core_rank),
        partial(_list_input_keys, grid, [(x.name, layout) for x, layout in inputs]),
        *(x for x, _ in inputs),
        shapes=[tuple(map(sum, lengths)) for lengths in chunks],
        dtypes=[np.dtype(x.dtype) for x in stored],
        chunkss=chunks,
        target_stores=[None] * len(stored) if len(stored) > 1 else None,
        extra_projected_mem=grid.count_bytes([*operands, *results]),
        op_name=name,
    )
    remaining = iter([outputs] if len(stored) == 1 else outputs)
    return tuple(
        cubed.empty(x.shape, dtype=np.dtype(x.dtype), spec=spec)
        if 0 in x.shape
        else _reduce_output(next(remaining), x, len(grid.batch), sums_chunks=sums_chunks)
        for x in results
    )


def _pad_batch(batch: _Sizes, rank: int) -> _Sizes:
    return (1,) * (rank - len(batch)) + batch


def _list_output_chunks(grid: _Grid, result: ArrayLayout, core_rank: int) -> tuple[_Sizes, ...]:
    axes = zip(_pad_batch(result.batch, len(grid.batch)), grid.list_chunks(grid.batch), strict=True)
    return (
        *(lengths if size > 1 else (1,) * len(lengths) for size, lengths in axes),
        *((size,) for size in result.core + (1,) * (core_rank - len(result.core))),
    )


def _reduce_output(x: Array, result: ArrayLayout, batch_rank: int, *, sums_chunks: bool) -> Array:
    """Remove the axes and the entries that `_list_output_chunks` added to `result.shape`."""
    batch = _pad_batch(result.batch, batch_rank)
    if axes := tuple(axis for axis, size in enumerate(batch) if size != x.shape[axis]):
        if sums_chunks:
            x = cubed.sum(x, axis=axes, dtype=x.dtype, keepdims=True)
        else:
            x = x[tuple(map(slice, batch))]
    padding = (
        *range(batch_rank - len(result.batch)),
        *range(batch_rank + len(result.core), x.ndim),
    )
    return cubed.squeeze(x, axis=padding) if padding else x


def _list_input_keys(
    grid: _Grid, inputs: Sequence[tuple[str, ArrayLayout]], output_key: ChunkKey
) -> FunctionArgs:
    keys = (
        ChunkKey(name, grid.get_coordinates(x.batch, output_key.coords) + (0,) * len(x.core))
        for name, x in inputs
    )
    return FunctionArgs(*keys, output_name=output_key.name)


def _run_block(
    function: Callable[..., Arrays],
    grid: _Grid,
    operands: Sequence[ArrayLayout],
    results: Sequence[ArrayLayout],
    core_rank: int,
    *chunks: Array,
    block_id: _Sizes,
) -> Array | Arrays:
    backend, remaining = backend_of_namespace(chunk_namespace), iter(chunks)

    def get_chunk(x: ArrayLayout) -> Array:
        coordinates = grid.get_coordinates(x.batch, block_id)
        if 0 in x.shape:
            axes = zip(grid.list_chunks(x.batch), coordinates, strict=True)
            shape = (*(lengths[index] for lengths, index in axes), *x.core)
            return backend.xp.empty(shape, dtype=x.dtype)
        chunk, is_first = backend.xp.asarray(next(remaining)), sum(coordinates) == sum(block_id)
        return backend.xp.zeros_like(chunk) if x.counts_once and not is_first else chunk

    with threads.single_threaded(), single_threaded_blas():  # The executor occupies the cores.
        outputs = function(backend, *map(get_chunk, operands))
    padded = tuple(
        x[(*[None] * (len(grid.batch) - len(y.batch)), ..., *[None] * (core_rank - len(y.core)))]
        for x, y in zip(outputs, results, strict=True)
        if 0 not in y.shape
    )
    return padded if len(padded) > 1 else padded[0]
