"""The solution, inverse and log-determinant of a matrix from its Cholesky factor."""

from collections.abc import Sequence
from functools import partial

from anyops.calls.declaration import Operator, public
from anyops.core.aliases import Array, ArrayT, Operand
from anyops.core.options import OnError
from anyops.core.shapes import shape_of, solve_rule, square_rule
from anyops.core.task import Arrays, KernelResult
from anyops.ops.products import matmul
from anyops.ops.steps import (
    compute_needed,
    drop_failed,
    drop_nonfinite,
    has_zero_pivot,
    sum_outer,
    sum_to,
)
from anyops.ops.triangular import ZERO_ON_DIAGONAL
from anyops.portable.backend import Backend
from anyops.portable.matrices import (
    adjoint,
    conj,
    fill_failed,
    identity_like,
    like,
    mirror_lower,
    per_matrix,
    solve_in_turn,
    triangle,
)


def _solve(backend: Backend, factor: Array, b: Array, *, upper: bool) -> KernelResult:
    substitute = partial(backend.solve_triangular, factor, upper=upper, unit_diagonal=False)
    x = solve_in_turn(
        backend, factor, b, lambda b: substitute(substitute(b, adjoint=upper), adjoint=not upper)
    )
    failed = has_zero_pivot(backend, factor)
    return KernelResult((fill_failed(backend, x, failed),), failed)


def _read_factor(backend: Backend, factor: Array, upper: bool) -> Array:
    return triangle(backend, drop_nonfinite(backend, factor), upper=upper)


def _to_factor(backend: Backend, to_matrix: Array, factor: Array, upper: bool) -> Array:
    """The gradient for `L` from the gradient `Ā` for `L Lᴴ`: the triangle of `(Ā + Āᴴ) L`."""
    both = to_matrix + adjoint(backend, to_matrix)
    factor = _read_factor(backend, factor, upper)
    return triangle(backend, matmul(factor, both) if upper else matmul(both, factor), upper=upper)


def _pull_back_outer(backend: Backend, u: Array, v: Array, factor: Array, upper: bool) -> Array:
    """Return `_to_factor` of `u vᴴ`. With few columns that takes O(n²) operations, not O(n³)."""
    *batch, n, r = shape_of(u)
    if r is None or n is None or 8 * r > n or tuple(batch) != shape_of(factor)[:-2]:
        return _to_factor(backend, sum_outer(backend, u, v, factor), factor, upper)
    left, right = backend.xp.concat([u, v], axis=-1), backend.xp.concat([v, u], axis=-1)
    factor, right = _read_factor(backend, factor, upper), adjoint(backend, right)
    product = matmul(matmul(factor, left), right) if upper else matmul(left, matmul(right, factor))
    return triangle(backend, product, upper=upper)


def _solve_pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
    *,
    upper: bool,
) -> Arrays:
    (factor, b), (x,) = arrays, results
    g = cholesky_solve(factor, cotangents[0], upper=upper, on_error="nan")
    x, g = drop_failed(backend, x, g)
    return compute_needed(
        needs_gradient,
        lambda: _pull_back_outer(backend, -g, x, factor, upper),
        lambda: sum_to(backend, g, b),
    )


_CHOLESKY_SOLVE = Operator(
    "cholesky_solve",
    ("factor", "b"),
    "nn,nr->nr",
    solve_rule("factor"),
    _solve,
    _solve_pullback,
    reads=("factor", 0),
    independent="r",
    failure=ZERO_ON_DIAGONAL,
    routine="potrs",
)


@public(_CHOLESKY_SOLVE)
def cholesky_solve(
    factor: Operand[ArrayT],
    b: Operand[ArrayT],
    /,
    *,
    upper: bool = False,
    vector: bool = False,
    on_error: OnError = "raise",
) -> ArrayT:
    """Solve `L Lᴴ x = b` (`Uᴴ U x = b`), reading only the factor's triangle.

    Examples:
        >>> import anyops
        >>> anyops.cholesky_solve([[2, 0], [1, 2]], [6, 7])
        array([1., 1.])

    Args:
        factor: From `cholesky`, shape `(*, n, n)`.
        b: Shape `(*, n, r)`, or `(n,)`.
        upper: The factor is `U`.
        vector: `b` is a stack of vectors, `(*, n)`.
        on_error: `"nan"` gives NaN for a singular factor instead of raising.

    Returns:
        `x`, shaped like `b` over the broadcast batch.

    Raises:
        SingularMatrixError: A factor has a zero on its diagonal.
    """
    result: ArrayT = _CHOLESKY_SOLVE(factor, b, upper=upper, vector=vector, on_error=on_error)
    return result


