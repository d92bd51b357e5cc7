"""Sums over the rows of a tile, in several chains where one would wait for each addition."""

from collections.abc import Callable, Sequence
from functools import reduce

from anyops.engine.ir.affine import Integer
from anyops.engine.ir.numbers import Number, fma
from anyops.engine.ir.values import Value
from anyops.engine.kernels.elementwise import add
from anyops.engine.kernels.positions import Position, select_active
from anyops.engine.kernels.schedule import Schedule
from anyops.engine.kernels.tiles import Tile

_MIN_LONG_COLUMN_SIZE = 32

type _Update = Callable[[Position, Sequence[Number]], Sequence[Number]]


def count_chains(schedule: Schedule, a: Tile) -> int:
    row_count = a.shape[0]
    assert isinstance(row_count, int)
    return 4 if row_count >= _MIN_LONG_COLUMN_SIZE and schedule.has_item_per_lane else 1


def add_square(x: Number, total: Number) -> Number:
    """Return the real `total` plus the squared modulus of `x`."""
    return reduce(lambda own, part: fma(part, part, own), x.parts, total)


def sum_rows(
    schedule: Schedule, rows: slice, zeros: Sequence[Number], update: _Update, chains: int
) -> list[Number]:
    """Fold `update(row, sums)` over `rows`, in up to `chains` independent sets of sums."""
    budget = schedule.tuning.accumulator_count // sum(len(x.parts) for x in zeros)
    chains = 1 if schedule.has_vector_loops else max(min(chains, budget), 1)
    sets = [[schedule.make_variable(x, parallel=True) for x in zeros] for _ in range(chains)]

    def add_row(i: Position, chain: int) -> None:
        previous = [total.read() for total in sets[chain]]
        for total, new, old in zip(sets[chain], update(i, previous), previous, strict=True):
            total.write(select_active(i, new, old))

    start: Integer = rows.start
    if chains > 1:
        start += divmod(rows.stop - start, chains)[0] * chains
        for first in schedule.range(rows.start, start, chains):
            for chain in range(chains):
                add_row(first + chain, chain)
    for i in schedule.parallel_range(start, rows.stop):
        add_row(i, 0)
    totals = (reduce(add, [x.read() for x in terms]) for terms in zip(*sets, strict=True))
    return [schedule.combine_lanes(add, x) for x in totals]


def sum_column_squares(schedule: Schedule, column: Tile, chain_count: int = 1) -> Value:
    """Return the squared norm of a tile of one column."""

    def add_row(i: Position, sums: Sequence[Number]) -> list[Number]:
        return [add_square(column.load((i, 0)), sums[0])]

    zero = schedule.builder.make_constant(0, column.buffer.kind)
    return sum_rows(schedule, slice(0, column.shape[0]), [zero], add_row, chain_count)[0].real
