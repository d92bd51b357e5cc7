"""Dask's backend: chunks of whole matrices where they fit, and tiled kernels where not."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.layers import ArraySliceDep

from anyops.backends.patched import Patched
from anyops.chunked import (
    blockwise,
    chunking,
    contraction,
    gates,
    qr_tree,
    spectra,
    tiled_cholesky,
    tiled_lu,
)
from anyops.chunked.chunking import Labelled, labelled
from anyops.chunked.conditional import iterate_while_any
from anyops.chunked.stacks import HashableTask, map_task
from anyops.core.aliases import Array, HostArray
from anyops.core.axes import Label, labels
from anyops.core.dtypes import get_float_limits, real_part
from anyops.core.region import Region
from anyops.core.shapes import Shape, shape_of
from anyops.core.task import Arrays, KernelResult, Runner, Task
from anyops.core.triangle import Triangle
from anyops.portable.backend import Backend
from anyops.portable.householder import QRMode
from anyops.portable.spectra import SvdMode
from anyops.registry.lookup import numpy_backend
from anyops.tracing.program_task import ProgramTask

_MAX_INDEX_CHUNKS = 10**7


class DaskBackend(Backend):
    plans_by_type = True
    has_chunks = True
    fuses_pullbacks = True

    def __init__(self, xp: Any) -> None:
        super().__init__(Patched(xp, concat=partial(da.concatenate, allow_unknown_chunksizes=True)))

    def cholesky(self, x: Array) -> Array:
        return tiled_cholesky.cholesky(x)

    def lu_factor(self, x: Array) -> tuple[Array, Array]:
        return tiled_lu.lu_factor(x)

    def qr(self, x: Array, mode: QRMode) -> tuple[Array | None, Array]:
        return qr_tree.factor_qr(x, mode)

    def eigh(self, x: Array, *, vectors: bool) -> Arrays:
        raise spectra.create_size_error("an eigendecomposition", x.shape[-2:])

    def svd(self, x: Array, mode: SvdMode) -> Arrays:
        return spectra.decompose_singular(x, mode)

    def iterate_per_item(
        self, update: Callable[..., Arrays], counts: Array, state: Arrays, *, is_linearized: bool
    ) -> tuple[Arrays, Array]:
        raise spectra.create_size_error("a loop of data-dependent length", state[-1].shape[-2:])

    def reduce_to_triangle(self, a: Array, b: Array) -> tuple[Array, Array, Array]:
        return qr_tree.reduce_to_triangle(a, b)

    def update_cholesky(self, factor: Array, v: Array, downdate: bool) -> Array:
        raise spectra.create_size_error("cholesky_update: the algorithm", factor.shape[-2:])

    def solve_triangular(
        self, a: Array, b: Array, *, upper: bool, adjoint: bool, unit_diagonal: bool
    ) -> Array:
        return tiled_cholesky.solve_triangular(
            a, b, upper=upper, adjoint=adjoint, unit_diagonal=unit_diagonal
        )

    def matmul(self, x: Array, y: Array) -> Array:
        return contraction.matmul(x, y)

    integer_matmul = matmul

    def pairwise_matmul(self, x: Array, y: Array) -> Array:
        return contraction.pairwise_matmul(x, y)

    def prepare(self, task: Task, shapes: Sequence[Shape], dtype: str) -> Runner:
        for name, core, shape in zip(task.operands, task.axes.operands, shapes, strict=True):
            if None in shape[len(shape) - len(core) :]:
                raise ValueError(
                    f"{task.name}: the matrix axes of {name} must have known sizes, got shape "
                    f"{shape}. Call {name}.compute_chunk_sizes() first"
                )
        return partial(self._build, HashableTask(task, dtype, tokenize(task, dtype)))

    def _build(self, call: HashableTask, *arrays: Array) -> Arrays:
        task = call.task
        for name, x in zip(task.operands, arrays, strict=True):
            blockwise.validate_chunk(name, x._meta, f"{task.name}: {name}")
        operands = list(map(labelled, arrays, task.axes.operands))
        try:
            if isinstance(task, ProgramTask):
                merged = chunking.merged_chunks(task, operands) or chunking.common_chunks(operands)
                cores = {letter: (size,) for letter, size in task.axes.fixed_sizes}
                return map_task(call, operands, merged | cores)
            chunks = chunking.merged_chunks(task, operands) if task.axes.shares_batch else None
        except ValueError as error:
            raise ValueError(f"{task.name}: {error}") from None
        # The stages of a solve keep its columns independent. Other bodies stream their rows.
        is_staged = bool(task.independent) if chunks is None else _is_shared(operands[0], chunks)
        if task.stages and is_staged:
            return self.run_stages(task.stages, call.dtype, *arrays)
        if chunks is not None:
            return map_task(call, operands, chunks)
        return self.run(task, *arrays)

    def run(self, task: Task, *arrays: Array) -> Arrays:
        if blockwise.USES_QUERY_PLANNING:
            raise NotImplementedError(
                f"{task.name}: a matrix larger than array.chunk-size ({chunking.chunk_limit()} "
                "bytes) needs a tiled algorithm, which does not support Dask's "
                "array.query-planning. Turn that setting off, or raise array.chunk-size"
            )
        return super().run(task, *map(_as_declared, arrays))

    def raise_on_failure(self, task: Task, result: KernelResult, arrays: Sequence[Array]) -> Arrays:
        return gates.gate(task, result, arrays)

    def default_dtype(self, kind: str, device: Any) -> str:
        return numpy_backend().default_dtype(kind, device)

    def nearest_dtype(self, name: str, device: Any) -> str:
        return numpy_backend().nearest_dtype(name, device)

    def dtype(self, name: str) -> Any:
        return np.dtype(name)

    def cast(self, x: Array, name: str) -> Array:
        return x.astype(name)  # The namespace's `astype` fails under query planning.

    def device(self, x: Array) -> Any:
        return None

    def from_numpy(self, x: HostArray, device: Any) -> Array:
        return da.from_array(x, chunks="auto" if x.size else -1)

    def positions(self, x: Array, axis: int) -> Array:
        if x.shape[axis] == 0:
            return self.from_numpy(np.arange(0), None)
        positions = da.arange(x.shape[axis], chunks=(x.chunks[axis],), dtype="int64")
        return blockwise.convert_chunks(positions, x)

    def make_region_mask(self, x: Array, region: Region) -> Array:
        # Dask's own broadcasting warns of the number of chunks in an outer comparison.
        operands = [labelled(self.positions(x, -2), "m"), labelled(self.positions(x, -1), "n")]
        chunks = {label: indices.chunks[0] for indices, (label,) in operands}
        function = partial(_compare_positions, region)
        return blockwise.apply("mask", function, operands, "mn", chunks, bool)

    def try_evaluate_any(self, mask: Array) -> None:
        return None

    def redo_where(
        self, mask: Array, redo: Callable[[Array], Arrays], x: Array, old: Arrays
    ) -> Arrays:
        def step(mask: Array, x: Array, *old: Array) -> Arrays:
            return mask, x, *self.select_items(mask, redo(x), old)

        return iterate_while_any(step, (mask, x, *old), 0, 1)[2:]

    def run_loop(
        self,
        step: Callable[..., Sequence[Array]],
        carry: Sequence[Array],
        xs: Sequence[Array],
        steps: range,
        guard: int | None,
    ) -> Sequence[Array]:
        if guard is None:
            return super().run_loop(step, carry, xs, steps, guard)
        return iterate_while_any(step, carry, guard, len(steps))

    def normalize_chunks(self, x: Array) -> Array:
        if type(x._meta) is not np.ndarray:  # `where` would drop a mask without an error.
            x = _as_declared(x)
        # Dask's elementwise functions go wrong where a broadcast axis has empty chunks.
        return chunking.rechunk(x, [(sum(own),) if sum(own) <= 1 else own for own in x.chunks])

    def sum_squares(self, x: Array) -> Array:
        dtype = real_part(x.dtype.name)
        limit = get_float_limits(dtype).max_pivot / math.prod(x.numblocks[-2:])
        subtotals = x.map_blocks(
            partial(blockwise.on_own_backend, partial(_sum_tile_squares, limit=limit)),
            chunks=(*x.chunks[:-2], *((1,) * count for count in x.numblocks[-2:])),
            meta=blockwise.meta_like([x], x.ndim, dtype),
        )
        return subtotals.sum(axis=(-2, -1))

    def diagonal(self, x: Array) -> Array:
        operands = [labelled(x, "nn")]
        chunks = chunking.common_chunks(operands)
        operands = chunking.align(operands, chunks)
        return blockwise.apply(
            "diagonal", _diagonal, operands, operands[0][1][:-1], chunks, x.dtype
        )

    def row_order(self, rows: Array, pivots: Array, *, inverse: bool) -> Array:
        operands = [labelled(rows.rechunk(-1), "m"), labelled(pivots.rechunk({-1: -1}), "k")]
        chunks, result = chunking.common_chunks(operands), labels("m", pivots.ndim)
        function = partial(_row_order, inverse=inverse)
        order = blockwise.apply("row_order", function, operands, result, chunks, rows.dtype)
        return chunking.rechunk(order, rows.chunks)

    def take_rows(self, x: Array, order: Array) -> Array:
        operands = [labelled(x, "mn"), labelled(order, "m")]
        chunks = chunking.common_chunks(operands)
        if x.numblocks[-2] > 1:
            chunks["n"] = chunking.even(x.shape[-1], chunking.panel_width(x))
        chunks["m"] = (x.shape[-2],)
        result = labels("mn", max(x.ndim, order.ndim + 1))
        operands = chunking.align(operands, chunks)
        taken = blockwise.apply("take_rows", _take_rows, operands, result, chunks, x.dtype)
        return chunking.rechunk(taken, x.chunks[-2:])

    def fold(self, batch: Shape, b: Array) -> tuple[Array, Callable[[Array], Array]]:
        return b, lambda x: x  # The tiled kernels broadcast, and each tile folds for itself.

    def sum_outer(self, u: Array, v: Array, batch: Shape) -> Array:
        return contraction.sum_outer(u, v, batch)

    def triangle_indices(
        self, triangle: Triangle, dtype: str, device: Any, chunks: int | None
    ) -> Array:
        length = chunks or max(chunking.chunk_limit() // (2 * np.dtype(dtype).itemsize), 1)
        whole, rest = divmod(triangle.size, length)
        if whole > _MAX_INDEX_CHUNKS:
            raise ValueError(
                f"{triangle.size} pairs would take {whole} chunks. Pass a larger chunks"
            )
        layout: dict[Label, Any] = {
            "pair": (2,),
            "n": (length,) * whole + (rest,) * (rest > 0 or not whole),
        }
        return blockwise.build(
            "triu_indices" if triangle.upper else "tril_indices",
            partial(_index_chunk, triangle, dtype),
            [(ArraySliceDep((layout["n"],)), ("n",))],
            tuple(layout),
            layout,
            np.empty((0, 0), dtype),
        )


def _is_shared(operand: Labelled, chunks: dict[Label, Any]) -> bool:
    """Whether several chunks of the result need the same chunk of `operand`."""
    sizes = dict(zip(operand[1], operand[0].shape, strict=True))
    return any(len(own) > 1 and sizes.get(label, 1) == 1 for label, own in chunks.items())


def _as_declared(x: Array) -> Array:
    """`x` with chunks that kernels can take: of its dtype, and none empty unless all are."""
    x = chunking.rechunk(
        x,
        [own if chunking.is_unknown(own) else tuple(filter(None, own)) or (0,) for own in x.chunks],
    )
    operands = [labelled(x, "")]
    chunks = dict(zip(operands[0][1], x.chunks, strict=True))
    return blockwise.apply(
        "asarray", partial(_cast, x.dtype.name), operands, operands[0][1], chunks, x.dtype
    )


def _cast(dtype: str, backend: Backend, x: Array) -> Array:
    return backend.cast(x, dtype)


def _sum_tile_squares(backend: Backend, tile: Array, *, limit: float) -> Array:
    total = backend.sum_squares(tile)[..., None, None]
    return backend.xp.where(total > limit, math.inf, total)  # Dask's sum would warn of overflow.


def _compare_positions(region: Region, backend: Backend, rows: Array, columns: Array) -> Array:
    return region.compare(rows[:, None], columns)


def _diagonal(backend: Backend, x: Array) -> Array:
    return backend.diagonal(x) * 1  # A view would keep the whole tile in memory.


def _row_order(backend: Backend, rows: Array, pivots: Array, *, inverse: bool) -> Array:
    return backend.row_order(rows, pivots, inverse=inverse)


def _take_rows(backend: Backend, x: Array, order: Array) -> Array:
    folded, unfold = backend.fold(shape_of(order)[:-1], x)
    return unfold(backend.take_rows(folded, order))


def _index_chunk(triangle: Triangle, dtype: str, block_slices: tuple[slice]) -> Array:
    entry_range = range(block_slices[0].start, block_slices[0].stop)
    return blockwise.on_own_backend(
        lambda host: host.triangle_range(triangle, entry_range, dtype, None)
    )
