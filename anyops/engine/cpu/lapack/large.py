"""LAPACK drivers for large matrices, which compute in place in the output array."""

import math
from collections.abc import Callable

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.task import Arrays
from anyops.engine.cpu import panels, threads
from anyops.engine.cpu.lapack import factorizations
from anyops.engine.cpu.lapack.bindings import INFO, as_column_major, call_routine
from anyops.engine.cpu.lapack.fallback import Shortcut, ShortcutFactory
from anyops.engine.cpu.lapack.screens import make_diagonal_screen, make_lu_screen
from anyops.engine.cpu.memory import allocate, is_transposed
from anyops.engine.planning.problem import ProblemSpec

_BLOCK_SIZE = 64
_MIN_BLOCK_ENTRY_COUNT = 16_384
_MIN_LEFT_SOLVE_SIZE = 1024
_SINGLE_THREADED_BLAS_COSTS = range(40_000, 1_500_000)
"""Costs for which BLAS starts its threads although they slow it down."""


def map_matrices(
    batch: tuple[int, ...], product_count: float, function: Callable[..., None], *stacks: HostArray
) -> None:
    """Call `function` for each index of `batch`, using either the pool or BLAS's threads."""
    count, cost = math.prod(batch), 10_000 + product_count * stacks[0].itemsize / 100

    def run_slice(batch_slice: slice) -> None:
        for flat_index in range(count)[batch_slice]:
            index = np.unravel_index(flat_index, batch) if len(batch) > 1 else (flat_index,)
            function(*([x[index] for x in stacks] if batch else stacks))

    slices = threads.split_batch(count, cost)
    uses_pool = len(slices) > 1 and (cost < 1e7 or len(slices) >= threads.get_thread_count())
    limits_blas = uses_pool or int(cost) in _SINGLE_THREADED_BLAS_COSTS
    threads.map_slices(run_slice, slices if uses_pool else [slice(None)], uses_blas=limits_blas)


def allocate_stack(
    shape: tuple[int, ...], dtype: np.dtype[np.generic], *, transposed: bool
) -> HostArray:
    if transposed:
        return allocate((*shape[:-2], shape[-1], shape[-2]), dtype).mT
    return allocate(shape, dtype)


