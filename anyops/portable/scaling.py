"""Scaling that keeps an orthogonal factorization from overflowing."""

import math
from typing import NamedTuple

from anyops.core.aliases import Array
from anyops.portable.matrices import per_matrix
from anyops.portable.steps import Steps

HUGE_SCALE = 2.0**-16
"""Leaves room for the norm of any column that LAPACK can index, and for twice that."""


class ScaledTriangle(NamedTuple):
    """The results of `Backend.reduce_to_triangle(a * a_scales, b * b_scales)`, and the scales."""

    r: Array
    coordinates: Array
    squares: Array
    a_scales: Array | None
    b_scales: Array | None


def scale_into_range(backend: Steps, x: Array) -> tuple[Array, Array | None]:
    """Return `x` times a power of two with which no reflection overflows, and that factor.

    The factor has one real entry for each matrix, or is `None` if all are known to be 1.
    """
    xp = backend.xp
    squares = backend.sum_squares(backend.stop_gradient(x))
    is_huge = ~(squares < math.inf)
    if backend.try_evaluate_any(is_huge) is False:
        return x, None
    scales = xp.where(is_huge, HUGE_SCALE, xp.ones_like(squares))
    return xp.where(per_matrix(is_huge), x * HUGE_SCALE, x), scales
