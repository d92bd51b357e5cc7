"""Reductions along the axes of one item."""

from collections.abc import Sequence

from anyops.engine.ir.numbers import Number
from anyops.engine.kernels import elementwise
from anyops.engine.kernels.environment import Environment
from anyops.engine.kernels.expressions import Expression, Scalar
from anyops.engine.kernels.positions import (
    Position,
    select_active,
)
from anyops.engine.kernels.tiles import find_tiles
from anyops.tracing.program import Node


def lower_reduce(environment: Environment, node: Node) -> Expression:
    schedule, (x,), (result,) = environment.schedule, node.operands, node.results
    source, name, axes = environment.read(x), node.attributes["function"], node.attributes["axes"]
    combine = elementwise.FUNCTIONS[elementwise.REDUCTIONS[name]]
    identity = elementwise.get_reduction_identity(name, x.dtype)
    tiles = [tile for tile in find_tiles(source) if tile.shape == x.shape]
    if tiles and len(axes) > 1:  # The inner loop follows the memory order.
        axes = sorted(axes, key=tiles[0].get_stride_length, reverse=True)
    order = [*(axis for axis in range(len(x.shape)) if axis not in axes), *axes]
    *outer_sizes, inner_size = (x.shape[axis] for axis in axes)

    def reduce_entries(index: Sequence[Position]) -> Number:
        initial = elementwise.make_number(schedule.builder, identity, x.dtype)
        total = schedule.make_variable(initial, parallel=True)
        for outer in schedule.iterate_indices(outer_sizes):
            # A subtotal for each line shortens the chain of dependent instructions.
            subtotal = schedule.make_variable(initial, parallel=True) if outer else total
            for inner in schedule.parallel_range(0, inner_size):
                positions = dict(zip(order, [*index, *outer, inner], strict=True))
                previous = subtotal.read()
                entry = source.load([positions[i] for i in sorted(order)])
                subtotal.write(select_active(inner, combine(entry, previous), previous))
            if outer:
                total.write(combine(subtotal.read(), total.read()))
        return schedule.combine_lanes(combine, total.read())

    if not result.shape:
        return Scalar((), x.dtype, reduce_entries([]))
    target = environment.allocate(result)
    for index in schedule.iterate_indices(result.shape):
        target.store(index, reduce_entries(index))
    return target