def copy_matrix(target: HostArray, source: HostArray) -> None:
    if is_transposed(target) == is_transposed(source):
        target[...] = source
        return
    if is_transposed(target):
        target, source = target.T, source.T

    width = max(_BLOCK_SIZE, _MIN_BLOCK_ENTRY_COUNT // len(target))

    def copy_rows(rows: slice) -> None:
        for start in range(0, target.shape[1], width):  # Keeps the transposition in cache.
            columns = slice(start, start + width)
            target[rows, columns] = source[rows, columns]

    threads.map_slices(copy_rows, threads.split_batch(len(target), cost=target.shape[1] / 4))


def potrf(x: HostArray) -> HostArray:
    """The lower Cholesky factors. LAPACK's nonzero `info` is reported as NaN in entry (0, 0)."""
    n = x.shape[-1]

    def factor_matrix(out: HostArray) -> None:
        stored, transposed = as_column_major(out)
        if not factorizations.potrf(stored, upper=transposed):
            out[0, 0] = math.nan

    out = panels.copy_triangle(x, upper=False)
    map_matrices(x.shape[:-2], n**3 / 6 + 4 * n * n, factor_matrix, out)
    return out


def getrf(x: HostArray) -> tuple[HostArray, HostArray]:
    """The packed LU factors, and the 1-based pivot indices."""
    *batch, m, n = x.shape

    def factor_matrix(matrix: HostArray, out: HostArray, pivots: HostArray) -> None:
        copy_matrix(out, matrix)
        factorizations.getrf(out, pivots)

    lu = allocate_stack(x.shape, x.dtype, transposed=True)
    pivots = np.empty((*batch, min(m, n)), np.int32)
    map_matrices(tuple(batch), m * n * (min(m, n) / 3 + 40), factor_matrix, x, lu, pivots)
    return lu, pivots


def trsm(
    a: HostArray, b: HostArray, *, upper: bool, adjoint: bool, unit_diagonal: bool
) -> HostArray:
    """Solve `a x = b` (`aᴴ x = b` if `adjoint`) for triangular `a`. The batch shapes are equal."""
    *batch, n, r = b.shape

    def solve_matrix(matrix: HostArray, rhs: HostArray, out: HostArray) -> None:
        copy_matrix(out, rhs)
        (stored, is_a_transposed), (x, from_right) = as_column_major(matrix), as_column_major(out)
        transposes = is_a_transposed ^ adjoint ^ from_right
        # BLAS cannot conjugate without transposing, so the right-hand side is conjugated instead.
        conjugates_b = adjoint and not transposes and b.dtype.kind == "c"
        flags = (
            b"U" if upper != is_a_transposed else b"L",
            (b"C" if adjoint else b"T") if transposes else b"N",
            b"U" if unit_diagonal else b"N",
        )
        if conjugates_b:
            np.conjugate(x, out=x)
        if r == 1:
            call_routine("trsv", b.dtype, *flags, n, stored, x[:, 0], 1)
        else:
            side = b"R" if from_right else b"L"
            call_routine("trsm", b.dtype, side, *flags, *x.shape, 1.0, stored, x)
        if conjugates_b:
            np.conjugate(x, out=x)

    out = allocate_stack(b.shape, b.dtype, transposed=is_transposed(b) or n >= _MIN_LEFT_SOLVE_SIZE)
    map_matrices(tuple(batch), n * n * (r / 2 + 2), solve_matrix, a, b, out)
    return out


def _make_potri(problem: ProblemSpec) -> Shortcut | None:
    """`potri` takes a third of the operations of a solve with the identity."""
    n, upper = problem.n, problem.options["upper"]
    if n > factorizations.MAX_COLUMN_COUNT:
        return None
    is_regular, upper_mask = make_diagonal_screen(problem.dtype), ~np.tri(_BLOCK_SIZE, dtype=bool)

    def invert_matrix(lower: HostArray, out: HostArray) -> None:
        copy_matrix(out, lower)
        stored, transposed = as_column_major(out)
        call_routine("potri", out.dtype, b"U" if transposed else b"L", n, stored, INFO)
        for start in range(0, n, _BLOCK_SIZE):
            stop = start + _BLOCK_SIZE
            block = out[start:stop, start:stop]
            np.copyto(block, block.T.conj(), where=upper_mask[: len(block), : len(block)])
            np.conjugate(out[stop:, start:stop].T, out=out[start:stop, stop:])

    def run(factor: HostArray) -> Arrays | None:
        lower = factor.mT if upper else factor
        out = allocate_stack(lower.shape, lower.dtype, transposed=is_transposed(lower))
        # LAPACK assumes that the diagonal is real.
        if not is_regular(factor) or factor.diagonal(axis1=-2, axis2=-1).imag.any():
            return None
        map_matrices(lower.shape[:-2], n**3 / 3 + 10 * n * n, invert_matrix, lower, out)
        return (out.mT if upper else out,)

    return run


def _make_getri(problem: ProblemSpec) -> Shortcut:
    """Unlike a solve with the identity, `getri` skips the identity's zeros."""
    n, is_regular = problem.n, make_lu_screen(problem.dtype, problem.options["rtol"])

    def invert_matrix(lu: HostArray, pivots: HostArray) -> None:
        workspace = np.empty(n * _BLOCK_SIZE, lu.dtype)
        call_routine("getri", lu.dtype, n, lu, pivots, workspace, workspace.size, INFO)

    def run(a: HostArray) -> Arrays | None:
        lu, pivots = getrf(a)
        if not is_regular(lu):
            return None
        map_matrices(lu.shape[:-2], 2 * n**3 / 3, invert_matrix, lu, pivots)
        return (lu,)

    return run


SHORTCUTS: dict[str, ShortcutFactory] = {"getri": _make_getri, "potri": _make_potri}
"""By routine. Each shortcut returns `None` unless every matrix is regular."""
