"""How an algorithm's loops and arrays map to the machine.

Algorithms read as scalar code on one matrix. This class runs them so. Its subclasses run them
with a matrix in each lane, or with the lanes along the rows of one matrix.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from anyops.core.dtypes import real_part
from anyops.core.region import Region
from anyops.engine.ir.affine import Integer, get_upper_bound, is_less, minimum, to_affine
from anyops.engine.ir.builder import Builder, Variable
from anyops.engine.ir.instructions import Buffer
from anyops.engine.ir.numbers import Number
from anyops.engine.ir.values import Value
from anyops.engine.kernels.expressions import Expression
from anyops.engine.kernels.positions import Position, replace_position
from anyops.engine.kernels.tiles import Tile, count_parts

_TYPICAL_SIZE = 24
"""Stands in for a size that is known only at run time."""
_MIN_PADDED_ROW_LENGTH = 16
_MAX_SHORT_LINE_LENGTH = 8


@dataclass(frozen=True)
class Tuning:
    """The parameters of a schedule, which each target's dispatch table chooses."""

    lane_count: int
    lanes_along_rows: bool = False
    unrolls: bool = False
    """Unroll every loop, so that arrays can stay in registers."""
    max_unrolled_size: float = math.inf
    """A node with more entries or multiply-adds keeps its loops, even with `unrolls`."""
    accumulator_count: int = 8
    """How many real sums a product keeps in registers."""
    panel_widths: tuple[int, ...] = (4,)
    """The widths of a factorization's nested panels, outermost first. Each divides the last."""
    run_bytes: int = 16
    """How much of each lane's memory a transposition moves with one access."""

    @property
    def group_size(self) -> int:
        """How many items run at once."""
        return 1 if self.lanes_along_rows else self.lane_count


class Span(NamedTuple):
    """The rows or the columns of a register block: from `start` to at most `stop`."""

    start: Integer
    stop: Integer
    positions: Sequence[Position]


type ParallelLoop = Callable[[Integer, Integer], Iterator[Position]]


