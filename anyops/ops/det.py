"""The determinant, and the adjugate that is its derivative."""

import math
from collections.abc import Sequence
from functools import partial

from anyops.calls.declaration import Operator, public
from anyops.core.aliases import Array, ArrayT, Operand
from anyops.core.dtypes import get_float_limits
from anyops.core.region import Region
from anyops.core.shapes import square_rule
from anyops.core.task import Arrays, KernelResult
from anyops.ops.singularity import factor_with_retry
from anyops.ops.solve import inv
from anyops.ops.steps import zero_where
from anyops.portable.backend import Backend
from anyops.portable.exponents import multiply_in_range, scale_by_power, split_exponent
from anyops.portable.householder import divide_by_real
from anyops.portable.kernels import compute_magnitude, divide
from anyops.portable.matrices import adjoint, fill_failed, is_empty, like, per_matrix


def _get_signed_pivots(backend: Backend, lu: Array, pivots: Array) -> Array:
    steps, diagonal = backend.positions(pivots, -1) + 1, backend.diagonal(lu)
    return backend.xp.where(like(backend, pivots, steps) == steps, diagonal, -diagonal)


def _multiply_pivots(
    backend: Backend, lu: Array, pivots: Array, multipliers: Array | None
) -> Arrays:
    xp, factors = backend.xp, _get_signed_pivots(backend, lu, pivots)
    if is_empty(lu):
        return (xp.prod(factors, axis=-1),)
    if backend.differentiates_bodies:  # The derivative of a product must not meet NaN.
        factors = xp.where(xp.isfinite(factors) & (factors != 0), factors, 1)
    if multipliers is not None:
        factors = xp.concat([factors, like(backend, 1 / multipliers, factors)], axis=-1)
        return (scale_by_power(backend, *multiply_in_range(backend, factors)),)

    def attempt(_: float | Array, factors: Array) -> Arrays:
        product = scale_by_power(backend, *multiply_in_range(backend, factors))
        return product, xp.zeros_like(product, dtype=is_extreme.dtype)

    # No partial product of factors between these bounds can overflow or underflow.
    bound = get_float_limits(backend.dtype_name(lu.dtype)).max_pivot ** (1 / lu.shape[-1]) / 1.5
    magnitudes = compute_magnitude(backend, factors)
    is_extreme = xp.any((magnitudes > bound) | (magnitudes < 1 / bound), axis=-1)
    plain = (
        xp.where(is_extreme[..., None], 1, factors) if backend.differentiates_bodies else factors
    )
    return backend.retry(attempt, [0.0], factors, (xp.prod(plain, axis=-1), is_extreme))[:1]


def _compute_det(backend: Backend, a: Array, *, rtol: float | None) -> KernelResult:
    xp = backend.xp
    (product,), is_singular, is_invalid = factor_with_retry(
        backend, a, rtol, partial(_multiply_pivots, backend)
    )
    at_singular = 0
    if backend.differentiates_bodies and backend.try_evaluate_any(is_singular) is not False:
        # A zero whose first two derivatives are those of the determinant.
        singular = xp.where(per_matrix(is_singular), a, 0)
        adjugate = _compute_pivoted_adjugate(backend, singular)
        slope = xp.matrix_transpose(adjugate + backend.stop_gradient(adjugate)) / 2
        change = singular - backend.stop_gradient(singular)
        at_singular = xp.sum(change * xp.where(xp.isfinite(slope), slope, 0), axis=(-2, -1))
    product = fill_failed(backend, product, is_invalid, 0)
    return KernelResult((xp.where(is_singular, at_singular, product),))


