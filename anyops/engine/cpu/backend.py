"""NumPy's backend, which also serves other libraries' arrays in host memory."""

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.axes import Axes
from anyops.core.errors import Index
from anyops.core.region import Region
from anyops.core.shapes import Shape, broadcast
from anyops.core.task import Arrays, Runner, Task
from anyops.core.triangle import Triangle
from anyops.engine.cpu import dispatch, indices, programs, runners, ufuncs
from anyops.engine.cpu.fp_errors import copy_ignoring_context
from anyops.engine.cpu.lapack import (
    large,
    qr,
    screens,
    small_batch,
    small_cholesky,
    small_solves,
    spectra,
)
from anyops.engine.cpu.lapack.pivots import compute_row_order, has_extreme_pivot
from anyops.engine.cpu.masks import get_region_mask
from anyops.engine.cpu.memory import allocate, is_transposed
from anyops.engine.planning.problem import ProblemSpec, ignore_fp_errors
from anyops.portable import kernels, matrices, projection
from anyops.portable.backend import Backend
from anyops.portable.householder import QRMode
from anyops.portable.kernel_bodies import KERNEL_BODIES
from anyops.portable.spectra import SvdMode

_MAX_PULLBACK_COUNT = 256
_MIN_COMPILED_TERM_COUNT = 4096
_INDEPENDENT_AXES = {"pairwise_matmul": "mn", "solve_triangular": "r"}
_QR_SIGNATURES = {"reduced": "mn->mk,kn", "complete": "mn->mm,mn", "r": "mn->kn"}

_dtype_name = lru_cache(lambda dtype: np.dtype(dtype).name)  # NumPy takes microseconds for it.
_parse_axes = cache(Axes.parse)


