"""Solving with a triangular matrix."""

from collections.abc import Sequence
from functools import partial

from anyops.calls.declaration import Operator, public
from anyops.core.aliases import Array, ArrayT, Operand
from anyops.core.errors import Failure, SingularMatrixError
from anyops.core.options import OnError
from anyops.core.shapes import solve_rule
from anyops.core.task import Arrays, KernelResult
from anyops.ops.steps import compute_needed, drop_failed, has_zero_pivot, sum_outer, sum_to
from anyops.portable.backend import Backend
from anyops.portable.matrices import fill_failed, solve_in_turn, triangle

ZERO_ON_DIAGONAL = Failure(
    SingularMatrixError, "is singular (it has a zero on its diagonal). Check how it was made"
)


def _solve(
    backend: Backend, a: Array, b: Array, *, upper: bool, adjoint: bool, unit_diagonal: bool
) -> KernelResult:
    substitute = partial(
        backend.solve_triangular, a, upper=upper, adjoint=adjoint, unit_diagonal=unit_diagonal
    )
    x = solve_in_turn(backend, a, b, substitute)
    if unit_diagonal:
        return KernelResult((x,))
    failed = has_zero_pivot(backend, a)
    return KernelResult((fill_failed(backend, x, failed),), failed)


def _pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
    *,
    upper: bool,
    adjoint: bool,
    unit_diagonal: bool,
) -> Arrays:
    # From a x = b, dx = a⁻¹ (db - da x). So b gets g = a⁻ᴴ x̄, and a gets -g xᴴ where it is read.
    (a, b), (x,) = arrays, results
    g = solve_triangular(
        a,
        cotangents[0],
        upper=upper,
        adjoint=not adjoint,
        unit_diagonal=unit_diagonal,
        on_error="nan",
    )
    x, g = drop_failed(backend, x, g)
    u, v = (x, g) if adjoint else (g, x)
    return compute_needed(
        needs_gradient,
        lambda: triangle(backend, sum_outer(backend, -u, v, a), upper=upper, strict=unit_diagonal),
        lambda: sum_to(backend, g, b),
    )


_SOLVE_TRIANGULAR = Operator(
    "solve_triangular",
    ("a", "b"),
    "nn,nr->nr",
    solve_rule("a"),
    _solve,
    _pullback,
    reads=("a", 0),
    independent="r",
    failure=ZERO_ON_DIAGONAL,
    routine="trsm",
)


@public(_SOLVE_TRIANGULAR)
def solve_triangular(
    a: Operand[ArrayT],
    b: Operand[ArrayT],
    /,
    *,
    upper: bool,
    adjoint: bool = False,
    unit_diagonal: bool = False,
    vector: bool = False,
    on_error: OnError = "raise",
) -> ArrayT:
    """Solve `a x = b` for a triangular `a`, reading only that triangle.

    Examples:
        >>> import anyops
        >>> anyops.solve_triangular([[2, 99], [1, 2]], [2, 5], upper=False)
        array([1., 2.])

    Args:
        a: Shape `(*, n, n)`.
        b: Shape `(*, n, r)`, or `(n,)`.
        upper: Which triangle to read. It is required, because the libraries' defaults disagree.
        adjoint: Solve `aᴴ x = b` instead.
        unit_diagonal: Take the diagonal to be ones, without reading it.
        vector: `b` is a stack of vectors, `(*, n)`.
        on_error: `"nan"` gives NaN for a singular matrix instead of raising.

    Returns:
        `x`, shaped like `b` over the broadcast batch.

    Raises:
        SingularMatrixError: A diagonal entry is zero.
    """
    result: ArrayT = _SOLVE_TRIANGULAR(
        a,
        b,
        upper=upper,
        adjoint=adjoint,
        unit_diagonal=unit_diagonal,
        vector=vector,
        on_error=on_error,
    )
    return result
