"""Shortcuts for the Cholesky factorization of small batches."""

from collections.abc import Callable

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.dtypes import real_part
from anyops.core.task import Arrays
from anyops.engine.cpu.lapack.fallback import Shortcut, ShortcutFactory
from anyops.engine.cpu.lapack.gufuncs import get_gufunc
from anyops.engine.cpu.lapack.screens import make_cholesky_screen
from anyops.engine.planning.problem import ProblemSpec

_MIN_COLUMN_MAJOR_SIZE = 100


def make_lower_potrf(n: int, is_complex: bool) -> Callable[[HostArray], HostArray]:
    """Return a function that computes lower Cholesky factors. It gives NaN if LAPACK fails."""
    factor_lower = get_gufunc("cholesky_lo", n, is_complex)
    if n < _MIN_COLUMN_MAJOR_SIZE:
        return factor_lower

    def factor_column_major(x: HostArray) -> HostArray:
        # NumPy copies the factor out of a column-major buffer, which is faster in the same order.
        factor: HostArray = factor_lower(x, np.empty(x.shape, x.dtype).mT)
        return factor

    return factor_column_major


def _make_potrf(problem: ProblemSpec) -> Shortcut:
    upper, potrf = problem.options["upper"], make_lower_potrf(problem.n, problem.is_complex)
    is_regular = make_cholesky_screen(problem.dtype, problem.options["rtol"], problem.shapes[0])

    def run(x: HostArray) -> Arrays | None:
        factor = potrf(x.mT).mT if upper else potrf(x)
        return (factor,) if is_regular(x, factor) else None

    return run


def _make_potrf_info(problem: ProblemSpec) -> Shortcut:
    """`potrf`, and a zero for each matrix that it factors."""
    potrf, batch, dtype = _make_potrf(problem), problem.batch, np.dtype(real_part(problem.dtype))

    def run(x: HostArray) -> Arrays | None:
        outputs = potrf(x)
        return outputs and (outputs[0], np.zeros(batch, dtype))

    return run


SHORTCUTS: dict[str, ShortcutFactory] = {"potrf": _make_potrf, "potrf_info": _make_potrf_info}
