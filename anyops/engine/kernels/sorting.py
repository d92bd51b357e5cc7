"""Sorting by a network of comparisons, whose sequence is the same in every lane."""

from collections.abc import Iterator

from anyops.engine.ir.affine import Integer, to_affine, to_value
from anyops.engine.kernels.environment import Environment
from anyops.engine.kernels.expressions import Expression
from anyops.tracing.program import Node


def _list_comparisons(size: int) -> Iterator[tuple[int, int]]:
    """Yield the pairs of Batcher's merge exchange (Knuth's algorithm 5.2.2M)."""
    top = 1 << max((size - 1).bit_length() - 1, 0)
    bit = top
    while bit:
        span, match, distance = top, 0, bit
        while distance > 0:
            yield from ((i, i + distance) for i in range(size - distance) if i & bit == match)
            span, match, distance = span // 2, bit, span - bit
        bit //= 2


def lower_argsort(environment: Environment, node: Node) -> Expression:
    schedule, (x,) = environment.schedule, node.operands
    keys, order = environment.take_tile(x), environment.allocate(node.results[0])
    pairs = list(_list_comparisons(x.shape[-1]))

    def load_pair(step: Integer) -> list[Integer]:
        if isinstance(step, int):
            return list(pairs[step])
        columns = zip(*pairs, strict=True)
        return [to_affine(environment.constants.load(own, step, "int64")) for own in columns]

    for line in schedule.iterate_indices(x.shape[:-1]):
        for position in schedule.range(0, x.shape[-1]):
            order.store([*line, position], to_value(schedule.builder, position))
        for step in schedule.range(0, len(pairs)):
            low, high = ([*line, own] for own in load_pair(step))
            (a, b), (i, j) = ((tile.load(low).real, tile.load(high).real) for tile in (keys, order))
            is_greater, is_less = (a > b) | ((a != a) & (b == b)), (a < b) | ((a == a) & (b != b))
            swaps = is_greater | (~is_less & (i > j))
            for tile, first, second in (keys, a, b), (order, i, j):
                tile.store(low, swaps.select(second, first))
                tile.store(high, swaps.select(first, second))
    return order
