"""The matrix product, and the pairwise term of a factorization machine."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

from anyops.calls.declaration import Operator, public
from anyops.core.aliases import Array, ArrayT, Operand
from anyops.core.shapes import Shape, differ, require_rank
from anyops.core.task import Arrays, KernelResult
from anyops.ops.steps import compute_needed, drop_failed, sum_outer
from anyops.portable.backend import Backend
from anyops.portable.matrices import adjoint, conj, is_empty, multiply


def _matmul_rule(x: Shape, y: Shape, *, vector: bool = False) -> str:
    require_rank("x", x, 1)
    require_rank("y", y, 1)
    rows, cols = "m" * (len(x) > 1), "n" * (len(y) > 1 and not vector)
    inner = y[-2] if cols else y[-1]
    if differ(x[-1], inner):
        raise ValueError(
            f"the inner sizes must match, got {x[-1]} for x of shape {x} "
            f"and {inner} for y of shape {y}"
        )
    return f"{rows}p,p{cols}->{rows}{cols}"


def _matmul(backend: Backend, x: Array, y: Array) -> KernelResult:
    return KernelResult((multiply(backend, x, y),))


def _left_gradient(backend: Backend, cotangent: Array, x: Array, y: Array) -> Array:
    return sum_outer(backend, cotangent, y, x)


def _right_gradient(backend: Backend, cotangent: Array, x: Array, y: Array) -> Array:
    return sum_outer(backend, adjoint(backend, x), adjoint(backend, cotangent), y)


def _matmul_pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
) -> Arrays:
    (x, y), (cotangent,) = arrays, cotangents
    return compute_needed(
        needs_gradient,
        lambda: _left_gradient(backend, cotangent, x, drop_failed(backend, y)[0]),
        lambda: _right_gradient(backend, cotangent, drop_failed(backend, x)[0], y),
    )


_MATMUL = Operator(
    "matmul",
    ("x", "y"),
    "mp,pn->mn",
    _matmul_rule,
    _matmul,
    _matmul_pullback,
    reads=("x", "y"),
    independent="mn",
    domain="numeric",
    routine="gemm",
)


@public(_MATMUL)
def matmul(x: Operand[ArrayT], y: Operand[ArrayT], /, *, vector: bool = False) -> ArrayT:
    """The matrix product `x @ y`, as the Array API standard defines it. Integers stay integers.

    Examples:
        >>> import anyops
        >>> anyops.matmul([[1, 2], [3, 4]], [1, 1])
        array([3, 7])

    Args:
        x: Shape `(*, m, p)`, or `(p,)` for a row.
        y: Shape `(*, p, n)`, or `(p,)` for a column.
        vector: `y` is a stack of vectors, `(*, p)`.

    Returns:
        Shape `(*, m, n)`, without the axis that a vector lacks.
    """
    result: ArrayT = _MATMUL(x, y, vector=vector)
    return result


class FusionResult[T](NamedTuple):
    out: T
    squared_x: T
    squared_y: T
    squared_xy: T


def _fusion_rule(x: Shape, y: Shape, *, scalar: complex, return_intermediates: bool) -> str | None:
    require_rank("x", x, 2)
    require_rank("y", y, 2)
    axes = _matmul_rule(x, y)
    return None if return_intermediates else axes


def _fusion(
    backend: Backend, x: Array, y: Array, *, scalar: complex, return_intermediates: bool
) -> KernelResult:
    pairs = multiply(backend, x, y) if is_empty(x, y) else backend.pairwise_matmul(x, y)
    out = pairs * (2 * scalar)
    if not return_intermediates:
        return KernelResult((out,))
    product = multiply(backend, x, y)
    return KernelResult((out, x * x, y * y, product * product))


def _fusion_pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
    *,
    scalar: complex,
    return_intermediates: bool,
) -> Arrays:
    (x,), (y,) = (drop_failed(backend, operand) for operand in arrays)
    # The constant factors go with the result's shape, which is much smaller than that of x.
    to_out = cotangents[0] * (2 * scalar.conjugate())
    to_xy2 = to_out + 2 * cotangents[3] if return_intermediates else to_out
    to_product, to_squares = conj(backend, matmul(x, y)) * to_xy2, -to_out

    def through_square(index: int, gradient: Array) -> Array:
        doubled = gradient + 2 * cotangents[1 + index] if return_intermediates else gradient
        return conj(backend, (x, y)[index]) * doubled

    return compute_needed(
        needs_gradient,
        lambda: (
            through_square(0, _left_gradient(backend, to_squares, x, y * y))
            + _left_gradient(backend, to_product, x, y)
        ),
        lambda: (
            through_square(1, _right_gradient(backend, to_squares, x * x, y))
            + _right_gradient(backend, to_product, x, y)
        ),
    )


_FUSION = Operator(
    "fusion_squared_mat_sub",
    ("x", "y"),
    "mp,pn->mn,0,1,mn",
    _fusion_rule,
    _fusion,
    _fusion_pullback,
    reads=("x", "y"),
    independent="mn",
    named_results=FusionResult,
)


@overload
def fusion_squared_mat_sub(
    x: Operand[ArrayT],
    y: Operand[ArrayT],
    /,
    *,
    scalar: complex = ...,
    return_intermediates: Literal[False] = ...,
) -> ArrayT: ...
@overload
def fusion_squared_mat_sub(
    x: Operand[ArrayT],
    y: Operand[ArrayT],
    /,
    *,
    scalar: complex = ...,
    return_intermediates: Literal[True],
) -> FusionResult[ArrayT]: ...
@public(_FUSION)
def fusion_squared_mat_sub(
    x: Any, y: Any, /, *, scalar: complex = 1.0, return_intermediates: bool = False
) -> Any:
    """`((x @ y)**2 - x**2 @ y**2) * scalar`, the pairwise term of a factorization machine.

    The squares are plain squares, also for complex input. The result is the sum of
    `t[p] * t[q]` over `p != q`, where `t = x[i, :] * y[:, j]`, and its error is relative to the sum
    of the moduli of those products, so one large feature does not erase the others.

    Examples:
        >>> import anyops
        >>> anyops.fusion_squared_mat_sub([[1, 2]], [[3], [4]], scalar=0.5)
        array([[24.]])

    Args:
        x: Shape `(*, m, p)`.
        y: Shape `(*, p, n)`.
        scalar: The factor on the difference.
        return_intermediates: Also return `x**2`, `y**2` and `(x @ y)**2`.

    Returns:
        Shape `(*, m, n)`; with the flag, `(out, squared_x, squared_y, squared_xy)`.
    """
    return _FUSION(x, y, scalar=scalar, return_intermediates=return_intermediates)
