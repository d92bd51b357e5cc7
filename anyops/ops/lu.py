"""The LU factorization with partial pivoting, and solving with it."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from anyops.calls.declaration import Operator, public
from anyops.core.aliases import Array, ArrayT, Operand
from anyops.core.errors import SINGULAR
from anyops.core.options import OnError
from anyops.core.region import Region
from anyops.core.shapes import Shape, require_pivots, require_rank, right_hand_side, shape_of
from anyops.core.task import Arrays, KernelResult
from anyops.ops.lu_unpack import lu_unpack, lu_unpack_grad
from anyops.ops.products import matmul
from anyops.ops.singularity import classify_factors, compute_lu
from anyops.ops.steps import (
    compute_needed,
    drop_failed,
    drop_nonfinite,
    get_leading_block,
    screen_pivots,
    sum_outer,
    sum_to,
)
from anyops.ops.triangular import solve_triangular
from anyops.portable import matrices
from anyops.portable.backend import Backend
from anyops.portable.matrices import (
    fill_failed,
    identity_like,
    is_empty,
    per_matrix,
    solve_in_turn,
    triangle,
)


class LUFactors[T](NamedTuple):
    lu: T
    pivots: T


def _factor_rule(x: Shape) -> None:
    require_rank("x", x, 2)


def _factorize(backend: Backend, x: Array) -> KernelResult:
    xp, (lu, pivots) = backend.xp, compute_lu(backend, x)
    # Kernels disagree on how NaN spreads, and on the pivots that it selects.
    is_invalid = ~xp.all(xp.isfinite(lu), axis=(-2, -1))
    if backend.try_evaluate_any(is_invalid) is not False:
        no_swaps = matrices.like(backend, backend.positions(pivots, -1) + 1, pivots)
        pivots = xp.where(per_matrix(is_invalid, 1), no_swaps, pivots)
    return KernelResult((fill_failed(backend, lu, is_invalid), pivots))


def _swap_rows(backend: Backend, pivots: Array, x: Array, *, reverse: bool) -> Array:
    return x if is_empty(x) else backend.swap_rows(x, pivots, reverse=reverse)


def _factor_pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
) -> Arrays:
    # For a square Pᵀ A = L U, the gradient is P L⁻ᴴ (Ū + strict_lower(Lᴴ L̄ - Ū Uᴴ) U⁻ᴴ).
    # The last pivot divides a zero column. No derivative exists at any other zero pivot, so 1
    # replaces each of them, which keeps the gradient of a zero cotangent zero.
    # Further columns are U₂ = L⁻¹ A₂, and further rows L₂ = A₂ U⁻¹: triangular solves, whose
    # gradients add to those of the square factors.
    adjoint = partial(matrices.adjoint, backend)
    xp, pivots = backend.xp, results[1]
    lu, cotangent = drop_failed(backend, results[0], cotangents[0])
    rows, cols = lu.shape[-2:]
    k = min(rows, cols)
    square, to_square = get_leading_block(lu, k, k), get_leading_block(cotangent, k, k)

    divisor = xp.where(backend.make_region_mask(square, Region.DIAGONAL) & (square == 0), 1, square)

    def over_lower(b: Array) -> Array:  # L⁻ᴴ b
        return solve_triangular(square, b, upper=False, adjoint=True, unit_diagonal=True)

    def over_upper(b: Array) -> Array:  # b U⁻ᴴ
        return adjoint(solve_triangular(divisor, adjoint(b), upper=True, on_error="nan"))

    to_lower = to_upper = to_square
    if cols > k:
        to_trailing = over_lower(cotangent[..., k:])
        to_lower = to_square - matmul(to_trailing, adjoint(lu[..., k:]))
    elif rows > k:
        to_trailing = over_upper(cotangent[..., k:, :])
        to_upper = to_square - matmul(adjoint(lu[..., k:, :]), to_trailing)
    _, lower, upper = lu_unpack(square, pivots, unpack_pivots=False)
    to_lower = triangle(backend, to_lower, upper=False, strict=True)
    to_upper = triangle(backend, to_upper, upper=True)
    middle = matmul(adjoint(lower), to_lower) - matmul(to_upper, adjoint(upper))
    gradient = over_lower(
        to_upper + over_upper(triangle(backend, middle, upper=False, strict=True))
    )
    if rows != cols:
        gradient = xp.concat([gradient, to_trailing], axis=-1 if cols > k else -2)
    return (_swap_rows(backend, pivots, gradient, reverse=True),)


_LU_FACTOR = Operator(
    "lu_factor",
    ("x",),
    "mn->mn,k",
    _factor_rule,
    _factorize,
    _factor_pullback,
    reads=(0, 1),
    result_dtypes=("same", "int32"),
    named_results=LUFactors,
    routine="getrf",
)


@public(_LU_FACTOR)
def lu_factor(x: Operand[ArrayT], /) -> LUFactors[ArrayT]:
    """The factorization `x = P L U` with partial pivoting, packed as LAPACK packs it.

    A singular matrix factors without error or NaN, and has zero or rounding noise on `U`'s
    diagonal. A matrix with NaN or infinity, or whose factors overflow, gives NaN and no row swaps.

    Examples:
        >>> import anyops
        >>> lu, pivots = anyops.lu_factor([[1, 2], [4, 4]])
        >>> lu.tolist(), pivots.tolist()
        ([[4.0, 4.0], [0.25, 1.0]], [2, 2])

    Args:
        x: Shape `(*, m, n)`.

    Returns:
        `(lu, pivots)`. `lu` holds `L` below its diagonal and `U` on and above it. `pivots` are
        1-based int32 row swaps, applied in order, of shape `(*, min(m, n))`.
    """
    result: LUFactors[ArrayT] = _LU_FACTOR(x)
    return result


def _solve_rule(lu: Shape, pivots: Shape, b: Shape, *, vector: bool, **_: Any) -> str:
    core = right_hand_side("lu", lu, b, vector)
    require_pivots(lu, pivots)
    return f"nn,n,{core}->{core}"


def substitute(backend: Backend, lu: Array, pivots: Array, b: Array, *, adjoint: bool) -> Array:
    """Solve with factors whose pivots are known to be valid."""
    solve = partial(backend.solve_triangular, lu, adjoint=adjoint)
    over_lower = partial(solve, upper=False, unit_diagonal=True)
    over_upper = partial(solve, upper=True, unit_diagonal=False)
    reorder = partial(_swap_rows, backend, pivots, reverse=adjoint)
    return reorder(over_lower(over_upper(b))) if adjoint else over_upper(over_lower(reorder(b)))


def _solve(
    backend: Backend, lu: Array, pivots: Array, b: Array, *, adjoint: bool, rtol: float | None
) -> KernelResult:
    pivots, invalid_pivots = screen_pivots(backend, lu, pivots)
    x = solve_in_turn(backend, lu, b, partial(substitute, backend, lu, pivots, adjoint=adjoint))
    is_singular, is_invalid = classify_factors(backend, lu, rtol)
    x = fill_failed(backend, x, is_invalid | backend.xp.any(invalid_pivots, axis=-1))
    return KernelResult((x,), is_singular, invalid_pivots)


def _solve_pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
    *,
    adjoint: bool,
    rtol: float | None,
) -> Arrays:
    # With -u vᴴ the gradient for A = P L U, L gets -Pᵀ u (U v)ᴴ and U gets -Lᴴ Pᵀ u vᴴ.
    (lu, pivots, b), (x,) = arrays, results
    g = lu_solve(lu, pivots, cotangents[0], adjoint=not adjoint, rtol=0, on_error="nan")
    x, g = drop_failed(backend, x, g)

    def to_lu() -> Array:
        u, v = (x, g) if adjoint else (g, x)
        if shape_of(u)[:-2] != shape_of(lu)[:-2] or u.shape[-1] > u.shape[-2]:
            u, v = sum_outer(backend, u, v, lu), identity_like(backend, lu)  # A shorter form.
        u = -_swap_rows(backend, screen_pivots(backend, lu, pivots)[0], u, reverse=False)
        _, lower, upper = lu_unpack(drop_nonfinite(backend, lu), pivots, unpack_pivots=False)
        return lu_unpack_grad(
            matmul(u, matrices.adjoint(backend, matmul(upper, v))),
            matmul(matmul(matrices.adjoint(backend, lower), u), matrices.adjoint(backend, v)),
        )

    return compute_needed(needs_gradient, to_lu, lambda: None, lambda: sum_to(backend, g, b))


_LU_SOLVE = Operator(
    "lu_solve",
    ("lu", "pivots", "b"),
    "nn,n,nr->nr",
    _solve_rule,
    _solve,
    _solve_pullback,
    reads=("lu", "pivots", 0),
    pivots_index=1,
    independent="r",
    failure=SINGULAR,
    routine="getrs",
)


@public(_LU_SOLVE)
def lu_solve(
    lu: Operand[ArrayT],
    pivots: Operand[ArrayT],
    b: Operand[ArrayT],
    /,
    *,
    adjoint: bool = False,
    vector: bool = False,
    rtol: float | None = None,
    on_error: OnError = "raise",
) -> ArrayT:
    """Solve `A x = b` from the result of `lu_factor(A)`.

    Examples:
        >>> import anyops
        >>> anyops.lu_solve(*anyops.lu_factor([[1, 2], [4, 4]]), [3, 8])
        array([1., 1.])

    Args:
        lu: Shape `(*, n, n)`.
        pivots: 1-based row swaps, shape `(*, n)` with `lu`'s batch shape.
        b: Shape `(*, n, r)`, or `(n,)`.
        adjoint: Solve `Aᴴ x = b` instead.
        vector: `b` is a stack of vectors, `(*, n)`.
        rtol: As in `solve`. The factors are given, so there is no retry.
        on_error: `"nan"` gives NaN for a singular matrix instead of raising.

    Returns:
        `x`, shaped like `b` over the broadcast batch.

    Raises:
        SingularMatrixError: A pivot is zero to within `rtol`.
        ValueError: Pivot `i` (from 1) is outside `i..n`.
    """
    result: ArrayT = _LU_SOLVE(
        lu, pivots, b, adjoint=adjoint, vector=vector, rtol=rtol, on_error=on_error
    )
    return result
