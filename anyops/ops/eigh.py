"""The eigenvalues and eigenvectors of a Hermitian matrix."""

from collections.abc import Sequence
from typing import NamedTuple

from anyops.calls.declaration import public
from anyops.core.aliases import Array, ArrayT, Operand
from anyops.core.shapes import square_rule
from anyops.core.task import Arrays, KernelResult
from anyops.ops.products import matmul
from anyops.ops.spectral_steps import (
    declare_operator,
    find_failed,
    get_hermitian_part,
    invert_gaps,
    multiply_by_real,
    normalize_phases,
    pull_back_phases,
    read_hermitian,
    scale_finite_matrices,
    set_diagonal,
)
from anyops.ops.steps import zero_where
from anyops.portable.backend import Backend
from anyops.portable.matrices import adjoint, fill_failed, is_complex, is_empty, mirror_lower, real


class EighResult[T](NamedTuple):
    eigenvalues: T
    eigenvectors: T


def transform_back(backend: Backend, vectors: Array, inner: Array) -> Array:
    """Return the exactly Hermitian `V inner Vᴴ`, for a Hermitian `inner`."""
    return mirror_lower(backend, matmul(matmul(vectors, inner), adjoint(backend, vectors)))


def _get_empty_values(backend: Backend, x: Array) -> Array:
    return real(backend, backend.diagonal(x)) * 1


def _eigh(backend: Backend, x: Array, *, upper: bool) -> KernelResult:
    if is_empty(x):
        return KernelResult((_get_empty_values(backend, x), x * 1))
    x, scale, is_invalid = scale_finite_matrices(backend, read_hermitian(backend, x, upper=upper))
    values, vectors = backend.eigh(x, vectors=True)
    values = fill_failed(backend, values * scale, is_invalid, core_rank=1)
    vectors = fill_failed(backend, normalize_phases(backend, vectors)[0], is_invalid)
    return KernelResult((values, vectors))


def _eigh_pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
    *,
    upper: bool,
) -> Arrays:
    # With M = Vᴴ dx V, dw is the diagonal of M and dV = V (F ∘ M), for F[i, j] = 1 / (w[j] - w[i]).
    # Within a repeated value, a loss that ignores the basis has no term, so F is zero there.
    xp, (values, vectors), (to_values, to_vectors) = backend.xp, results, cotangents
    if is_empty(vectors):
        return (to_vectors * 1,)
    is_failed = find_failed(backend, values, 1)
    values, to_values = (zero_where(backend, is_failed[..., 0], x) for x in (values, to_values))
    vectors, to_vectors = (zero_where(backend, is_failed, x) for x in (vectors, to_vectors))
    if is_complex(backend, vectors):
        products = xp.sum(xp.conj(vectors) * to_vectors, axis=-2)
        to_vectors = pull_back_phases(backend, vectors, to_vectors, products)
    projected = matmul(adjoint(backend, vectors), to_vectors)
    inner = multiply_by_real(backend, projected, invert_gaps(backend, values))
    inner = set_diagonal(backend, get_hermitian_part(backend, inner), to_values)
    return (transform_back(backend, vectors, inner),)


_EIGH = declare_operator(
    "eigh",
    ("x",),
    "nn->n,nn",
    square_rule("x"),
    _eigh,
    _eigh_pullback,
    reads=(0, 1),
    result_dtypes=("real", "same"),
    named_results=EighResult,
    routine="heevd",
)


@public(_EIGH)
def eigh(x: Operand[ArrayT], /, *, upper: bool = False) -> EighResult[ArrayT]:
    """The eigenvalues `w` and eigenvectors `V` of Hermitian matrices, with `x = V diag(w) Vᴴ`.

    Only one triangle is read, and the imaginary part of the diagonal is ignored. A matrix with
    NaN or infinity there gives NaN. The gradient is Hermitian. At a repeated eigenvalue it leaves
    out the rotations within the eigenspace, so use `hermitian_power` or `hermitian_log` to
    differentiate a matrix function.

    Examples:
        >>> import anyops
        >>> eigenvalues, eigenvectors = anyops.eigh([[2, 1], [1, 2]])
        >>> eigenvalues.round(6)
        array([1., 3.])
        >>> eigenvectors.round(3)
        array([[ 0.707,  0.707],
               [-0.707,  0.707]])

    Args:
        x: Shape `(*, n, n)`.
        upper: Read the upper triangle instead of the lower.

    Returns:
        `(eigenvalues, eigenvectors)`: real and ascending, shape `(*, n)`; and orthonormal columns,
        shape `(*, n, n)`. In each column, the first entry whose modulus is within 0.1% of the
        largest is real and positive.
    """
    result: EighResult[ArrayT] = _EIGH(x, upper=upper)
    return result


def _eigvalsh(backend: Backend, x: Array, *, upper: bool) -> KernelResult:
    if is_empty(x):
        return KernelResult((_get_empty_values(backend, x),))
    x, scale, is_invalid = scale_finite_matrices(backend, read_hermitian(backend, x, upper=upper))
    (values,) = backend.eigh(x, vectors=False)
    return KernelResult((fill_failed(backend, values * scale, is_invalid, core_rank=1),))


def _eigvalsh_pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
    *,
    upper: bool,
) -> Arrays:
    is_failed = find_failed(backend, results[0], 1)
    vectors = eigh(zero_where(backend, is_failed, arrays[0]), upper=upper).eigenvectors
    weights = zero_where(backend, is_failed, cotangents[0][..., None, :])
    gradient = matmul(multiply_by_real(backend, vectors, weights), adjoint(backend, vectors))
    return (mirror_lower(backend, gradient),)


_EIGVALSH = declare_operator(
    "eigvalsh",
    ("x",),
    "nn->n",
    square_rule("x"),
    _eigvalsh,
    _eigvalsh_pullback,
    reads=("x", 0),
    result_dtypes=("real",),
    routine="heevd_values",
)


@public(_EIGVALSH)
def eigvalsh(x: Operand[ArrayT], /, *, upper: bool = False) -> ArrayT:
    """The eigenvalues of Hermitian matrices: those of `eigh`, to rounding, in less time.

    Examples:
        >>> import anyops
        >>> anyops.eigvalsh([[2, 1], [1, 2]]).round(6)
        array([1., 3.])

    Args:
        x: Shape `(*, n, n)`.
        upper: Read the upper triangle instead of the lower.

    Returns:
        Real eigenvalues in ascending order, shape `(*, n)`. They are NaN for a matrix with NaN or
        infinity in the triangle read.
    """
    result: ArrayT = _EIGVALSH(x, upper=upper)
    return result
