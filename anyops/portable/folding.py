"""Turning batch axes into columns, so that a shared matrix meets all its partners at once."""

import math
from collections.abc import Callable
from typing import Any

from anyops.core.aliases import Array
from anyops.core.shapes import Shape, broadcast, shape_of


def broadcast_batches(xp: Any, u: Array, v: Array) -> tuple[Array, Array]:
    batch = broadcast({"u": shape_of(u)[:-2], "v": shape_of(v)[:-2]})
    return _with_batch(xp, u, batch), _with_batch(xp, v, batch)


def fold(xp: Any, batch: Shape, b: Array) -> tuple[Array, Callable[[Array], Array]]:
    """`b` as a stack of shape `batch`, and the function that gives a result `b`'s layout."""
    whole: Any = broadcast({"a": batch, "b": shape_of(b)[:-2]})
    if None in whole:
        return b, lambda x: x
    b = _with_batch(xp, b, whole)
    if whole == batch:
        return b, lambda x: x
    rank = len(whole)
    padded = (1,) * (rank - len(batch)) + batch
    kept = [axis for axis in range(rank) if padded[axis] == whole[axis]]
    folded = [axis for axis in range(rank) if axis not in kept]
    order = (*kept, rank, *folded, rank + 1)
    permuted = xp.permute_dims(b, order)
    layout = tuple(permuted.shape)
    rows, cols = b.shape[-2], math.prod(layout[len(kept) + 1 :])

    def unfold(x: Array) -> Array:
        return xp.permute_dims(xp.reshape(x, layout), tuple(map(order.index, range(rank + 2))))

    return xp.reshape(permuted, (*batch, rows, cols)), unfold


def _with_batch(xp: Any, x: Array, batch: Shape) -> Array:
    if shape_of(x)[:-2] == batch or None in batch:
        return x
    return xp.broadcast_to(x, (*batch, *x.shape[-2:]))
