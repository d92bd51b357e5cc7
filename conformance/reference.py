"""The operators as textbook loops, which share no code with anyops or with LAPACK.

Their arguments are double-precision arrays. They are optimized for readability, not for speed.
"""

from typing import Any

import numpy as np

from .matrices import HostArray, conjugate_transpose


def get_diagonal(x: HostArray) -> HostArray:
    return np.diagonal(x, axis1=-2, axis2=-1)


def extract_triangle(a: HostArray, *, upper: bool, unit_diagonal: bool = False) -> HostArray:
    """Return one triangle of `a`, with ones on the diagonal if `unit_diagonal` is set."""
    masked = np.triu(a) if upper else np.tril(a)
    return (
        np.where(np.eye(a.shape[-2], a.shape[-1], dtype=bool), 1, masked)
        if unit_diagonal
        else masked
    )


def mirror_triangle(x: HostArray, *, upper: bool) -> HostArray:
    """Return the Hermitian matrix that has the given triangle of `x`."""
    strict = np.triu(x, 1) if upper else np.tril(x, -1)
    return np.asarray(extract_triangle(x, upper=upper) + conjugate_transpose(strict))


def multiply_cholesky_factors(factor: HostArray, *, upper: bool = False) -> HostArray:
    """Return the matrix whose Cholesky factor is `factor`."""
    masked = extract_triangle(factor, upper=upper)
    return np.asarray(
        conjugate_transpose(masked) @ masked if upper else masked @ conjugate_transpose(masked)
    )


def cholesky(x: HostArray, *, upper: bool = False, rtol: float = 0.0) -> HostArray:
    trailing_block, lower = mirror_triangle(x, upper=upper), np.zeros_like(x)
    for j in range(x.shape[-1]):
        pivot = trailing_block[..., j, j].real
        pivot = np.where(pivot > rtol * x[..., j, j].real, pivot, np.nan)
        lower[..., j:, j] = trailing_block[..., j:, j] / np.sqrt(pivot)[..., None]
        column = lower[..., j:, j, None]
        trailing_block[..., j:, j:] -= column * conjugate_transpose(column)
    return conjugate_transpose(lower) if upper else lower


def cholesky_jitter(
    x: HostArray, *, upper: bool = False, rtol: float = 0.0
) -> tuple[HostArray, HostArray]:
    factor, jitter = np.full_like(x, np.nan), np.full(x.shape[:-2], np.nan)
    for fraction in (0.0, 1e-10, 1e-9, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4):
        if not np.isnan(jitter).any():
            break
        candidate = cholesky(x * (1 + fraction * np.eye(x.shape[-1])), upper=upper, rtol=rtol)
        is_repaired = np.isnan(jitter) & np.isfinite(candidate).all(axis=(-2, -1))
        factor[is_repaired], jitter[is_repaired] = candidate[is_repaired], fraction
    return factor, jitter


def _swap_rows(x: HostArray, row: int, other_rows: HostArray) -> None:
    other_rows = other_rows[..., None, None]
    saved_row = x[..., row, None, :].copy()
    x[..., row, None, :] = np.take_along_axis(x, other_rows, axis=-2)
    np.put_along_axis(x, other_rows, saved_row, axis=-2)


def lu_factor(x: HostArray) -> tuple[HostArray, HostArray]:
    lu, pivots = x.copy(), np.zeros((*x.shape[:-2], min(x.shape[-2:])), np.int32)
    for j in range(pivots.shape[-1]):
        pivots[..., j] = j + 1 + np.argmax(np.abs(lu[..., j:, j]), axis=-1)
        _swap_rows(lu, j, pivots[..., j] - 1)
        pivot = lu[..., j, j, None]
        lu[..., j + 1 :, j] /= np.where(pivot == 0, 1, pivot)
        lu[..., j + 1 :, j + 1 :] -= lu[..., j + 1 :, j, None] * lu[..., j, None, j + 1 :]
    return lu, pivots


def lu_unpack(
    lu: HostArray, pivots: HostArray, *, unpack_ludata: bool = True, unpack_pivots: bool = True
) -> tuple[Any, Any, Any]:
    m, k = lu.shape[-2], pivots.shape[-1]
    permutation = np.broadcast_to(np.eye(m, dtype=lu.dtype), (*lu.shape[:-2], m, m)).copy()
    for j in reversed(range(k)):
        _swap_rows(permutation, j, pivots[..., j] - 1)
    return (
        permutation if unpack_pivots else None,
        extract_triangle(lu[..., :k], upper=False, unit_diagonal=True) if unpack_ludata else None,
        extract_triangle(lu[..., :k, :], upper=True) if unpack_ludata else None,
    )


def multiply_lu_factors(lu: HostArray, pivots: HostArray) -> HostArray:
    permutation, lower, upper = lu_unpack(lu, pivots)
    return np.asarray(permutation @ lower @ upper)


def lu_unpack_grad(l_grad: HostArray, u_grad: HostArray) -> HostArray:
    *_, m, k = l_grad.shape
    batch = np.broadcast_shapes(l_grad.shape[:-2], u_grad.shape[:-2])
    packed = np.zeros((*batch, m, u_grad.shape[-1]), np.result_type(l_grad, u_grad))
    packed[..., :k] += np.tril(l_grad, -1)
    packed[..., :k, :] += np.triu(u_grad)
    return packed


def solve(a: HostArray, b: HostArray) -> HostArray:
    """Solve by Gaussian elimination on the augmented matrix and back substitution."""
    n, batch = a.shape[-1], np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    stacks = [np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b)]
    reduced, _ = lu_factor(np.concatenate(stacks, axis=-1))
    x = reduced[..., n:]
    for j in reversed(range(n)):
        x[..., j, :] /= reduced[..., j, j, None]
        x[..., :j, :] -= reduced[..., :j, j, None] * x[..., j, None, :]
    return x


def slogdet(a: HostArray) -> tuple[HostArray, HostArray]:
    lu, pivots = lu_factor(a)
    is_swapped = pivots != np.arange(1, a.shape[-1] + 1)
    factors = np.where(is_swapped, -get_diagonal(lu), get_diagonal(lu))
    return np.prod(np.sign(factors), axis=-1), np.sum(np.log(np.abs(factors)), axis=-1)


def fusion_squared_mat_sub(
    x: HostArray, y: HostArray, *, scalar: float = 1.0, return_intermediates: bool = False
) -> Any:
    squared_xy = (x @ y) ** 2
    out = (squared_xy - x**2 @ y**2) * scalar
    return (out, x**2, y**2, squared_xy) if return_intermediates else out


def list_triangle_indices(row: int, col: int, offset: int, *, upper: bool) -> HostArray:
    pairs = [
        (i, j)
        for i in range(row)
        for j in (range(max(i + offset, 0), col) if upper else range(min(i + offset + 1, col)))
    ]
    return np.array(pairs, dtype=np.int64).reshape(-1, 2).T
