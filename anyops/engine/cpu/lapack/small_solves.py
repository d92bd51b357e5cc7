"""Shortcuts for small batches of triangular matrices and of existing factors."""

from collections.abc import Callable

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.task import Arrays
from anyops.engine.cpu.lapack import wrappers
from anyops.engine.cpu.lapack.fallback import Shortcut, ShortcutFactory
from anyops.engine.cpu.lapack.pivots import make_pivot_converter
from anyops.engine.cpu.lapack.screens import make_diagonal_screen, make_lu_screen
from anyops.engine.planning.problem import ProblemSpec

_MIN_TRSV_SIZE = 48
_MAX_SOLVED_INVERSE_SIZE = 128
"""Up to this size, `potrs` with the identity is faster than `potri`."""
_MAX_MASKED_SIZE = 160
"""Beyond this size, copying triangles in panels is faster than a mask."""


type _Solve = Callable[[HostArray, HostArray], HostArray]


def _make_solve(problem: ProblemSpec, solve_in_place: Callable[..., object]) -> _Solve:
    copy = wrappers.make_column_major_copy(problem)
    loop = wrappers.make_matrix_loop(problem, solve_in_place)

    def solve(a: HostArray, b: HostArray) -> HostArray:
        loop(a, x := copy(b))
        return x

    return solve


def _add_diagonal_screen(problem: ProblemSpec, solve: _Solve) -> Shortcut:
    is_regular = make_diagonal_screen(problem.dtype)
    return lambda a, b: (solve(a, b),) if is_regular(a) else None


def _make_substitution(
    problem: ProblemSpec, *, upper: bool, adjoint: bool, unit_diagonal: bool
) -> Callable[[HostArray, HostArray], None]:
    """Return an in-place triangular solve for one matrix."""
    trsm, trsv = (wrappers.get_scipy_routine(name, problem.dtype) for name in ("trsm", "trsv"))
    uses_trsv = problem.shapes[-1][-1] == 1 and problem.n >= _MIN_TRSV_SIZE
    conjugates = adjoint and problem.is_complex

    def substitute(a: HostArray, x: HostArray) -> None:
        is_lower, transpose = not upper, 2 * adjoint
        if is_row_major := not a.flags.f_contiguous:  # SciPy would copy it, but not its transpose.
            a, is_lower, transpose = a.T, upper, not adjoint
            if conjugates:  # BLAS cannot conjugate `a` without transposing it.
                np.conjugate(x, x)
        if uses_trsv:
            trsv(a, x[:, 0], 1, 0, is_lower, transpose, unit_diagonal, 1)
        else:
            trsm(1, a, x, 0, is_lower, transpose, unit_diagonal, 1)
        if conjugates and is_row_major:
            np.conjugate(x, x)

    return substitute


def make_trsm(problem: ProblemSpec) -> _Solve:
    """Return a triangular solve that does not test the diagonal."""
    options = {name: problem.options[name] for name in ("upper", "adjoint", "unit_diagonal")}
    return _make_solve(problem, _make_substitution(problem, **options))


def _make_screened_trsm(problem: ProblemSpec) -> Shortcut:
    solve = make_trsm(problem)
    if problem.options["unit_diagonal"]:
        return lambda a, b: (solve(a, b),)
    return _add_diagonal_screen(problem, solve)


def _make_potrs(problem: ProblemSpec) -> Shortcut:
    potrs, upper = wrappers.get_scipy_routine("potrs", problem.dtype), problem.options["upper"]
    if problem.n >= _MIN_TRSV_SIZE:  # `potrs` takes one memory order, and never uses `trsv`.
        first, second = (
            _make_substitution(problem, upper=upper, adjoint=adjoint, unit_diagonal=False)
            for adjoint in (upper, not upper)
        )

        def substitute(factor: HostArray, x: HostArray) -> None:
            first(factor, x)
            second(factor, x)

        solve = _make_solve(problem, substitute)
    elif problem.is_complex:
        solve = _make_solve(problem, lambda factor, x: potrs(factor, x, not upper, 1))
    else:  # The transpose is the other factor, and is column-major, so SciPy does not copy it.
        solve = _make_solve(problem, lambda factor, x: potrs(factor.T, x, upper, 1))
    return _add_diagonal_screen(problem, solve)


