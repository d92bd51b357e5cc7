"""Shortcuts for small batches that factor by LU.

NumPy's gufuncs loop in C but hide the pivots, so a bound on the condition number must show that
none is negligible. That bound is exponential in the size. Larger matrices go through SciPy's
wrappers one at a time, which return the factors.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.dtypes import get_float_limits
from anyops.core.task import Arrays
from anyops.engine.cpu.fp_errors import copy_raising_context
from anyops.engine.cpu.lapack import wrappers
from anyops.engine.cpu.lapack.fallback import Shortcut, ShortcutFactory
from anyops.engine.cpu.lapack.gufuncs import get_gufunc
from anyops.engine.cpu.lapack.screens import compute_max_log_condition, make_lu_screen, sum_squares
from anyops.engine.planning.problem import ProblemSpec

_PIVOT_DTYPE = np.dtype(np.int32)
_MAX_TWICE_FACTORED_SIZE = 12
"""Up to this size, a second factorization in C is faster than a call of a SciPy wrapper."""
_MIN_GIL_FREE_SIZE = 64
"""SciPy releases the GIL in `getrf`, but not in `gesv`."""


class _ConditionScreen:
    """Clears matrices by a bound on their condition, and factors those that it cannot clear."""

    def __init__(self, problem: ProblemSpec) -> None:
        n, rtol = problem.n, problem.options["rtol"]
        self._problem, self._n = problem, n
        self._has_regular_factors = make_lu_screen(problem.dtype, rtol)
        # Added to each squared norm, so that underflow cannot make a bound too small.
        self._floor = get_float_limits(problem.dtype).min_pivot
        log_condition = compute_max_log_condition(problem.dtype, rtol, n)
        self._max_squared_condition = math.exp(2 * log_condition)
        # cond(A) < 2 (‖A‖_F / √n)ⁿ / |det A|, by Guggenheimer, Edelman and Johnson.
        self._max_log_ratio = log_condition - math.log(2) + n / 2 * math.log(n)
        # A random matrix rarely exceeds 2n e^(n/2) in that bound, or 50 n^1.5 in ‖A‖_F ‖A⁻¹‖_F.
        self.clears_by_logdet = log_condition > n / 2 + math.log(2 * n)
        self.clears_by_inverse = log_condition > math.log(50 * n**1.5)

    def _sum_matrix_squares(self, a: HostArray) -> Any:
        entries = a.reshape(*a.shape[:-2], -1)
        return np.vecdot(entries, entries).real + self._floor

    def is_cleared(self, a: HostArray, min_logabsdet: float) -> bool:
        # The norm of the whole stack bounds that of each matrix.
        log_norm = math.log(sum_squares(a) + self._floor)
        return self._n / 2 * log_norm - min_logabsdet < self._max_log_ratio

    def test_with_logdet(self, a: HostArray, logabsdet: Any) -> bool:
        smallest = float(logabsdet) if a.ndim == 2 else logabsdet.item(logabsdet.argmin())
        if self.is_cleared(a, smallest):
            return True
        log_ratios = self._n / 2 * np.log(self._sum_matrix_squares(a)) - logabsdet
        return self._test_uncleared(a, log_ratios < self._max_log_ratio)

    def test_with_inverse(self, a: HostArray, inverse: HostArray) -> bool:
        # The norms of the whole stacks bound those of each matrix.
        bound = (sum_squares(a) + self._floor) * (sum_squares(inverse) + self._floor)
        if bound < self._max_squared_condition:
            return True
        bounds = self._sum_matrix_squares(a) * self._sum_matrix_squares(inverse)
        return self._test_uncleared(a, bounds < self._max_squared_condition)

    def _test_uncleared(self, a: HostArray, is_cleared: HostArray) -> bool:
        return np.count_nonzero(is_cleared) == is_cleared.size or self._test_factors(a[~is_cleared])

    def _test_factors(self, stack: HostArray) -> bool:
        getrf = wrappers.get_scipy_routine("getrf", self._problem.dtype)
        return self._has_regular_factors(np.array([getrf(a)[0] for a in stack]))


def _make_factorization(
    problem: ProblemSpec, rtol: float | None
) -> Callable[[HostArray], tuple[HostArray, HostArray] | None]:
    """Return a function that gives regular LU factors and their 0-based pivots, or `None`."""
    getrf, shape = wrappers.get_scipy_routine("getrf", problem.dtype), problem.shapes[0]
    copy = wrappers.make_column_major_copy(problem)
    factor = wrappers.make_matrix_loop(problem, lambda lu: getrf(lu, 1)[1])
    is_regular = make_lu_screen(problem.dtype, rtol, shape)

    def run(a: HostArray) -> tuple[HostArray, HostArray] | None:
        pivots = factor(lu := copy(a))
        return (lu, np.asarray(pivots, _PIVOT_DTYPE)) if is_regular(lu) else None

    return run


def _make_getrf(problem: ProblemSpec) -> Shortcut:
    factor, one = _make_factorization(problem, 0), np.ones((), _PIVOT_DTYPE)

    def run(x: HostArray) -> Arrays | None:
        if outputs := factor(x):
            np.add(outputs[1], one, outputs[1])
        return outputs

    return run


def _make_gesv(problem: ProblemSpec) -> Shortcut:
    screen, adjoint = _ConditionScreen(problem), problem.options.get("adjoint", False)
    if problem.batch and screen.clears_by_logdet and problem.n <= _MAX_TWICE_FACTORED_SIZE:
        solve = get_gufunc("solve", problem.n, problem.is_complex)
        slogdet = get_gufunc("slogdet", problem.n, problem.is_complex)

        def solve_stack(a: HostArray, b: HostArray) -> Arrays | None:
            if not screen.test_with_logdet(a, slogdet(a)[1]):
                return None
            return (solve(a.conj().mT if adjoint else a, b),)

        return solve_stack
    return _make_looped_gesv(problem)


def _make_looped_gesv(problem: ProblemSpec) -> Shortcut:
    adjoint = problem.options.get("adjoint", False)
    gesv, getrf, getrs = (
        wrappers.get_scipy_routine(name, problem.dtype) for name in ("gesv", "getrf", "getrs")
    )
    copy = wrappers.make_column_major_copy(problem)
    is_regular = make_lu_screen(problem.dtype, problem.options["rtol"], problem.shapes[0])
    loop = wrappers.make_matrix_loop(
        problem,
        (lambda lu, x: getrs(*getrf(lu, 1)[:2], x, 2 * adjoint, 1))
        if adjoint or problem.n >= _MIN_GIL_FREE_SIZE
        else (lambda lu, x: gesv(lu, x, 1, 1)),
    )

    def solve_matrices(a: HostArray, b: HostArray) -> Arrays | None:
        loop(lu := copy(a), x := copy(b))
        return (x,) if is_regular(lu) else None

    return solve_matrices


def _make_getri(problem: ProblemSpec) -> Shortcut:
    screen = _ConditionScreen(problem)
    if screen.clears_by_inverse:
        invert = get_gufunc("inv", problem.n, problem.is_complex)

        def invert_stack(a: HostArray) -> Arrays | None:
            inverse = invert(a)
            return (inverse,) if screen.test_with_inverse(a, inverse) else None

        return invert_stack
    # OpenBLAS's `gesv` is faster than its `getri`, although it takes more operations.
    solve = _make_looped_gesv(problem)
    identity = np.broadcast_to(np.eye(problem.n, dtype=problem.dtype).T, problem.shapes[0])
    return lambda a: solve(a, identity)


def _make_signed_diagonal(problem: ProblemSpec) -> Callable[[HostArray], HostArray | None]:
    """Return a function that gives the diagonal of `U`, negated at each row interchange."""
    factor = _make_factorization(problem, problem.options["rtol"])
    steps = np.tile(np.arange(problem.n, dtype=_PIVOT_DTYPE), (*problem.batch, 1))

    def run(a: HostArray) -> HostArray | None:
        if (factors := factor(a)) is None:
            return None
        diagonal = factors[0].diagonal(0, -2, -1).copy()
        negated: HostArray = -diagonal
        np.putmask(negated, factors[1] == steps, diagonal)
        return negated

    return run


def _make_getrf_logdet(problem: ProblemSpec) -> Shortcut:
    screen = _ConditionScreen(problem)
    if screen.clears_by_logdet:
        slogdet = get_gufunc("slogdet", problem.n, problem.is_complex)

        def run_gufunc(a: HostArray) -> Arrays | None:
            sign, logabsdet = slogdet(a)
            if not screen.test_with_logdet(a, logabsdet):
                return None
            return np.asarray(sign), np.asarray(logabsdet)

        return run_gufunc
    compute_diagonal = _make_signed_diagonal(problem)

    def run(a: HostArray) -> Arrays | None:
        if (diagonal := compute_diagonal(a)) is None:
            return None
        sign = np.multiply.reduce(np.sign(diagonal), -1, out=...)
        return sign, np.add.reduce(np.log(abs(diagonal)), -1, out=...)

    return run


def _make_getrf_det(problem: ProblemSpec) -> Shortcut:
    """NumPy's `det` is the exponential of a logarithm, which loses digits."""
    from scipy.linalg import det

    # The pivots of a cleared matrix are so close that no partial product underflows above this.
    screen, min_modulus = (
        _ConditionScreen(problem),
        get_float_limits(problem.dtype).min_pivot ** 0.5,
    )
    compute_diagonal, dtype = _make_signed_diagonal(problem), np.dtype(problem.dtype)
    multiply = partial(np.multiply.reduce, axis=-1, dtype=np.result_type(dtype, float), out=...)

    def run_loop(a: HostArray) -> Arrays | None:
        if (diagonal := compute_diagonal(a)) is None:
            return None
        try:
            return (copy_raising_context().run(multiply, diagonal).astype(dtype, copy=False),)
        except FloatingPointError:  # A partial product overflowed or underflowed.
            return None

    def run(a: HostArray) -> Arrays | None:
        determinants = np.asarray(
            det(a.astype(dtype, "C"), check_finite=False)
        )  # The copy is aligned.
        moduli = list(map(abs, determinants.ravel().tolist()))
        if min_modulus < min(moduli) <= sum(moduli) < math.inf and screen.is_cleared(
            a, math.log(min(moduli))
        ):
            return (determinants.astype(dtype),)
        return run_loop(a)

    return run if screen.clears_by_logdet else run_loop


SHORTCUTS: dict[str, ShortcutFactory] = {
    "gesv": _make_gesv,
    "getrf": _make_getrf,
    "getrf_det": _make_getrf_det,
    "getrf_logdet": _make_getrf_logdet,
    "getri": _make_getri,
}
