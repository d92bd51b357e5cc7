"""The outer part of a CUDA kernel, in which each team finds its items.

The batch is an inner axis and any outer axes. A group is the items that a team computes at once,
and a team's segment is consecutive groups along the inner axis.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from anyops.core.dtypes import real_part
from anyops.engine.cuda.team_schedule import StagedTile
from anyops.engine.ir.affine import Integer, minimum, to_affine, to_value
from anyops.engine.ir.builder import Builder
from anyops.engine.ir.instructions import Function
from anyops.engine.ir.numbers import Number
from anyops.engine.ir.values import Value
from anyops.engine.kernels.lowering import Lowering
from anyops.engine.kernels.positions import Position
from anyops.engine.kernels.schedule import Schedule, Tuning
from anyops.engine.kernels.tiles import Tile
from anyops.engine.planning.layout import Strides
from anyops.tracing.program import Program


@dataclass(frozen=True)
class Strategy:
    schedule_class: type[Schedule]
    tuning: Tuning
    stages_items: bool = False
    """Whether a team copies its operands to shared memory, rather than reading them in place."""


class Partition[T](NamedTuple):
    inner_size: T
    groups_per_segment: T
    segment_count: T
    segments_per_outer_index: T


class KernelSpec(NamedTuple):
    program: Program
    mask_count: int
    strategy: Strategy
    outer_rank: int
    strides: tuple[Strides, ...]
    """Of each input, and then each output. Those of masks are all dynamic."""
    checks_bounds: bool


@dataclass(frozen=True, eq=False)
class _MaskTile(Tile):
    """Stores only true entries, so with strides of 0 the mask is one flag for the whole batch."""

    address: Value = field(kw_only=True)
    """0 if the caller has no use for the mask."""

    def store(self, index: Sequence[Position], x: Number) -> None:
        builder, (offset, lane_stride, _, _) = self.builder, self._locate(index)
        offsets = builder.get_lane_index() * to_value(builder, lane_stride)
        is_set = builder.convert(x.real & (self.address != 0), "bool", True)
        builder.store(self.buffer, offsets + to_value(builder, offset), 1, is_set)


def build_kernel(spec: KernelSpec) -> tuple[Function, list[float]]:
    """Return the kernel and its constant table.

    The parameters are the team's index, the table's address, the `Partition`, the outer sizes,
    the dynamic strides, and the address of each array.
    """
    program, rank, strategy = spec.program, spec.outer_rank, spec.strategy
    tuning, tile_class = strategy.tuning, StagedTile if strategy.stages_items else Tile
    builder = Builder(tuning.lane_count, checks_bounds=spec.checks_bounds)

    def add_field() -> Integer:
        return to_affine(builder.add_parameter())

    team_index, schedule = add_field(), strategy.schedule_class(builder, tuning)
    lowering = Lowering(program, schedule, builder.add_parameter())
    partition = Partition[Integer](*(add_field() for _ in Partition._fields))
    outer_sizes = [add_field() for _ in range(rank)]
    strides = [[add_field() if x is None else x for x in own] for own in spec.strides]
    variables = (*program.inputs, *program.outputs)
    addresses = [builder.add_parameter() for _ in variables]
    buffers = [
        builder.bind_buffer(address, "int8" if x.dtype == "bool" else real_part(x.dtype))
        for x, address in zip(variables, addresses, strict=True)
    ]

    def get_tile(array: int, index: Sequence[Integer]) -> Tile:
        x, own = variables[array], strides[array]
        offset = sum(i * stride for i, stride in zip(index, own, strict=False))
        lane_stride = own[rank] if schedule.has_item_per_lane else 0
        layout = x.shape, tuple(own[rank + 1 :]), offset, 1, lane_stride
        if array >= len(variables) - spec.mask_count:
            return _MaskTile(builder, buffers[array], x.dtype, *layout, address=addresses[array])
        return tile_class(builder, buffers[array], x.dtype, *layout)

    # Surplus teams and groups repeat the last one, so that no thread misses a warp's barriers.
    segment, outer_index = minimum(team_index, partition.segment_count - 1), list[Integer]()
    if outer_sizes:
        remaining, segment = divmod(segment, partition.segments_per_outer_index)
        for size in reversed(outer_sizes[1:]):
            remaining, position = divmod(remaining, size)
            outer_index.insert(0, position)
        outer_index.insert(0, remaining)
    inputs = {x: array for array, x in enumerate(program.inputs)}
    shared = {x: array for x, array in inputs.items() if strides[array][rank] == 0}
    lowering.lower_shared({x: get_tile(array, outer_index) for x, array in shared.items()})
    group_count, group_size = partition.groups_per_segment if shared else 1, tuning.group_size
    for group in builder.emit_loop(0, group_count) if shared else [0]:
        first = (segment * group_count + group) * group_size
        index = [*outer_index, minimum(first, partition.inner_size - group_size)]
        tiles = {x: get_tile(array, index) for x, array in inputs.items() if x not in shared}
        targets = [get_tile(array, index) for array in range(len(inputs), len(variables))]
        lowering.lower_group(tiles, targets, spec.mask_count)
    return builder.function, lowering.constants.values
