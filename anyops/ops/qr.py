"""The QR factorization."""

from collections.abc import Sequence
from typing import NamedTuple

from anyops.calls.declaration import Operator, public
from anyops.core.aliases import Array, ArrayT, Operand
from anyops.core.region import Region
from anyops.core.shapes import Shape, require_rank
from anyops.core.task import Arrays, KernelResult
from anyops.ops.products import matmul
from anyops.ops.triangular import solve_triangular
from anyops.portable.backend import Backend
from anyops.portable.householder import QRMode
from anyops.portable.matrices import adjoint, is_empty, mirror_lower, triangle
from anyops.portable.scaled_qr import factor_scaled_qr

_AXES_BY_MODE = {"reduced": "mn->mk,kn", "complete": "mn->mm,mn", "r": "mn->-,kn"}


class QRResult[T](NamedTuple):
    Q: T
    R: T


def _validate_shape(x: Shape, *, mode: QRMode) -> str:
    require_rank("x", x, 2)
    return _AXES_BY_MODE[mode]


def _factorize(backend: Backend, x: Array, *, mode: QRMode) -> KernelResult:
    if backend.has_chunks and not is_empty(x):
        # Each node of the tree scales its own chunk, so that no chunk waits for all the others.
        q, r = backend.qr(x, mode)
        return KernelResult((r,) if q is None else (q, r))
    return KernelResult(factor_scaled_qr(backend, x, mode))


def _pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
    *,
    mode: QRMode,
) -> Arrays:
    # For a square R, Qᴴ dx R⁻¹ = Qᴴ dQ + dR R⁻¹ is a skew-Hermitian plus an upper triangular
    # matrix. So the gradient is (Q̄ + Q M) R⁻ᴴ, with M the mirrored lower part of R R̄ᴴ - Q̄ᴴ Q.
    xp, (x,) = backend.xp, arrays
    (row_count, column_count), k = x.shape[-2:], min(x.shape[-2:])
    if is_empty(x):
        return (xp.zeros_like(x),)
    q, r = qr(x) if mode == "r" else results
    to_q, to_r = (xp.zeros_like(q), *cotangents) if mode == "r" else cotangents
    q, to_q = (xp.where(xp.isnan(q), 0, y) for y in (q, to_q))
    r, to_r = (xp.where(xp.isnan(r), 0, y) for y in (r, triangle(backend, to_r, upper=True)))
    if mode == "complete" and row_count > k:
        # The complement Q₂ follows the range of Q₁ without rotating: dQ₂ = -Q₁ dQ₁ᴴ Q₂.
        q, complement, r, to_r = q[..., :k], q[..., k:], r[..., :k, :], to_r[..., :k, :]
        to_q = to_q[..., :k] - matmul(complement, matmul(adjoint(backend, to_q[..., k:]), q))
    if column_count > k:  # The further columns of R are Qᴴ x₂.
        to_q = to_q + matmul(q, matmul(r[..., k:], adjoint(backend, to_r[..., k:])))
        r, to_r, to_trailing = r[..., :k], to_r[..., :k], matmul(q, to_r[..., k:])
    middle = matmul(r, adjoint(backend, to_r)) - matmul(adjoint(backend, to_q), q)
    # No derivative exists at a zero pivot. Replacing it keeps a zero cotangent's gradient zero.
    r = xp.where(backend.make_region_mask(r, Region.DIAGONAL) & (r == 0), 1, r)
    numerator = adjoint(backend, to_q + matmul(q, mirror_lower(backend, middle)))
    gradient = adjoint(backend, solve_triangular(r, numerator, upper=True, on_error="nan"))
    return (xp.concat([gradient, to_trailing], axis=-1) if column_count > k else gradient,)


_QR = Operator(
    "qr",
    ("x",),
    "mn->mk,kn",
    _validate_shape,
    _factorize,
    _pullback,
    reads=("x", 0, 1),
    named_results=QRResult,
    routine="geqrf",
)


@public(_QR)
def qr(x: Operand[ArrayT], /, *, mode: QRMode = "reduced") -> QRResult[ArrayT]:
    """The factorization `x = Q R`, with orthonormal columns in `Q` and an upper triangular `R`.

    The diagonal of `R` is real and not negative, so the factors of a matrix of full rank are the
    same on every backend. A matrix with NaN or infinity gives NaN.

    The gradient exists where the first `k = min(m, n)` columns are independent. In mode
    `"complete"` the last `m - k` columns of `Q` are an arbitrary basis of their span, and the
    gradient is that of a loss that does not depend on the choice.

    Examples:
        >>> import anyops
        >>> anyops.qr([[3, 1], [4, 2]]).R
        array([[5. , 2.2],
               [0. , 0.4]])

    Args:
        x: Shape `(*, m, n)`.
        mode: `"reduced"`, `"complete"`, or `"r"`, which does not compute `Q`.

    Returns:
        `(Q, R)`, of shapes `(*, m, k)` and `(*, k, n)`; in mode `"complete"`, `(*, m, m)` and
        `(*, m, n)`. In mode `"r"`, `Q` is `None`.
    """
    result: QRResult[ArrayT] = _QR(x, mode=mode)
    return result
