"""The outer loops of a CPU kernel, which take units of work from a counter that threads share.

The batch is an inner axis, along which items are grouped into lanes, and any outer axes. A
segment is a range of the inner axis at one outer index, and a unit is consecutive segments.
An output with an inner stride of 0 is summed: its array has a row for each segment's partial sum.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from itertools import count
from typing import NamedTuple

from anyops.core.dtypes import real_part
from anyops.engine.cpu.prefetch import spread_prefetches
from anyops.engine.ir.affine import Integer, minimum, to_affine, to_value
from anyops.engine.ir.builder import Builder
from anyops.engine.ir.instructions import Buffer, Function
from anyops.engine.ir.numbers import map_parts
from anyops.engine.ir.values import Value
from anyops.engine.kernels.assignment import assign
from anyops.engine.kernels.elementwise import make_number
from anyops.engine.kernels.expressions import Scalar
from anyops.engine.kernels.lane_schedule import LaneSchedule
from anyops.engine.kernels.lowering import Lowering, Sum
from anyops.engine.kernels.row_schedule import RowSchedule
from anyops.engine.kernels.schedule import Schedule, Tuning
from anyops.engine.kernels.tiles import Tile, count_parts
from anyops.engine.planning.layout import Strides
from anyops.tracing.program import Program, Variable

NEXT_UNIT, COMPLETED_UNITS, MASK_WAS_SET = range(3)
COUNTER_COUNT = 8
"""A job is an int64 array: these counters, the `Partition`, the outer sizes, the dynamic strides,
and the addresses of the constant table and of each array."""

STRIPE_COUNT = 16
"""Consecutive units lie in different stripes of the batch, so that threads seldom fault on the
same huge page."""


class Status(IntEnum):
    PAUSED = 0
    """The call has done as many units as it was allowed to."""
    COMPLETE = 1
    OTHERS_RUNNING = 2


class Partition[T](NamedTuple):
    inner_size: T
    segment_length: T
    segments_per_unit: T
    segment_count: T
    units_per_stripe: T


class KernelSpec(NamedTuple):
    program: Program
    mask_count: int
    tuning: Tuning
    outer_rank: int
    strides: tuple[Strides, ...]
    """Of each input, and then each output."""
    checks_bounds: bool


class _PartialSum:
    """The sum of an output over one segment, which is one row of that output's array."""

    def __init__(self, schedule: Schedule, x: Variable, buffer: Buffer, segment: Integer) -> None:
        self._schedule = schedule = type(schedule)(
            schedule.builder, replace(schedule.tuning, unrolls=False)
        )
        self._totals, size = schedule.allocate(x.shape, x.dtype), count_parts(x.dtype)
        strides = tuple(size * math.prod(x.shape[axis + 1 :]) for axis in range(len(x.shape)))
        offset = segment * (size * math.prod(x.shape))
        self._row = Tile(schedule.builder, buffer, x.dtype, x.shape, strides, offset)
        zero = make_number(schedule.builder, 0, x.dtype)
        assign(schedule, self._totals, Scalar(x.shape, x.dtype, zero))

    def get_target(self, repeated_count: Integer) -> Sum:
        """The first `repeated_count` items of the group were in the group before it."""
        builder = self._schedule.builder
        if not self._schedule.has_item_per_lane:
            return Sum(self._totals, builder.make_constant(True, "bool"))
        count = to_value(builder, repeated_count).cast("int32")
        return Sum(self._totals, builder.get_lane_index("int32") >= count)

    def write(self) -> None:
        builder = self._schedule.builder

        def add_lanes(x: Value) -> Value:
            for level in range(builder.lane_count.bit_length() - 1):
                x += builder.exchange_lanes(x, 1 << level)
            return builder.extract_lane(x, 0)

        for index in self._schedule.iterate_indices(self._row.shape):
            total = self._totals.load(index)
            self._row.store(index, map_parts(add_lanes, total) if total.real.varying else total)