def _compute_pivoted_adjugate(backend: Backend, a: Array) -> Array:
    """Return the adjugate of finite matrices of any rank, with its first derivative.

    Column pivoting gives `a P = Q D U`, with a diagonal `D` and a bounded unit triangular `U`. So
    `adj(a) = det(Q) det(P) P U⁻¹ adj(D) Qᴴ`, where `adj(D)` takes no division.
    """
    xp, constant = backend.xp, backend.stop_gradient(a)
    largest = per_matrix(xp.max(compute_magnitude(backend, constant), axis=(-2, -1)))
    order = backend.find_column_order(
        divide_by_real(backend, constant, xp.where(largest == 0, 1, largest))
    )
    ordered = xp.matrix_transpose(backend.take_rows(xp.matrix_transpose(a), order))
    q, r = backend.qr(backend.stop_gradient(ordered), "reduced")
    phases = _get_signed_pivots(backend, *backend.lu_factor(backend.take_rows(q, order)))
    sign = xp.prod(divide_by_real(backend, phases, xp.abs(phases)), axis=-1)

    pivots = backend.diagonal(r)
    is_zero = pivots == 0
    pivots = xp.where(is_zero, 1, pivots)
    unit = xp.where(is_zero[..., None], 0, divide(backend, r, pivots[..., None]))
    substitute = partial(backend.solve_triangular, unit, upper=True, unit_diagonal=True)
    total, total_exponent = (per_matrix(x) for x in multiply_in_range(backend, pivots))
    fractions, exponents = split_exponent(backend, pivots[..., None])
    zero_flags = like(backend, is_zero[..., None], exponents)
    zero_count = xp.sum(zero_flags, axis=-2, keepdims=True)

    def omit_pivots(fraction: Array, exponent: Array, omitted_zero_count: Array) -> Array:
        product = scale_by_power(backend, total / fraction, total_exponent - exponent)
        return xp.where(zero_count > omitted_zero_count, 0, product)

    product = omit_pivots(fractions, exponents, zero_flags) * adjoint(backend, q)
    if constant is not a:
        # The first-order term of adj(D + F), for F = Qᴴ da P U⁻¹, whose value is zero.
        change = adjoint(backend, ordered - backend.stop_gradient(ordered))
        f = adjoint(backend, substitute(backend.matmul(change, q), adjoint=True))
        pairs = omit_pivots(
            fractions * xp.matrix_transpose(fractions),
            exponents + xp.matrix_transpose(exponents),
            zero_flags + xp.matrix_transpose(zero_flags),
        )
        is_diagonal = backend.make_region_mask(a, Region.DIAGONAL)
        pairs = xp.where(is_diagonal | ~xp.isfinite(pairs), 0, pairs)
        traces = backend.matmul(pairs, backend.diagonal(f)[..., None])
        first_order = xp.where(is_diagonal, traces, -pairs * f)
        product = product + backend.matmul(first_order, adjoint(backend, q))
    rows = substitute(product, adjoint=False)
    return per_matrix(sign) * backend.take_rows(rows, backend.invert_order(order))


def _compute_adjugate(backend: Backend, a: Array) -> KernelResult:
    """The adjugate, or zeros for a matrix with NaN or infinity."""
    xp, limits = backend.xp, get_float_limits(backend.dtype_name(a.dtype))
    determinant, inverse = per_matrix(det(a)), inv(a, on_error="nan")
    magnitude = compute_magnitude(backend, determinant)
    is_regular = (magnitude >= limits.min_pivot) & (magnitude < math.inf)
    is_regular = is_regular & xp.all(xp.isfinite(inverse), axis=(-2, -1), keepdims=True)
    adjugate = xp.where(is_regular, determinant, 0) * xp.where(is_regular, inverse, 0)
    needs_pivoting = ~(is_regular | xp.isnan(determinant))[..., 0, 0]

    def attempt(_: float | Array, a: Array) -> Arrays:
        if backend.has_chunks:  # Pivoting has no tiled algorithm.
            adjugate = _ADJUGATE(a.rechunk({-2: -1, -1: -1}))
        else:
            adjugate = _compute_pivoted_adjugate(backend, xp.where(xp.isfinite(a), a, 0))
        return adjugate, xp.zeros_like(a[..., 0, 0], dtype=is_regular.dtype)

    return KernelResult(backend.retry(attempt, [0.0], a, (adjugate, needs_pivoting))[:1])


_ADJUGATE = Operator("det_adjugate", ("a",), "nn->nn", square_rule("a"), _compute_adjugate)
"""An operator of its own, so that backends slice and fuse it like any other."""


def _pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
    *,
    rtol: float | None,
) -> Arrays:
    # d det = tr(adj(a) da), at any rank.
    (a,), xp = arrays, backend.xp
    if is_empty(a):
        return (xp.zeros_like(a),)
    weight = zero_where(backend, xp.isnan(results[0]), cotangents[0])
    return (per_matrix(weight) * adjoint(backend, _ADJUGATE(a)),)


_DET = Operator(
    "det",
    ("a",),
    "nn->",
    square_rule("a"),
    _compute_det,
    _pullback,
    reads=("a", 0),
    routine="getrf_det",
)


@public(_DET)
def det(a: Operand[ArrayT], /, *, rtol: float | None = None) -> ArrayT:
    """The determinant, which overflows or underflows only if its value is out of range.

    The gradient is the matrix of cofactors, also at a singular matrix.

    Examples:
        >>> import anyops
        >>> anyops.det([[[0, 2], [3, 0]], [[2, 4], [3, 6]]])
        array([-6.,  0.])

    Args:
        a: Shape `(*, n, n)`.
        rtol: As in `solve`.

    Returns:
        Shape `(*)`: 0 for a singular matrix, and NaN for one with NaN or infinity.
    """
    result: ArrayT = _DET(a, rtol=rtol)
    return result
