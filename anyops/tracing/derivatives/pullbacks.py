"""The pullback of each primitive, for one operand at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from anyops.tracing import namespace as xp
from anyops.tracing.backend import TracingBackend
from anyops.tracing.derivatives.partials import PARTIALS, scale_by_partial
from anyops.tracing.functions.indexing import match_indices
from anyops.tracing.program import Node
from anyops.tracing.tracer import Tracer, record

BACKEND = TracingBackend(xp)


class Primal(NamedTuple):
    """A node with the values of its operands and results."""

    node: Node
    operands: Sequence[Tracer]
    results: Sequence[Tracer]


def conjugate(x: Any) -> Any:
    return x.conj() if isinstance(x, Tracer) and x.dtype.kind == "c" else x


def _pull_elementwise(primal: Primal, index: int, g: Tracer) -> Any:
    name, (z,), x = primal.node.attributes["function"], primal.results, primal.operands[0]
    match name:
        case "real":
            return g.astype(x.dtype)
        case "imag":
            return g.astype(x.dtype) * 1j
        case "conj":
            return g.conj()
        case "abs":
            return g * xp.sign(x)
        case "sign" if x.dtype.kind == "c":
            return 1j * z * ((z.conj() * g).imag / xp.where(x == 0, 1, abs(x)))
        case "sign":
            return None
    return scale_by_partial(g, conjugate(PARTIALS[name][index](z, *primal.operands)))


def _pull_astype(primal: Primal, index: int, g: Tracer) -> Any:
    (x,) = primal.operands
    return (g if x.dtype.kind == "c" else g.real).astype(x.dtype)


def _pull_where(primal: Primal, index: int, g: Tracer) -> Any:
    return xp.where(primal.operands[0], *((g, 0) if index == 1 else (0, g)))


def _pull_broadcast(primal: Primal, index: int, g: Tracer) -> Any:
    (x,) = primal.operands
    padded = (1,) * (g.ndim - x.ndim) + x.shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != g.shape[axis])
    return g.sum(axes).reshape(x.shape)


def _pull_index(primal: Primal, index: int, g: Tracer) -> Any:
    zeros, key = xp.zeros_like(primal.operands[0]), primal.node.attributes["key"]
    return record("update", [zeros, g], zeros.shape, zeros.dtype, key=key) if g.size else None


def _pull_update(primal: Primal, index: int, g: Tracer) -> Any:
    values, key = primal.operands[1], primal.node.attributes["key"]
    if index:
        return record("index", [g], values.shape, g.dtype, key=key)
    return record("update", [g, xp.zeros_like(values)], g.shape, g.dtype, key=key)


def _pull_permute(primal: Primal, index: int, g: Tracer) -> Any:
    return g.transpose(tuple(map(primal.node.attributes["axes"].index, range(g.ndim))))


def _pull_diagonal(primal: Primal, index: int, g: Tracer) -> Any:
    rows, cols = primal.operands[0].shape[-2:]
    return xp.where(xp.eye(rows, cols, dtype=bool), g[..., None] if rows <= cols else g, 0)


def _pull_concat(primal: Primal, index: int, g: Tracer) -> Any:
    axis = primal.node.attributes["axis"]
    start = sum(x.shape[axis] for x in primal.operands[:index])
    return g[(*[slice(None)] * axis, slice(start, start + primal.operands[index].shape[axis]))]


def _pull_reduce(primal: Primal, index: int, g: Tracer) -> Any:
    (x,), (z,), (name, axes) = primal.operands, primal.results, primal.node.attributes.values()
    g, z = xp.expand_dims(g, axes), xp.expand_dims(z, axes)
    if name == "sum":
        return xp.broadcast_to(g, x.shape)
    if name == "prod":  # The product of the other entries, also where some are zero.
        is_zero = x == 0
        nonzero, zero_count = xp.where(is_zero, 1, x), is_zero.sum(axes, keepdims=True)
        zeros = xp.where(is_zero, x, 0)
        other_zero = zeros.sum(axes, keepdims=True) - zeros  # Keeps second derivatives right.
        factor = xp.where(zero_count - is_zero == 1, other_zero, zero_count == is_zero)
        return g * conjugate(nonzero.prod(axes, keepdims=True) / nonzero * factor)
    is_extremum = ((x == z) | (x != x)).astype(x.dtype)
    return g * (is_extremum / is_extremum.sum(axes, keepdims=True))


def _pull_take(primal: Primal, index: int, g: Tracer) -> Any:
    x, *indices = primal.operands
    sizes, trailing = x.shape[: len(indices)], x.shape[len(indices) :]
    matches = match_indices(sizes, indices)[(..., *[None] * len(trailing))]
    terms = g.reshape((math.prod(indices[0].shape), *trailing))
    return xp.where(matches, terms, 0).sum(len(sizes))


def _pull_swap_rows(primal: Primal, index: int, g: Tracer) -> Any:
    return BACKEND.swap_rows(g, primal.operands[1], reverse=not primal.node.attributes["reverse"])


def _pull_matmul(primal: Primal, index: int, g: Tracer) -> Any:
    x, y = primal.operands
    return conjugate(x.mT) @ g if index else g @ conjugate(y.mT)


def _pull_pairwise_matmul(primal: Primal, index: int, g: Tracer) -> Any:
    x, y = primal.operands
    others = conjugate((x @ y)[:, None, :] - x[:, :, None] * y) * g[:, None, :]
    return (others * conjugate(x)[:, :, None]).sum(0) if index else (others * conjugate(y)).sum(2)


def _pull_solve_triangular(primal: Primal, index: int, g: Tracer) -> Any:
    options = primal.node.attributes
    to_rhs = BACKEND.solve_triangular(primal.operands[0], g, adjoint=True, **options)
    if index:
        return to_rhs
    to_matrix, offset = -to_rhs @ conjugate(primal.results[0].mT), int(options["unit_diagonal"])
    return xp.triu(to_matrix, offset) if options["upper"] else xp.tril(to_matrix, -offset)


PULLBACKS: dict[str, Callable[[Primal, int, Tracer], Tracer | None]] = {
    "astype": _pull_astype,
    "broadcast": _pull_broadcast,
    "concat": _pull_concat,
    "diagonal": _pull_diagonal,
    "elementwise": _pull_elementwise,
    "index": _pull_index,
    "matmul": _pull_matmul,
    "pairwise_matmul": _pull_pairwise_matmul,
    "permute": _pull_permute,
    "reduce": _pull_reduce,
    "reshape": lambda primal, index, g: g.reshape(primal.operands[0].shape),
    "solve_triangular": _pull_solve_triangular,
    "swap_rows": _pull_swap_rows,
    "take": _pull_take,
    "take_rows": _pull_take,
    "update": _pull_update,
    "where": _pull_where,
}
