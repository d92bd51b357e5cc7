"""The singular value decomposition."""

from collections.abc import Sequence
from typing import NamedTuple

from anyops.calls.declaration import public
from anyops.core.aliases import Array, ArrayT, Operand
from anyops.core.shapes import Shape, require_rank
from anyops.core.task import Arrays, KernelResult
from anyops.ops.products import matmul
from anyops.ops.spectral_steps import (
    declare_operator,
    divide_where,
    estimate_rounding_error,
    find_failed,
    invert_gaps,
    multiply_by_real,
    normalize_phases,
    pull_back_phases,
    scale_finite_matrices,
)
from anyops.ops.steps import get_leading_block, zero_where
from anyops.portable.backend import Backend
from anyops.portable.matrices import (
    adjoint,
    fill_failed,
    identity_like,
    is_complex,
    is_empty,
    like,
    multiply,
    real,
)
from anyops.portable.spectra import SvdMode


class SvdResult[T](NamedTuple):
    U: T
    S: T
    Vh: T


def validate_matrices(x: Shape, **options: object) -> None:
    require_rank("x", x, 2)


def _validate_svd(x: Shape, *, full_matrices: bool) -> str:
    validate_matrices(x)
    return "mn->mm,k,nn" if full_matrices else "mn->mk,k,kn"


def decompose(backend: Backend, x: Array, mode: SvdMode) -> tuple[Arrays, Array, Array]:
    """Return `backend.svd` of `scale_finite_matrices(x)`, with its `scale` and `is_invalid`."""
    transpose, is_wide, q = backend.xp.matrix_transpose, x.shape[-2] < x.shape[-1], None
    x = transpose(x) if is_wide else x
    if backend.has_chunks and mode != "complete" and x.shape[-2] > x.shape[-1]:
        q, x = backend.qr(x, "r" if mode == "values" else "reduced")
    x, scale, is_invalid = scale_finite_matrices(backend, x)
    outputs = backend.svd(x, mode)
    if mode != "values":
        u, values, vh = outputs
        u = u if q is None else backend.matmul(q, u)
        outputs = (transpose(vh), values, transpose(u)) if is_wide else (u, values, vh)
    return outputs, scale, is_invalid


def assemble_gradient(
    backend: Backend, u: Array, vh: Array, inner: Array, to_u: Array, to_vh: Array
) -> Array:
    """Return `U inner Vᴴ + (I - U Uᴴ) to_u Vᴴ + U to_vh (I - V Vᴴ)` for thin factors."""
    if u.shape[-2] > u.shape[-1]:
        return matmul(matmul(u, inner - matmul(adjoint(backend, u), to_u)) + to_u, vh)
    if vh.shape[-1] > vh.shape[-2]:
        return matmul(u, matmul(inner - matmul(to_vh, adjoint(backend, vh)), vh) + to_vh)
    return matmul(matmul(u, inner), vh)


def _get_empty_values(backend: Backend, x: Array) -> Array:
    return real(backend, backend.xp.sum(x[..., : min(x.shape[-2:]), :], axis=-1))


def _decompose_empty(backend: Backend, x: Array, full_matrices: bool) -> Arrays:
    values, count = _get_empty_values(backend, x), min(x.shape[-2:])
    if not full_matrices:
        return x[..., :count] * 1, values, x[..., :count, :] * 1
    u, vh = multiply(backend, x, adjoint(backend, x)), multiply(backend, adjoint(backend, x), x)
    return u + identity_like(backend, u), values, vh + identity_like(backend, vh)


def _svd(backend: Backend, x: Array, *, full_matrices: bool) -> KernelResult:
    if is_empty(x):
        return KernelResult(_decompose_empty(backend, x, full_matrices))
    xp, count = backend.xp, min(x.shape[-2:])
    mode: SvdMode = "complete" if full_matrices else "reduced"
    (u, values, vh), scale, is_invalid = decompose(backend, x, mode)
    u, phases = normalize_phases(backend, u)
    phases = xp.matrix_transpose(get_leading_block(phases, 1, count))
    if vh.shape[-2] > count:
        phases = xp.concat([phases, xp.ones_like(vh[..., count:, :1])], axis=-2)
    u, vh = (fill_failed(backend, vectors, is_invalid) for vectors in (u, vh * phases + 0))
    return KernelResult((u, fill_failed(backend, values * scale, is_invalid, core_rank=1), vh))


def _drop_complement(backend: Backend, u: Array, to_u: Array, count: int) -> tuple[Array, Array]:
    """Return the first `count` columns, and a cotangent that includes that of the others."""
    if u.shape[-1] == count:
        return u, to_u
    # The complement U₂ stays orthogonal to U₁ by dU₂ = -U₁ dU₁ᴴ U₂.
    overlap = matmul(adjoint(backend, to_u[..., count:]), u[..., :count])
    return u[..., :count], to_u[..., :count] - matmul(u[..., count:], overlap)


