"""One matrix at a time, with the lanes along its rows, so that only one must fit the cache."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from anyops.core.dtypes import real_part
from anyops.core.region import Region
from anyops.engine.ir.affine import (
    Integer,
    are_both,
    get_upper_bound,
    is_less,
    maximum,
    minimum,
    to_value,
)
from anyops.engine.ir.instructions import KIND_BYTES
from anyops.engine.ir.numbers import Number, map_parts
from anyops.engine.kernels.positions import LaneRange, Position
from anyops.engine.kernels.schedule import Schedule, Span
from anyops.engine.kernels.tiles import Tile, count_parts

_CACHE_LINE_BYTES = 64
_BLOCK_VECTORS = 2
"""The width of a register block."""


class RowSchedule(Schedule):
    has_vector_loops = True

    def _mask_lanes(self, start: Integer, stop: Integer) -> LaneRange:
        length = stop - start
        if isinstance(length, int) and length >= self.builder.lane_count:
            return LaneRange(start)
        lanes = self.builder.get_lane_index("int32")
        return LaneRange(start, 1, lanes < to_value(self.builder, length).cast("int32"))

    def parallel_range(self, start: Integer, stop: Integer) -> Iterator[Position]:
        width, bound = self.builder.lane_count, get_upper_bound(stop - start)
        tail = start
        if bound is None or bound > width:
            tail = start + divmod(stop - start, width)[0] * width
            yield from map(LaneRange, self.range(start, tail, width))
        for _ in self.run_if(is_less(maximum(tail, start), stop)):
            yield self._mask_lanes(tail, stop)

    def idempotent_range(self, start: Integer, stop: Integer) -> Iterator[Position]:
        """The last vector overlaps the one before it, since a masked store is slow on AMD."""
        width, length = self.builder.lane_count, stop - start
        if not isinstance(length, int) or length < width:
            return self.parallel_range(start, stop)
        return (LaneRange(minimum(i, stop - width)) for i in self.range(start, stop, width))

    def iterate_blocks(self, c: Tile, sums_per_entry: int = 1) -> Iterator[tuple[Span, Span]]:
        if not c.is_contiguous(1):
            yield from super().iterate_blocks(c, sums_per_entry)
            return
        (rows, cols), width = c.shape, self.builder.lane_count
        step = _BLOCK_VECTORS * width
        sums_per_row = count_parts(c.dtype) * sums_per_entry * _BLOCK_VECTORS
        bound = get_upper_bound(rows) or math.inf
        height = min(self.tuning.accumulator_count // sums_per_row, bound)
        is_exact = isinstance(cols, int) and cols % step in (0, width)

        def iterate_panel(left: Integer, vector_count: int) -> Iterator[tuple[Span, Span]]:
            *starts, last = (left + i * width for i in range(vector_count))
            edge = LaneRange(last) if is_exact else self._mask_lanes(last, cols)
            span = Span(left, last + width, [*map(LaneRange, starts), edge])
            return ((x, span) for x in self.iterate_spans(rows, max(int(height), 1)))

        tail = divmod(cols + width - 1, step)[0] * step
        for left in self.range(0, tail, step):
            yield from iterate_panel(left, _BLOCK_VECTORS)
        for _ in self.run_if(is_less(tail, cols)):
            yield from iterate_panel(tail, 1)

    def combine_lanes[T: Number](self, combine: Callable[[T, T], T], x: T) -> T:
        builder = self.builder
        for level in reversed(range(builder.lane_count.bit_length() - 1)):
            other = map_parts(lambda part, bit=1 << level: builder.exchange_lanes(part, bit), x)
            x = combine(x, cast(T, other))
        return cast(T, map_parts(lambda part: builder.extract_lane(part, 0), x))

    def choose_minor_axis(self, shape: Sequence[int]) -> int | None:
        if not shape:
            return None
        is_thin = len(shape) > 1 and shape[-1] < min(self.builder.lane_count, shape[-2])
        return len(shape) - 1 - is_thin

    def allocate(self, shape: Sequence[int], dtype: str, minor_axis: int | None = None) -> Tile:
        """Complex tiles are a real and an imaginary plane, so that rows load without shuffles."""
        minor_axis = self.choose_minor_axis(shape) if minor_axis is None else minor_axis
        line = _CACHE_LINE_BYTES // max(KIND_BYTES[real_part(dtype)], 4)
        strides, size = [0] * len(shape), 1
        for axis in sorted(range(len(shape)), key=lambda axis: (axis != minor_axis, -axis)):
            strides[axis] = size
            # An odd number of lines keeps a column from falling into a few sets of the cache.
            size *= (-(-shape[axis] // line) | 1) * line if axis == minor_axis else shape[axis]
        size += max(self.builder.lane_count, line)  # Masked lanes are read past the end.
        buffer = self.allocate_buffer(dtype, size * count_parts(dtype))
        imag_offset = size if count_parts(dtype) == 2 else 1
        return Tile(self.builder, buffer, dtype, tuple(shape), tuple(strides), 0, imag_offset)

    def copy(self, target: Tile, source: Tile, region: Region = Region.FULL) -> None:
        if len(target.shape) != 2 or region in (Region.NONE, Region.DIAGONAL):
            super().copy(target, source, region)
            return
        if target.get_minor_axis() == 0:
            target, source, region = target.transpose(), source.transpose(), region.transpose()
        step = count_parts(source.dtype) if source.imag_offset == 1 else 1
        is_transposition = target.is_contiguous(1) and source.strides[0] == step
        length = max(self.tuning.run_bytes // KIND_BYTES[source.buffer.kind] // step, 1)
        fits = is_transposition and are_both(
            is_less(length - 1, target.shape[0]),
            is_less(self.builder.lane_count - 1, target.shape[1]),
        )
        for _ in self.run_if(fits):
            self._transpose(target, source, region, length)
        for _ in self.run_if(not fits if isinstance(fits, bool) else ~fits):
            super().copy(target, source, region)

    def _transpose(self, target: Tile, source: Tile, region: Region, length: int) -> None:
        """Copy from columns to rows, in blocks of `length` rows. The last blocks overlap."""
        steps = (length, self.builder.lane_count)
        outer = 0 if target.buffer.space == "global" else 1  # Walk the caller's memory in order.
        inner, own = 1 - outer, region.transpose() if outer else region
        for first in self.range(0, target.shape[outer], steps[outer]):
            start, stop = 0 if Region.BELOW in own else first, target.shape[inner]
            if Region.ABOVE not in own:
                stop = minimum(first + steps[outer], stop)
            first = minimum(first, target.shape[outer] - steps[outer])
            for second in self.range(start, stop, steps[inner]):
                second = minimum(second, target.shape[inner] - steps[inner])
                top, left = (second, first) if outer else (first, second)
                for i, x in enumerate(source.load_run((top, LaneRange(left)), length)):
                    target.store((top + i, LaneRange(left)), x)
