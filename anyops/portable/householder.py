"""The QR factorization for any compliant library: no writes in place, no data-dependent shapes."""

from typing import Literal

from anyops.core.aliases import Array
from anyops.core.dtypes import get_float_limits
from anyops.portable.kernels import compute_magnitude, divide_parts
from anyops.portable.matrices import adjoint, conj, is_complex, like, real
from anyops.portable.steps import Steps

QRMode = Literal["reduced", "complete", "r"]


def divide_by_real(backend: Steps, x: Array, divisor: Array) -> Array:
    return divide_parts(backend, x, divisor) if is_complex(backend, x) else x / divisor


def sum_column_squares(backend: Steps, x: Array) -> Array:
    """Return the squared norm of each column, shape `(*, 1, n)`."""
    return backend.xp.sum(real(backend, x * conj(backend, x)), axis=-2, keepdims=True)


def normalize_columns(backend: Steps, x: Array) -> tuple[Array, Array]:
    """Return `x` with columns of norm 1 or 0, and the norms, whose squares may overflow."""
    xp = backend.xp
    _, min_scale, max_scale = get_float_limits(backend.dtype_name(x.dtype))
    maxima = xp.max(compute_magnitude(backend, x), axis=-2, keepdims=True)
    scales = xp.where(
        maxima < min_scale, min_scale, xp.where(maxima > max_scale, max_scale, maxima)
    )
    scaled = x * like(backend, 1 / scales, x)
    norms = xp.sqrt(sum_column_squares(backend, scaled))
    return scaled * like(backend, 1 / xp.where(norms == 0, 1, norms), x), norms * scales


def make_reflector(backend: Steps, column: Array) -> tuple[Array, Array, Array]:
    """Return `v`, `tau` and the real `beta` with `(I - tau v vᴴ)ᴴ column = beta e₁`."""
    xp, (unit, norm) = backend.xp, normalize_columns(backend, column)
    alpha = unit[..., :1, :]
    sign = xp.where(real(backend, alpha) < 0, -1, xp.ones_like(alpha))
    head = alpha + sign
    v = xp.where(backend.positions(column, -2)[:, None] == 0, 1, unit / head)
    return v, xp.where(norm == 0, 0, head * sign), -sign * like(backend, norm, column)


def apply_reflectors(backend: Steps, v: Array, t: Array, x: Array) -> Array:
    """Return `(I - v t vᴴ) x`."""
    return x - backend.matmul(v, backend.matmul(t, backend.matmul(adjoint(backend, v), x)))


def _factor_panel(backend: Steps, panel: Array) -> tuple[Array, Array, Array]:
    """Return `v`, `t` and the square `R` of a tall panel, whose `Q` is `I - v t vᴴ`."""
    xp, half = backend.xp, panel.shape[-1] // 2
    if not half:
        return make_reflector(backend, panel)

    def join_blocks(first: Array, off_diagonal: Array, second: Array) -> Array:
        zeros = xp.zeros_like(xp.matrix_transpose(off_diagonal))
        rows = xp.concat([first, off_diagonal], axis=-1), xp.concat([zeros, second], axis=-1)
        return xp.concat(rows, axis=-2)

    v1, t1, r1 = _factor_panel(backend, panel[..., :half])
    trailing = apply_reflectors(backend, v1, adjoint(backend, t1), panel[..., half:])
    v2, t2, r2 = _factor_panel(backend, trailing[..., half:, :])
    v2 = xp.concat([xp.zeros_like(trailing[..., :half, :]), v2], axis=-2)
    off_diagonal = backend.matmul(t1, backend.matmul(backend.matmul(adjoint(backend, v1), v2), t2))
    return (
        xp.concat([v1, v2], axis=-1),
        join_blocks(t1, -off_diagonal, t2),
        join_blocks(r1, trailing[..., :half, :], r2),
    )


def make_identity(backend: Steps, x: Array, row_count: int, column_count: int) -> Array:
    """Return one rectangular identity matrix with the dtype and the device of `x`."""
    rows, columns = (backend.arange(size, backend.device(x)) for size in (row_count, column_count))
    return like(backend, rows[:, None] == columns, x)


def pad_rows(backend: Steps, r: Array, x: Array) -> Array:
    """Append zero rows to the reduced `R` of `x`, which gives the complete one."""
    if r.shape[-2] == x.shape[-2]:
        return r
    return backend.xp.concat([r, backend.xp.zeros_like(x[..., r.shape[-2] :, :])], axis=-2)


def factor_qr(backend: Steps, x: Array, mode: QRMode) -> tuple[Array | None, Array]:
    """Halve the matrix down to single columns, so that nearly all arithmetic is in `matmul`."""
    row_count, k = x.shape[-2], min(x.shape[-2:])
    v, t, r = _factor_panel(backend, x[..., :k])
    if x.shape[-1] > k:
        trailing = apply_reflectors(backend, v, adjoint(backend, t), x[..., k:])
        r = backend.xp.concat([r, trailing], axis=-1)
    if mode == "r":
        return None, r
    width = row_count if mode == "complete" else k
    product = backend.matmul(v, backend.matmul(t, adjoint(backend, v[..., :width, :])))
    q = make_identity(backend, x, row_count, width) - product
    return q, pad_rows(backend, r, x) if mode == "complete" else r


def eliminate_column(
    backend: Steps, step: int | Array, x: Array, ranks: Array
) -> tuple[Array, Array]:
    """Take one step of `find_column_order`, with shapes that do not depend on `step`.

    `ranks` holds the step at which each column was taken, and the number of columns for the others.
    """
    xp, column_count, columns = backend.xp, x.shape[-1], backend.positions(x, -1)
    squares = xp.where(ranks < step, -1, sum_column_squares(backend, x))
    # Not argmax, which some libraries lack on devices without 64-bit integers.
    is_excluded = (ranks < step) | (squares < xp.max(squares, axis=-1, keepdims=True))
    is_taken = columns == xp.min(xp.where(is_excluded, column_count, columns), axis=-1)[..., None]
    unit, _ = normalize_columns(backend, xp.sum(xp.where(is_taken, x, 0), axis=-1, keepdims=True))
    for _ in range(2):  # The second projection removes the rounding errors of the first.
        x = x - unit * backend.matmul(adjoint(backend, unit), x)
    return x, xp.where(is_taken, step, ranks)


def find_column_order(backend: Steps, x: Array) -> Array:
    """Return the order of column pivoting, by Gram-Schmidt steps."""
    xp, columns, step_count = backend.xp, backend.positions(x, -1), min(x.shape[-2:])
    ranks = like(backend, xp.zeros_like(real(backend, x[..., :1, :])), columns) + x.shape[-1]
    _, ranks = backend.iterate(
        lambda *state: eliminate_column(backend, *state), step_count, x, ranks
    )
    ranks = ranks[..., 0, :]
    if step_count < x.shape[-1]:  # The columns that were never taken keep their order.
        is_left = like(backend, ranks >= step_count, ranks)
        counts = xp.cumulative_sum(is_left, axis=ranks.ndim - 1, dtype=ranks.dtype)
        ranks = xp.where(ranks < step_count, ranks, counts + (step_count - 1))
    return backend.invert_order(ranks)
