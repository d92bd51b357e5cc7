"""Jacobi methods for `eigh` and `svd` on any compliant library, without writes in place.

Each round rotates disjoint pairs of columns at once, and `n` rounds meet every pair. A pair that
has converged gets the identity, so a matrix's result does not depend on the others in its stack.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from anyops.core.aliases import Array
from anyops.core.dtypes import get_float_limits
from anyops.core.region import Region
from anyops.core.task import Arrays
from anyops.portable.householder import QRMode, divide_by_real
from anyops.portable.kernels import compute_magnitude
from anyops.portable.matrices import adjoint, conj, fill_failed, identity_like, like, real
from anyops.portable.steps import Steps

type SvdMode = Literal["values", "reduced", "complete"]

MIN_ANCHOR_RATIO = 0.999
"""A vector's first entry with this fraction of its largest modulus is made real and positive."""
_MAX_SWEEP_COUNT = 60


class _Round(NamedTuple):
    """Rotations that replace each column by `cosine * column + sine * partner`."""

    partners: Array
    cosines: Array
    sines: Array

    def rotate_columns(self, backend: Steps, x: Array) -> Array:
        return x * self.cosines + backend.xp.take(x, self.partners, axis=x.ndim - 1) * self.sines


def _plan_round(
    backend: Steps, partners: Array, diagonal: Array, couplings: Array, is_coupled: Array
) -> _Round:
    """Diagonalize the 2 x 2 blocks with `diagonal[j]` and `couplings[j]` at `[partners[j], j]`."""
    xp, columns = backend.xp, backend.positions(diagonal, -1)
    half_gaps = (diagonal - xp.take(diagonal, partners, axis=diagonal.ndim - 1)) / 2
    couplings = xp.where(is_coupled, couplings, 0)
    radii = xp.sqrt(half_gaps * half_gaps + real(backend, couplings * conj(backend, couplings)))
    is_larger = (half_gaps > 0) | ((half_gaps == 0) & (columns > partners))
    denominators = xp.where(is_coupled, half_gaps + xp.where(is_larger, radii, -radii), 1)
    tangents = divide_by_real(backend, couplings, denominators)
    cosines = 1 / xp.sqrt(1 + real(backend, tangents * conj(backend, tangents)))
    cosines = like(backend, cosines, tangents)
    return _Round(partners, cosines[..., None, :], (tangents * cosines)[..., None, :])


def _sweep_until_converged(
    backend: Steps, x: Array, rotate: Callable[[Array, Array], tuple[Array, _Round, Array]]
) -> tuple[Array, Array, Array]:
    """Apply `rotate(x, partners) -> (x, round, is_coupled)`.

    Returns:
        The last `x`, the product of the rotations, and whether each matrix has not converged.
    """
    xp, size, columns = backend.xp, x.shape[-1], backend.positions(x, -1)
    rotations = identity_like(backend, x[..., :size, :])
    for sweep in range(_MAX_SWEEP_COUNT):
        masks = []
        for offset in range(size):
            x, plan, is_coupled = rotate(x, (size + offset - columns) % size)
            rotations = plan.rotate_columns(backend, rotations)
            masks.append(is_coupled)
        is_unconverged = xp.any(xp.concat(masks, axis=-1), axis=-1)
        is_running = backend.try_evaluate_any(is_unconverged)
        # Where values cannot be seen, the sweep count is fixed, and convergence is quadratic.
        if is_running is False or (is_running is None and sweep >= 4 * (size - 1).bit_length()):
            break
    return x, rotations, is_unconverged


def _normalize_entries(backend: Steps, x: Array) -> tuple[Array, Array]:
    xp = backend.xp
    largest = xp.max(compute_magnitude(backend, x), axis=(-2, -1), keepdims=True)
    scale = 2.0 ** xp.floor(xp.log2(xp.where(largest > 0, largest, 1)))
    return divide_by_real(backend, x, scale), scale[..., 0]