class NumPyBackend(Backend):
    plans_by_type = True
    fuses_pullbacks = True
    compiles_kernels = True

    @ignore_fp_errors
    def cholesky(self, x: HostArray) -> Any:
        if small_batch.is_small_batch("potrf", ProblemSpec((x.shape,), (x.shape[:-2],), "", {})):
            return small_cholesky.make_lower_potrf(x.shape[-1], x.dtype.kind == "c")(x)
        outputs = self._run_compiled("cholesky", "nn->nn", x)
        return outputs[0] if outputs else large.potrf(x)

    def matmul(self, x: HostArray, y: HostArray) -> HostArray:
        outputs = self._run_compiled("matmul", "mp,pn->mn", x, y)
        return outputs[0] if outputs else ufuncs.gemm(x, y)

    def pairwise_matmul(self, x: HostArray, y: HostArray) -> Any:
        if x.size * y.shape[-1] < _MIN_COMPILED_TERM_COUNT:
            terms = x[..., None, :] * y.mT[..., None, :, :]
            sums = np.add.accumulate(terms, -1)
            # The last product makes a result NaN if one of its terms is not finite.
            return np.vecdot(terms.conj()[..., 1:], sums[..., :-1]) + 0 * sums[..., -1]
        # The kernel reads each column of `y` once for every few rows of `x`.
        y = y if is_transposed(y) else y.mT.copy().mT
        outputs = self._run_compiled("pairwise_matmul", "mp,pn->mn", x, y)
        return outputs[0] if outputs else self.sum_pairwise_products(x, y)

    def lu_factor(self, x: HostArray) -> tuple[HostArray, HostArray]:
        if outputs := self._run_compiled("lu_factor", "mn->mn,k", x):
            return outputs[0], outputs[1]
        lu, pivots = large.getrf(x)
        if (is_extreme := has_extreme_pivot(lu)).any():
            lu[is_extreme], pivots[is_extreme] = kernels.lu_factor(self, x[is_extreme])
        return lu, pivots

    def qr(self, x: HostArray, mode: QRMode) -> tuple[HostArray | None, HostArray]:
        if outputs := self._run_compiled("qr", _QR_SIGNATURES[mode], x, mode=mode):
            return None if mode == "r" else outputs[0], outputs[-1]
        return qr.factor_qr(x, mode)

    def eigh(self, x: HostArray, *, vectors: bool) -> Arrays:
        return spectra.decompose_hermitian(x, vectors=vectors)

    def svd(self, x: HostArray, mode: SvdMode) -> Arrays:
        return spectra.decompose_singular(x, mode)

    def reduce_to_triangle(self, a: HostArray, b: HostArray) -> tuple[Any, Any, Any]:
        if b.shape[-1] > 1 or a.shape[:-2] != b.shape[:-2]:
            return super().reduce_to_triangle(a, b)
        return projection.reduce_augmented(self, lambda x: self.qr(x, "r")[1], a, b)

    def project_onto_basis(self, basis: HostArray, b: HostArray) -> tuple[Any, Any]:
        if basis.size == 0 or b.size == 0 or math.prod(basis.shape[:-2]) > 1:
            return super().project_onto_basis(basis, b)
        return qr.project_onto_basis(basis, b)

    def find_column_order(self, x: HostArray) -> HostArray:
        outputs = self._run_compiled("find_column_order", "mn->n", x)
        return outputs[0] if outputs else qr.find_column_order(x)

    def solve_triangular(self, a: HostArray, b: HostArray, **options: bool) -> Any:
        if outputs := self._run_compiled("solve_triangular", "nn,nr->nr", a, b, **options):
            return outputs[0]
        unit = options["unit_diagonal"]
        x = _select_trsm(a.shape, b.shape, _dtype_name(b.dtype), **options)(a, b)
        if not unit and (is_extreme := has_extreme_pivot(a)).any():
            x[is_extreme] = super().solve_triangular(a[is_extreme], b[is_extreme], **options)
        return x

    def _run_compiled(
        self,
        name: str,
        signature: str,
        *arrays: HostArray,
        **options: object,
    ) -> Arrays | None:
        dtype, shapes = _dtype_name(arrays[0].dtype), [x.shape for x in arrays]
        if not self.compiles_kernels or any(x.size == 0 or x.dtype != dtype for x in arrays):
            return None
        axes, operands = _parse_axes(signature), tuple((shape, dtype) for shape in shapes)
        body, independent = KERNEL_BODIES[name], _INDEPENDENT_AXES.get(name, "")
        fused = runners.select_fused_body(
            body, tuple(options.items()), axes, independent, operands, dtype
        )
        return fused(*arrays).outputs if fused else None

    def prepare(self, task: Task, shapes: Sequence[Shape], dtype: str) -> Runner:
        return runners.select_runner(self, _UncompiledBackend(self.xp), task, shapes, dtype)

    def pull_back(self, task: Task, needs_gradient: Sequence[bool], *arrays: HostArray) -> Arrays:
        shapes = [x.shape for x in arrays]
        key = (id(task), *needs_gradient, *shapes)
        if (entry := self._pullbacks.get(key)) is None:
            if len(self._pullbacks) >= _MAX_PULLBACK_COUNT:
                self._pullbacks.clear()
            entry = self._pullbacks[key] = (
                task,
                self._prepare_pullback(task, needs_gradient, shapes),
            )
        return entry[1](*arrays)

    @cached_property
    def _pullbacks(self) -> dict[object, tuple[Task, Runner]]:
        """A task is not hashable, so each entry keeps the one whose `id` is in its key."""
        return {}

    def _prepare_pullback(
        self, task: Task, needs_gradient: Sequence[bool], shapes: Sequence[tuple[int, ...]]
    ) -> Runner:
        if program := programs.convert_pullback(task, needs_gradient, shapes):
            return programs.select_program_runner(self, program, shapes)
        pullback = task.derive_pullback(needs_gradient)
        is_uniform = len(set(pullback.axes.batches(shapes))) == 1
        if pullback.dtypes and (is_uniform or pullback.axes.sums_items):
            return self.prepare(pullback, shapes, pullback.dtypes[0])
        return partial(self.run, pullback)  # The body sums the gradients of broadcast operands.

    def run(self, task: Task, *arrays: HostArray) -> Arrays:
        result = copy_ignoring_context().run(task.body, self, *arrays, **task.options)
        outputs = self.raise_on_failure(task, result, arrays)
        return tuple(map(np.asarray, outputs))  # Never a NumPy scalar.

    def dtype(self, name: str) -> Any:
        return np.dtype(name)

    def dtype_name(self, dtype: Any) -> str:
        return _dtype_name(dtype)

    def default_dtype(self, kind: str, device: Any) -> str:
        return "int64" if kind == "indexing" else "float64"

    def nearest_dtype(self, name: str, device: Any) -> str:
        if device not in (None, "cpu"):
            raise ValueError(f'device must be "cpu" for NumPy, got {device!r}')
        return name

    def from_numpy(self, x: HostArray, device: Any) -> HostArray:
        return x

    def positions(self, x: HostArray, axis: int) -> HostArray:
        return np.arange(x.shape[axis])

    def make_region_mask(self, x: HostArray, region: Region) -> Any:
        return get_region_mask(x.shape[-2:], region)

    def try_evaluate_any(self, mask: HostArray) -> bool:
        return bool(np.count_nonzero(mask))

    def first_true(self, mask: HostArray) -> Index | None:
        if not self.try_evaluate_any(mask):
            return None
        return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))

    def subtract_product(self, total: HostArray, x: HostArray, y: HostArray) -> HostArray:
        product: HostArray = matrices.multiply(self, x, y)
        fits = product.shape == broadcast({"total": total.shape, "product": product.shape})
        return np.subtract(total, product, out=product if fits else None)

    def sum_squares(self, x: HostArray) -> Any:
        if x.ndim == 2 and x.flags.forc:
            return np.finfo(x.dtype).dtype.type(screens.sum_squares(x))
        parts = (x.real, x.imag) if x.dtype.kind == "c" else (x,)
        return sum(np.einsum("...ij,...ij->...", part, part) for part in parts)  # No temporary.

    def make_zeros_like(self, x: HostArray) -> HostArray:
        return np.broadcast_to(np.zeros((), x.dtype), x.shape)

    def diagonal(self, x: HostArray) -> HostArray:
        return x.diagonal(0, -2, -1)

    def diagonal_like(self, x: HostArray, values: HostArray) -> HostArray:
        out = np.zeros(x.shape, values.dtype)
        np.einsum("...ii->...i", out)[...] = values
        return out

    def row_order(self, rows: HostArray, pivots: HostArray, *, inverse: bool) -> Any:
        order = compute_row_order(len(rows), pivots.astype(np.int32) - 1)
        return order.argsort() if inverse else order

    def take_rows(self, x: HostArray, order: HostArray) -> Any:
        batch_indices: Any = np.indices(order.shape[:-1], sparse=True)
        return x[*(index[..., None] for index in batch_indices), order]

    def redo_where(
        self, mask: Any, redo: Callable[[Any], Arrays], x: HostArray, old: Arrays
    ) -> Arrays:
        if not self.try_evaluate_any(mask):
            return old
        old = tuple(map(np.asarray, old))
        for kept, new in zip(old, redo(x[mask]), strict=True):
            kept[mask] = new
        return old

    def triangle_range(
        self, triangle: Triangle, entry_range: range, dtype: str, device: Any
    ) -> Any:
        if len(entry_range) == triangle.size < dispatch.MIN_INDEX_COUNT:
            return _get_index_table(triangle).astype(dtype)
        if len(entry_range) * 2 * np.dtype(dtype).itemsize >= 2**63:
            raise MemoryError(f"{len(entry_range)} pairs")
        if len(entry_range) < dispatch.MIN_INDEX_COUNT:
            return super().triangle_range(triangle, entry_range, dtype, device)
        out = allocate((2, len(entry_range)), dtype)
        indices.write_indices(out, triangle, entry_range.start)
        return out

    def repeat_positions(self, ends: HostArray, total: int) -> HostArray:
        return np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))[:total]


class _UncompiledBackend(NumPyBackend):
    """Uses LAPACK alone, so that an irregular matrix in a small batch compiles nothing."""

    compiles_kernels = False


@lru_cache(256)
def _select_trsm(
    a_shape: tuple[int, ...], b_shape: tuple[int, ...], dtype: str, **options: bool
) -> Callable[[HostArray, HostArray], HostArray]:
    problem = ProblemSpec((a_shape, b_shape), (a_shape[:-2], b_shape[:-2]), dtype, options)
    if len(b_shape) <= 3 and 0 not in b_shape and small_batch.is_small_batch("trsm", problem):
        return small_solves.make_trsm(problem)
    return lambda a, b: large.trsm(a, b, **options)


@lru_cache(32)
def _get_index_table(triangle: Triangle) -> HostArray:
    """Return the indices of a small triangle. Computing them takes far longer than a copy."""
    table: HostArray = Backend.triangle_range(
        NumPyBackend(np), triangle, range(triangle.size), "int64", None
    )
    return table