def _inverse(backend: Backend, factor: Array, *, upper: bool) -> KernelResult:
    (inverse,), failed, _ = _solve(backend, factor, identity_like(backend, factor), upper=upper)
    return KernelResult((mirror_lower(backend, inverse),), failed)


def _inverse_pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
    *,
    upper: bool,
) -> Arrays:
    inverse, cotangent = drop_failed(backend, results[0], cotangents[0])
    to_matrix = -matmul(inverse, matmul(cotangent, inverse))
    return (_to_factor(backend, to_matrix, arrays[0], upper),)


_CHOLESKY_INVERSE = Operator(
    "cholesky_inverse",
    ("factor",),
    "nn->nn",
    square_rule("factor"),
    _inverse,
    _inverse_pullback,
    reads=("factor", 0),
    failure=ZERO_ON_DIAGONAL,
    routine="potri",
)


@public(_CHOLESKY_INVERSE)
def cholesky_inverse(
    factor: Operand[ArrayT], /, *, upper: bool = False, on_error: OnError = "raise"
) -> ArrayT:
    """The inverse of `L Lᴴ` (`Uᴴ U`), exactly Hermitian, reading only the factor's triangle.

    Examples:
        >>> import anyops
        >>> anyops.cholesky_inverse([[2, 0], [1, 2]]) * 16
        array([[ 5., -2.],
               [-2.,  4.]])

    Args:
        factor: From `cholesky`, shape `(*, n, n)`.
        upper: The factor is `U`.
        on_error: `"nan"` gives NaN for a singular factor instead of raising.

    Returns:
        The inverses, shape `(*, n, n)`.

    Raises:
        SingularMatrixError: A factor has a zero on its diagonal.
    """
    result: ArrayT = _CHOLESKY_INVERSE(factor, upper=upper, on_error=on_error)
    return result


def _has_no_logdet(backend: Backend, diagonal: Array) -> Array:
    return backend.xp.any((diagonal == 0) | backend.xp.isnan(diagonal), axis=-1, keepdims=True)


def _logdet(backend: Backend, factor: Array) -> KernelResult:
    xp, diagonal = backend.xp, backend.diagonal(factor)
    if backend.differentiates_bodies:
        diagonal = xp.where(
            _has_no_logdet(backend, diagonal), backend.stop_gradient(diagonal), diagonal
        )
    return KernelResult((2 * xp.sum(xp.log(xp.abs(diagonal)), axis=-1),))


def _logdet_pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
) -> Arrays:
    (factor,) = arrays
    doubled = per_matrix(like(backend, 2 * cotangents[0], factor), 1)
    xp, diagonal = backend.xp, conj(backend, backend.diagonal(factor))
    is_failed = _has_no_logdet(backend, diagonal)
    gradient = xp.where(is_failed, 0, doubled / xp.where(is_failed, 1, diagonal))
    return (backend.diagonal_like(factor, gradient),)


_CHOLESKY_LOGDET = Operator(
    "cholesky_logdet",
    ("factor",),
    "nn->",
    square_rule("factor"),
    _logdet,
    _logdet_pullback,
    reads=("factor",),
    result_dtypes=("real",),
)


@public(_CHOLESKY_LOGDET)
def cholesky_logdet(factor: Operand[ArrayT], /) -> ArrayT:
    """The log-determinant of the factored matrix, from the diagonal of either factor.

    Examples:
        >>> import anyops, numpy
        >>> print(anyops.cholesky_logdet(anyops.cholesky(100 * numpy.eye(400))).round(3))
        1842.068

    Args:
        factor: From `cholesky`, shape `(*, n, n)`.

    Returns:
        Real values, shape `(*)`: NaN for a NaN factor, and `-inf` for a singular one.
    """
    result: ArrayT = _CHOLESKY_LOGDET(factor)
    return result
