"""The rank-one update of a Cholesky factor, for any compliant library."""

from anyops.core.aliases import Array
from anyops.portable.householder import divide_by_real
from anyops.portable.kernels import compute_magnitude
from anyops.portable.matrices import conj, like, real
from anyops.portable.steps import Steps


def rotate_column(
    backend: Steps, v: Array, column: Array, index: int | Array, *, downdate: bool
) -> tuple[Array, Array]:
    """Return `v` and column `index` of the factor after the rotation that eliminates `v[index]`.

    Both have shape `(*, n)`, and zeros before `index`. A pivot that has no root becomes 0.
    """
    xp, is_pivot = backend.xp, backend.positions(v, -1) == index
    pivot, entry = (xp.sum(xp.where(is_pivot, x, 0), axis=-1, keepdims=True) for x in (column, v))
    scale = xp.maximum(compute_magnitude(backend, pivot), compute_magnitude(backend, entry))
    scale = backend.stop_gradient(xp.where(scale == 0, 1, scale))
    pivot, entry = divide_by_real(backend, pivot, scale), divide_by_real(backend, entry, scale)
    first, second = (real(backend, x * conj(backend, x)) for x in (pivot, entry))
    square = first - second if downdate else first + second
    is_zero = square <= 0
    root = xp.sqrt(xp.where(is_zero, 1, square))
    c = xp.where(is_zero, 1, divide_by_real(backend, pivot, root))
    s = xp.where(is_zero, 0, divide_by_real(backend, entry, root))
    if downdate:  # The mixed form of a hyperbolic rotation, which is the stable one.
        rotated = conj(backend, c) * column - conj(backend, s) * v
        v = (v - s * rotated) / conj(backend, c)
    else:
        rotated, v = conj(backend, c) * column + conj(backend, s) * v, c * v - s * column
    diagonal = like(backend, xp.where(is_zero, 0, root * scale), v)
    return xp.where(is_pivot, 0, v), xp.where(is_pivot, diagonal, rotated)


def update_cholesky(backend: Steps, factor: Array, v: Array, *, downdate: bool) -> Array:
    columns = [factor[..., j] for j in range(factor.shape[-1])]
    for k in range(v.shape[-1]):
        vector = v[..., k]
        for j, column in enumerate(columns):
            vector, columns[j] = rotate_column(backend, vector, column, j, downdate=downdate)
    return backend.xp.stack(columns, axis=columns[0].ndim)
