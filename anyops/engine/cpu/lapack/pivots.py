"""The pivots of a factorization: its diagonal entries, and its row interchanges."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.dtypes import get_float_limits
from anyops.engine.cpu.lapack.wrappers import get_scipy_routine

_MAX_LIST_LENGTH = 24


def has_extreme_pivot(matrices: HostArray) -> HostArray:
    """OpenBLAS multiplies by a pivot's reciprocal, which is wrong near underflow and overflow."""
    limits, magnitudes = get_float_limits(matrices.dtype.name), abs(matrices.diagonal(0, -2, -1))
    is_extreme = (magnitudes < limits.min_pivot) | (magnitudes > limits.max_pivot)
    return np.asarray((is_extreme & (magnitudes > 0)).any(axis=-1))


def make_pivot_converter(lu_shape: tuple[int, ...]) -> Callable[[HostArray], Any]:
    """Return a function that gives 0-based pivot indices, or `None` if one is out of range.

    The indices are an array or a list, as SciPy's wrappers accept both.
    """
    row_count, step_count = lu_shape[-2], min(lu_shape[-2:])
    # A flat array is compared faster than one that broadcasts.
    steps = np.tile(np.arange(step_count), math.prod(lu_shape[:-2]))
    choice_counts, one = (row_count - steps).astype(np.uint64), np.ones((), np.int64)

    def convert_as_list(pivots: HostArray) -> list[int] | None:
        indices = [x - 1 for step, x in enumerate(pivots.tolist()) if step < x <= row_count]
        return indices if len(indices) == step_count else None

    def convert_as_array(pivots: HostArray) -> HostArray | None:
        indices = pivots.astype(np.int64) - one
        distances = (indices.ravel() - steps).view(np.uint64)  # A negative one becomes large.
        return None if np.count_nonzero(distances >= choice_counts) else indices.astype(np.int32)

    is_short = len(lu_shape) == 2 and step_count <= _MAX_LIST_LENGTH
    return convert_as_list if is_short else convert_as_array


def compute_row_order(row_count: int, indices: HostArray) -> HostArray:
    """Return the index in `A` of each row of `L U`, from valid 0-based pivot `indices`."""
    *batch, step_count = indices.shape
    count = math.prod(batch)
    indices = indices.reshape(count, step_count)
    if count < 4 * step_count:  # Then one call per matrix is faster than one per step.
        laswp = get_scipy_routine("laswp", "float64")
        column = np.arange(row_count, dtype=float)[:, None]
        order = np.array([laswp(column, row) for row in indices], np.intp)
    else:
        order, matrices = np.tile(np.arange(row_count), (count, 1)), np.arange(count)
        for step, rows in enumerate(indices.T):
            order[:, step], order[matrices, rows] = order[matrices, rows], order[:, step].copy()
    return order.reshape(*batch, row_count)
