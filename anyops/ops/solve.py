"""The solution, inverse and determinant of a general square matrix, through its LU factors."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from anyops.calls.declaration import Operator, public
from anyops.core.aliases import Array, ArrayT, Operand
from anyops.core.declaration import OperatorSpec
from anyops.core.errors import SINGULAR
from anyops.core.options import OnError
from anyops.core.shapes import solve_rule, square_rule
from anyops.core.task import Arrays, KernelResult
from anyops.ops.lu import substitute
from anyops.ops.products import matmul
from anyops.ops.singularity import attach_multipliers, factor_with_retry, scale_rows
from anyops.ops.steps import compute_needed, drop_failed, sum_outer, sum_to, zero_where
from anyops.portable import matrices
from anyops.portable.backend import Backend
from anyops.portable.kernels import compute_magnitude, divide_parts
from anyops.portable.matrices import (
    conj,
    fill_failed,
    identity_like,
    is_complex,
    like,
    per_matrix,
    solve_in_turn,
)


def _substitute_scaled(
    backend: Backend, lu: Array, pivots: Array, multipliers: Array, b: Array, *, adjoint: bool
) -> Array:
    """Solve `a x = b` (`aᴴ x = b`) with the factors of `a` whose rows have these multipliers."""
    solve = partial(substitute, backend, lu, pivots, adjoint=adjoint)
    if backend.try_evaluate_any(multipliers != 1) is False:
        return solve(b)
    if adjoint:
        return scale_rows(backend, solve(b), multipliers)
    return solve(scale_rows(backend, b, multipliers))


def _solve(
    backend: Backend, a: Array, b: Array, *, rtol: float | None, adjoint: bool = False
) -> KernelResult:
    """The pullback sets `adjoint`, so that it has the same pivots and the same failures."""
    factors, is_singular, is_invalid = factor_with_retry(
        backend, a, rtol, partial(attach_multipliers, backend)
    )
    solve = partial(_substitute_scaled, backend, *factors)
    solution = partial(solve, adjoint=True) if adjoint else partial(backend.solution, a, solve)
    x = solve_in_turn(backend, a, b, solution)
    return KernelResult((fill_failed(backend, x, is_invalid),), is_singular)


def _run_factor_stage(
    backend: Backend, a: Array, *, rtol: float | None, adjoint: bool = False
) -> KernelResult:
    (lu, pivots, multipliers), is_singular, is_invalid = factor_with_retry(
        backend, a, rtol, partial(attach_multipliers, backend)
    )
    factors = fill_failed(backend, lu, is_invalid), pivots, like(backend, multipliers, lu)
    return KernelResult(factors, is_singular)


def _run_substitution_stage(
    backend: Backend,
    lu: Array,
    pivots: Array,
    multipliers: Array,
    b: Array,
    *,
    rtol: float | None,
    adjoint: bool = False,
) -> KernelResult:
    solve = partial(_substitute_scaled, backend, lu, pivots, multipliers, adjoint=adjoint)
    return KernelResult((solve_in_turn(backend, lu, b, solve),))


_STAGES = (
    OperatorSpec(
        "solve_factor_stage",
        ("a",),
        "nn->nn,n,n",
        square_rule("a"),
        _run_factor_stage,
        result_dtypes=("same", "int32", "same"),
        failure=SINGULAR,
    ),
    OperatorSpec(
        "solve_substitution_stage",
        ("lu", "pivots", "multipliers", "b"),
        "nn,n,n,nr->nr",
        lambda *shapes, **options: None,
        _run_substitution_stage,
        pivots_index=1,
        independent="r",
    ),
)


def _solve_pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
    *,
    rtol: float | None,
    adjoint: bool = False,
) -> Arrays:
    # From a x = b, dx = a⁻¹ (db - da x). So b gets g = a⁻ᴴ x̄, and a gets -g xᴴ.
    a, b = arrays
    g = _SOLVE(a, cotangents[0], vector=False, rtol=rtol, on_error="nan", adjoint=not adjoint)
    x, g = drop_failed(backend, results[0], g)
    u, v = (x, g) if adjoint else (g, x)
    return compute_needed(
        needs_gradient, lambda: sum_outer(backend, -u, v, a), lambda: sum_to(backend, g, b)
    )


_SOLVE = Operator(
    "solve",
    ("a", "b"),
    "nn,nr->nr",
    solve_rule("a"),
    _solve,
    _solve_pullback,
    reads=("a", 0),
    independent="r",
    failure=SINGULAR,
    stages=_STAGES,
    routine="gesv",
)


@public(_SOLVE)
def solve(
    a: Operand[ArrayT],
    b: Operand[ArrayT],
    /,
    *,
    vector: bool = False,
    rtol: float | None = None,
    on_error: OnError = "raise",
) -> ArrayT:
    """Solve `a x = b` by LU with partial pivoting.

    A matrix that broadcasts against many right-hand sides is factored once. A matrix that
    fails is factored again with equilibrated rows. One with NaN or infinity gives NaN.

    Examples:
        >>> import anyops
        >>> anyops.solve([[[4, 2], [2, 5]], [[0, 0], [0, 0]]], [6, 7], on_error="nan")
        array([[ 1.,  1.],
               [nan, nan]])

    Args:
        a: Shape `(*, n, n)`.
        b: Shape `(*, n, r)`, or `(n,)`.
        vector: `b` is a stack of vectors, `(*, n)`.
        rtol: A pivot counts as zero if `|U[j, j]| <= rtol * sum(|L[j, p] U[p, j]| for p < j)`.
            The default is `32 * eps`. 0 is LAPACK's rule.
        on_error: `"nan"` gives NaN for a singular matrix instead of raising.

    Returns:
        `x`, shaped like `b` over the broadcast batch.

    Raises:
        SingularMatrixError: A pivot is zero to within `rtol`.
    """
    result: ArrayT = _SOLVE(a, b, vector=vector, rtol=rtol, on_error=on_error)
    return result


def _inv(backend: Backend, a: Array, *, rtol: float | None) -> KernelResult:
    return _solve(backend, a, identity_like(backend, a), rtol=rtol)


def _inv_pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
    *,
    rtol: float | None,
) -> Arrays:
    inverse, cotangent = drop_failed(backend, results[0], cotangents[0])
    inverse = matrices.adjoint(backend, inverse)
    return (-matmul(inverse, matmul(cotangent, inverse)),)


_INV = Operator(
    "inv",
    ("a",),
    "nn->nn",
    square_rule("a"),
    _inv,
    _inv_pullback,
    reads=(0,),
    failure=SINGULAR,
    routine="getri",
)


@public(_INV)
def inv(a: Operand[ArrayT], /, *, rtol: float | None = None, on_error: OnError = "raise") -> ArrayT:
    """The inverse of `a`. To apply it to something, `solve` is faster and more accurate.

    Examples:
        >>> import anyops
        >>> anyops.inv([[2, 2], [1, 2]])
        array([[ 1. , -1. ],
               [-0.5,  1. ]])

    Args:
        a: Shape `(*, n, n)`.
        rtol: As in `solve`.
        on_error: `"nan"` gives NaN for a singular matrix instead of raising.

    Returns:
        The inverses, shape `(*, n, n)`.

    Raises:
        SingularMatrixError: A pivot is zero to within `rtol`.
    """
    result: ArrayT = _INV(a, rtol=rtol, on_error=on_error)
    return result


class SlogdetResult[T](NamedTuple):
    sign: T
    logabsdet: T


def _compute_logdet(
    backend: Backend, lu: Array, pivots: Array, multipliers: Array | None
) -> Arrays:
    xp, diagonal = backend.xp, backend.diagonal(lu)
    diagonal = xp.where(diagonal == 0, 1, diagonal)
    magnitudes = compute_magnitude(backend, diagonal)
    logs = xp.log(magnitudes)
    if is_complex(backend, lu):
        scaled = divide_parts(backend, diagonal, magnitudes)
        signs = divide_parts(backend, scaled, xp.abs(scaled))
        logs = logs + xp.log(xp.abs(scaled))
    else:
        signs = xp.where(diagonal > 0, 1, xp.where(diagonal < 0, -1, diagonal))
    if multipliers is not None:
        logs = logs - xp.log(multipliers)
    steps = backend.positions(pivots, -1) + 1
    sign = xp.prod(xp.where(like(backend, pivots, steps) == steps, signs, -signs), axis=-1)
    return sign, xp.sum(logs, axis=-1)


def _slogdet(backend: Backend, a: Array, *, rtol: float | None) -> KernelResult:
    outputs, is_singular, is_invalid = factor_with_retry(
        backend, a, rtol, partial(_compute_logdet, backend)
    )
    xp, (sign, logabsdet) = backend.xp, (fill_failed(backend, x, is_invalid, 0) for x in outputs)
    return KernelResult(
        (xp.where(is_singular, 0, sign), xp.where(is_singular, -math.inf, logabsdet))
    )


def _slogdet_pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
    *,
    rtol: float | None,
) -> Arrays:
    # d log det = tr(a⁻¹ da). Its real part moves logabsdet, and its imaginary part rotates sign.
    (a,), (to_sign, to_log) = arrays, cotangents
    (inverse,) = drop_failed(backend, inv(a, rtol=rtol, on_error="nan"))
    weight = like(backend, to_log, a)
    if is_complex(backend, a):
        (sign,) = drop_failed(backend, results[0])
        weight = weight + 1j * like(backend, backend.xp.imag(conj(backend, sign) * to_sign), a)
    # Only a failed matrix has a zero inverse. Its weight may be NaN.
    weight = zero_where(backend, backend.xp.all(inverse[..., :1, :] == 0, axis=(-2, -1)), weight)
    return (per_matrix(weight) * matrices.adjoint(backend, inverse),)


_SLOGDET = Operator(
    "slogdet",
    ("a",),
    "nn->,",
    square_rule("a"),
    _slogdet,
    _slogdet_pullback,
    reads=("a", 0),
    result_dtypes=("same", "real"),
    named_results=SlogdetResult,
    routine="getrf_logdet",
)


@public(_SLOGDET)
def slogdet(a: Operand[ArrayT], /, *, rtol: float | None = None) -> SlogdetResult[ArrayT]:
    """The sign of the determinant, and the logarithm of its absolute value.

    Examples:
        >>> import anyops
        >>> sign, logabsdet = anyops.slogdet([[0, 2], [3, 0]])
        >>> print(sign, logabsdet.round(6))
        -1.0 1.791759

    Args:
        a: Shape `(*, n, n)`.
        rtol: As in `solve`.

    Returns:
        `(sign, logabsdet)`, both of shape `(*)`: `(0, -inf)` for a singular matrix, and NaN for
        one with NaN or infinity. For complex input `sign` lies on the unit circle.
    """
    result: SlogdetResult[ArrayT] = _SLOGDET(a, rtol=rtol)
    return result