class Schedule:
    has_item_per_lane = False
    has_vector_loops = False
    """Whether `parallel_range` spreads its iterations over the lanes."""
    retries_in_place = False
    """Whether a retry may use the memory of the result that it replaces, for all lanes at once."""

    def __init__(self, builder: Builder, tuning: Tuning) -> None:
        self.builder, self.tuning = builder, tuning
        self._free_buffers: list[Buffer] = []

    # Loops.

    def range(self, start: Integer, stop: Integer, step: int = 1) -> Iterator[Integer]:
        length = stop - start
        bound = get_upper_bound(length)
        if isinstance(length, int) and (self.tuning.unrolls or length <= step):
            yield from (start + offset for offset in range(0, length, step))
        elif bound is not None and bound <= step:
            for _ in self.run_if(is_less(0, length)):
                yield start
        else:
            yield from self.builder.emit_loop(start, stop, step)

    def run_if(self, condition: Value | bool) -> Iterator[None]:
        """A loop of at most one iteration, which emits nothing for a false constant."""
        if isinstance(condition, Value):
            with self.builder.emit_if(condition):
                yield
        elif condition:
            yield

    def parallel_range(self, start: Integer, stop: Integer) -> Iterator[Position]:
        """A loop whose iterations are independent, or meet only in `combine_lanes`."""
        return self.range(start, stop)

    def unrolled_range(self, start: Integer, stop: Integer) -> Iterator[Position]:
        """A `parallel_range` whose body is short enough to be emitted several times."""
        length = stop - start
        if self.has_item_per_lane and isinstance(length, int) and length <= _MAX_SHORT_LINE_LENGTH:
            return (start + offset for offset in range(length))
        return self.parallel_range(start, stop)

    def idempotent_range(self, start: Integer, stop: Integer) -> Iterator[Position]:
        """An `unrolled_range` that may repeat iterations."""
        return self.unrolled_range(start, stop)

    def select_store_loop(self, target: Tile) -> ParallelLoop | None:
        """Return a loop for writing all of `target` without reading it, if the default is slow."""
        is_masked = self.has_vector_loops and target.buffer.space == "global"
        return self.idempotent_range if is_masked else None

    def iterate_axis(self, tile: Tile, axis: int, start: Integer = 0) -> Iterator[Position]:
        """A loop with independent iterations, which is parallel if the tile's layout suits that."""
        loop = self.parallel_range if tile.is_contiguous(axis) else self.range
        return loop(start, tile.shape[axis])

    def iterate_indices(self, shape: Sequence[Integer]) -> Iterator[list[Integer]]:
        if not shape:
            yield []
            return
        for first in self.range(0, shape[0]):
            yield from ([first, *rest] for rest in self.iterate_indices(shape[1:]))

    def iterate_lines(
        self, shape: Sequence[Integer], axis: int, region: Region
    ) -> Iterator[tuple[list[Integer], Integer, Integer]]:
        """Yield the index of each line along `axis`, and the range in it that covers `region`."""
        own = region if axis else region.transpose()
        has_diagonal = Region.DIAGONAL in region
        for index in self.iterate_indices([*shape[:axis], 1, *shape[axis + 1 :]]):
            start: Integer = 0
            stop = shape[axis]
            if Region.BELOW not in own:
                start = index[1 - axis] + (not has_diagonal)
            if Region.ABOVE not in own:
                stop = minimum(index[1 - axis] + has_diagonal, stop)
            yield index, start, stop

    def iterate_entries(
        self, tile: Tile, region: Region, parallel_loop: ParallelLoop | None = None
    ) -> Iterator[Sequence[Position]]:
        """`parallel_loop` replaces `parallel_range` along contiguous lines."""
        if not tile.shape:
            yield ()
        elif region == Region.DIAGONAL:
            yield from ((i, i) for i in self.range(0, minimum(*tile.shape)))
        elif region:
            axis = tile.get_minor_axis()
            is_parallel = self.has_item_per_lane or tile.is_contiguous(axis)
            loop = (parallel_loop or self.parallel_range) if is_parallel else self.range
            for index, start, stop in self.iterate_lines(tile.shape, axis, region):
                yield from (replace_position(index, axis, i) for i in loop(start, stop))

    def prepare_rare_branch(
        self, operands: Sequence[Expression]
    ) -> tuple[Schedule, Sequence[Expression]]:
        """Return the schedule for code that rarely runs, and `operands` as that reads them."""
        return self, operands

    # Register blocks.

    def iterate_spans(self, size: Integer, length: int) -> Iterator[Span]:
        """Split an axis into spans. The last repeats its last index, so it needs no own code."""
        for start in self.range(0, size, length):
            if isinstance(start, int) and isinstance(size, int):
                positions: list[Integer] = list(range(start, min(start + length, size)))
            elif isinstance(size, int) and size % length == 0:
                positions = [start + i for i in range(length)]
            else:
                positions = [start, *(minimum(start + i, size - 1) for i in range(1, length))]
            yield Span(start, start + length, positions)

    def choose_block_shape(
        self, rows: int | None, cols: int | None, part_count: int
    ) -> tuple[int, int]:
        """Return the register block that is fastest for a product of at most this shape."""
        if self.tuning.unrolls:
            return 1, 1
        latency = self.tuning.accumulator_count
        budget = max(self.tuning.accumulator_count // part_count, 1)

        def estimate_cost(shape: tuple[int, int]) -> tuple[int, int, int]:
            height, width = shape
            block_count = -(-(rows or _TYPICAL_SIZE) // height) * -(
                -(cols or _TYPICAL_SIZE) // width
            )
            cost = max(height * width * part_count, height + width, latency)
            return block_count * cost, height + width, width

        shapes = product(range(1, (rows or 4) + 1)[:budget], range(1, (cols or 4) + 1)[:budget])
        return min((x for x in shapes if x[0] * x[1] <= budget), key=estimate_cost)

    def iterate_blocks(self, c: Tile, sums_per_entry: int = 1) -> Iterator[tuple[Span, Span]]:
        """Yield the rows and the columns of each register block of a product's result."""
        rows, cols = c.shape
        height, width = self.choose_block_shape(
            get_upper_bound(rows), get_upper_bound(cols), count_parts(c.dtype) * sums_per_entry
        )
        # The longer side of a block stays in the first cache while the other side streams past.
        if height >= width:
            for row_span in self.iterate_spans(rows, height):
                yield from ((row_span, x) for x in self.iterate_spans(cols, width))
        else:
            for col_span in self.iterate_spans(cols, width):
                yield from ((x, col_span) for x in self.iterate_spans(rows, height))

    # Values.

    def make_variable(self, initial: Number, *, parallel: bool = False) -> Variable:
        """Return a variable; if `parallel`, one that a `parallel_range` may update."""
        varying = self.has_item_per_lane or (parallel and self.has_vector_loops)
        return Variable(self.builder, initial, varying=varying)

    def combine_lanes[T: Number](self, combine: Callable[[T, T], T], x: T) -> T:
        """Return the reduction of the partial results that a `parallel_range` left in `x`."""
        return x

    # Memory.

    def choose_minor_axis(self, shape: Sequence[int]) -> int | None:
        """Return the axis along which an operand of a product or a solve must be contiguous."""
        return None

    def allocate(self, shape: Sequence[int], dtype: str, minor_axis: int | None = None) -> Tile:
        order = sorted(range(len(shape)), key=lambda axis: (axis != minor_axis, -axis))
        strides, size = [0] * len(shape), count_parts(dtype)
        for axis in order:
            strides[axis], length = size, shape[axis]
            # An odd length keeps a column from falling into a few sets of the cache.
            is_padded = axis == order[0] and length >= _MIN_PADDED_ROW_LENGTH and len(shape) > 1
            size *= length | is_padded
        buffer = self.allocate_buffer(dtype, size)
        return Tile(self.builder, buffer, dtype, tuple(shape), tuple(strides))

    def allocate_buffer(self, dtype: str, size: int) -> Buffer:
        kind = "int32" if dtype == "bool" else real_part(dtype)
        if self.tuning.unrolls:
            return self.builder.allocate(kind, size, "private", self.has_item_per_lane)
        fitting = [x for x in self._free_buffers if x.kind == kind and size <= x.size <= 4 * size]
        if not fitting:
            return self.builder.allocate(kind, size, "scratch", self.has_item_per_lane)
        buffer = min(fitting, key=lambda x: x.size)
        self._free_buffers.remove(buffer)
        return buffer

    def release_buffer(self, buffer: Buffer) -> None:
        self._free_buffers.append(buffer)

    def reclaim_buffer(self, buffer: Buffer) -> None:
        """Undo `release_buffer`."""
        self._free_buffers.remove(buffer)

    def copy(self, target: Tile, source: Tile, region: Region = Region.FULL) -> None:
        """Copy at least `region` between tiles that do not overlap."""
        for index in self.iterate_entries(target, region, self.select_store_loop(target)):
            target.store(index, source.load(index))

    def prepare_column_load(self, tile: Tile, column: Value) -> Callable[[Position], Number]:
        """Return a function that loads a row's entry in `column`, which each item chooses."""
        index = column.cast("int64")
        position = index if index.varying else to_affine(index)
        return lambda row: tile.load((row, position))

    def swap_rows(self, tile: Tile, row: Integer, other: Value) -> None:
        """Swap `row` with the row `other`, which is not above it."""
        other_row = to_affine(other)
        for _ in self.run_if(is_less(row, other_row)):
            for j in self.iterate_axis(tile, 1):
                top, bottom = tile.load((row, j)), tile.load((other_row, j))
                tile.store((row, j), bottom)
                tile.store((other_row, j), top)
