"""A matrix in shared memory for each team of threads."""

from collections.abc import Iterator, Sequence
from copy import copy
from itertools import batched

from anyops.core.region import Region
from anyops.engine.ir.affine import Integer, get_upper_bound, to_affine
from anyops.engine.ir.values import Value
from anyops.engine.kernels.expressions import Expression
from anyops.engine.kernels.positions import LaneRange, Position
from anyops.engine.kernels.row_schedule import RowSchedule
from anyops.engine.kernels.schedule import Schedule
from anyops.engine.kernels.tiles import Address, Tile, count_parts

_LOADS_IN_FLIGHT = 32
_MAX_UNROLLED_ACCESSES = 160


class StagedTile(Tile):
    """An item in the caller's memory, which the lowering copies before it computes with it."""

    @property
    def is_stack(self) -> bool:
        return True


class SharedTile(Tile):
    """Its strides are odd, so lanes access it without bank conflicts along any axis."""

    def is_contiguous(self, axis: int) -> bool:
        bound = get_upper_bound(self.shape[axis])
        fills_team = bound is None or bound >= self.builder.lane_count
        return super().is_contiguous(axis) or (fills_team and self.strides[axis] != 0)

    def _store_part(self, address: Address, part_offset: int, x: Value) -> None:
        """Store under a predicate, which is free, instead of blending with the old entries."""
        offset, lane_stride, scatter, mask = address
        if scatter is None and lane_stride == 1:
            self.builder.store_lanes(self.buffer, offset + part_offset, 1, [x], mask)
        else:
            super()._store_part(address, part_offset, x)


class TeamSchedule(RowSchedule):
    retries_in_place = True  # Shared memory limits how many teams run at once.
    unrolls_loops = False

    def prepare_rare_branch(
        self, operands: Sequence[Expression]
    ) -> tuple[Schedule, Sequence[Expression]]:
        """Keep loops to save compile time, and read items in place to save shared memory."""
        looped = copy(self)
        looped.unrolls_loops = False
        return looped, [Tile(**vars(x)) if isinstance(x, StagedTile) else x for x in operands]

    def range(self, start: Integer, stop: Integer, step: int = 1) -> Iterator[Integer]:
        length = stop - start
        if self.unrolls_loops and isinstance(length, int):
            return (start + offset for offset in range(0, length, step))
        return super().range(start, stop, step)

    def parallel_range(self, start: Integer, stop: Integer) -> Iterator[Position]:
        length, lane_count = stop - start, self.builder.lane_count
        is_exact = isinstance(length, int) and length % lane_count == 0
        for first in self.range(start, stop, lane_count):
            yield LaneRange(first) if is_exact else self._mask_lanes(first, stop)

    def idempotent_range(self, start: Integer, stop: Integer) -> Iterator[Position]:
        return self.parallel_range(start, stop)

    def allocate(self, shape: Sequence[int], dtype: str, minor_axis: int | None = None) -> Tile:
        minor_axis = self.choose_minor_axis(shape) if minor_axis is None else minor_axis
        strides, size = [0] * len(shape), 1
        for axis in sorted(range(len(shape)), key=lambda axis: (axis != minor_axis, -axis)):
            strides[axis] = size
            size = size * shape[axis] | 1
        size += self.builder.lane_count  # Masked lanes are read past the end.
        part_count = count_parts(dtype)
        buffer = self.allocate_buffer(dtype, size * part_count)
        imag_offset = size if part_count == 2 else 1
        return SharedTile(self.builder, buffer, dtype, tuple(shape), tuple(strides), 0, imag_offset)

    def copy(self, target: Tile, source: Tile, region: Region = Region.FULL) -> None:
        outer = source if source.buffer.space == "global" else target
        is_sparse = region in (Region.NONE, Region.DIAGONAL)
        if len(outer.shape) == 1:
            for i in self.parallel_range(0, outer.shape[0]):
                target.store([i], source.load([i]))
        elif outer.buffer.space != "global" or len(outer.shape) != 2 or is_sparse:
            Schedule.copy(self, target, source, region)
        elif outer.get_minor_axis() == 0:
            self._transfer(target.transpose(), source.transpose(), region.transpose())
        else:
            self._transfer(target, source, region)

    def _transfer(self, target: Tile, source: Tile, region: Region) -> None:
        """Copy along rows, with many loads issued before the first store waits for one."""
        (rows, cols), lane_count = target.shape, self.builder.lane_count
        assert isinstance(rows, int)
        assert isinstance(cols, int)

        def copy_rows(row_indices: Sequence[Integer]) -> None:
            indices: list[tuple[Position, Position]] = []
            for i in row_indices:
                start, stop = 0, cols
                if isinstance(i, int):
                    start = 0 if Region.BELOW in region else i - i % lane_count
                    stop = cols if Region.ABOVE in region else min(i + 1, cols)
                indices += [(i, self._mask_lanes(j, cols)) for j in range(start, stop, lane_count)]
            for batch in batched(indices, _LOADS_IN_FLIGHT):
                for index, x in [(index, source.load(index)) for index in batch]:
                    target.store(index, x)

        accesses_per_row = -(-cols // lane_count)
        if rows * accesses_per_row <= _MAX_UNROLLED_ACCESSES:
            copy_rows(range(rows))
            return
        height = max(_LOADS_IN_FLIGHT // accesses_per_row, 1)
        copy_rows(range(rows % height))
        for top in self.builder.emit_loop(rows % height, rows, height):
            copy_rows([top + i for i in range(height)])

    def swap_rows(self, tile: Tile, row: Integer, other: Value) -> None:
        """Swap even a row with itself, since a branch would make the teams of a warp diverge."""
        other_row, cols, lane_count = to_affine(other), tile.shape[1], self.builder.lane_count
        if not isinstance(cols, int):
            super().swap_rows(tile, row, other)
            return
        columns = [self._mask_lanes(j, cols) for j in range(0, cols, lane_count)]
        entries = [(j, tile.load((row, j)), tile.load((other_row, j))) for j in columns]
        for j, _, bottom in entries:
            tile.store((row, j), bottom)
        for j, top, _ in entries:
            tile.store((other_row, j), top)


class UnrolledTeamSchedule(TeamSchedule):
    """Static offsets and masks need no index arithmetic, and fewer barriers."""

    unrolls_loops = True
