"""The rule by which LU factors are singular, and the retry with equilibrated rows."""

import math
from collections.abc import Callable
from functools import partial

from anyops.core.aliases import Array
from anyops.core.dtypes import get_float_limits
from anyops.core.task import Arrays
from anyops.core.tolerances import get_lu_rtol
from anyops.portable.backend import Backend
from anyops.portable.kernels import compute_magnitude
from anyops.portable.matrices import is_complex, is_empty, like, per_matrix, real, triangle

_MAX_UNSCREENED_SIZE = 6
"""Up to this size, the rule itself is cheaper than the screen for real matrices."""
_RETRY_MARGIN = 7
"""The retry adds this many default tolerances to `rtol`. Otherwise its different rounding would
give a singular matrix a second chance to pass."""
_GROWTH_HEADROOM = 1024


def compute_lu(backend: Backend, x: Array) -> tuple[Array, Array]:
    """Return `backend.lu_factor(x)`, also for an empty `x`."""
    if not is_empty(x):
        return backend.lu_factor(x)
    row_count, column_count = x.shape[-2:]
    no_pivots = backend.xp.any(x != 0, axis=-2 if row_count > column_count else -1)
    return x * 1, backend.cast(no_pivots, "int32")


def _apply_rule(backend: Backend, lu: Array, rtol: float | Array) -> tuple[Array, Array]:
    """Return the masks of `classify_factors`, without a screen."""
    xp, diagonal = backend.xp, backend.diagonal(lu)
    lower, upper = lu * rtol, xp.matrix_transpose(lu)
    if is_complex(backend, lu):  # The modulus of a finite number can overflow.
        lower, upper = lower * 2, upper * 0.5
    terms = triangle(backend, xp.abs(lower) * xp.abs(upper), upper=False, strict=True)
    thresholds = xp.sum(terms, axis=-1)
    # Each off-diagonal entry is in one term, so NaN or infinity reaches a threshold.
    is_finite = xp.all((thresholds < math.inf) & xp.isfinite(diagonal), axis=-1)
    is_singular = is_finite & xp.any(xp.abs(diagonal) <= thresholds, axis=-1)
    return is_singular, is_singular | ~is_finite


def classify_factors(backend: Backend, lu: Array, rtol: float | None) -> tuple[Array, Array]:
    """Return the masks of the singular factors, and of those that are singular or not finite.

    Finite factors are singular if `|U[j, j]| <= rtol * sum(|L[j, p] U[p, j]| for p < j)` for
    some `j`: that pivot is rounding noise from its own elimination.
    """
    xp, rtol = backend.xp, get_lu_rtol(rtol, backend.dtype_name(lu.dtype))
    lu = backend.stop_gradient(lu)
    is_small = lu.shape[-1] <= _MAX_UNSCREENED_SIZE and not backend.has_chunks
    if is_empty(lu) or (is_small and not is_complex(backend, lu)):
        return _apply_rule(backend, lu, rtol)
    # The screen: each sum is at most half of the squared Frobenius norm.
    min_pivot = get_float_limits(backend.dtype_name(lu.dtype)).min_pivot
    bound = per_matrix(backend.sum_squares(lu) * rtol + min_pivot, 1)
    is_suspect = ~xp.all(compute_magnitude(backend, backend.diagonal(lu)) > bound, axis=-1)
    is_singular, is_invalid = backend.retry(
        lambda rtol, lu: _apply_rule(backend, lu, rtol),
        [rtol],
        lu,
        (xp.zeros_like(is_suspect), is_suspect),
    )
    return is_singular, is_invalid


def _compute_row_multipliers(backend: Backend, a: Array) -> Array:
    """Return the factor that brings the largest entry of each row to about 1."""
    xp, limits = backend.xp, get_float_limits(backend.dtype_name(a.dtype))
    magnitudes = compute_magnitude(backend, backend.stop_gradient(a))
    row_maxima = xp.max(magnitudes, axis=-1)
    # No row may shrink so much that a whole column underflows, or grow so much that it overflows.
    max_scale = xp.min(xp.max(magnitudes, axis=-2), axis=-1, keepdims=True) / limits.min_pivot
    min_scales = row_maxima / (limits.max_pivot / _GROWTH_HEADROOM)
    scales = xp.where(row_maxima > max_scale, max_scale, row_maxima)
    scales = xp.where(scales < min_scales, min_scales, scales)
    scales = xp.where(scales < limits.min_pivot, limits.min_pivot, scales)
    return 1 / xp.where(scales < limits.max_pivot, scales, limits.max_pivot)  # Never NaN.


def scale_rows(backend: Backend, x: Array, multipliers: Array) -> Array:
    return x * like(backend, multipliers, x)[..., None]


def factor_with_retry(
    backend: Backend, a: Array, rtol: float | None, summarize: Callable[..., Arrays]
) -> tuple[Arrays, Array, Array]:
    """Factor square matrices, with equilibrated rows where that fails or leaves the safe range.

    Args:
        backend: The backend of `a`.
        a: Shape `(*, n, n)`.
        rtol: As in `classify_factors`. With 0, a zero pivot is final, as it is in LAPACK.
        summarize: Maps `(lu, pivots, row_multipliers)` to the arrays to return. The multipliers
            are `None` for unscaled rows.

    Returns:
        Those arrays, the mask of the singular matrices, and the mask of the matrices that are
        singular or not finite.
    """
    xp, dtype = backend.xp, backend.dtype_name(a.dtype)
    rtol, limits = get_lu_rtol(rtol, dtype), get_float_limits(dtype)
    lu, pivots = compute_lu(backend, a)
    is_singular, is_invalid = classify_factors(backend, lu, rtol)
    if is_empty(a):
        return summarize(lu, pivots, None), is_singular, is_invalid
    magnitudes = compute_magnitude(backend, backend.diagonal(lu))
    is_extreme = (magnitudes < limits.min_pivot) | (magnitudes > limits.max_pivot)
    if rtol:
        needs_retry = is_invalid | xp.any(is_extreme, axis=-1)
    else:
        needs_retry = (is_invalid & ~is_singular) | xp.any(is_extreme & (magnitudes > 0), axis=-1)
    retry_rtol = rtol and rtol + _RETRY_MARGIN * get_lu_rtol(None, dtype)
    *outputs, is_singular, is_invalid = backend.retry(
        partial(_factor_equilibrated, backend, summarize),
        [retry_rtol],
        a,
        (*summarize(lu, pivots, None), is_singular, needs_retry),
    )
    return tuple(outputs), is_singular, is_singular | is_invalid


def _factor_equilibrated(
    backend: Backend, summarize: Callable[..., Arrays], rtol: float | Array, a: Array
) -> Arrays:
    multipliers = _compute_row_multipliers(backend, a)
    lu, pivots = backend.lu_factor(scale_rows(backend, a, multipliers))
    masks = _apply_rule(backend, backend.stop_gradient(lu), rtol)
    return *summarize(lu, pivots, multipliers), *masks


def attach_multipliers(
    backend: Backend, lu: Array, pivots: Array, multipliers: Array | None
) -> Arrays:
    """The `summarize` of `factor_with_retry` that returns the factors and the row multipliers."""
    if multipliers is None:
        multipliers = backend.xp.ones_like(real(backend, backend.diagonal(lu)))
    return lu, pivots, multipliers
