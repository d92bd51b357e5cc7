"""Shortcuts for small batches that factor by QR."""

import math
from collections.abc import Callable

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.task import Arrays
from anyops.core.tolerances import get_cholesky_rtol
from anyops.engine.cpu.lapack import wrappers
from anyops.engine.cpu.lapack.fallback import Shortcut, ShortcutFactory
from anyops.engine.cpu.lapack.gufuncs import get_gufunc
from anyops.engine.cpu.lapack.least_squares import make_small_gels
from anyops.engine.cpu.lapack.qr import BLOCK_SIZE
from anyops.engine.cpu.lapack.screens import sum_squares
from anyops.engine.cpu.ufuncs import gemm
from anyops.engine.planning.problem import ProblemSpec

_MAX_COMPLETE_SIDE = 400
_MAX_UPDATED_ROW_COUNT = 64
"""Of the whole batch. Beyond it, a compiled kernel updates the factors."""
_UPDATE_BLOCK_SIZE = 8


def _make_geqrf(problem: ProblemSpec) -> Shortcut | None:
    (m, n), mode, dtype = problem.shapes[0][-2:], problem.options["mode"], problem.dtype
    height = m if mode == "complete" else min(m, n)
    if height > _MAX_COMPLETE_SIDE:
        return None
    # Unlike `geqrf`, `geqrfp` makes the diagonal of R real and not negative.
    geqrfp = wrappers.get_scipy_routine("geqrfp", dtype)
    orgqr = wrappers.get_scipy_routine("orgqr", dtype)
    factor = wrappers.make_matrix_loop(problem, lambda x: geqrfp(x, BLOCK_SIZE * n, 1)[1])
    form_q = wrappers.make_matrix_loop(
        problem, lambda x, taus: orgqr(x, taus, BLOCK_SIZE * height, 1)
    )
    copy, take_upper = (
        wrappers.make_column_major_copy(problem),
        wrappers.make_triangle_copy((height, n), dtype, upper=True),
    )

    def run(x: HostArray) -> Arrays | None:
        taus = factor(packed := copy(x))
        if not sum_squares(packed) < math.inf:  # `geqrfp` also overflows on a tiny column.
            return None
        r = take_upper(packed[..., :height, :])
        if mode == "r":
            return (r,)
        if height != n:
            reflectors, packed = packed, np.zeros((*problem.batch, height, m), dtype).mT
            packed[..., :n] = reflectors[..., :height]
        form_q(packed, taus)
        return packed, r

    return run


def _make_tpqrt(problem: ProblemSpec) -> Shortcut | None:
    (n, r), dtype, upper = problem.shapes[1][-2:], problem.dtype, problem.options["upper"]
    if max(problem.count * n, r) > _MAX_UPDATED_ROW_COUNT:
        return None
    take_upper = wrappers.make_triangle_copy((n, n), dtype, upper=True)
    modify = _make_downdate(problem) if problem.options["downdate"] else _make_update(problem)

    def run(triangle: HostArray, v: HostArray) -> Arrays | None:
        # A lower factor is handled as the upper factor of the transposed matrix.
        u = modify(take_upper(triangle if upper else triangle.mT), v.conj().mT if upper else v.mT)
        if u is None or not sum_squares(u) < math.inf:
            return None
        roots = u.diagonal(0, -2, -1).ravel().tolist()
        if not all([root.real > 0 == root.imag for root in roots]):  # noqa: C419
            return None
        return (u if upper else u.mT,)

    return run


type _Modifier = Callable[[HostArray, HostArray], HostArray | None]
"""Maps `U` and `rows` to the upper Cholesky factor of `Uᴴ U ± rowsᴴ rows`."""


def _make_update(problem: ProblemSpec) -> _Modifier:
    tpqrt = wrappers.get_scipy_routine("tpqrt", problem.dtype)
    block_size, copy = min(problem.n, _UPDATE_BLOCK_SIZE), wrappers.make_column_major_copy(problem)
    factor = wrappers.make_matrix_loop(problem, lambda u, rows: tpqrt(0, block_size, u, rows, 1))

    def update(u: HostArray, rows: HostArray) -> HostArray:
        factor(u := copy(u), rows)
        u *= np.sign(u.diagonal(0, -2, -1).real)[..., None]
        u += 0.0  # It turns -0 into 0.
        return u

    return update


def _make_downdate(problem: ProblemSpec) -> _Modifier:
    n, dtype = problem.n, problem.dtype
    solve, potrf = (get_gufunc(name, n, problem.is_complex) for name in ("solve", "cholesky_up"))
    identity, min_root = np.eye(n, dtype=dtype), 2 * get_cholesky_rtol(None, dtype) ** 0.5

    def downdate(u: HostArray, rows: HostArray) -> HostArray | None:
        # Uᴴ U - v vᴴ = Uᴴ (I - p pᴴ) U. The reversal makes the system upper triangular, so that
        # no rows are swapped.
        p = solve(u.conj().mT[..., ::-1, ::-1], rows.conj().mT[..., ::-1, :])[..., ::-1, :]
        middle = potrf(identity - p @ p.conj().mT)
        if not middle.diagonal(0, -2, -1).real.min() > min_root:
            return None
        return gemm(middle, u)

    return downdate


SHORTCUTS: dict[str, ShortcutFactory] = {
    "gels": make_small_gels,
    "geqrf": _make_geqrf,
    "tpqrt": _make_tpqrt,
}
