"""LAPACK shortcuts for inputs where call overhead dominates. They need no compilation.

A shortcut is optimistic: it returns `None` unless a cheap, conservative test shows that every
matrix is regular. Only the operator's body decides what is a failure.

NumPy's gufuncs are called without their Python wrappers, which take longer than the arithmetic.
SciPy's wrappers provide the routines that NumPy lacks. The factories get problems with at most one
batch axis, which all operands have.
"""

import math
from dataclasses import replace

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.task import Arrays
from anyops.engine.cpu.dispatch import MIN_LOOPED_COUNT, MIN_STACK_SIZE
from anyops.engine.cpu.lapack import small_cholesky, small_lu, small_qr, small_solves, small_spectra
from anyops.engine.cpu.lapack.fallback import Shortcut, ShortcutFactory
from anyops.engine.planning.problem import ProblemSpec

_MAX_BATCH_SIZE = 31
_MAX_ENTRY_COUNT = 150_000
"""For more entries, the body's overhead is negligible and its routines need fewer copies."""
_MAX_FACTORED_ENTRY_COUNT = 500_000
_MAX_SUBSTITUTED_ENTRY_COUNT = 4_000_000
_MAX_VECTORIZABLE_ENTRY_COUNT = 2048
"""For work that would fill the lanes of a compiled kernel."""

_SHORTCUTS: dict[str, ShortcutFactory] = {
    **small_cholesky.SHORTCUTS,
    **small_lu.SHORTCUTS,
    **small_qr.SHORTCUTS,
    **small_solves.SHORTCUTS,
    **small_spectra.SHORTCUTS,
}
_SINGLE_GUFUNC_ROUTINES = {"gesdd_values", "potrf", "potrf_info"}
"""Their shortcuts have no Python loop and no post-processing."""
_GIL_FREE_ROUTINES = {"getrf", "getrf_det", "getrf_logdet", "potrf", "potrf_info"}
_GIL_FREE_ROUTINES |= small_spectra.SHORTCUTS.keys() - {"expm"}
_SOLVE_ROUTINES = {"gesv", "getrs", "potrs", "trsm"}
"""The columns of their last operand are independent."""


def is_small_batch(routine: str | None, problem: ProblemSpec) -> bool:
    """Return whether a shortcut should take `problem` even if a kernel could be compiled for it."""
    if routine not in _SHORTCUTS:
        return False
    if _has_shared_matrix(routine, problem):
        problem = _fold_problem(problem)
    if problem.count < MIN_LOOPED_COUNT and problem.shapes[-1][-1] <= max(problem.n, 64):
        limit = MIN_STACK_SIZE - 1 if problem.count > 1 else _get_max_entry_count(routine, problem)
        return _count_entries(problem) <= limit
    max_count = _MAX_BATCH_SIZE if routine in _SINGLE_GUFUNC_ROUTINES else MIN_LOOPED_COUNT - 1
    return problem.count <= max_count and _count_entries(problem) <= _MAX_VECTORIZABLE_ENTRY_COUNT


def make_shortcut(routine: str | None, problem: ProblemSpec) -> Shortcut | None:
    if routine not in _SHORTCUTS:
        return None
    if _has_shared_matrix(routine, problem):
        shortcut = make_shortcut(routine, _fold_problem(problem))
        return shortcut and _fold_batch(problem, shortcut)
    if problem.count > _MAX_BATCH_SIZE or _count_entries(problem) > _get_max_entry_count(
        routine, problem
    ):
        return None
    if len(problem.batch) <= 1 and not problem.broadcasts:
        return _SHORTCUTS[routine](problem)
    shortcut = _SHORTCUTS[routine](_replace_batch(problem, (problem.count,), _get_cores(problem)))
    return shortcut and _flatten_batch(problem, shortcut)


def _count_entries(problem: ProblemSpec) -> int:
    return problem.count * max(map(math.prod, _get_cores(problem)))


def _get_max_entry_count(routine: str | None, problem: ProblemSpec) -> int:
    """Most of SciPy's wrappers hold the GIL, so only short calls may use them."""
    if problem.count > 1:
        return _MAX_ENTRY_COUNT
    if routine in _SOLVE_ROUTINES and problem.shapes[-1][-1] <= 4:
        return _MAX_FACTORED_ENTRY_COUNT if routine == "gesv" else _MAX_SUBSTITUTED_ENTRY_COUNT
    return _MAX_FACTORED_ENTRY_COUNT if routine in _GIL_FREE_ROUTINES else _MAX_ENTRY_COUNT


def _get_cores(problem: ProblemSpec) -> list[tuple[int, ...]]:
    return [x[len(batch) :] for x, batch in zip(problem.shapes, problem.batches, strict=True)]


def _replace_batch(
    problem: ProblemSpec, batch: tuple[int, ...], cores: list[tuple[int, ...]]
) -> ProblemSpec:
    return replace(problem, shapes=tuple(batch + x for x in cores), batches=(batch,) * len(cores))


def _flatten_batch(problem: ProblemSpec, shortcut: Shortcut) -> Shortcut:
    """Adapt a shortcut for one batch axis to operands that broadcast or have several."""
    batch, cores = problem.batch, _get_cores(problem)

    def flatten(x: HostArray, core: tuple[int, ...]) -> HostArray:
        if x.shape != batch + core:  # A copy is faster than `np.broadcast_to`.
            x, source = np.empty(batch + core, x.dtype), x
            x[...] = source
        return x.reshape(-1, *core)

    def run(*arrays: HostArray) -> Arrays | None:
        outputs = shortcut(*map(flatten, arrays, cores))
        return outputs and tuple([x.reshape(batch + x.shape[1:]) for x in outputs])

    return run


def _has_shared_matrix(routine: str | None, problem: ProblemSpec) -> bool:
    matrix_count = max(map(math.prod, problem.batches[:-1]), default=0)
    is_unweighted_lstsq = routine == "gels" and len(problem.shapes) == 2
    return (routine in _SOLVE_ROUTINES or is_unweighted_lstsq) and matrix_count == 1 < problem.count


def _fold_problem(problem: ProblemSpec) -> ProblemSpec:
    *cores, (n, r) = _get_cores(problem)
    return _replace_batch(problem, (), [*cores, (n, problem.count * r)])


def _fold_batch(problem: ProblemSpec, shortcut: Shortcut) -> Shortcut:
    """Adapt a solve with one matrix to a stack of right-hand sides, which become its columns."""
    *cores, (n, r) = _get_cores(problem)
    batch = problem.batch

    def run(*arrays: HostArray) -> Arrays | None:
        matrices = map(np.ndarray.reshape, arrays, cores)
        outputs = shortcut(*matrices, arrays[-1].mT.reshape(-1, n).T)
        if outputs is None:
            return None
        solution = outputs[0].T.reshape(*batch, r, -1).mT
        if len(outputs) == 1:
            return (solution,)
        _, residuals, rank = outputs
        return solution, residuals.reshape(*batch, r), np.full(batch, rank)

    return run
