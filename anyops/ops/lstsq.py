"""Weighted linear least squares."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from anyops.calls.declaration import Operator, public
from anyops.core.aliases import Array, ArrayT, Operand
from anyops.core.declaration import OperatorSpec
from anyops.core.shapes import Shape, broadcast, differ, require_rank
from anyops.core.task import Arrays
from anyops.ops import least_squares
from anyops.ops.products import matmul
from anyops.ops.steps import compute_needed, drop_failed, drop_nonfinite, sum_outer, sum_to
from anyops.portable.backend import Backend
from anyops.portable.householder import divide_by_real
from anyops.portable.matrices import adjoint, conj, is_empty, like, per_matrix, real


class LstsqResult[T](NamedTuple):
    solution: T
    residuals: T
    rank: T


def _validate_shapes(
    a: Shape, b: Shape, weights: Shape | None = None, *, vector: bool, rtol: float | None
) -> str:
    require_rank("a", a, 2)
    require_rank("b", b, 1)
    rhs_rank = 1 if vector or len(b) == 1 else 2
    batches, advice = {"a": a[:-2], "b": b[:-rhs_rank]}, ""
    if rhs_rank == 2 and not differ(a[-2], b[-1]):
        advice = ". If b is a stack of vectors, pass vector=True"
    if differ(a[-2], b[-rhs_rank]):
        unit = "entries in its last axis" if rhs_rank == 1 else "rows"
        raise ValueError(f"b must have {a[-2]} {unit} for a of shape {a}, got shape {b}{advice}")
    if weights is not None:
        require_rank("weights", weights, 1)
        if differ(a[-2], weights[-1]):
            raise ValueError(
                f"weights must have {a[-2]} entries in its last axis, one for each row of a of "
                f"shape {a}, got shape {weights}"
            )
        batches["weights"] = weights[:-1]
    try:
        broadcast(batches)
    except ValueError as error:
        raise ValueError(f"{error}{advice}") from None
    operands = "" if weights is None else ",m"
    return f"mn,m{operands}->n,," if rhs_rank == 1 else f"mn,mr{operands}->nr,r,"


_COVARIANCE_ROOTS = {
    len(operands): Operator(
        f"lstsq_covariance_root_{len(operands)}",
        operands,
        axes,
        lambda *shapes, **options: None,
        least_squares.compute_covariance_root,
    )
    for operands, axes in [(("a",), "mn->nk"), (("a", "weights"), "mn,m->nk")]
}
"""Operators of their own, so that backends slice and fuse them like any other."""


def _pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
    *,
    rtol: float | None,
) -> Arrays:
    # With C = pinv(aᴴ W a) and e = b - a x, at constant rank (Golub and Pereyra),
    #   dx = C (aᴴ W (db - da x) + daᴴ W e + aᴴ dW e) + (I - C aᴴ W a) daᴴ W a C x.
    # The residuals are a minimum over x, so their derivative has no term in dx.
    xp, (a, b, *weights) = backend.xp, arrays
    if is_empty(a) and a.shape[-1]:
        return compute_needed(needs_gradient, *(lambda x=x: xp.zeros_like(x) for x in arrays))
    root = _COVARIANCE_ROOTS[len(arrays) - 1](a, *weights, rtol=rtol)
    x, to_x = drop_failed(backend, results[0], cotangents[0])
    is_failed = xp.isnan(results[1])[..., None, :]
    to_residuals = like(backend, xp.where(is_failed, 0, cotangents[1][..., None, :]), a)
    design = drop_nonfinite(backend, a)
    errors = xp.where(is_failed | ~xp.isfinite(b), 0, b - matmul(design, x))
    if weights:
        column = real(backend, weights[0])[..., None]
        is_included = (column > 0) & (column < math.inf)
        factors = like(backend, xp.where(is_included, column, 0), a)

    def weight_rows(y: Array) -> Array:
        return y * factors if weights else y

    # C = G Gᴴ may overflow where G does not, so one G is divided by its magnitude.
    magnitude = xp.sum(xp.abs(backend.stop_gradient(root)), axis=(-2, -1), keepdims=True)
    magnitude = xp.where(magnitude == 0, 1, magnitude)
    unit_root, magnitude = divide_by_real(backend, root, magnitude), like(backend, magnitude, a)

    def multiply_by_covariance(y: Array) -> Array:
        return matmul(unit_root, matmul(adjoint(backend, root), y))

    z = multiply_by_covariance(to_x)
    fitted = matmul(design, z) * magnitude
    to_b = weight_rows(fitted + 2 * to_residuals * errors)

    def to_a() -> Array:
        has_null_space = per_matrix(results[2] < a.shape[-1])
        is_kept = xp.any(root != 0, axis=-1, keepdims=True)  # A noise column has no gradient.
        null_part = to_x - matmul(adjoint(backend, design), weight_rows(fitted))
        null_part = xp.where(has_null_space & is_kept, null_part, 0)
        preimage = weight_rows(matmul(design, multiply_by_covariance(x)) * magnitude)
        preimage = xp.where(has_null_space, preimage, 0)
        return (
            sum_outer(backend, weight_rows(errors) * magnitude, z, a)
            - sum_outer(backend, to_b, x, a)
            + sum_outer(backend, preimage, null_part, a)
        )

    def to_weights() -> Array:
        terms = real(backend, conj(backend, errors) * (fitted + to_residuals * errors))
        gradient = xp.sum(xp.where(is_included, terms, 0), axis=-1)
        return sum_to(backend, like(backend, gradient, a), weights[0])

    gradients = (to_a, lambda: sum_to(backend, to_b, b), to_weights)
    return compute_needed(needs_gradient, *gradients[: len(arrays)])


_RESULT_DTYPES = ("same", "real", "int32")

_UNWEIGHTED = Operator(
    "lstsq",
    ("a", "b"),
    "mn,mr->nr,r,",
    _validate_shapes,
    least_squares.solve_least_squares,
    _pullback,
    reads=("a", "b", "weights", 0, 1, 2),
    result_dtypes=_RESULT_DTYPES,
    named_results=LstsqResult,
    stages=(
        OperatorSpec(
            "lstsq_factor_stage",
            ("a",),
            "mn->mk,kk,nk,",
            lambda *shapes, **options: None,
            least_squares.run_factor_stage,
        ),
        OperatorSpec(
            "lstsq_solution_stage",
            ("basis", "upper", "expansion", "rank", "b"),
            "mk,kk,nk,,mr->nr,r,",
            lambda *shapes, **options: None,
            least_squares.run_solution_stage,
            result_dtypes=_RESULT_DTYPES,
        ),
    ),
    routine="gels",
)

_LSTSQ = replace(
    _UNWEIGHTED,
    operands=("a", "b", "weights"),
    axes="mn,mr,m->nr,r,",
    stages=None,
    without_last_operand=_UNWEIGHTED,
)


@public(_LSTSQ)
def lstsq(
    a: Operand[ArrayT],
    b: Operand[ArrayT],
    /,
    weights: Operand[ArrayT] | None = None,
    *,
    rtol: float | None = None,
    vector: bool = False,
) -> LstsqResult[ArrayT]:
    """Minimize `sum(weights * abs(a x - b)**2)` for each column of `b`, by QR factorization.

    Each matrix has its own rank. A weighted column shorter than `rtol` times the longest counts as
    zero, unless it is a nonzero constant. The others are scaled to equal length, and one that is
    within `rtol` of the span of those before it, in the order of column pivoting, is dependent.
    Below full rank the solution has minimum norm, and the gradient is that at constant rank.

    NaN or infinity in `a` or `weights` gives NaN and rank -1 for that matrix; in `b`, NaN for that
    column. A matrix that broadcasts against many right-hand sides is factored once.

    Examples:
        >>> import anyops
        >>> nan = float("nan")
        >>> fit = anyops.lstsq([[1, 0], [1, 1], [1, 2], [1, 3]], [1, 3, nan, 7], [1, 1, 0, 1])
        >>> print(fit.solution.round(6), fit.rank)
        [1. 2.] 2

    Args:
        a: The design matrices, shape `(*, m, n)`.
        b: Shape `(*, m, r)`, or `(m,)`.
        weights: Shape `(*, m)`. A row of weight 0 is left out even if it holds NaN, and has no
            gradient. A weight that is negative or not real counts as NaN.
        rtol: The default is `(n + 4 * sqrt(m)) * eps`.
        vector: `b` is a stack of vectors, `(*, m)`.

    Returns:
        `(solution, residuals, rank)`, of shapes `(*, n, r)`, `(*, r)` and `(*)`, without `r` for
        vectors. `residuals` is the weighted sum of squares at any rank, and `rank` is int32.
    """
    result: LstsqResult[ArrayT] = (
        _UNWEIGHTED(a, b, rtol=rtol, vector=vector)
        if weights is None
        else _LSTSQ(a, b, weights, rtol=rtol, vector=vector)
    )
    return result