def _svd_pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
    *,
    full_matrices: bool,
) -> Arrays:
    # With M = Uᴴ dx V, ds is the real diagonal of M. The Hermitian part of M turns U and V alike,
    # over s[j] - s[i], and the skew part turns them oppositely, over s[j] + s[i]. Where such a
    # divisor is zero, a loss that ignores the basis has no term.
    xp, values = backend.xp, results[1]
    if is_empty(arrays[0]):
        return (xp.zeros_like(arrays[0]),)
    count, is_failed = values.shape[-1], find_failed(backend, values, 1)
    values, to_values = (zero_where(backend, is_failed[..., 0], x) for x in (values, cotangents[1]))
    u, vh, to_u, to_vh = (zero_where(backend, is_failed, x) for x in results[::2] + cotangents[::2])
    u, to_u = _drop_complement(backend, u, to_u, count)
    v, to_v = _drop_complement(backend, adjoint(backend, vh), adjoint(backend, to_vh), count)
    if is_complex(backend, u):
        products = xp.sum(xp.conj(u) * to_u, axis=-2) + xp.sum(xp.conj(v) * to_v, axis=-2)
        to_u = pull_back_phases(backend, u, to_u, products)
    left, right = matmul(adjoint(backend, u), to_u), matmul(adjoint(backend, v), to_v)
    left, right = left - adjoint(backend, left), right - adjoint(backend, right)
    error, sums = estimate_rounding_error(backend, values), values[..., None] + values[..., None, :]
    inner = multiply_by_real(backend, left + right, 0.5 * invert_gaps(backend, values))
    inner = inner + multiply_by_real(
        backend, left - right, divide_where(backend, sums > error[..., None], 0.5, sums)
    )
    inner = inner + backend.diagonal_like(inner, like(backend, to_values, inner))
    reciprocals = divide_where(backend, values > error, 1.0, values)[..., None, :]
    to_u, to_v = (multiply_by_real(backend, x, reciprocals) for x in (to_u, to_v))
    return (
        assemble_gradient(backend, u, adjoint(backend, v), inner, to_u, adjoint(backend, to_v)),
    )


_SVD = declare_operator(
    "svd",
    ("x",),
    "mn->mk,k,kn",
    _validate_svd,
    _svd,
    _svd_pullback,
    reads=(0, 1, 2),
    result_dtypes=("same", "real", "same"),
    named_results=SvdResult,
    routine="gesdd",
)


@public(_SVD)
def svd(x: Operand[ArrayT], /, *, full_matrices: bool = True) -> SvdResult[ArrayT]:
    """The singular value decomposition `x = U diag(S) Vh`.

    A matrix with NaN or infinity gives NaN. At a repeated singular value the gradient leaves out
    the rotations within its subspace, so use `polar` or `pinv` to differentiate those.

    Examples:
        >>> import anyops
        >>> U, S, Vh = anyops.svd([[0, -2], [3, 0], [0, 0]], full_matrices=False)
        >>> S
        array([3., 2.])
        >>> Vh
        array([[ 1.,  0.],
               [ 0., -1.]])

    Args:
        x: Shape `(*, m, n)`.
        full_matrices: Return square `U` and `Vh`. Otherwise they have `k = min(m, n)` vectors.

    Returns:
        `(U, S, Vh)`, of shapes `(*, m, m or k)`, `(*, k)` and `(*, n or k, n)`. `S` is real and
        descending. In each column of `U`, the first entry whose modulus is within 0.1% of the
        largest is real and positive.
    """
    result: SvdResult[ArrayT] = _SVD(x, full_matrices=full_matrices)
    return result


def _svdvals(backend: Backend, x: Array) -> KernelResult:
    if is_empty(x):
        return KernelResult((_get_empty_values(backend, x),))
    (values,), scale, is_invalid = decompose(backend, x, "values")
    return KernelResult((fill_failed(backend, values * scale, is_invalid, core_rank=1),))


def _svdvals_pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
) -> Arrays:
    is_failed = find_failed(backend, results[0], 1)
    u, _, vh = svd(zero_where(backend, is_failed, arrays[0]), full_matrices=False)
    weights = zero_where(backend, is_failed, cotangents[0][..., None, :])
    return (matmul(multiply_by_real(backend, u, weights), vh),)


_SVDVALS = declare_operator(
    "svdvals",
    ("x",),
    "mn->k",
    validate_matrices,
    _svdvals,
    _svdvals_pullback,
    reads=("x", 0),
    result_dtypes=("real",),
    routine="gesdd_values",
)


@public(_SVDVALS)
def svdvals(x: Operand[ArrayT], /) -> ArrayT:
    """The singular values of `x`: those of `svd`, to rounding, in less time.

    Examples:
        >>> import anyops
        >>> anyops.svdvals([[0, -2], [3, 0], [0, 0]])
        array([3., 2.])

    Args:
        x: Shape `(*, m, n)`.

    Returns:
        Real values in descending order, shape `(*, min(m, n))`. They are NaN for a matrix with
        NaN or infinity.
    """
    result: ArrayT = _SVDVALS(x)
    return result
