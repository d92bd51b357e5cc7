"""The shortcut for least squares problems that clearly have full column rank."""

import math
from collections.abc import Callable

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.task import Arrays
from anyops.core.tolerances import get_lstsq_rtol
from anyops.engine.cpu.lapack import qr, wrappers
from anyops.engine.cpu.lapack.bindings import INFO, call_routine
from anyops.engine.cpu.lapack.fallback import Shortcut
from anyops.engine.cpu.lapack.large import copy_matrix
from anyops.engine.cpu.lapack.screens import sum_squares
from anyops.engine.cpu.ufuncs import gemm
from anyops.engine.planning.problem import ProblemSpec


def _make_shortcut(
    problem: ProblemSpec,
    assign: Callable[[HostArray, HostArray], None],
    factor: Callable[[HostArray], object],
    solve: Callable[[HostArray, HostArray], list[float]],
) -> Shortcut | None:
    """Factor the augmented matrix `[a b]`, which needs no `Q`.

    Args:
        problem: Its operands have equal batch shapes.
        assign: Copies its second argument to the first, which is column-major.
        factor: An in-place `geqrf` of a column-major stack.
        solve: Maps `(R, c)` to each matrix's squared condition number in the Frobenius norm. It
            overwrites `c` with `R⁻¹ c`, and `R` with its inverse.
    """
    (m, n), r, dtype = problem.shapes[0][-2:], problem.shapes[1][-1], problem.dtype
    if m < n or r > 2 * n:
        return None
    height, is_complex = min(m, n + r), problem.is_complex
    copy = wrappers.make_column_major_copy(problem)
    take_lower = wrappers.make_triangle_copy((n + r, height), dtype, upper=False)
    max_squared_condition = _get_max_squared_condition(problem)
    transposed_shape, ranks = (*problem.batch, n + r, m), np.full(problem.batch, n, np.int32)

    def run(a: HostArray, b: HostArray, weights: HostArray | None = None) -> Arrays | None:
        augmented = np.empty(transposed_shape, dtype).mT
        assign(augmented[..., :n], a)
        augmented[..., n:] = b
        if weights is not None:
            if is_complex and weights.imag.any():
                return None
            augmented *= np.sqrt(weights.real)[..., None]
            augmented[weights == 0] = 0
        factor(augmented)
        full = take_lower(augmented[..., :height, :].mT).mT
        if not sum_squares(full) < math.inf:
            return None
        solution, tail = copy(full[..., :n, n:]), full[..., n:, n:].mT
        for squared_condition in solve(copy(full[..., :n, :n]), solution):
            if not squared_condition < max_squared_condition:
                return None
        squares = np.vecdot(tail, tail)
        return solution, squares.real.copy() if is_complex else squares, ranks.copy()

    return run


def _get_max_squared_condition(problem: ProblemSpec) -> float:
    """Below it no column is noise, and none is dependent after scaling."""
    rtol = get_lstsq_rtol(problem.options["rtol"], problem.dtype, *problem.shapes[0][-2:])
    cutoff = (2 * rtol) ** 2
    return 1 / cutoff if cutoff else math.inf


def _make_projection(
    problem: ProblemSpec, solve: Callable[[HostArray, HostArray], float]
) -> Shortcut:
    """For one matrix and many columns of `b`, which products with an explicit `Q` handle faster."""
    n, max_squared_condition = problem.shapes[0][-1], _get_max_squared_condition(problem)
    geqrf, orgqr = (wrappers.get_scipy_routine(name, problem.dtype) for name in ("geqrf", "orgqr"))
    copy = wrappers.make_column_major_copy(problem)
    take_upper = wrappers.make_triangle_copy((n, n), problem.dtype, upper=True)

    def factor_matrix(a: HostArray) -> tuple[HostArray, HostArray]:
        packed, taus, _, _ = geqrf(a, qr.BLOCK_SIZE * n)
        upper = copy(take_upper(packed[:n]))
        return orgqr(packed, taus, qr.BLOCK_SIZE * n, 1)[0], upper

    factor = wrappers.make_matrix_loop(problem, factor_matrix)

    def run(a: HostArray, b: HostArray) -> Arrays | None:
        q, upper = factor(a)
        coordinates = gemm(b.T, q.conj())
        errors = gemm(coordinates, q.T)
        errors -= b.T
        solution = copy(coordinates.T)
        if not sum_squares(solution) + sum_squares(errors) < math.inf:
            return None
        if not solve(upper, solution) < max_squared_condition:
            return None
        return solution, np.vecdot(errors, errors).real.copy(), np.array(n, np.int32)

    return run


def _get_norm_floor(dtype: str) -> float:
    """It is added to a squared norm, so that underflow cannot make a bound too small."""
    return math.sqrt(np.finfo(dtype).tiny)


def make_small_gels(problem: ProblemSpec) -> Shortcut | None:
    geqrf, trsm, trtri = (
        wrappers.get_scipy_routine(name, problem.dtype) for name in ("geqrf", "trsm", "trtri")
    )
    workspace_size = qr.BLOCK_SIZE * (problem.shapes[0][-1] + problem.shapes[1][-1])
    floor = _get_norm_floor(problem.dtype)

    def solve_matrix(upper: HostArray, x: HostArray) -> float:
        trsm(1, upper, x, 0, 0, 0, 0, 1)
        squared_norm = sum_squares(upper) + floor
        return math.inf if trtri(upper, 0, 0, 1)[1] else squared_norm * sum_squares(upper)

    def factor_in_place(x: HostArray) -> None:
        # SciPy copies a matrix that is not 8-byte aligned, as a float32 one in a stack may be.
        if (packed := geqrf(x, workspace_size, 1)[0]) is not x:
            x[...] = packed

    factor = wrappers.make_matrix_loop(problem, factor_in_place)
    solve = wrappers.make_matrix_loop(problem, solve_matrix)
    (m, n), r = problem.shapes[0][-2:], problem.shapes[1][-1]
    if m >= n and r > 2 * n and not problem.batch and len(problem.shapes) == 2:
        return _make_projection(problem, solve)
    return _make_shortcut(
        problem, np.copyto, factor, solve if problem.batch else lambda *x: [solve(*x)]
    )


def make_large_gels(problem: ProblemSpec) -> Shortcut | None:
    floor = _get_norm_floor(problem.dtype)

    def solve(upper: HostArray, x: HostArray) -> list[float]:
        call_routine("trsm", x.dtype, b"L", b"U", b"N", b"N", *x.shape, 1.0, upper, x)
        squared_norm = sum_squares(upper) + floor
        is_singular = call_routine("trtri", x.dtype, b"U", b"N", len(x), upper, INFO)
        return [math.inf if is_singular else squared_norm * sum_squares(upper)]

    return None if problem.batch else _make_shortcut(problem, copy_matrix, qr.geqrt, solve)
