"""Steps that the eigenvalue and singular value operators share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from anyops.calls.declaration import Operator
from anyops.core.aliases import Array
from anyops.core.dtypes import get_float_limits
from anyops.core.region import Region
from anyops.core.task import Arrays, KernelResult
from anyops.portable.backend import Backend
from anyops.portable.kernels import compute_magnitude
from anyops.portable.matrices import (
    adjoint,
    conj,
    is_complex,
    like,
    mirror_lower,
    per_matrix,
    real,
)
from anyops.portable.spectra import MIN_ANCHOR_RATIO

_HEADROOM = 2.0**20
"""Bounds the ratio of a matrix's norm to its largest entry."""


def declare_operator(
    name: str,
    operands: tuple[str],
    axes: str,
    rule: Callable[..., str | None],
    body: Callable[..., KernelResult],
    pullback: Callable[..., Arrays],
    **fields: Any,
) -> Operator:
    """Declare an operator that a framework must differentiate by `pullback`, never by `body`.

    The derivatives of the frameworks' own kernels divide by zero at a repeated value.
    """

    def run_body(backend: Backend, x: Array, **options: object) -> KernelResult:
        return backend.evaluate_with_pullback(body, pullback, x, options)

    return Operator(name, operands, axes, rule, run_body, pullback, **fields)


class ScaledMatrices(NamedTuple):
    """Finite matrices whose spectra neither overflow nor lose digits to underflow."""

    matrices: Array
    scale: Array
    """The power of 2 by which each matrix was divided, shape `(*, 1)`; 1 at any usual scale."""
    is_invalid: Array
    """Whether each matrix had NaN or infinity. It was replaced by zeros."""


def scale_finite_matrices(backend: Backend, x: Array) -> ScaledMatrices:
    xp, limits = backend.xp, get_float_limits(backend.dtype_name(x.dtype))
    magnitude = xp.max(compute_magnitude(backend, x), axis=(-2, -1))
    is_invalid, scale = ~(magnitude < math.inf), xp.ones_like(magnitude)
    is_huge = magnitude > limits.max_pivot / _HEADROOM
    is_tiny = magnitude < limits.min_pivot / limits.eps
    if backend.try_evaluate_any(is_invalid | is_huge | is_tiny) is not False:
        scale = xp.where(is_huge, _HEADROOM, xp.where(is_tiny, limits.eps**2, scale))
        x = xp.where(per_matrix(is_invalid), 0, x * like(backend, per_matrix(1 / scale), x))
    return ScaledMatrices(x, scale[..., None], is_invalid)


def read_hermitian(backend: Backend, x: Array, *, upper: bool) -> Array:
    """Return the Hermitian matrices that have one triangle of `x`, and its real diagonal."""
    return mirror_lower(backend, adjoint(backend, x) if upper else x)


def get_hermitian_part(backend: Backend, x: Array) -> Array:
    return (x + adjoint(backend, x)) * 0.5


def get_spectral_rtol(backend: Backend, values: Array) -> float:
    """Return the rounding error of computed eigenvalues or singular values, over the largest."""
    eps = get_float_limits(backend.dtype_name(values.dtype)).eps
    return 8 * math.sqrt(values.shape[-1]) * eps


def estimate_rounding_error(backend: Backend, values: Array) -> Array:
    """Return the distance within which two of `values` count as equal, shape `(*, 1)`."""
    largest = backend.xp.max(backend.xp.abs(values), axis=-1, keepdims=True)
    return get_spectral_rtol(backend, values) * largest


def divide_where(backend: Backend, mask: Array, x: Array | float, divisor: Array) -> Array:
    """Return `x / divisor` under `mask` and 0 elsewhere, with finite derivatives in both."""
    return backend.xp.where(mask, x / backend.xp.where(mask, divisor, 1), 0)


def invert_gaps(backend: Backend, values: Array) -> Array:
    """Return `1 / (values[j] - values[i])` at `[i, j]`, or 0 for a repeated value."""
    gaps = values[..., None, :] - values[..., :, None]
    is_distinct = backend.xp.abs(gaps) > estimate_rounding_error(backend, values)[..., None]
    return divide_where(backend, is_distinct, 1.0, gaps)


def multiply_by_real(backend: Backend, x: Array, factors: Array) -> Array:
    return x * like(backend, factors, x)


def set_diagonal(backend: Backend, x: Array, values: Array) -> Array:
    is_diagonal = backend.make_region_mask(x, Region.DIAGONAL)
    return backend.xp.where(is_diagonal, like(backend, values, x)[..., None, :], x)


def compute_squared_moduli(backend: Backend, x: Array) -> Array:
    return real(backend, x * conj(backend, x))


def _find_anchors(backend: Backend, vectors: Array) -> tuple[Array, Array]:
    """Return the mask and the value of the entry that fixes each column's phase."""
    xp, rows = backend.xp, backend.positions(vectors, -2)[:, None]
    squares = compute_squared_moduli(backend, vectors)
    is_candidate = squares >= MIN_ANCHOR_RATIO**2 * xp.max(squares, axis=-2, keepdims=True)
    first_row = xp.min(xp.where(is_candidate, rows, vectors.shape[-2]), axis=-2, keepdims=True)
    is_anchor = rows == first_row
    return is_anchor, xp.sum(xp.where(is_anchor, vectors, 0), axis=-2, keepdims=True)


def normalize_phases(backend: Backend, vectors: Array) -> tuple[Array, Array]:
    """Make each column's first entry within 0.1% of the largest modulus real and positive.

    Returns:
        The columns, and the numbers of modulus 1 that were divided out, shape `(*, 1, n)`.
    """
    xp, (is_anchor, anchors) = backend.xp, _find_anchors(backend, vectors)
    if not is_complex(backend, vectors):
        signs = xp.where(anchors < 0, -1, xp.ones_like(anchors))
        return vectors * signs + 0, signs  # The sum turns -0 into 0.
    moduli = xp.sqrt(compute_squared_moduli(backend, anchors))
    phases = multiply_by_real(backend, anchors, 1 / moduli)
    return xp.where(is_anchor, like(backend, moduli, vectors), vectors * xp.conj(phases)), phases


def pull_back_phases(backend: Backend, vectors: Array, cotangent: Array, products: Array) -> Array:
    """Return the cotangent of complex `vectors` as it is before `normalize_phases`.

    Args:
        backend: The backend of the arrays.
        vectors: The normalized columns.
        cotangent: Their cotangent.
        products: For each column, the inner products of all vectors that share its phase with
            their cotangents, summed. The imaginary part is the derivative by that phase.
    """
    # Keeping an anchor real turns its column by -Im(d anchor) / anchor.
    xp, (is_anchor, anchors) = backend.xp, _find_anchors(backend, vectors)
    moduli = xp.real(anchors)
    weights = xp.imag(products)[..., None, :] * divide_where(backend, moduli > 0, 1.0, moduli)
    return cotangent - xp.where(is_anchor, 1j * like(backend, weights, vectors), 0)


def find_failed(backend: Backend, result: Array, core_rank: int) -> Array:
    """Return whether each item of `result` has NaN, as a mask that broadcasts against matrices."""
    axes = tuple(range(-core_rank, 0))
    return per_matrix(backend.xp.any(backend.xp.isnan(result), axis=axes))
