"""Unpacking LAPACK's LU factors, and packing their gradients."""

from collections.abc import Sequence
from typing import NamedTuple

from anyops.calls.declaration import Operator, public
from anyops.core.aliases import Array, ArrayT, Operand
from anyops.core.region import Region
from anyops.core.shapes import Shape, differ, require_pivots, require_rank, smaller
from anyops.core.task import Arrays, KernelResult
from anyops.ops.steps import compute_needed, get_leading_block, screen_pivots, sum_to
from anyops.portable.backend import Backend
from anyops.portable.matrices import (
    fill_failed,
    identity_like,
    is_empty,
    like,
    triangle,
)


class UnpackedLU[T](NamedTuple):
    """A part that is switched off is `None`."""

    P: T
    L: T
    U: T


def split(backend: Backend, packed: Array, *, unit: bool) -> tuple[Array, Array]:
    """The part below the diagonal, with ones on it if `unit`, and the part on and above it."""
    (m, n), k = packed.shape[-2:], min(packed.shape[-2:])
    tall, wide = get_leading_block(packed, m, k), get_leading_block(packed, k, n)
    diagonal = identity_like(backend, tall) if unit else 0
    lower = backend.xp.where(backend.make_region_mask(tall, Region.BELOW), tall, diagonal)
    return lower, triangle(backend, wide, upper=True)


def pack(backend: Backend, lower: Array, upper: Array) -> Array:
    """`lower` below the diagonal, and `upper` on and above it."""
    xp, k = backend.xp, lower.shape[-1]
    if is_empty(lower, upper):
        return xp.sum(lower[..., :, :, None] * upper[..., None, :, :], axis=-2)
    top = get_leading_block(lower, k, k)
    square = xp.where(
        backend.make_region_mask(top, Region.BELOW), top, get_leading_block(upper, k, k)
    )
    if lower.shape[-2] == upper.shape[-1]:
        return square
    spread = xp.zeros_like(
        get_leading_block(square, 1, 1)
    )  # Gives the other part the whole batch too.
    if lower.shape[-2] > k:
        return xp.concat([square, lower[..., k:, :] + spread], axis=-2)
    return xp.concat([square, upper[..., k:] + spread], axis=-1)


def _rule(lu: Shape, pivots: Shape, *, unpack_ludata: bool, unpack_pivots: bool) -> str:
    require_rank("lu", lu, 2)
    require_pivots(lu, pivots)
    return f"mn,k->{'mm' if unpack_pivots else '-'},{'mk,kn' if unpack_ludata else '-,-'}"


def _unpack(
    backend: Backend, lu: Array, pivots: Array, *, unpack_ludata: bool, unpack_pivots: bool
) -> KernelResult:
    parts = split(backend, lu, unit=True) if unpack_ludata else ()
    if not unpack_pivots:
        return KernelResult(parts)
    xp = backend.xp
    pivots, invalid = screen_pivots(backend, lu, pivots)
    rows = backend.positions(lu, -2)
    if is_empty(pivots):
        order = rows + xp.sum(pivots, axis=-1, keepdims=True, dtype=rows.dtype)
    else:
        order = backend.row_order(rows, pivots, inverse=False)
    permutation = like(backend, rows[:, None] == order[..., None, :], lu)
    failed = xp.any(invalid, axis=-1)
    parts = tuple(fill_failed(backend, part, failed) for part in (permutation, *parts))
    return KernelResult(parts, invalid_pivots=invalid)


def _pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
    *,
    unpack_ludata: bool,
    unpack_pivots: bool,
) -> Arrays:
    if not unpack_ludata:
        return backend.xp.zeros_like(arrays[0]), None
    return lu_unpack_grad(cotangents[-2], cotangents[-1]), None


_LU_UNPACK = Operator(
    "lu_unpack",
    ("lu", "pivots"),
    "mn,k->mm,mk,kn",
    _rule,
    _unpack,
    _pullback,
    pivots_index=1,
    domain="numeric",
    constants=(0,),
    named_results=UnpackedLU,
    routine="laswp",
)


@public(_LU_UNPACK)
def lu_unpack(
    lu: Operand[ArrayT],
    pivots: Operand[ArrayT],
    /,
    *,
    unpack_ludata: bool = True,
    unpack_pivots: bool = True,
) -> UnpackedLU[ArrayT]:
    """`P`, `L` and `U` with `A = P L U`, from the packed result of `lu_factor`.

    Examples:
        >>> import anyops
        >>> anyops.lu_unpack([[4, 4], [0.25, 1]], [2, 2]).P
        array([[0., 1.],
               [1., 0.]])

    Args:
        lu: Shape `(*, m, n)`. Integers stay integers.
        pivots: LAPACK's 1-based row swaps, shape `(*, k)` with `k = min(m, n)`.
        unpack_ludata: Return `L` and `U`.
        unpack_pivots: Return `P`. Without it the pivots' values are not read.

    Returns:
        `(P, L, U)` of shapes `(*, m, m)`, `(*, m, k)` and `(*, k, n)`, in `lu`'s dtype. A part
        that is switched off is `None`.

    Raises:
        ValueError: Pivot `i` (from 1) is outside `i..m`.
    """
    result: UnpackedLU[ArrayT] = _LU_UNPACK(
        lu, pivots, unpack_ludata=unpack_ludata, unpack_pivots=unpack_pivots
    )
    return result


def _grad_rule(l_grad: Shape, u_grad: Shape) -> None:
    require_rank("l_grad", l_grad, 2)
    require_rank("u_grad", u_grad, 2)
    k = smaller(l_grad[-2], u_grad[-1])
    if differ(l_grad[-1], u_grad[-2]) or differ(l_grad[-1], k) or differ(u_grad[-2], k):
        raise ValueError(
            "l_grad and u_grad must have shapes (*, m, k) and (*, k, n) with k = min(m, n), "
            f"got {l_grad} and {u_grad}"
        )


def _grad(backend: Backend, l_grad: Array, u_grad: Array) -> KernelResult:
    return KernelResult((pack(backend, l_grad, u_grad),))


def _grad_pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
) -> Arrays:
    lower, upper = split(backend, cotangents[0], unit=False)
    return compute_needed(
        needs_gradient,
        lambda: sum_to(backend, lower, arrays[0]),
        lambda: sum_to(backend, upper, arrays[1]),
    )


_LU_UNPACK_GRAD = Operator(
    "lu_unpack_grad",
    ("l_grad", "u_grad"),
    "mk,kn->mn",
    _grad_rule,
    _grad,
    _grad_pullback,
    routine="lacpy",
)


@public(_LU_UNPACK_GRAD)
def lu_unpack_grad(l_grad: Operand[ArrayT], u_grad: Operand[ArrayT], /) -> ArrayT:
    """The gradient for `lu`: `l_grad` below the diagonal, and `u_grad` on and above it.

    Examples:
        >>> import anyops
        >>> anyops.lu_unpack_grad([[1, 1], [1, 1]], [[2, 2], [2, 2]])
        array([[2., 2.],
               [1., 2.]])

    Args:
        l_grad: Shape `(*, m, k)` with `k = min(m, n)`.
        u_grad: Shape `(*, k, n)`.

    Returns:
        Shape `(*, m, n)`.
    """
    result: ArrayT = _LU_UNPACK_GRAD(l_grad, u_grad)
    return result
