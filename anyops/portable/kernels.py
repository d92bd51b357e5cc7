"""Kernels for any compliant library: no writes in place, and no shapes that depend on data.

Each halves its matrix down to single columns, so nearly all arithmetic is in `matmul` and the
number of array operations grows linearly with the matrix size.
"""

import math

from anyops.core.aliases import Array
from anyops.portable.matrices import adjoint, is_complex, like, real, triangle
from anyops.portable.steps import Steps


def cholesky(backend: Steps, x: Array) -> Array:
    return triangle(backend, _cholesky_panel(backend, x), upper=False)


def _cholesky_panel(backend: Steps, panel: Array) -> Array:
    """Factor a diagonal block with the rows below it. The upper triangle is undefined."""
    xp, width = backend.xp, panel.shape[-1]
    if width == 1:
        pivot = real(backend, panel[..., :1, :])
        root = like(backend, xp.sqrt(xp.where(pivot > 0, pivot, math.nan)), panel)
        if panel.shape[-2] == 1:
            return root
        return xp.concat([root, panel[..., 1:, :] / root], axis=-2)
    half = width // 2
    left = _cholesky_panel(backend, panel[..., :half])
    update = backend.matmul(left[..., half:, :], adjoint(backend, left[..., half:width, :]))
    right = _cholesky_panel(backend, panel[..., half:, half:] - update)
    return xp.concat([left, xp.concat([panel[..., :half, half:], right], axis=-2)], axis=-1)


def solve_triangular(backend: Steps, a: Array, b: Array, upper: bool, unit: bool) -> Array:
    n = a.shape[-1]
    if n == 1:
        return b * backend.xp.ones_like(a) if unit else divide(backend, b, a)
    head, tail = slice(0, n // 2), slice(n // 2, n)
    first, second = (tail, head) if upper else (head, tail)
    solved = solve_triangular(backend, a[..., first, first], b[..., first, :], upper, unit)
    trailing_block = b[..., second, :] - backend.matmul(a[..., second, first], solved)
    trailing_block = solve_triangular(backend, a[..., second, second], trailing_block, upper, unit)
    return backend.xp.concat(
        [trailing_block, solved] if upper else [solved, trailing_block], axis=-2
    )


def divide(backend: Steps, x: Array, divisor: Array) -> Array:
    """`x / divisor`, also where a library's complex division would overflow or underflow."""
    if not is_complex(backend, x):
        return x / divisor
    scale = compute_magnitude(backend, divisor)
    return divide_parts(backend, x * (1 / divide_parts(backend, divisor, scale)), scale)


def compute_magnitude(backend: Steps, x: Array) -> Array:
    """Return `max(|re|, |im|)`, which unlike the modulus neither overflows nor rounds."""
    xp = backend.xp
    if not is_complex(backend, x):
        return xp.abs(x)
    return xp.maximum(xp.abs(xp.real(x)), xp.abs(xp.imag(x)))


def divide_parts(backend: Steps, z: Array, scale: Array) -> Array:
    """The complex `z` over the real `scale`, without complex division."""
    xp = backend.xp
    return like(backend, xp.real(z) / scale, z) + 1j * like(backend, xp.imag(z) / scale, z)


def lu_factor(backend: Steps, x: Array) -> tuple[Array, Array]:
    rows, cols = x.shape[-2:]
    lu, pivot_indices, order = _lu_panel(
        backend, x[..., : min(rows, cols)], backend.positions(x, -2)
    )
    if cols > rows:
        trailing_block = backend.take_rows(x[..., rows:], order)
        lu = backend.xp.concat(
            [lu, solve_triangular(backend, lu, trailing_block, False, True)], axis=-1
        )
    return lu, backend.cast(pivot_indices + 1, "int32")


def _lu_panel(backend: Steps, panel: Array, positions: Array) -> tuple[Array, Array, Array]:
    """A tall panel's packed factors, its 0-based pivots, and the row order that they give."""
    xp, (rows, width) = backend.xp, panel.shape[-2:]
    if width == 1:
        return _lu_column(backend, panel, positions[:rows])
    half = width // 2
    left, left_pivots, left_order = _lu_panel(backend, panel[..., :half], positions)
    right = backend.take_rows(panel[..., half:], left_order)
    top = solve_triangular(backend, left[..., :half, :], right[..., :half, :], False, True)
    trailing_block = right[..., half:, :] - backend.matmul(left[..., half:, :], top)
    trailing_block, trailing_pivots, trailing_order = _lu_panel(backend, trailing_block, positions)
    lu = xp.concat(
        [
            xp.concat([left[..., :half, :], top], axis=-1),
            xp.concat(
                [backend.take_rows(left[..., half:, :], trailing_order), trailing_block], axis=-1
            ),
        ],
        axis=-2,
    )
    reordered = backend.take_rows(left_order[..., half:, None], trailing_order)[..., 0]
    order = xp.concat([left_order[..., :half], reordered], axis=-1)
    return lu, xp.concat([left_pivots, trailing_pivots + half], axis=-1), order


def _lu_column(backend: Steps, column: Array, positions: Array) -> tuple[Array, Array, Array]:
    xp, entries = backend.xp, column[..., 0]
    size = xp.abs(real(backend, entries))
    if is_complex(backend, entries):
        size = size + xp.abs(xp.imag(entries))  # LAPACK's measure, so the same pivots.
    # Not argmax, which some libraries lack on devices without 64-bit integers.
    is_smaller = size < xp.max(size, axis=-1, keepdims=True)
    pivot_index = xp.min(
        xp.where(is_smaller, column.shape[-2] - 1, positions), axis=-1, keepdims=True
    )
    order = xp.where(positions == pivot_index, 0, xp.where(positions == 0, pivot_index, positions))
    column = backend.take_rows(column, order)
    pivot = column[..., :1, :]
    scaled = divide(backend, column, xp.where(pivot == 0, 1, pivot))
    return xp.where(positions[:, None] == 0, column, scaled), pivot_index, order
