"""The Cholesky factorization."""

import math
from collections.abc import Sequence

from anyops.calls.declaration import Operator, public
from anyops.core.aliases import Array, ArrayT, Operand
from anyops.core.errors import Failure, NotPositiveDefiniteError
from anyops.core.options import OnError
from anyops.core.shapes import square_rule
from anyops.core.task import Arrays, KernelResult
from anyops.core.tolerances import get_cholesky_rtol
from anyops.portable.backend import Backend
from anyops.portable.matrices import (
    adjoint,
    fill_failed,
    identity_like,
    is_complex,
    is_empty,
    mirror_lower,
    multiply,
    per_matrix,
    real,
    solve_in_turn,
    triangle,
)

NOT_POSITIVE_DEFINITE = Failure(
    NotPositiveDefiniteError,
    "is not positive definite, or has NaN or infinity in the triangle read. "
    "Try cholesky_jitter if it is nearly singular",
)


def factorize(backend: Backend, x: Array, *, upper: bool, rtol: float | None) -> KernelResult:
    xp = backend.xp
    # The transpose of x = Uᴴ U is Uᵀ (Uᵀ)ᴴ, so the upper factor needs no conjugates.
    lower = xp.matrix_transpose(x) if upper else x
    factor = lower * 1 if is_empty(x) else backend.cholesky(lower)
    roots = real(backend, backend.diagonal(factor))
    is_valid = (roots > 0) & (roots < math.inf)
    if rtol := get_cholesky_rtol(rtol, backend.dtype_name(x.dtype)):
        is_valid = is_valid & (roots * roots > rtol * real(backend, backend.diagonal(x)))
    if is_complex(backend, x):  # Kernels may ignore the diagonal's imaginary part.
        is_valid = is_valid & xp.isfinite(backend.diagonal(x))
    failed = ~xp.all(is_valid, axis=-1)
    factor = fill_failed(backend, factor, failed)
    return KernelResult((xp.matrix_transpose(factor) if upper else factor,), failed)


def _gradient(backend: Backend, factor: Array, cotangent: Array, *, upper: bool) -> KernelResult:
    # From x = L Lᴴ, dL = L Φ(L⁻¹ dx L⁻ᴴ), where Φ keeps the lower triangle and halves the
    # diagonal. The Hermitian gradient is L⁻ᴴ M L⁻¹ / 2, with M the mirrored lower part of Lᴴ L̄.
    xp = backend.xp
    if upper:
        factor, cotangent = xp.matrix_transpose(factor), xp.matrix_transpose(cotangent)
    cotangent = triangle(backend, cotangent, upper=False)
    failed = xp.any(xp.isnan(backend.diagonal(factor)), axis=-1)
    if backend.try_evaluate_any(failed) is not False:  # Keeps NaN out of second derivatives too.
        factor = xp.where(per_matrix(failed), identity_like(backend, factor), factor)
        cotangent = xp.where(per_matrix(failed), 0, cotangent)

    def substitute(b: Array) -> Array:
        return backend.solve_triangular(factor, b, upper=False, adjoint=True, unit_diagonal=False)

    middle = mirror_lower(backend, multiply(backend, adjoint(backend, factor), cotangent))
    product = solve_in_turn(
        backend, factor, middle, lambda b: substitute(adjoint(backend, substitute(b)))
    )
    gradient = mirror_lower(backend, product) / 2
    return KernelResult((xp.matrix_transpose(gradient) if upper else gradient,))


cholesky_gradient = Operator(
    "cholesky_gradient", ("factor", "cotangent"), "nn,nn->nn", lambda *_, **__: None, _gradient
)
"""An operator of its own, so that backends slice and fuse it like any other."""


def _pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
    *,
    upper: bool,
    rtol: float | None,
) -> Arrays:
    return (cholesky_gradient(results[0], cotangents[0], upper=upper),)


_CHOLESKY = Operator(
    "cholesky",
    ("x",),
    "nn->nn",
    square_rule("x"),
    factorize,
    _pullback,
    reads=(0,),
    failure=NOT_POSITIVE_DEFINITE,
    routine="potrf",
)


@public(_CHOLESKY)
def cholesky(
    x: Operand[ArrayT],
    /,
    *,
    upper: bool = False,
    rtol: float | None = None,
    on_error: OnError = "raise",
) -> ArrayT:
    """The factor `L` with `x = L Lᴴ`, or `U` with `x = Uᴴ U`.

    Only the triangle that is returned is read, and the other is exactly zero in the result.
    The gradient is Hermitian.

    Examples:
        >>> import anyops
        >>> anyops.cholesky([[4, 2], [2, 5]])
        array([[2., 0.],
               [1., 2.]])

    Args:
        x: Hermitian positive definite matrices, shape `(*, n, n)`.
        upper: Return `U`.
        rtol: A matrix also fails when some `L[i, i]**2 <= rtol * x[i, i]`, which catches the
            rank-deficient covariances that rounding lets through. The default is `32 * eps`, or
            `4 * eps` in single precision. 0 is LAPACK's rule.
        on_error: `"nan"` gives NaN (and a zero gradient) for a failed matrix instead of raising.

    Returns:
        The factors, shape `(*, n, n)`.

    Raises:
        NotPositiveDefiniteError: A matrix failed, or has NaN or infinity in the triangle read.
    """
    result: ArrayT = _CHOLESKY(x, upper=upper, rtol=rtol, on_error=on_error)
    return result