def _make_potri(problem: ProblemSpec) -> Shortcut | None:
    if problem.n > _MAX_SOLVED_INVERSE_SIZE:
        return None
    solve, is_complex = _make_potrs(problem), problem.is_complex
    identity = np.broadcast_to(np.eye(problem.n, dtype=problem.dtype).T, problem.shapes[0])
    lower_mask = np.tri(problem.n, k=-1, dtype=bool)

    def run(factor: HostArray) -> Arrays | None:
        if outputs := solve(factor, identity):
            (inverse,) = outputs
            np.copyto(inverse.mT, inverse.conj(), where=lower_mask)
            if is_complex:
                np.einsum("...ii->...i", inverse).imag = 0
        return outputs

    return run


def _make_lu_substitution(problem: ProblemSpec) -> Callable[..., object]:
    """Return an in-place `getrs` of `(lu, indices, x)` for one matrix."""
    getrs, laswp = (wrappers.get_scipy_routine(name, problem.dtype) for name in ("getrs", "laswp"))
    adjoint = problem.options.get("adjoint", False)
    if adjoint or problem.n < _MIN_TRSV_SIZE:
        return lambda lu, indices, x: getrs(lu, indices, x, 2 * adjoint, 1)
    # `getrs` would need a column-major copy of the factors, which takes longer than the solve.
    solve_lower = _make_substitution(problem, upper=False, adjoint=False, unit_diagonal=True)
    solve_upper = _make_substitution(problem, upper=True, adjoint=False, unit_diagonal=False)

    def substitute(lu: HostArray, indices: HostArray, x: HostArray) -> None:
        laswp(x, indices, overwrite_a=True)
        solve_lower(lu, x)
        solve_upper(lu, x)

    return substitute


def _make_getrs(problem: ProblemSpec) -> Shortcut:
    shape = problem.shapes[0]
    is_regular = make_lu_screen(problem.dtype, problem.options["rtol"], shape, is_pivoted=False)
    copy, convert_pivots = wrappers.make_column_major_copy(problem), make_pivot_converter(shape)
    solve = wrappers.make_matrix_loop(problem, _make_lu_substitution(problem))

    def run(lu: HostArray, pivots: HostArray, b: HostArray) -> Arrays | None:
        if (indices := convert_pivots(pivots)) is None or not is_regular(lu):
            return None
        solve(lu, indices, x := copy(b))
        return (x,)

    return run


def _make_laswp(problem: ProblemSpec) -> Shortcut | None:
    """The row interchanges as a permutation matrix, and the two triangles of a `getrf` result."""
    if problem.n > _MAX_MASKED_SIZE:
        return None
    (m, n), k, batch = problem.shapes[0][-2:], problem.shapes[1][-1], problem.batch
    has_permutation, has_factors = (problem.options[x] for x in ("unpack_pivots", "unpack_ludata"))
    laswp = wrappers.get_scipy_routine("laswp", "float64")
    # The interchanges in reverse order give the column of each row's one.
    reorder = wrappers.make_matrix_loop(
        problem, lambda x, indices: laswp(x, indices, 0, k - 1, 0, -1, 1)
    )
    positions = np.tile(np.arange(float(m))[:, None], (*batch, 1, 1))
    identity, convert_pivots = (
        np.eye(m, dtype=problem.dtype),
        make_pivot_converter(problem.shapes[0]),
    )
    unit_diagonal = np.broadcast_to(identity[:, :k], (*batch, m, k))
    lower_mask, upper_mask = np.tri(m, k, -1, bool), ~np.tri(k, n, -1, bool)
    upper_shape, dtype = (*batch, k, n), identity.dtype

    def run(lu: HostArray, pivots: HostArray) -> Arrays | None:
        outputs: Arrays = ()
        if has_permutation:
            if (indices := convert_pivots(pivots)) is None:
                return None
            reorder(columns := positions.copy(), indices)
            outputs = (identity.take(columns[..., 0].astype(np.intp), 0),)
        if has_factors:
            lower, upper = unit_diagonal.copy(), np.zeros(upper_shape, dtype)
            np.copyto(lower, lu[..., :k] if k < n else lu, where=lower_mask)
            np.copyto(upper, lu[..., :k, :] if k < m else lu, where=upper_mask)
            outputs += lower, upper
        return outputs

    return run


SHORTCUTS: dict[str, ShortcutFactory] = {
    "getrs": _make_getrs,
    "laswp": _make_laswp,
    "potri": _make_potri,
    "potrs": _make_potrs,
    "trsm": _make_screened_trsm,
}
