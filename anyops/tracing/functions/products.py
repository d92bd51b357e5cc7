"""Matrix and tensor products."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from anyops.tracing.capture import memoize
from anyops.tracing.functions.conversion import promote_operands, to_tracer
from anyops.tracing.functions.manipulation import diagonal, moveaxis, normalize_axes, stack
from anyops.tracing.loops import map_leading_axes
from anyops.tracing.scope import TracingError
from anyops.tracing.tracer import Tracer, record

__all__ = [
    "cross",
    "dot",
    "einsum",
    "inner",
    "kron",
    "matmul",
    "matvec",
    "outer",
    "tensordot",
    "trace",
    "vdot",
    "vecdot",
    "vecmat",
]


def _multiply_matrices(x: Tracer, y: Tracer) -> list[Tracer]:
    if x.dtype.kind in "fc" and x.size and y.size:
        return [record("matmul", [x, y], (x.shape[0], y.shape[1]), x.dtype)]
    return [(x[:, :, None] * y).sum(1, x.dtype)]


@memoize(2)
def matmul(x: Tracer, y: Tracer, /) -> Any:
    x, y = promote_operands(x, y)
    if not (x.ndim and y.ndim) or x.shape[-1] != y.shape[max(y.ndim - 2, 0)]:
        raise ValueError(f"matmul: the inner sizes must match, got shapes {x.shape} and {y.shape}")
    if y.ndim == 1:
        if x.ndim == 1:
            return (x * y).sum(0, x.dtype)
        return matmul(x, y[:, None])[..., 0]
    if x.ndim == 1:
        return matmul(y.mT, x)
    return map_leading_axes(_multiply_matrices, [x, y], [2, 2])[0]


@memoize(2)
def vecdot(x: Tracer, y: Tracer, /, *, axis: int = -1) -> Any:
    x, y = (moveaxis(own, axis, -1) for own in promote_operands(x, y))
    if x.shape[-1] != y.shape[-1]:
        raise ValueError(f"vecdot: the sizes must match, got {x.shape[-1]} and {y.shape[-1]}")
    return ((x.conj() if x.dtype.kind == "c" else x) * y).sum(-1, x.dtype)


@memoize(2)
def tensordot(x: Tracer, y: Tracer, /, axes: int | Sequence[Any] = 2) -> Any:
    if isinstance(axes, int):
        axes = tuple(range(-axes, 0)), tuple(range(axes))
    left, right = normalize_axes(axes[0], x.ndim), normalize_axes(axes[1], y.ndim)
    x = moveaxis(x, left, tuple(range(-len(left), 0)))
    y = moveaxis(y, right, tuple(range(len(right))))
    rows, inner, cols = x.shape[: x.ndim - len(left)], y.shape[: len(right)], y.shape[len(right) :]
    if x.shape != rows + inner:
        raise ValueError(f"tensordot: the sizes must match, got {x.shape[len(rows) :]} and {inner}")
    left_matrix = x.reshape(math.prod(rows), math.prod(inner))
    return (left_matrix @ y.reshape(math.prod(inner), math.prod(cols))).reshape(rows + cols)


@memoize(2)
def dot(x: Tracer, y: Tracer, /) -> Any:
    if not (x.ndim and y.ndim):
        return x * y
    return x @ y if y.ndim <= 2 else tensordot(x, y, (-1, -2))


@memoize(2)
def inner(x: Tracer, y: Tracer, /) -> Any:
    return tensordot(x, y, (-1, -1)) if x.ndim and y.ndim else x * y


@memoize(2)
def outer(x: Tracer, y: Tracer, /) -> Any:
    return x.reshape(-1, 1) * y.reshape(-1)


@memoize(2)
def vdot(x: Tracer, y: Tracer, /) -> Any:
    return vecdot(x.reshape(-1), y.reshape(-1))


@memoize(2)
def matvec(x: Tracer, y: Tracer, /) -> Any:
    return (x @ y[..., None])[..., 0]


@memoize(2)
def vecmat(x: Tracer, y: Tracer, /) -> Any:
    return matvec(y.mT, x.conj())


@memoize(2)
def kron(x: Tracer, y: Tracer, /) -> Any:
    ndim = max(x.ndim, y.ndim)
    x, y = x[(None,) * (ndim - x.ndim)], y[(None,) * (ndim - y.ndim)]
    product = x[(slice(None), None) * ndim] * y[(None, slice(None)) * ndim]
    return product.reshape(np.multiply(x.shape, y.shape).tolist())


@memoize(2)
def cross(x: Tracer, y: Tracer, /, *, axis: int = -1) -> Any:
    x, y = moveaxis(x, axis, 0), moveaxis(y, axis, 0)
    if len(x) != 3 or len(y) != 3:
        raise ValueError(f"cross: the axis must have size 3, got {len(x)} and {len(y)}")
    return stack([x[i] * y[j] - x[j] * y[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


def trace(
    x: Tracer, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: object = None
) -> Any:
    return diagonal(x, offset, axis1, axis2).sum(-1, dtype)


@memoize(None)
def _contract(*arrays: Tracer, subscripts: str) -> Any:
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if "." in subscripts:
        raise TracingError("einsum does not support an ellipsis. Name each axis of the item")
    if list(map(len, terms)) != [x.ndim for x in arrays]:
        raise ValueError(f"einsum: {subscripts!r} does not match {[x.shape for x in arrays]}")
    counts = Counter("".join(terms))
    output = output if arrow else "".join(sorted(x for x in counts if counts[x] == 1))
    letters = [*output, *(x for x in counts if x not in output)]

    def align_axes(x: Tracer, term: str) -> Tracer:
        while repeated := [letter for letter in term if term.count(letter) > 1]:
            first, last = term.index(repeated[0]), term.rindex(repeated[0])
            x = diagonal(x, 0, first, last)
            term = term[:first] + term[first + 1 : last] + term[last + 1 :] + repeated[0]
        x = x.transpose([term.index(letter) for letter in letters if letter in term])
        return x[tuple(slice(None) if letter in term else None for letter in letters)]

    product = reduce(Tracer.__mul__, map(align_axes, promote_operands(*arrays), terms))
    return product.sum(tuple(range(len(output), len(letters))), product.dtype)


def einsum(subscripts: str, /, *arrays: object, optimize: object = False) -> Any:
    return _contract(*map(to_tracer, arrays), subscripts=subscripts)
