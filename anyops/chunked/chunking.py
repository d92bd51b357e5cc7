"""Choosing chunks: what is kept, what is merged, and how a large matrix is tiled."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.utils import parse_bytes

from anyops.core.aliases import Array
from anyops.core.axes import Label, labels
from anyops.core.task import Task

_MAX_PANEL_COUNT = 100

Chunks = tuple[Any, ...]
Labelled = tuple[Array, tuple[Label, ...]]
"""A Dask array with a label for each axis. Axes with the same label go together."""


def labelled(x: Array, core: str) -> Labelled:
    return x, labels(core, x.ndim)


def batch_labels(chunks: Mapping[Label, Chunks]) -> tuple[Label, ...]:
    return tuple(sorted(label for label in chunks if isinstance(label, int)))


def chunk_limit() -> int:
    return int(parse_bytes(dask.config.get("array.chunk-size")))


def is_unknown(chunks: Chunks) -> bool:
    return math.isnan(sum(chunks))


def even(size: int, longest: int) -> Chunks:
    """`size` in the fewest nearly equal pieces of at most `longest`."""
    pieces = max(-(-size // max(longest, 1)), 1)
    length, longer = divmod(size, pieces)
    return (length + 1,) * longer + (length,) * (pieces - longer)


def common_chunks(operands: Sequence[Labelled]) -> dict[Label, Chunks]:
    """For each label, chunks that every operand can take without merging any of its own."""
    found: dict[Label, list[Chunks]] = {}
    for x, names in operands:
        for label, chunks in zip(names, x.chunks, strict=True):
            found.setdefault(label, []).append(chunks)
    return {label: _refine(candidates) for label, candidates in found.items()}


def _refine(candidates: list[Chunks]) -> Chunks:
    spanning = [chunks for chunks in candidates if sum(chunks) != 1]
    if not spanning:
        return (1,)
    if any(map(is_unknown, spanning)):
        if len(set(map(len, spanning))) > 1:
            raise ValueError(
                "an axis with unknown chunk sizes must have as many chunks in each operand. "
                "Call compute_chunk_sizes() first"
            )
        return next((chunks for chunks in spanning if not is_unknown(chunks)), spanning[0])
    if all(chunks == spanning[0] for chunks in spanning):
        return spanning[0]
    edges = sorted({0}.union(*map(accumulate, spanning)))
    return tuple(stop - start for start, stop in pairwise(edges)) or (0,)


def align(operands: Sequence[Labelled], chunks: Mapping[Label, Chunks]) -> list[Labelled]:
    def target(label: Label, own: Chunks) -> Chunks:
        return own if is_unknown(own) else (1,) if sum(own) == 1 else chunks[label]

    return [(rechunk(x, tuple(map(target, names, x.chunks))), names) for x, names in operands]


def rechunk(x: Array, chunks: Sequence[Chunks]) -> Array:
    """`x` with these chunks along its last axes."""
    pairs = zip(range(x.ndim - len(chunks), x.ndim), chunks, strict=True)
    changes = {
        axis: new for axis, new in pairs if new is not x.chunks[axis] and new != x.chunks[axis]
    }
    if changes and 0 in x.shape and not any(map(is_unknown, x.chunks)):  # Dask would ignore this.
        every = tuple(changes.get(axis, own) for axis, own in enumerate(x.chunks))
        return da.zeros(x.shape, chunks=every, dtype=x.dtype)
    # Peer-to-peer rechunking would hold whole matrices in buffers outside the memory limit. With
    # this `block_size_limit`, no intermediate chunk is larger than both the old and the new ones.
    return x.rechunk(changes, block_size_limit=1, method="tasks") if changes else x


def merged_chunks(task: Task, operands: Sequence[Labelled]) -> dict[Label, Chunks] | None:
    """Chunks that hold whole matrices, or `None` if a matrix is too large to be merged."""
    chunks = common_chunks(operands)
    bound = set("".join(task.axes.operands + task.axes.results)) - set(task.independent)
    is_split = any(len(chunks.get(letter, ())) > 1 for letter in bound)
    sizes = task.axes.sizes([x.shape for x, _ in operands])
    chunks |= {letter: (sizes[letter],) for letter in bound}
    if not is_split:
        return chunks
    itemsize = max(np.dtype(name).itemsize for name in task.dtypes)
    batch = batch_labels(chunks)
    arrays = [(names, x.shape) for x, names in operands] + [
        (labels(core, len(core) + len(batch)), None) for core in task.axes.results
    ]
    for names, shape in arrays:
        matrix = itemsize * math.prod(max(chunks[name]) for name in names if isinstance(name, str))
        if matrix > chunk_limit():
            return None
        room = chunk_limit() // max(matrix, 1)
        for axis, label in reversed(list(enumerate(names))):
            if (
                label in batch
                and not is_unknown(chunks[label])
                and not (shape and shape[axis] == 1)
            ):
                if max(chunks[label]) > room:
                    chunks[label] = tuple(new for old in chunks[label] for new in even(old, room))
                room //= max(*chunks[label], 1)
    return chunks


def count_entries_per_matrix(x: Array, share: int) -> int:
    """How many entries of each matrix in a batch chunk fill one `share`-th of a chunk."""
    matrices = math.prod(1 if is_unknown(chunks) else max(chunks) for chunks in x.chunks[:-2])
    return int(chunk_limit() // (share * x.dtype.itemsize * max(matrices, 1)))


def square_tiles(x: Array) -> Chunks:
    """Tiles of which a task can hold several, enough to share out, and worth a task each."""
    n, own = x.shape[-1], min(map(max, x.chunks[-2:]))
    side = min(math.isqrt(count_entries_per_matrix(x, 8)), max(n // 6, 512))
    if (
        x.chunks[-1] == x.chunks[-2]
        and side / 2 <= own <= 1.5 * side
        and own < n
        and min(x.chunks[-1])
    ):
        return tuple(x.chunks[-1])
    return even(n, min(max(side, min(own, 256)), -(-n // 2)))


def panel_width(x: Array) -> int:
    """Return how many whole columns make a panel, of which a task holds about four.

    A panel is a quarter of a chunk. LU has a task for each pair of panels, so it grows up to a
    whole chunk where there would be more than `_MAX_PANEL_COUNT`.
    """
    max_width = count_entries_per_matrix(x, 1) // max(x.shape[-2], 1)
    width = min(max(max_width // 4, -(-x.shape[-1] // _MAX_PANEL_COUNT)), max_width)
    return int(max(width, min(max(x.chunks[-1]), 8), 1))
