"""A matrix in each thread's registers, which a warp loads and stores through shared memory."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from itertools import batched, product
from typing import cast

from anyops.core.region import Region
from anyops.engine.ir.affine import Integer, to_value
from anyops.engine.ir.builder import Builder
from anyops.engine.ir.instructions import KIND_BYTES, Buffer
from anyops.engine.ir.numbers import Number, select
from anyops.engine.ir.values import Value
from anyops.engine.kernels.assignment import assign
from anyops.engine.kernels.expressions import Expression
from anyops.engine.kernels.lane_schedule import LaneSchedule
from anyops.engine.kernels.positions import Position, replace_position
from anyops.engine.kernels.schedule import Schedule, Tuning
from anyops.engine.kernels.tiles import Tile, count_parts, find_tiles

_MAX_DIRECT_BYTES = 8
"""Accesses to items this small are coalesced well enough without staging."""


class RegisterTile(Tile):
    def load(self, index: Sequence[Position]) -> Number:
        """Gather with selects, since a dynamic offset would move the tile to local memory."""
        for axis, (position, size) in enumerate(zip(index, self.shape, strict=True)):
            if isinstance(position, Value) and isinstance(size, int):
                narrow, entry = position.cast("int32"), self.load(replace_position(index, axis, 0))
                for i in range(1, size):
                    entry = select(narrow == i, self.load(replace_position(index, axis, i)), entry)
                return entry
        return super().load(index)


class ThreadSchedule(LaneSchedule):
    """`tuning.run_bytes` is how much of each item passes through shared memory at a time."""

    def __init__(self, builder: Builder, tuning: Tuning) -> None:
        super().__init__(builder, tuning)
        self._staging_buffers: list[Buffer] = []

    def allocate(self, shape: Sequence[int], dtype: str, minor_axis: int | None = None) -> Tile:
        tile = super().allocate(shape, dtype, minor_axis)
        return RegisterTile(**vars(tile)) if self.tuning.unrolls else tile

    def prepare_rare_branch(
        self, operands: Sequence[Expression]
    ) -> tuple[Schedule, Sequence[Expression]]:
        """Loop over local memory, to save the common path registers and compile time."""
        looped = copy(self)
        looped.tuning = replace(self.tuning, unrolls=False)

        def spill(x: Expression) -> Expression:
            if not any(isinstance(own, RegisterTile) for own in find_tiles(x)):
                return x
            spilled = looped.allocate(cast(Sequence[int], x.shape), x.dtype)
            assign(self, spilled, x)
            return spilled

        return looped, list(map(spill, operands))

    prepare_column_load = Schedule.prepare_column_load  # Each thread has its own addresses.

    def swap_rows(self, tile: Tile, row: Integer, other: Value) -> None:
        if self.tuning.unrolls:
            super().swap_rows(tile, row, other)
            return
        other_row = self.builder.convert(other.cast("int64"), "int64", True)
        for j in self.range(0, tile.shape[1]):
            top, bottom = tile.load((row, j)), tile.load((other_row, j))
            tile.store((row, j), bottom)
            tile.store((other_row, j), top)

    def copy(self, target: Tile, source: Tile, region: Region = Region.FULL) -> None:
        stack = source if source.is_stack else target
        order = sorted(range(len(stack.shape)), key=stack.get_stride_length, reverse=True)
        flat = stack.flatten(order) if stack.is_stack else None
        is_sparse = region in (Region.NONE, Region.DIAGONAL)
        if flat is None or is_sparse or self.builder.lane_count == 1 or not self.tuning.unrolls:
            Schedule.copy(self, target, source, region)
            return
        entries = product(*(self.range(0, stack.shape[axis]) for axis in order))
        indices = [[entry[order.index(axis)] for axis in range(len(order))] for entry in entries]
        part_count = count_parts(stack.dtype)
        item_bytes = len(indices) * part_count * KIND_BYTES[stack.buffer.kind]
        if item_bytes <= _MAX_DIRECT_BYTES:
            Schedule.copy(self, target, source, region)
            return
        run_count = -(-item_bytes // self.tuning.run_bytes)
        offset = stack.offset
        for run in batched(indices, -(-len(indices) // run_count)):
            length = len(run) * part_count
            # An odd stride puts the items of a warp in different banks.
            buffer = self._get_staging_buffer(stack.buffer.kind, length | 1)
            staged = replace(flat, buffer=buffer, offset=0, lane_stride=length | 1)
            if stack is source:
                for stack_offset, staged_offset in self._list_offsets(stack, offset, length):
                    x = self.builder.load(stack.buffer, stack_offset)
                    self.builder.store(buffer, staged_offset, x)
                for i, index in enumerate(run):
                    target.store(index, staged.load([i]))
            else:
                for i, index in enumerate(run):
                    staged.store([i], source.load(index))
                for stack_offset, staged_offset in self._list_offsets(stack, offset, length):
                    x = self.builder.load(buffer, staged_offset)
                    self.builder.store(stack.buffer, stack_offset, x)
            offset += length

    def _get_staging_buffer(self, kind: str, stride: int) -> Buffer:
        size = stride * self.builder.lane_count
        for buffer in self._staging_buffers:
            if buffer.kind == kind and buffer.size >= size:
                return buffer
        self._staging_buffers.append(self.builder.allocate(kind, size, "scratch", False))
        return self._staging_buffers[-1]

    def _list_offsets(self, stack: Tile, start: Integer, length: int) -> list[tuple[Value, Value]]:
        """Return offsets into `stack` and into shared memory, in which lanes are adjacent."""
        builder, offsets = self.builder, []
        lanes, first = builder.get_lane_index(), to_value(builder, start)
        for step in range(length):
            position = lanes + step * builder.lane_count
            item = position / length
            gap = to_value(builder, stack.lane_stride - length)
            stack_offset = position if gap.literal == 0 else position + item * gap
            offsets.append((first + stack_offset, position if length % 2 else position + item))
        return offsets
