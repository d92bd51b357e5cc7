"""Modified Gram-Schmidt, which reduces a least squares problem with few columns to a triangle.

The basis loses orthogonality with the condition number, but `R` and the coordinates of a right-hand
side that is projected in the same order are backward stable (Björck and Paige). Unlike a
reflector's update, each pass also sums the products that the next one needs.
"""

from collections.abc import Iterator, Sequence

from anyops.core.region import Region
from anyops.engine.ir.affine import Integer
from anyops.engine.ir.elementary.floats import FORMATS
from anyops.engine.ir.numbers import Number, fma, fnma, multiply
from anyops.engine.ir.values import Value
from anyops.engine.kernels.column_sums import add_square, count_chains, sum_rows
from anyops.engine.kernels.elementwise import make_number
from anyops.engine.kernels.environment import Environment
from anyops.engine.kernels.implicit_qr import normalize_entries
from anyops.engine.kernels.positions import Position
from anyops.engine.kernels.schedule import Schedule
from anyops.engine.kernels.tiles import Tile, count_parts
from anyops.tracing.program import Node


def _split_columns(schedule: Schedule, a: Tile, start: int) -> Iterator[range]:
    """Yield blocks of equal width whose sums and coefficients fit in registers."""
    stop = a.shape[1]
    assert isinstance(stop, int)
    max_width = max(5 * schedule.tuning.accumulator_count // (8 * count_parts(a.dtype)), 1)
    for block_count in range(-(-(stop - start) // max_width), 0, -1):
        width = -(-(stop - start) // block_count)
        yield range(start, start + width)
        start += width


def _scale_extreme_columns(schedule: Schedule, a: Tile, units: Tile) -> None:
    """Divide each column by a power of 2 so that squares above rounding noise stay in range."""
    layout, zero = FORMATS[a.buffer.kind], schedule.builder.make_constant(0, a.buffer.kind)
    min_square, rows = layout.min_normal / layout.epsilon**3, slice(0, a.shape[0])
    for block in _split_columns(schedule, a, 0):

        def add_row(i: Position, sums: Sequence[Number], block: range = block) -> list[Number]:
            return [add_square(a.load((i, j)), x) for j, x in zip(block, sums, strict=True)]

        squares = sum_rows(schedule, rows, [zero] * len(block), add_row, count_chains(schedule, a))
        for j, square in zip(block, squares, strict=True):
            units.store([j], square)
    for column in schedule.range(0, a.shape[1]):
        square = units.load([column]).real
        is_extreme = (square < min_square) | (square > 1 / min_square)
        unit = schedule.make_variable(schedule.builder.make_constant(1, a.buffer.kind))
        with schedule.builder.emit_if(is_extreme):
            unit.write(
                normalize_entries(schedule, a[:, column : column + 1], Region.FULL, is_extreme)
            )
        units.store([column], unit.read())


def _subtract_and_project(
    schedule: Schedule,
    a: Tile,
    block: range,
    previous: tuple[Tile, Sequence[Number]] | None,
    direction: Tile | None,
) -> list[Number]:
    """Subtract multiples of one column from a block of columns, and project them onto another.

    Args:
        schedule: The schedule.
        a: The tile that holds the block.
        block: The indices of the columns.
        previous: The column to subtract and its coefficients, if any.
        direction: The column to project onto, which may be the block's first. With `None`, each
            column is projected onto itself.
    """

    def add_row(i: Position, sums: Sequence[Number]) -> list[Number]:
        totals, subtracted, partner = [], previous and previous[0].load((i, 0)), None
        for offset, (j, total) in enumerate(zip(block, sums, strict=True)):
            entry = a.load((i, j))
            if previous and subtracted is not None:
                entry = fnma(subtracted, previous[1][offset], entry)
                a.store((i, j), entry)
            if direction and partner is None:
                is_own = direction.has_same_entries(a[:, j : j + 1])
                partner = (entry if is_own else direction.load((i, 0))).conjugate()
            totals.append(fma(entry.conjugate() if partner is None else partner, entry, total))
        return totals

    zeros = [make_number(schedule.builder, 0, a.dtype)] * len(block)
    # The coefficients need half of the registers.
    chain_count = min(count_chains(schedule, a), schedule.tuning.accumulator_count // 2) // len(
        block
    )
    return sum_rows(schedule, slice(0, a.shape[0]), zeros, add_row, chain_count)


def _invert_square(square: Value) -> Value:
    """Return the reciprocal of a squared norm, or 0 for a column that has vanished."""
    layout = FORMATS[square.kind]
    return (square < layout.min_normal / layout.epsilon).select(0, 1 / square)


def orthogonalize(schedule: Schedule, a: Tile, factor: Tile, weights: Tile, units: Tile) -> None:
    """Overwrite `a` with orthogonal columns `v`, such that `a = v factor diag(units)`.

    Only the upper triangle of `factor` is written. `weights` gets the reciprocal of each column's
    squared norm, or 0.
    """
    column_count = a.shape[1]
    assert isinstance(column_count, int)
    _scale_extreme_columns(schedule, a, units)
    for k in range(column_count):
        for block in _split_columns(schedule, a, k):
            previous = (a[:, k - 1 : k], [factor.load((k - 1, j)) for j in block]) if k else None
            sums = _subtract_and_project(schedule, a, block, previous, a[:, k : k + 1])
            if block.start == k:
                weight = _invert_square(sums[0].real)
                weights.store([k], weight)
            for j, total in zip(block, sums, strict=True):
                factor.store((k, j), multiply(total, weight))


def lower_orthogonalize(environment: Environment, node: Node) -> list[Tile]:
    minor_axis = 0 if environment.schedule.has_vector_loops else None
    a = environment.take_tile(node.operands[0], minor_axis)
    results = list(map(environment.allocate, node.results[1:]))
    orthogonalize(environment.schedule, a, *results)
    return [a, *results]


def lower_project(environment: Environment, node: Node) -> list[Tile]:
    """Remove from `b` its component along each column of `v` in turn."""
    schedule, (v, weights) = environment.schedule, map(environment.read_tile, node.operands[:2])
    b = environment.take_tile(node.operands[2], 0 if schedule.has_vector_loops else None)
    coefficients, squares, units = results = list(map(environment.allocate, node.results))
    _scale_extreme_columns(schedule, b, units)
    for block in _split_columns(schedule, b, 0):

        def advance(k: Integer, direction: Tile | None, block: range = block) -> list[Number]:
            previous = v[:, k : k + 1], [coefficients.load((k, j)) for j in block]
            return _subtract_and_project(schedule, b, block, previous, direction)

        def store_coefficients(k: Integer, sums: Sequence[Number], block: range = block) -> None:
            for j, total in zip(block, sums, strict=True):
                coefficients.store((k, j), multiply(total, weights.load([k])))

        store_coefficients(0, _subtract_and_project(schedule, b, block, None, v[:, :1]))
        for k in schedule.range(1, v.shape[1]):
            store_coefficients(k, advance(k - 1, v[:, k : k + 1]))
        for j, total in zip(block, advance(v.shape[1] - 1, None), strict=True):
            squares.store([j], total.real)
    return results
