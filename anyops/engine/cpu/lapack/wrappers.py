"""SciPy's wrappers of BLAS and LAPACK, applied in place to each matrix of a small batch."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.region import Region
from anyops.engine.cpu.blas_threads import get_blas_lock
from anyops.engine.cpu.lapack.gufuncs import MIN_THREADED_SIZE
from anyops.engine.cpu.masks import get_region_mask
from anyops.engine.planning.problem import ProblemSpec

_BLAS_ROUTINES = ("gemm", "trsm", "trsv")


@cache
def get_scipy_routine(name: str, dtype: str) -> Any:
    from scipy.linalg import get_blas_funcs, get_lapack_funcs

    return (get_blas_funcs if name in _BLAS_ROUTINES else get_lapack_funcs)(name, dtype=dtype)


def make_column_major_copy(problem: ProblemSpec) -> Callable[[HostArray], HostArray]:
    """Return a function that copies an operand to the layout that SciPy's wrappers overwrite."""
    dtype = np.dtype(problem.dtype)
    if problem.batch:
        return lambda x: x.mT.astype(dtype, "C").mT
    return lambda x: x.astype(dtype, "F")


def make_triangle_copy(
    shape: tuple[int, int], dtype: str, *, upper: bool
) -> Callable[[HostArray], HostArray]:
    """Return `np.triu` or `np.tril` for matrices of `shape`, with its mask computed once."""
    mask, zero = get_region_mask(shape, Region.get_triangle(upper=upper)), np.zeros((), dtype)
    return lambda x: np.where(mask, x, zero)


def make_matrix_loop(problem: ProblemSpec, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that applies `function` along the batch axis and lists its results.

    Without a batch axis, it returns the only result.
    """
    # An array's iterator ends with an `IndexError`, which takes as long as a call of `function`.
    indices = range(problem.count)

    def loop(*stacks: HostArray) -> list[Any]:
        return list(map(function, *[map(x.__getitem__, indices) for x in stacks]))

    run = loop if problem.batch else function
    return partial(_call_with_lock, run) if problem.n >= MIN_THREADED_SIZE else run


def _call_with_lock(function: Callable[..., Any], *arrays: HostArray) -> Any:
    with get_blas_lock():
        return function(*arrays)
