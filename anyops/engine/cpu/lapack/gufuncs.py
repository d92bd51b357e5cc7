"""NumPy's LAPACK gufuncs without their Python wrappers."""

from collections.abc import Callable
from typing import Any

from numpy.linalg import _umath_linalg

from anyops.core.aliases import HostArray
from anyops.engine.cpu.blas_threads import get_blas_lock

MIN_THREADED_SIZE = 64
"""From this size, LAPACK may use several threads."""

_gufuncs: Any = _umath_linalg


def get_gufunc(name: str, n: int, is_complex: bool) -> Callable[..., Any]:
    """A `numpy.linalg` gufunc that accepts any strides and concurrent callers."""
    gufunc: Callable[..., Any] = getattr(_gufuncs, name)

    def call_with_valid_strides(*arrays: HostArray) -> Any:
        # The gufuncs divide strides by the item size. NumPy copies unaligned arrays for them, but
        # a complex array needs only half of its item size to be aligned.
        for x in arrays:
            if not x.flags.forc:
                return gufunc(*map(_ensure_item_strides, arrays))
        return gufunc(*arrays)

    function = call_with_valid_strides if is_complex else gufunc

    def call_with_lock(*arrays: HostArray) -> Any:
        with get_blas_lock():
            return function(*arrays)

    return call_with_lock if n >= MIN_THREADED_SIZE else function


def _ensure_item_strides(x: HostArray) -> HostArray:
    return x.copy("K") if any(stride % x.itemsize for stride in x.strides) else x
