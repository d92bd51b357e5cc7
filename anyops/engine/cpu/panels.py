"""Copying the triangles of large matrices in panels of rows, in their memory order."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.task import Arrays
from anyops.engine.cpu import threads
from anyops.engine.cpu.lapack.bindings import call_routine, is_column_major
from anyops.engine.cpu.lapack.fallback import Shortcut, ShortcutFactory
from anyops.engine.cpu.lapack.pivots import compute_row_order, make_pivot_converter
from anyops.engine.cpu.memory import allocate, is_transposed
from anyops.engine.planning.problem import ProblemSpec

_PANEL_HEIGHT = 128
_MIN_COPIED_SIZE = 100
"""For smaller matrices, a mask is faster than a call of `lacpy` for each."""
_MIN_THREADED_BYTES = 16 << 20


class _Output(NamedTuple):
    array: HostArray
    length: int
    """The number of rows, or of columns if `array` is column-major."""
    write_panel: Callable[[slice], None]


def _write_outputs(*outputs: _Output) -> Arrays:
    """Write all outputs in one pass, so that the threads start once."""
    arrays = tuple(x.array for x in outputs)
    length = max(x.length for x in outputs)

    def write_panel(rows: slice) -> None:
        for output in outputs:
            output.write_panel(rows)

    if sum(x.nbytes for x in arrays) >= _MIN_THREADED_BYTES:
        threads.map_slices(
            write_panel, threads.BatchSlices(range(0, length, _PANEL_HEIGHT), length)
        )
    else:
        write_panel(slice(0, length))
    return arrays


def _fill_zeros(x: HostArray) -> None:
    x.view(np.uint8).fill(0)  # For bytes NumPy calls `memset`, which is twice as fast.


def _assign_triangle(target: HostArray, source: HostArray, *, upper: bool) -> None:
    """Copy one triangle into a row-major stack. `lacpy` is several times as fast as a mask."""
    if target.ndim > 2:
        for matrix, own in zip(target, source, strict=True):
            _assign_triangle(matrix, own, upper=upper)
    elif target.size:
        stored, out = source.T if is_column_major(source.T) else source.copy().T, target.T
        call_routine("lacpy", out.dtype, b"L" if upper else b"U", *out.shape, stored, out)


def _prepare_triangle(x: HostArray, *, upper: bool) -> _Output:
    if is_transposed(x):
        transposed = _prepare_triangle(x.mT, upper=not upper)
        return transposed._replace(array=transposed.array.mT)
    out = allocate(x.shape, x.dtype)

    def write_panel(rows: slice) -> None:
        source, target = x[..., rows, :], out[..., rows, :]
        full = slice(rows.stop, None) if upper else slice(rows.start)
        _fill_zeros(target[..., slice(rows.stop) if upper else slice(rows.start, None)])
        target[..., full] = source[..., full]
        _assign_triangle(target[..., rows], source[..., rows], upper=upper)

    return _Output(out, x.shape[-2], write_panel)


def copy_triangle(x: HostArray, *, upper: bool) -> HostArray:
    out: HostArray = _write_outputs(_prepare_triangle(x, upper=upper))[0]
    return out


def _make_laswp(problem: ProblemSpec) -> Shortcut | None:
    """The row interchanges as a permutation matrix, and the two triangles of a `getrf` result."""
    if problem.n < _MIN_COPIED_SIZE:
        return None
    m, k = problem.shapes[0][-2], min(problem.shapes[0][-2:])
    has_permutation, has_factors = (problem.options[x] for x in ("unpack_pivots", "unpack_ludata"))
    convert_pivots = make_pivot_converter(problem.shapes[0])
    top_row_offsets = np.arange(problem.count).reshape(*problem.batch, 1) * m * m + np.arange(m)

    def run(lu: HostArray, pivots: HostArray) -> Arrays | None:
        outputs = []
        if has_permutation:
            if (indices := convert_pivots(pivots)) is None:
                return None
            permutation = allocate((*problem.batch, m, m), problem.dtype)
            outputs.append(_Output(permutation, m, lambda x: _fill_zeros(permutation[..., x, :])))
        if has_factors:
            outputs.append(_prepare_triangle(lu[..., :k], upper=False))
            outputs.append(_prepare_triangle(lu[..., :k, :], upper=True))
        arrays = _write_outputs(*outputs)
        if has_permutation:
            permutation.put(compute_row_order(m, np.asarray(indices)) * m + top_row_offsets, 1)
        if has_factors:
            np.einsum("...ii->...i", arrays[-2][..., :k, :])[...] = 1
        return arrays

    return run


def _make_lacpy(problem: ProblemSpec) -> Shortcut | None:
    """The strict lower triangle of one square matrix, with the upper triangle of another."""
    if problem.batch or problem.n < _MIN_COPIED_SIZE or len(set(problem.shapes)) > 1:
        return None

    def run(lower: HostArray, upper: HostArray) -> Arrays:
        out = allocate(upper.shape, upper.dtype)
        out[...] = upper
        _assign_triangle(out[1:], lower[1:], upper=False)
        return (out,)

    return run


SHORTCUTS: dict[str, ShortcutFactory] = {"lacpy": _make_lacpy, "laswp": _make_laswp}
