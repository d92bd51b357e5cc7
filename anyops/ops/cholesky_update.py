"""Updating a Cholesky factor for a change of low rank."""

import math
from collections.abc import Sequence

from anyops.calls.declaration import Operator, public
from anyops.core.aliases import Array, ArrayT, Operand
from anyops.core.errors import Failure, NotPositiveDefiniteError
from anyops.core.options import OnError
from anyops.core.shapes import Shape, right_hand_side
from anyops.core.task import Arrays, KernelResult
from anyops.core.tolerances import get_cholesky_rtol
from anyops.ops.cholesky import cholesky_gradient
from anyops.ops.products import matmul
from anyops.ops.steps import compute_needed, drop_nonfinite, sum_to
from anyops.portable.backend import Backend
from anyops.portable.folding import broadcast_batches
from anyops.portable.matrices import conj, fill_failed, is_empty, real, triangle

_NOT_POSITIVE_DEFINITE = Failure(
    NotPositiveDefiniteError,
    "is not positive definite after the update by v, or one of them has NaN or infinity. "
    "Downdate only by vectors that the matrix contains",
)


def _validate_shapes(factor: Shape, v: Shape, *, vector: bool, **options: object) -> str:
    return f"nn,{right_hand_side('factor', factor, v, vector, rhs_name='v')}->nn"


def _update(
    backend: Backend, factor: Array, v: Array, *, upper: bool, downdate: bool
) -> KernelResult:
    xp, template = backend.xp, factor
    if upper:  # The transpose of Uᴴ U + v vᴴ is Uᵀ (Uᵀ)ᴴ + v̄ v̄ᴴ.
        factor, v = xp.matrix_transpose(factor), conj(backend, v)
    if v.shape[-1] == 0:
        v = xp.sum(v, axis=-1, keepdims=True)
    factor, v = broadcast_batches(xp, triangle(backend, factor, upper=False), v)
    if backend.differentiates_bodies:  # The derivative would multiply a zero cotangent by NaN.
        is_finite = xp.all(xp.isfinite(xp.concat([factor, v], axis=-1)), axis=(-2, -1))
        factor, v = (xp.where(is_finite[..., None, None], x, 0) for x in (factor, v))
    updated = factor * 1 if is_empty(factor) else backend.update_cholesky(factor, v, downdate)
    roots = real(backend, backend.diagonal(updated))
    min_roots = 0
    if downdate:  # What remains of a pivot after cancellation may be rounding noise.
        rtol = get_cholesky_rtol(None, backend.dtype_name(factor.dtype))
        min_roots = math.sqrt(rtol) * xp.abs(backend.diagonal(factor))
    failed = ~xp.all((roots > min_roots) & (roots < math.inf), axis=-1)
    updated = fill_failed(backend, updated, failed)
    outputs = (xp.matrix_transpose(updated) if upper else updated,)
    return KernelResult(outputs, _reduce_failures(backend, failed, template))


def _reduce_failures(backend: Backend, failed: Array, factor: Array) -> Array:
    """Return the mask of the matrices of `factor` that fail with any `v` that they meet."""
    if tuple(failed.shape) == tuple(factor.shape[:-2]):
        return failed
    counts = backend.cast(failed, "float32")[..., None, None]
    return sum_to(backend, counts, factor[..., :1, :1])[..., 0, 0] > 0


def _pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
    *,
    upper: bool,
    downdate: bool,
) -> Arrays:
    # With G the Hermitian gradient for L Lᴴ ± v vᴴ, L gets the triangle of 2 G L and v gets ±2 G v.
    factor, v = arrays
    doubled = 2 * cholesky_gradient(results[0], cotangents[0], upper=upper)

    def to_factor() -> Array:
        read = triangle(backend, drop_nonfinite(backend, factor), upper=upper)
        total = sum_to(backend, doubled, factor)
        return triangle(backend, matmul(read, total) if upper else matmul(total, read), upper=upper)

    def to_v() -> Array:
        gradient = sum_to(backend, matmul(doubled, drop_nonfinite(backend, v)), v)
        return -gradient if downdate else gradient

    return compute_needed(needs_gradient, to_factor, to_v)


_CHOLESKY_UPDATE = Operator(
    "cholesky_update",
    ("factor", "v"),
    "nn,nr->nn",
    _validate_shapes,
    _update,
    _pullback,
    reads=("factor", "v", 0),
    failure=_NOT_POSITIVE_DEFINITE,
    routine="tpqrt",
)


@public(_CHOLESKY_UPDATE)
def cholesky_update(
    factor: Operand[ArrayT],
    v: Operand[ArrayT],
    /,
    *,
    upper: bool = False,
    downdate: bool = False,
    vector: bool = False,
    on_error: OnError = "raise",
) -> ArrayT:
    """The Cholesky factor of `x + v vᴴ` from that of `x`, in O(n²) for each column of `v`.

    Only one triangle of `factor` is read. It may be singular, as long as the result is not.

    Examples:
        >>> import anyops
        >>> anyops.cholesky_update([[2, 0], [1, 2]], [1, 1]).round(5)
        array([[2.23607, 0.     ],
               [1.34164, 2.04939]])

    Args:
        factor: `L` with `x = L Lᴴ`, shape `(*, n, n)`.
        v: Shape `(*, n, r)`, or `(n,)`.
        upper: `factor` and the result are `U`, with `x = Uᴴ U`.
        downdate: Factor `x - v vᴴ` instead.
        vector: `v` is a stack of vectors, `(*, n)`.
        on_error: `"nan"` gives NaN (and a zero gradient) for a failed matrix instead of raising.

    Returns:
        The factors, shape `(*, n, n)` over the broadcast batch.

    Raises:
        NotPositiveDefiniteError: The new matrix is not positive definite to within rounding, or
            an operand has NaN or infinity. Its `index` is in the batch of `factor`.
    """
    result: ArrayT = _CHOLESKY_UPDATE(
        factor, v, upper=upper, downdate=downdate, vector=vector, on_error=on_error
    )
    return result
