"""The default `rtol` of the factorizations, which their bodies and their shortcuts share."""

import math

from anyops.core.dtypes import get_float_limits, real_part


def get_lu_rtol(rtol: float | None, dtype: str) -> float:
    return 32 * get_float_limits(dtype).eps if rtol is None else rtol


def get_cholesky_rtol(rtol: float | None, dtype: str) -> float:
    # Single precision must accept a jitter of 1e-6, which is about 8 eps.
    multiple = 4 if real_part(dtype) == "float32" else 32
    return multiple * get_float_limits(dtype).eps if rtol is None else rtol


def get_rank_rtol(rtol: float | None, longer_side: int, dtype: str) -> float:
    return longer_side * get_float_limits(dtype).eps if rtol is None else rtol


def get_lstsq_rtol(rtol: float | None, dtype: str, row_count: int, column_count: int) -> float:
    multiple = column_count + 4 * math.sqrt(row_count)
    return multiple * get_float_limits(dtype).eps if rtol is None else rtol
