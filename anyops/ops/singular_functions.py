"""Functions of the singular values: the rank, the pseudoinverse and the polar decomposition."""

from collections.abc import Sequence
from typing import NamedTuple

from anyops.calls.declaration import Operator, public
from anyops.core.aliases import Array, ArrayT, Operand
from anyops.core.task import Arrays, KernelResult
from anyops.core.tolerances import get_rank_rtol
from anyops.ops.products import matmul
from anyops.ops.spectral_steps import (
    declare_operator,
    divide_where,
    estimate_rounding_error,
    find_failed,
    get_hermitian_part,
    multiply_by_real,
)
from anyops.ops.steps import zero_where
from anyops.ops.svd import assemble_gradient, decompose, svd, validate_matrices
from anyops.portable.backend import Backend
from anyops.portable.matrices import adjoint, fill_failed, is_empty, mirror_lower, multiply, real


def _find_significant(backend: Backend, x: Array, values: Array, rtol: float | None) -> Array:
    """Return the mask of the singular values of `x` that are above the cutoff."""
    rtol = get_rank_rtol(rtol, max(x.shape[-2:]), backend.dtype_name(x.dtype))
    return values > rtol * values[..., :1]


class _Weights(NamedTuple):
    """The derivative of `U g(S) Vᴴ`, as factors for the parts of `Uᴴ dx V` and what lies outside.

    Attributes:
        hermitian: `(g[i] - g[j]) / (s[i] - s[j])`.
        skew: `(g[i] + g[j]) / (s[i] + s[j])`.
        outside: `g[i] / s[i]`.
    """

    hermitian: Array
    skew: Array
    outside: Array


def _apply_derivative(
    backend: Backend, u: Array, vh: Array, weights: _Weights, cotangent: Array
) -> Array:
    """The derivative is self-adjoint, so it is also the pullback."""
    to_u = matmul(cotangent, adjoint(backend, vh))
    projected = matmul(adjoint(backend, u), to_u)
    hermitian = get_hermitian_part(backend, projected)
    inner = multiply_by_real(backend, hermitian, weights.hermitian)
    inner = inner + multiply_by_real(backend, projected - hermitian, weights.skew)
    to_u = multiply_by_real(backend, to_u, weights.outside[..., None, :])
    to_vh = None
    if vh.shape[-1] > vh.shape[-2]:
        to_vh = matmul(adjoint(backend, u), cotangent)
        to_vh = multiply_by_real(backend, to_vh, weights.outside[..., None])
    return assemble_gradient(backend, u, vh, inner, to_u, to_vh)


def _matrix_rank(backend: Backend, x: Array, *, rtol: float | None) -> KernelResult:
    xp = backend.xp
    if is_empty(x):
        return KernelResult((backend.cast(xp.sum(real(backend, x), axis=(-2, -1)), "int32"),))
    (values,), _, is_invalid = decompose(backend, x, "values")
    is_significant = backend.cast(_find_significant(backend, x, values, rtol), "int32")
    rank = xp.sum(is_significant, axis=-1, dtype=is_significant.dtype)
    return KernelResult((xp.where(is_invalid | xp.isnan(values[..., 0]), -1, rank),))


_MATRIX_RANK = Operator(
    "matrix_rank",
    ("x",),
    "mn->",
    validate_matrices,
    _matrix_rank,
    result_dtypes=("int32",),
    routine="gesdd_rank",
)


@public(_MATRIX_RANK)
def matrix_rank(x: Operand[ArrayT], /, *, rtol: float | None = None) -> ArrayT:
    """The number of singular values above `rtol` times the largest.

    Examples:
        >>> import anyops
        >>> anyops.matrix_rank([[[1, 2], [2, 4]], [[1, 2], [3, 4]]])
        array([1, 2], dtype=int32)

    Args:
        x: Shape `(*, m, n)`.
        rtol: A number; `max(m, n) * eps` by default.

    Returns:
        The int32 ranks, shape `(*)`, with -1 for a matrix with NaN or infinity.
    """
    result: ArrayT = _MATRIX_RANK(x, rtol=rtol)
    return result


def _pinv(backend: Backend, x: Array, *, rtol: float | None) -> KernelResult:
    if is_empty(x):
        return KernelResult((adjoint(backend, x) * 1,))
    (u, values, vh), scale, is_invalid = decompose(backend, x, "reduced")
    reciprocals = divide_where(backend, _find_significant(backend, x, values, rtol), 1.0, values)
    left = multiply_by_real(backend, adjoint(backend, vh), reciprocals[..., None, :])
    inverse = backend.matmul(left, adjoint(backend, u))
    inverse = multiply_by_real(backend, inverse, 1 / scale[..., None])
    return KernelResult((fill_failed(backend, inverse, is_invalid),))