def _sort_columns(backend: Steps, keys: Array, *matrices: Array) -> Arrays:
    """Sort `keys` in ascending order, and columns alike. Not every device has `argsort`."""
    xp, columns = backend.xp, backend.positions(keys, -1)
    row_keys, column_keys = keys[..., :, None], keys[..., None, :]
    precedes = (column_keys < row_keys) | ((column_keys == row_keys) & (columns < columns[:, None]))
    ranks = xp.sum(like(backend, precedes, keys), axis=-1, keepdims=True)
    permutation = ranks == like(backend, columns, keys)
    return (
        xp.sum(xp.where(permutation, row_keys, 0), axis=-2),
        *(backend.matmul(x, like(backend, permutation, x)) for x in matrices),
    )


def decompose_hermitian(backend: Steps, x: Array) -> tuple[Array, Array]:
    """The two-sided Jacobi method."""
    xp, eps = backend.xp, get_float_limits(backend.dtype_name(x.dtype)).eps
    (x, scale), columns = _normalize_entries(backend, x), backend.positions(x, -1)
    is_lower = backend.make_region_mask(x, Region.LOWER)

    def rotate(x: Array, partners: Array) -> tuple[Array, _Round, Array]:
        is_pair = (columns[:, None] == partners) & (columns != partners)
        couplings = xp.sum(xp.where(is_pair, x, 0), axis=-2)
        diagonal = real(backend, backend.diagonal(x))
        sums = xp.abs(diagonal) + xp.abs(xp.take(diagonal, partners, axis=diagonal.ndim - 1))
        is_coupled = xp.abs(couplings) > eps * (sums / 4 + eps)
        plan = _plan_round(backend, partners, diagonal, couplings, is_coupled)
        x = plan.rotate_columns(backend, adjoint(backend, plan.rotate_columns(backend, x)))
        x = xp.where(is_lower, x, adjoint(backend, x))  # Both columns of a pair must agree.
        return xp.where(is_pair & is_coupled[..., None, :], 0, x), plan, is_coupled

    x, vectors, failed = _sweep_until_converged(backend, x, rotate)
    values, vectors = _sort_columns(backend, real(backend, backend.diagonal(x)), vectors)
    return fill_failed(backend, values * scale, failed, 1), fill_failed(backend, vectors, failed)


def decompose_singular(
    backend: Steps, factor_qr: Callable[[Array, QRMode], Arrays], x: Array, mode: SvdMode
) -> Arrays:
    """The one-sided Jacobi method. A QR factorization completes `U` where the rank is low."""
    xp, eps = backend.xp, get_float_limits(backend.dtype_name(x.dtype)).eps
    (x, scale), columns = _normalize_entries(backend, x), backend.positions(x, -1)
    tolerance = eps * (1 + x.shape[-2] ** 0.5)

    def sum_squares(x: Array) -> Array:
        return xp.sum(real(backend, x * conj(backend, x)), axis=-2)

    def rotate(x: Array, partners: Array) -> tuple[Array, _Round, Array]:
        couplings = xp.sum(conj(backend, xp.take(x, partners, axis=x.ndim - 1)) * x, axis=-2)
        mirrored = conj(backend, xp.take(couplings, partners, axis=couplings.ndim - 1))
        couplings = xp.where(columns < partners, couplings, mirrored)
        squares = sum_squares(x)
        norms = xp.sqrt(squares)
        others = xp.take(norms, partners, axis=norms.ndim - 1)
        is_pair = (columns != partners) & (xp.minimum(norms, others) > eps / 8)
        is_coupled = is_pair & (xp.abs(couplings) > tolerance * (norms * others))
        plan = _plan_round(backend, partners, squares, couplings, is_coupled)
        return plan.rotate_columns(backend, x), plan, is_coupled

    x, v, failed = _sweep_until_converged(backend, x, rotate)
    negated, x, v = _sort_columns(backend, -xp.sqrt(sum_squares(x)), x, v)
    values = fill_failed(backend, xp.abs(negated) * scale, failed, 1)
    if mode == "values":
        return (values,)
    u, r = factor_qr(x, mode)
    diagonal = backend.diagonal(r[..., : x.shape[-1], :])[..., None, :]
    v = xp.where(real(backend, diagonal) < 0, -v, v)
    return (
        fill_failed(backend, u, failed),
        values,
        fill_failed(backend, adjoint(backend, v), failed),
    )
