"""Reducing a least squares problem to a triangular one, with any backend's `qr` kernel."""

from collections.abc import Callable

from anyops.core.aliases import Array
from anyops.portable.householder import sum_column_squares
from anyops.portable.steps import Steps


def reduce_augmented(
    backend: Steps, compute_r: Callable[[Array], Array], a: Array, b: Array
) -> tuple[Array, Array, Array]:
    """`Backend.reduce_to_triangle` without forming `Q`, for one column of `b` and equal batches.

    With more columns, NaN in one would reach the residuals of the others.
    """
    n, k = a.shape[-1], min(a.shape[-2:])
    r = compute_r(backend.xp.concat([a, b], axis=-1))
    tail = r[..., k:, n:]
    # LAPACK skips an identity reflector, so NaN in the tail of `b` may not have spread.
    coordinates = r[..., :k, n:] + backend.xp.sum(0 * tail, axis=-2, keepdims=True)
    return r[..., :k, :n], coordinates, sum_column_squares(backend, tail)
