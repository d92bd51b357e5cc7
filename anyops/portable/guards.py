"""Wrappers that give a framework's native kernels the behavior of the portable ones.

The gradient guards are for a framework that differentiates the kernels themselves. It multiplies
a failed item's zero cotangent by NaN, and the product reaches every operand that the item shares.
"""

from collections.abc import Callable

from anyops.core.aliases import Array
from anyops.core.dtypes import get_float_limits
from anyops.core.region import Region
from anyops.portable.kernels import compute_magnitude
from anyops.portable.matrices import identity_like, like, per_matrix
from anyops.portable.steps import Steps

type _Factorization = Callable[[Array], tuple[Array, Array]]
type _Substitution = Callable[[Array, Array], Array]


def _compute_scales(backend: Steps, magnitudes: Array, x: Array) -> Array | None:
    """Return powers of two that move extreme `magnitudes` into range; `None` if all are 1.

    There is one for each column, in the dtype of `x`.
    """
    xp, limits = backend.xp, get_float_limits(backend.dtype_name(x.dtype))
    is_huge = xp.any(magnitudes > limits.max_pivot, axis=-2, keepdims=True)
    is_small = (magnitudes > 0) & (magnitudes < limits.min_pivot / limits.eps)
    is_small = xp.any(is_small, axis=-2, keepdims=True)
    if backend.try_evaluate_any(is_huge | is_small) is False:
        return None
    has_headroom = xp.all(magnitudes < 1, axis=-2, keepdims=True)
    ones = xp.ones_like(is_huge, dtype=magnitudes.dtype)
    scales = xp.where(is_small & has_headroom, 4 / limits.eps, ones)
    return like(backend, xp.where(is_huge, 1 / 16, scales), x)


def factor_in_range(backend: Steps, factor: _Factorization, x: Array) -> tuple[Array, Array]:
    """Return `factor(x)`, for a kernel that multiplies by the reciprocals of the pivots."""
    xp, magnitudes = backend.xp, compute_magnitude(backend, backend.stop_gradient(x))
    scales = _compute_scales(backend, xp.max(magnitudes, axis=-2, keepdims=True), x)
    if scales is None:
        return factor(x)
    lu, pivots = factor(x * scales)  # The scale of a column changes only that column of `U`.
    return xp.where(backend.make_region_mask(x, Region.BELOW), lu, lu * (1 / scales)), pivots


def cholesky_in_range(backend: Steps, factor: Callable[[Array], Array], x: Array) -> Array:
    """Return `factor(x)`, for a kernel that inverts the pivots before it takes their roots."""
    magnitudes = compute_magnitude(backend, backend.stop_gradient(backend.diagonal(x)))
    scales = _compute_scales(backend, magnitudes[..., None], x)
    return factor(x) if scales is None else factor(x * (scales * scales)) * (1 / scales)


def substitute_in_range(backend: Steps, substitute: _Substitution, a: Array, b: Array) -> Array:
    """Return `substitute(a, b)`, for a kernel that inverts the diagonal entries."""
    magnitudes = compute_magnitude(backend, backend.stop_gradient(backend.diagonal(a)))
    scales = _compute_scales(backend, magnitudes[..., None], a)
    return substitute(a, b) if scales is None else substitute(a * scales, b * scales)


def factor_with_finite_gradient(
    backend: Steps, factor: _Factorization, x: Array
) -> tuple[Array, Array]:
    """Return `factor(x)`, differentiated as the pullback of `lu_factor` is."""
    xp, constant = backend.xp, backend.stop_gradient(x)
    lu, pivots = factor(x)
    is_zero_pivot = backend.make_region_mask(x, Region.DIAGONAL) & (lu == 0)
    if backend.try_evaluate_any(is_zero_pivot | ~xp.isfinite(lu)) is False:
        return lu, pivots
    is_invalid = per_matrix(~xp.all(xp.isfinite(lu), axis=(-2, -1)))
    # Adding a constant to a zero pivot changes neither the other factors nor the pivot indices.
    largest = per_matrix(xp.max(compute_magnitude(backend, constant), axis=(-2, -1)))
    shifts = like(backend, xp.where(is_zero_pivot, xp.where(largest > 0, largest, 1), 0), x)
    shifted = x + backend.swap_rows(shifts, pivots, reverse=True)
    regular = factor(xp.where(is_invalid, identity_like(backend, x), shifted))[0]
    regular = xp.where(is_zero_pivot, regular - backend.stop_gradient(regular), regular)
    return xp.where(is_invalid, backend.stop_gradient(lu), regular), pivots


def substitute_with_finite_gradient(
    backend: Steps, substitute: _Substitution, a: Array, b: Array, unit_diagonal: bool
) -> Array:
    """Return `substitute(a, b)`, with a zero gradient through the entries that are not finite."""
    xp, x = backend.xp, substitute(a, b)
    is_invalid = ~xp.isfinite(x)
    if backend.try_evaluate_any(is_invalid) is False:
        return x
    # A finite entry of `x` depends on finite entries and nonzero pivots alone.
    is_diagonal = backend.make_region_mask(a, Region.DIAGONAL)
    is_replaced = ~xp.isfinite(a) | (is_diagonal & (a == 0))
    regular = substitute(
        xp.where(is_replaced, identity_like(backend, a), a), xp.where(is_invalid, 0, b)
    )
    if not unit_diagonal:  # An infinite pivot gives a finite zero.
        is_invalid = is_invalid | ~xp.isfinite(backend.diagonal(a))[..., None]
    return xp.where(is_invalid, backend.stop_gradient(x), regular)