def build_kernel(spec: KernelSpec) -> tuple[Function, list[float]]:
    """Return `kernel(job, max_units, max_polls) -> Status`, and its constant table."""
    program, rank = spec.program, spec.outer_rank
    builder = Builder(spec.tuning.lane_count, checks_bounds=spec.checks_bounds)
    job_address, max_units, max_polls = (builder.add_parameter() for _ in range(3))
    job = builder.bind_buffer(job_address, "int64")
    fields = (builder.load(job, index) for index in count(COUNTER_COUNT))
    partition = Partition[Integer](*(to_affine(next(fields)) for _ in Partition._fields))
    outer_sizes = [to_affine(next(fields)) for _ in range(rank)]
    strides = [[to_affine(next(fields)) if x is None else x for x in own] for own in spec.strides]
    schedule_class = RowSchedule if spec.tuning.lanes_along_rows else LaneSchedule
    lowering = Lowering(program, schedule_class(builder, spec.tuning), next(fields))
    variables, group_size = (*program.inputs, *program.outputs), spec.tuning.group_size
    buffers = [
        builder.bind_buffer(next(fields), "int8" if x.dtype == "bool" else real_part(x.dtype))
        for x in variables
    ]

    def get_tile(array: int, index: Sequence[Integer]) -> Tile:
        x, own = variables[array], strides[array]
        offset = sum(i * stride for i, stride in zip(index, own, strict=False))
        lane_stride = own[rank] if lowering.schedule.has_item_per_lane else 0
        core_strides = tuple(own[rank + 1 :])
        return Tile(builder, buffers[array], x.dtype, x.shape, core_strides, offset, 1, lane_stride)

    inputs = dict(zip(program.inputs, count(), strict=False))
    shared = {x: array for x, array in inputs.items() if strides[array][rank] == 0}

    def emit_shared(outer_index: Sequence[Integer]) -> None:
        lowering.lower_shared({x: get_tile(array, outer_index) for x, array in shared.items()})

    def emit_segment(segment: Integer) -> None:
        outputs = range(len(program.inputs), len(variables))
        sums = {
            array: _PartialSum(lowering.schedule, variables[array], buffers[array], segment)
            for array in outputs
            if strides[array][rank] == 0
        }
        outer_index: list[Integer] = []
        for size in reversed(outer_sizes):
            segment, position = divmod(segment, size)
            outer_index.insert(0, position)
        if rank:
            emit_shared(outer_index)
        start = segment * partition.segment_length
        stop = minimum(start + partition.segment_length, partition.inner_size)
        for first in builder.emit_loop(start, stop, group_size):
            # The last group overlaps the one before it.
            index = [*outer_index, minimum(first, partition.inner_size - group_size)]
            tiles = {x: get_tile(array, index) for x, array in inputs.items() if x not in shared}
            targets = [
                sums[array].get_target(first - index[-1])
                if array in sums
                else get_tile(array, index)
                for array in outputs
            ]
            stacks = [(get_tile(array, index), own[rank]) for array, own in enumerate(strides)]
            with spread_prefetches(builder, stacks, group_size):
                for was_set in lowering.lower_group(tiles, targets, spec.mask_count):
                    with builder.emit_if(was_set):
                        builder.store(job, MASK_WAS_SET, 1)
        for partial_sum in sums.values():
            partial_sum.write()

    if not rank:  # All segments share the same values.
        emit_shared([])
    unit_count = partition.units_per_stripe * STRIPE_COUNT
    for _ in builder.emit_loop(0, to_affine(max_units)):
        unit = _take_unit(builder, job, unit_count, to_affine(max_polls))
        position, stripe = divmod(unit, STRIPE_COUNT)
        first = (stripe * partition.units_per_stripe + position) * partition.segments_per_unit
        stop = minimum(first + partition.segments_per_unit, partition.segment_count)
        for segment in builder.emit_loop(first, stop):
            emit_segment(segment)
        builder.add_atomically(job, COMPLETED_UNITS, 1)
    return builder.function, lowering.constants.values


def _take_unit(builder: Builder, job: Buffer, unit_count: Integer, max_polls: Integer) -> Integer:
    """Return the next unit. If none is left, poll for the other threads, and leave the kernel."""
    unit, total = builder.add_atomically(job, NEXT_UNIT, 1), to_value(builder, unit_count)
    with builder.emit_if(unit >= total):
        for _ in builder.emit_loop(0, max_polls):
            with builder.emit_if(builder.add_atomically(job, COMPLETED_UNITS, 0) == total):
                builder.emit_return(Status.COMPLETE)
        builder.emit_return(Status.OTHERS_RUNNING)
    return to_affine(unit)
