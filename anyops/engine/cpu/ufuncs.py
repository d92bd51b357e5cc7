"""Routines that NumPy has as ufuncs, which write each slice directly into the output."""

from collections.abc import Callable, Sequence

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.task import Runner
from anyops.engine.cpu.blas_threads import get_blas_lock
from anyops.engine.cpu.fp_errors import copy_ignoring_context
from anyops.engine.cpu.lapack import factorizations
from anyops.engine.cpu.slicing import SlicePlan

_MIN_THREADED_SIZE = 4096
"""From this many entries in an operand, BLAS may use several threads."""


def gemm(x: HostArray, y: HostArray, /, out: HostArray | None = None) -> HostArray:
    if y.ndim == 2 < x.ndim and x.flags.c_contiguous and (out is None or out.flags.c_contiguous):
        rows = None if out is None else out.reshape(-1, y.shape[1])  # One product, not many.
        return gemm(x.reshape(-1, len(y)), y, rows).reshape(*x.shape[:-1], -1)
    # NumPy multiplies integers without BLAS.
    if x.size + y.size < _MIN_THREADED_SIZE or x.dtype.kind not in "fc":
        return np.matmul(x, y, out=out)
    if x.shape[-2] == y.shape[-1] > factorizations.MAX_COLUMN_COUNT and np.may_share_memory(x, y):
        y = y.copy("K")  # For x xᵀ, NumPy would call `syrk`, which overflows its buffer.
    with get_blas_lock():
        return np.matmul(x, y, out=out)


UFUNCS: dict[str, Callable[..., HostArray]] = {
    "gemm": gemm,
    "logical_and": np.logical_and,
    "logical_not": np.logical_not,
    "logical_or": np.logical_or,
    "logical_xor": np.logical_xor,
}
"""By routine."""


def make_runner(routine: str, slices: SlicePlan | None) -> Runner:
    ufunc = UFUNCS[routine]
    if slices is None or slices.label in ("m", "n"):  # BLAS splits one product itself.
        return lambda *arrays: (np.asarray(copy_ignoring_context().run(ufunc, *arrays)),)

    def write(operands: Sequence[HostArray], results: Sequence[HostArray]) -> None:
        first, last = operands[0].dtype, operands[-1].dtype
        if ufunc is not gemm and (first != last or first.kind in "fc"):
            # Comparisons are vectorized, whereas the casts to bool are not.
            operands = [x if x.dtype == bool else x != 0 for x in operands]
        ufunc(*operands, out=results[0])

    return lambda *arrays: slices.run(write, arrays).outputs