def _pinv_pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
    *,
    rtol: float | None,
) -> Arrays:
    # The adjoint of the result is U g(S) Vᴴ, with g = 1 / s above the cutoff and 0 below it.
    xp, cotangent = backend.xp, adjoint(backend, cotangents[0])
    if is_empty(cotangent):
        return (cotangent * 1,)
    is_failed = find_failed(backend, results[0], 2)
    x, cotangent = (zero_where(backend, is_failed, own) for own in (arrays[0], cotangent))
    u, values, vh = svd(x, full_matrices=False)
    is_kept = _find_significant(backend, x, values, rtol)
    reciprocals = divide_where(backend, is_kept, 1.0, values)
    (s_i, s_j), (g_i, g_j), (is_i_kept, is_j_kept) = (
        (own[..., :, None], own[..., None, :]) for own in (values, reciprocals, is_kept)
    )
    # Between two kept values the quotients simplify, and so hold for repeated values too.
    hermitian = divide_where(backend, is_i_kept != is_j_kept, g_i - g_j, s_i - s_j)
    weights = _Weights(
        xp.where(is_i_kept & is_j_kept, -g_i * g_j, hermitian),
        divide_where(backend, is_i_kept | is_j_kept, g_i + g_j, s_i + s_j),
        reciprocals * reciprocals,
    )
    return (_apply_derivative(backend, u, vh, weights, cotangent),)


_PINV = declare_operator(
    "pinv",
    ("x",),
    "mn->nm",
    validate_matrices,
    _pinv,
    _pinv_pullback,
    reads=("x", 0),
    routine="gesdd_inverse",
)


@public(_PINV)
def pinv(x: Operand[ArrayT], /, *, rtol: float | None = None) -> ArrayT:
    """The Moore-Penrose pseudoinverse. To solve a least-squares problem, `lstsq` is faster.

    The gradient is that at constant rank.

    Examples:
        >>> import anyops
        >>> anyops.pinv([[1, 1], [1, 1]]).round(6)
        array([[0.25, 0.25],
               [0.25, 0.25]])

    Args:
        x: Shape `(*, m, n)`.
        rtol: A singular value counts as zero unless it is above this number times the largest.
            It is `max(m, n) * eps` by default.

    Returns:
        The pseudoinverses, shape `(*, n, m)`, with NaN for a matrix with NaN or infinity.
    """
    result: ArrayT = _PINV(x, rtol=rtol)
    return result


class PolarResult[T](NamedTuple):
    U: T
    P: T


def _polar(backend: Backend, x: Array) -> KernelResult:
    if is_empty(x):
        return KernelResult((x * 1, multiply(backend, adjoint(backend, x), x)))
    (u, values, vh), scale, is_invalid = decompose(backend, x, "reduced")
    left = multiply_by_real(backend, adjoint(backend, vh), values[..., None, :])
    stretch = multiply_by_real(backend, backend.matmul(left, vh), scale[..., None])
    factors = backend.matmul(u, vh), mirror_lower(backend, stretch)
    return KernelResult(tuple(fill_failed(backend, factor, is_invalid) for factor in factors))


def _polar_pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
) -> Arrays:
    # The isometry is U g(S) Vᴴ with g = 1, and P is the product of its adjoint and x.
    if is_empty(arrays[0]):
        return (cotangents[0] * 1,)
    is_failed = find_failed(backend, results[0], 2)
    x, isometry, to_isometry, to_stretch = (
        zero_where(backend, is_failed, own) for own in (arrays[0], results[0], *cotangents)
    )
    to_stretch = get_hermitian_part(backend, to_stretch)
    u, values, vh = svd(x, full_matrices=False)
    error, sums = estimate_rounding_error(backend, values), values[..., None] + values[..., None, :]
    weights = _Weights(
        backend.xp.zeros_like(sums),
        divide_where(backend, sums > error[..., None], 2.0, sums),
        divide_where(backend, values > error, 1.0, values),
    )
    gradient = _apply_derivative(backend, u, vh, weights, to_isometry + matmul(x, to_stretch))
    return (gradient + matmul(isometry, to_stretch),)


_POLAR = declare_operator(
    "polar",
    ("x",),
    "mn->mn,nn",
    validate_matrices,
    _polar,
    _polar_pullback,
    reads=("x", 0),
    named_results=PolarResult,
    routine="gesdd_polar",
)


@public(_POLAR)
def polar(x: Operand[ArrayT], /) -> PolarResult[ArrayT]:
    """The polar decomposition `x = U P`, as `scipy.linalg.polar` gives it.

    `U` is the nearest matrix to `x` whose columns, or rows if `m < n`, are orthonormal. It is
    unique only at full rank, and it is a reflection if a real `x` has a negative determinant.

    Examples:
        >>> import anyops
        >>> U, P = anyops.polar([[0, -2], [3, 0]])
        >>> U.round(6) + 0
        array([[ 0., -1.],
               [ 1.,  0.]])
        >>> P.diagonal().round(6)
        array([3., 2.])

    Args:
        x: Shape `(*, m, n)`.

    Returns:
        `(U, P)`, of shapes `(*, m, n)` and `(*, n, n)`. `P` is exactly Hermitian, and positive
        semidefinite. Both are NaN for a matrix with NaN or infinity.
    """
    result: PolarResult[ArrayT] = _POLAR(x)
    return result
