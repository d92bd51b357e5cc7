"""A matrix in each lane. No operation mixes lanes, so an item cannot affect its neighbors."""

import math
from collections.abc import Callable, Sequence

from anyops.core.region import Region
from anyops.engine.ir.affine import Integer, minimum, to_affine, to_value
from anyops.engine.ir.instructions import KIND_BYTES
from anyops.engine.ir.numbers import Number, select
from anyops.engine.ir.values import Value
from anyops.engine.kernels.positions import Position, replace_position
from anyops.engine.kernels.schedule import Schedule
from anyops.engine.kernels.tiles import Tile, count_parts

_MIN_TRIANGLE_SIZE = 12
"""A smaller matrix is transferred whole, as one run, even if only a triangle is needed."""
INTERLEAVED_LENGTH = 32
"""How many items run in a row where those of another batch axis lie between them in memory."""
CACHE_LINE_BYTES = 64
MAX_PREFETCH_BYTES = 16384
"""Of one item. Two groups of larger ones would not fit the second cache."""
_MIN_PREFETCH_DISTANCE_BYTES = 2048


class LaneSchedule(Schedule):
    has_item_per_lane = True

    def copy(self, target: Tile, source: Tile, region: Region = Region.FULL) -> None:
        stack = source if source.is_stack else target
        if not (stack.is_stack and stack.shape) or region in (Region.NONE, Region.DIAGONAL):
            super().copy(target, source, region)
            return
        if all(isinstance(size, int) and size < _MIN_TRIANGLE_SIZE for size in stack.shape):
            region = Region.FULL
        order = sorted(range(len(stack.shape)), key=stack.get_stride_length, reverse=True)
        flat_target, flat_source = target.flatten(order), source.flatten(order)
        if region == Region.FULL and flat_target and flat_source:
            target, source = flat_target, flat_source
        self._transfer(target, source, region)

    def _transfer(self, target: Tile, source: Tile, region: Region) -> None:
        """Transpose between a stack in the caller's memory and a tile whose entries are vectors."""
        stack = source if source.is_stack else target
        axis, part_count = stack.get_minor_axis(), count_parts(stack.dtype)
        size, scalar_bytes = stack.shape[axis], KIND_BYTES[stack.buffer.kind]
        assert isinstance(size, int)
        length, run_size = 1, None
        if stack.strides[axis] == part_count:
            length = min(self.tuning.run_bytes // scalar_bytes // part_count or 1, size)
            length = 1 << length.bit_length() - 1
            run_size = length * part_count
        for line, start, stop in self.iterate_lines(stack.shape, axis, region):
            for position in self.range(start, stop, length):
                if size % length or start != 0:
                    position = minimum(position, size - length)  # The last run overlaps.
                indices = [replace_position(line, axis, position + i) for i in range(length)]
                self._prefetch(stack, [*line[:axis], position, *line[axis + 1 :]], run_size)
                if stack is source:
                    for index, x in zip(indices, source.load_run(indices[0], length), strict=True):
                        target.store(index, x)
                else:
                    target.store_run(indices[0], [source.load(index) for index in indices])

    def _prefetch(self, stack: Tile, index: Sequence[Integer], run_size: int | None) -> None:
        """Request a later group's entries: the hardware cannot follow streams within a page.

        `run_size` is the number of scalars in a run, or `None` if entries are not adjacent.
        """
        lane_stride, scalar_bytes = stack.lane_stride, KIND_BYTES[stack.buffer.kind]
        if not isinstance(lane_stride, int):
            return
        lane_count, line_size = self.builder.lane_count, CACHE_LINE_BYTES // scalar_bytes
        group_size = lane_count * lane_stride
        distance = group_size * math.ceil(
            _MIN_PREFETCH_DISTANCE_BYTES / scalar_bytes / abs(group_size)
        )
        position = sum(i * stride for i, stride in zip(index, stack.strides, strict=True))
        if run_size is None or abs(lane_stride) >= 2 * stack.count_scalars():
            # The gaps hold the items of other outer indices, which run before the next segment.
            distance = max(distance, INTERLEAVED_LENGTH * lane_stride, key=abs)
            start = stack.offset + distance + position
            offsets = range(0, group_size, lane_stride * math.ceil(line_size / abs(lane_stride)))
        elif abs(lane_stride) * scalar_bytes < MAX_PREFETCH_BYTES:
            # The group is contiguous, so each run stands for as many adjacent cache lines.
            start = stack.offset + distance + position * lane_count
            offsets = range(0, run_size * lane_count, line_size)
        else:
            return
        for offset in offsets:
            self.builder.prefetch(stack.buffer, start + offset)

    def prepare_column_load(self, tile: Tile, column: Value) -> Callable[[Position], Number]:
        """Blend a whole vector for each lane, which is several times faster than a gather."""
        (first, _), *others = self._split_lanes(column)

        def load_entry(row: Position) -> Number:
            entry = tile.load((row, first))
            for j, mask in others:
                entry = select(mask, tile.load((row, j)), entry)
            return entry

        return load_entry

    def swap_rows(self, tile: Tile, row: Integer, other: Value) -> None:
        builder, rows = self.builder, tile.shape[0]
        own = to_value(builder, row).cast(other.kind)
        if not other.varying:
            super().swap_rows(tile, row, other)
        elif self.tuning.unrolls:
            candidates = [
                (i, other == to_value(builder, i).cast(other.kind))
                for i in self.range(row + 1, rows)
            ]
            self._exchange_entries(tile, row, candidates)
        else:
            with builder.emit_if(other != own):
                self._exchange_entries(tile, row, self._split_lanes(other))

    def _split_lanes(self, index: Value) -> list[tuple[Integer, Value]]:
        """Return each lane's index as a uniform integer, with the mask of that lane."""
        builder, lanes = self.builder, self.builder.get_lane_index("int32")
        return [
            (to_affine(builder.extract_lane(index, lane)), lanes == lane)
            for lane in range(builder.lane_count)
        ]

    def _exchange_entries(
        self, tile: Tile, row: Integer, candidates: Sequence[tuple[Integer, Value]]
    ) -> None:
        """Swap `row` with each candidate row, in the lanes under that candidate's mask."""
        for j in self.range(0, tile.shape[1]):
            top = chosen = tile.load((row, j))
            for i, mask in candidates:
                entry = tile.load((i, j))
                tile.store((i, j), select(mask, top, entry))
                chosen = select(mask, entry, chosen)
            tile.store((row, j), chosen)
