"""LAPACK's eigenvalue and singular value drivers, for stacks that no compiled kernel takes."""

from collections.abc import Sequence

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.task import Arrays
from anyops.engine.cpu.float_environment import FE_UNDERFLOW, libc
from anyops.engine.cpu.lapack.bindings import INFO, call_routine
from anyops.engine.cpu.lapack.gufuncs import get_gufunc
from anyops.engine.cpu.lapack.large import map_matrices
from anyops.engine.cpu.lapack.qr import factor_qr
from anyops.engine.cpu.ufuncs import gemm
from anyops.engine.planning.problem import ignore_fp_errors
from anyops.portable.spectra import SvdMode

SVD_GUFUNCS = {"values": "svd", "reduced": "svd_s", "complete": "svd_f"}
MAX_SIZE_WITH_FREE_VECTORS = 10
"""Up to this size, eigenvectors take less time than a call of LAPACK from Python."""
_WORKSPACE_COLUMN_COUNT = 34
_MIN_ELONGATED_SIZE = 30_000
_MAX_COST_WITH_GIL = 200_000


@ignore_fp_errors
def _call_gufunc(name: str, x: HostArray) -> Arrays:
    """A gufunc gives NaN for a matrix for which LAPACK does not converge."""
    outputs = get_gufunc(name, max(x.shape[-2:]), x.dtype.kind == "c")(x)
    return outputs if isinstance(outputs, tuple) else (outputs,)


def decompose_hermitian(x: HostArray, *, vectors: bool) -> Arrays:
    if vectors or x.shape[-1] <= MAX_SIZE_WITH_FREE_VECTORS:
        return _call_gufunc("eigh_lo", x)[: 1 + vectors]
    values = np.empty(x.shape[:-1])
    if x.ndim == 2:
        _write_eigenvalues(x, values)
    else:
        map_matrices(
            x.shape[:-2], x.shape[-1] ** 2 * (x.shape[-1] + 300), _write_eigenvalues, x, values
        )
    return (values.astype(x.real.dtype, copy=False),)


def _write_eigenvalues(x: HostArray, values: HostArray) -> None:
    """Without vectors LAPACK iterates on squares, and after an underflow it can be far off.

    Those of single precision nearly always underflow, so this computes in double precision.
    """
    n, a = len(x), x.astype(np.promote_types(x.dtype, float), "C")
    workspace = np.empty(_WORKSPACE_COLUMN_COUNT * n, a.dtype)
    name, *real_workspace = ("heev", np.empty(3 * n)) if a.dtype.kind == "c" else ("syev",)
    arguments = b"N", b"U", n, a.T, values, workspace, workspace.size, *real_workspace, INFO
    libc.feclearexcept(FE_UNDERFLOW)
    if call_routine(name, a.dtype, *arguments) or libc.fetestexcept(FE_UNDERFLOW):
        values[...] = _call_gufunc("eigh_lo", x)[0]


def _call_gesdd(x: HostArray, mode: SvdMode) -> Arrays:
    if not _holds_gil(x.shape, mode):
        return _call_gufunc(SVD_GUFUNCS[mode], x)
    values = np.empty((*x.shape[:-2], min(x.shape[-2:])), x.real.dtype)
    for index in np.ndindex(x.shape[:-2]):
        _write_singular_values(x[index], values[index])
    return (values,)


def _holds_gil(shape: Sequence[int], mode: SvdMode) -> bool:
    """Return whether a gufunc could hold the GIL for long, as it does for few output entries."""
    return mode == "values" and estimate_cost(shape, "float64") > _MAX_COST_WITH_GIL


def _write_singular_values(x: HostArray, values: HostArray) -> None:
    a, k = x.copy().T, len(values)
    workspace = np.empty(_WORKSPACE_COLUMN_COUNT * sum(a.shape), a.dtype)
    real_workspace = [np.empty(7 * k, values.dtype)] if a.dtype.kind == "c" else []
    unused, indices = np.empty((1, 1), a.dtype), np.empty(8 * k, np.int32)
    arguments = b"N", *a.shape, a, values, unused, unused, workspace, workspace.size
    if call_routine("gesdd", a.dtype, *arguments, *real_workspace, indices, INFO):
        values[...] = np.nan


def is_plain_gufunc(shape: Sequence[int], mode: SvdMode) -> bool:
    """Return whether `decompose_singular` only calls `SVD_GUFUNCS[mode]`."""
    return not (_is_elongated(shape, mode) or _holds_gil(shape, mode))


def _is_elongated(shape: Sequence[int], mode: SvdMode) -> bool:
    """Return whether to factor by QR first. `gesdd` does too, but its scaling is slow."""
    short_side, long_side = sorted(shape[-2:])
    is_long = long_side >= 4 * short_side and long_side * short_side >= _MIN_ELONGATED_SIZE
    return is_long and mode != "complete"


def decompose_singular(x: HostArray, mode: SvdMode) -> Arrays:
    if not _is_elongated(x.shape, mode):
        return _call_gesdd(x, mode)
    is_wide = x.shape[-2] < x.shape[-1]
    q, r = factor_qr(x.mT if is_wide else x, "r" if mode == "values" else mode)
    outputs = _call_gesdd(r, mode)
    if q is None:
        return outputs
    u, values, vh = outputs
    transposed = gemm(u.mT, q.mT)  # Long columns are contiguous, which suits the sign rule.
    return (vh.mT, values, transposed) if is_wide else (transposed.mT, values, vh)


def estimate_cost(shape: Sequence[int], dtype: str) -> float:
    """Return about how many nanoseconds LAPACK takes for the spectrum of one matrix."""
    short_side, long_side = sorted(shape[-2:])
    return (short_side + 5) * short_side * (long_side + 90) * np.dtype(dtype).itemsize / 12
