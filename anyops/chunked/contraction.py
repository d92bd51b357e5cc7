"""Products whose inner axis is chunked: one for each chunk, and then their sum."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from anyops.chunked import blockwise, chunking
from anyops.chunked.chunking import Labelled, labelled
from anyops.core.aliases import Array
from anyops.core.axes import Label, labels
from anyops.core.shapes import Shape
from anyops.portable import matrices
from anyops.portable.backend import Backend


def matmul(x: Array, y: Array) -> Array:
    return _sum_over_chunks("matmul", _partial_product, [labelled(x, "mp"), labelled(y, "pn")], [])


def pairwise_matmul(x: Array, y: Array) -> Array:
    """The pairs within each chunk of the inner axis, and then the pairs of the chunks' sums."""
    operands = [labelled(x, "mp"), labelled(y, "pn")]
    within = _sum_over_chunks("pairwise_matmul", _partial_pairs, operands, [])
    sums = _map_chunks("matmul", _partial_product, operands, [])
    if sums.shape[-3] == 1:
        return within
    return within + (sums[..., 1:, :, :] * sums[..., :-1, :, :].cumsum(axis=-3)).sum(axis=-3)


def sum_outer(u: Array, v: Array, batch: Shape) -> Array:
    rank, sizes = max(u.ndim, v.ndim) - 2, dict(zip(labels("", len(batch)), batch, strict=True))
    summed = [label for label in labels("", rank) if sizes.get(label, 1) == 1]
    operands = [labelled(u, "mp"), labelled(v, "np")]
    return _sum_over_chunks("sum_outer", partial(_partial_outer, summed), operands, summed)


def _map_chunks(
    name: str, function: Callable[..., Array], operands: list[Labelled], summed: Sequence[Label]
) -> Array:
    """Stack what `function` gives for each chunk of `summed`, and of the inner axis `p`."""
    chunks, dtype = chunking.common_chunks(operands), operands[0][0].dtype
    operands = chunking.align(operands, chunks)
    result = labels("pmn", max(x.ndim for x, _ in operands) + 1)
    chunks |= {label: (1,) * len(chunks[label]) for label in (*summed, "p")}
    return blockwise.apply(name, function, operands, result, chunks, dtype)


def _sum_over_chunks(
    name: str, function: Callable[..., Array], operands: list[Labelled], summed: Sequence[Label]
) -> Array:
    terms = _map_chunks(name, function, operands, summed)
    positions = map(labels("pmn", terms.ndim).index, (*summed, "p"))
    axes = tuple(axis for axis in positions if terms.numblocks[axis] > 1)
    if axes:
        terms = terms.sum(axis=axes, dtype=terms.dtype, keepdims=True, split_every=4)
    return terms[..., 0, :, :]


def _partial_product(backend: Backend, x: Array, y: Array) -> Array:
    return matrices.multiply(backend, x, y)[..., None, :, :]


def _partial_pairs(backend: Backend, x: Array, y: Array) -> Array:
    if matrices.is_empty(x, y):
        return _partial_product(backend, x, y)
    return backend.pairwise_matmul(x, y)[..., None, :, :]


def _partial_outer(summed: Sequence[Label], backend: Backend, u: Array, v: Array) -> Array:
    whole = np.broadcast_shapes(u.shape[:-2], v.shape[:-2])
    batch = tuple(1 if axis - len(whole) in summed else size for axis, size in enumerate(whole))
    return backend.sum_outer(u, v, batch)[..., None, :, :]
