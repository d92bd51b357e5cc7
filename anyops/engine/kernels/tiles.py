"""Strided arrays in a kernel's memory. Transposes, slices and conjugates are views."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from anyops.core.dtypes import COMPLEX
from anyops.engine.ir.affine import Affine, Integer, is_same, to_value
from anyops.engine.ir.builder import Builder
from anyops.engine.ir.instructions import Buffer
from anyops.engine.ir.numbers import Number, join_parts
from anyops.engine.ir.values import Value
from anyops.engine.kernels.expressions import Expression
from anyops.engine.kernels.positions import (
    TRANSPOSED_AXES,
    AxisMap,
    LaneRange,
    Position,
    View,
    position_to_value,
)


def count_parts(dtype: str) -> int:
    return 2 if dtype in COMPLEX else 1


class Address(NamedTuple):
    """Lane `i` accesses `offset + i * lane_stride + scatter[i]`, if it is under the mask."""

    offset: Integer
    lane_stride: Integer
    scatter: Value | None
    mask: Value | None


@dataclass(frozen=True, eq=False)
class Tile(Expression):
    """Strides and offsets count the buffer's scalars."""

    builder: Builder
    buffer: Buffer
    dtype: str
    shape: tuple[Integer, ...]
    strides: tuple[Integer, ...]
    offset: Integer = 0
    imag_offset: int = 1
    """From a real part to its imaginary part."""
    lane_stride: Integer = 0
    """Between the items of adjacent lanes, for a stack in the caller's memory."""
    is_conjugated: bool = False

    # Views.

    def view(self, view: View) -> Tile:
        offset, strides = self.offset, list[Integer]([0] * len(view.shape))
        for (axis, start, step), stride in zip(view.axes, self.strides, strict=True):
            offset += start * stride
            if axis is not None:
                strides[axis] += stride * step
        return replace(self, shape=view.shape, strides=tuple(strides), offset=offset)

    def __getitem__(self, key: tuple[slice, ...]) -> Tile:
        """Return a slice. Its bounds must lie inside the tile."""
        shape, axes = [], []
        for axis, (bounds, size) in enumerate(zip(key, self.shape, strict=True)):
            start = 0 if bounds.start is None else bounds.start
            stop = size if bounds.stop is None else bounds.stop
            self._check_position(start, stop + 1)
            self._check_position(stop, size + 1)
            shape.append(stop - start)
            axes.append(AxisMap(axis, start))
        return self.view(View(tuple(shape), tuple(axes)))

    def transpose(self) -> Tile:
        return self.view(View(self.shape[::-1], TRANSPOSED_AXES))

    def conjugate(self) -> Tile:
        return replace(self, is_conjugated=self.dtype in COMPLEX and not self.is_conjugated)

    def flip(self, *axes: int) -> Tile:
        maps = (
            AxisMap(axis, size - 1, -1) if axis in axes else AxisMap(axis)
            for axis, size in enumerate(self.shape)
        )
        return self.view(View(self.shape, tuple(maps)))

    def flatten(self, axes: Sequence[int]) -> Tile | None:
        """Return a 1-D view, if the tile is dense with `axes` in order from major to minor."""
        part_count = 2 if self.dtype in COMPLEX and self.imag_offset == 1 else 1
        expected = part_count
        for axis in reversed(axes):
            size = self.shape[axis]
            if isinstance(size, Affine) or (size != 1 and self.strides[axis] != expected):
                return None
            expected *= size
        return replace(self, shape=(expected // part_count,), strides=(part_count,))

    # Layout.

    @property
    def is_stack(self) -> bool:
        return self.lane_stride != 0

    def count_scalars(self) -> int:
        """Return the size of a tile whose shape is static."""
        return math.prod(cast(Sequence[int], self.shape)) * count_parts(self.dtype)

    def get_stride_length(self, axis: int) -> float:
        """Return a stride's absolute value; infinity if it is dynamic, zero or never used."""
        stride = self.strides[axis]
        is_known = isinstance(stride, int) and stride and self.shape[axis] != 1
        return abs(stride) if isinstance(stride, int) and is_known else math.inf

    def get_minor_axis(self) -> int:
        return min(reversed(range(len(self.shape))), key=self.get_stride_length)

    def is_contiguous(self, axis: int) -> bool:
        stride = self.strides[axis]
        entry_stride = count_parts(self.dtype) if self.imag_offset == 1 else 1
        return isinstance(stride, int) and abs(stride) == entry_stride

    def has_same_entries(self, other: Tile) -> bool:
        """Return whether each index addresses the same memory in both tiles."""
        return (
            self.buffer is other.buffer
            and self.shape == other.shape
            and is_same(self.offset, other.offset)
            and all(
                size == 1 or is_same(stride, other_stride)
                for size, stride, other_stride in zip(
                    self.shape, self.strides, other.strides, strict=True
                )
            )
        )

    # Access.

    def load(self, index: Sequence[Position]) -> Number:
        address = self._locate(index)
        if self._is_interleaved(address):
            return self.load_run(index, 1)[0]
        offsets = range(0, count_parts(self.dtype) * self.imag_offset, self.imag_offset)
        return self._decode([self._load_part(address, offset) for offset in offsets])

    def store(self, index: Sequence[Position], x: Number) -> None:
        address = self._locate(index)
        if self._is_interleaved(address):
            self.store_run(index, [x])
            return
        for part, value in enumerate(self._encode(x)):
            self._store_part(address, part * self.imag_offset, value)

    def load_run(self, index: Sequence[Position], length: int) -> list[Number]:
        """Load `length` entries that are adjacent in memory, from `index` on, in each lane."""
        offset, lane_stride, _, _ = self._locate(index)
        step = count_parts(self.dtype) if self.imag_offset == 1 else 1
        planes = [
            self.builder.load_lanes(self.buffer, offset + start, lane_stride, length * step, None)
            for start in ([0] if self.imag_offset == 1 else [0, self.imag_offset])
        ]
        return [
            self._decode([x for plane in planes for x in plane[i * step : (i + 1) * step]])
            for i in range(length)
        ]

    def store_run(self, index: Sequence[Position], xs: Sequence[Number]) -> None:
        offset, lane_stride, _, _ = self._locate(index)
        parts = [part for x in xs for part in self._encode(x)]
        self.builder.store_lanes(self.buffer, offset, lane_stride, parts, None)

    def _decode(self, parts: Sequence[Value]) -> Number:
        x = parts[0].cast("bool") if self.dtype == "bool" else join_parts(parts)
        return x.conjugate() if self.is_conjugated else x

    def _encode(self, x: Number) -> list[Value]:
        parts = [
            part.cast(self.buffer.kind)
            for part in (x.conjugate() if self.is_conjugated else x).parts
        ]
        zero = self.builder.make_constant(0, self.buffer.kind)
        return parts + [zero] * (count_parts(self.dtype) - len(parts))

    def _check_position(self, position: Position, stop: Integer) -> None:
        if isinstance(position, int) and isinstance(stop, int):
            if not 0 <= position < stop:
                raise IndexError(f"index {position} is outside a tile axis of size {stop}")
        elif self.builder.checks_bounds:
            mask = position.mask if isinstance(position, LaneRange) else None
            value = position_to_value(self.builder, position)
            self.builder.check_range(value, to_value(self.builder, stop), mask)

    def _locate(self, index: Sequence[Position]) -> Address:
        offset, lane_stride, scatter, mask = self.offset, self.lane_stride, None, None
        for position, stride, size in zip(index, self.strides, self.shape, strict=True):
            self._check_position(position, size)
            if isinstance(position, LaneRange):
                offset += position.start * stride
                lane_stride += stride * position.step
                mask = position.mask
            elif isinstance(position, Value):
                term = position * to_value(self.builder, stride)
                scatter = term if scatter is None else scatter + term
            else:
                offset += position * stride
        return Address(offset, lane_stride, scatter, mask)

    def _is_interleaved(self, address: Address) -> bool:
        """Return whether both parts of every lane's entry can be moved by one instruction."""
        is_regular = address.scatter is None and address.mask is None
        is_paired = self.dtype in COMPLEX and self.imag_offset == 1
        return is_paired and is_regular and address.lane_stride != 0

    def _compute_lane_offsets(self, address: Address, part_offset: int) -> Value | None:
        """Return each lane's offset, unless an instruction for evenly spaced lanes will do."""
        offset, lane_stride, scatter, mask = address
        if scatter is None and (mask is None or lane_stride in (0, 1)):
            return None
        offsets = self.builder.get_lane_index() * to_value(self.builder, lane_stride)
        offsets += to_value(self.builder, offset + part_offset)
        return offsets if scatter is None else offsets + scatter

    def _load_part(self, address: Address, part_offset: int) -> Value:
        offset, lane_stride, _, mask = address
        if (offsets := self._compute_lane_offsets(address, part_offset)) is not None:
            return self.builder.load(self.buffer, offsets, mask)
        if lane_stride == 0:
            return self.builder.load(self.buffer, offset + part_offset)
        # Scratch buffers are padded, so the masked lanes can be read too.
        mask = mask if self.buffer.space == "global" else None
        return self.builder.load_lanes(self.buffer, offset + part_offset, lane_stride, 1, mask)[0]

    def _store_part(self, address: Address, part_offset: int, x: Value) -> None:
        offset, lane_stride, _, mask = address
        if (offsets := self._compute_lane_offsets(address, part_offset)) is not None:
            self.builder.store(self.buffer, offsets, x, mask)
        elif lane_stride == 0:
            self.builder.store(self.buffer, offset + part_offset, x)
        else:
            if mask is not None and self.buffer.space != "global":
                # A masked store takes AMD's processors tens of cycles.
                x, mask = mask.select(x, self._load_part(address, part_offset)), None
            self.builder.store_lanes(self.buffer, offset + part_offset, lane_stride, [x], mask)


def find_tiles(expression: Expression) -> list[Tile]:
    return [x for x in expression.walk() if isinstance(x, Tile)]
