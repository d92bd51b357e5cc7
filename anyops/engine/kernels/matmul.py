"""The matrix product in register blocks. Nearly all arithmetic of every algorithm happens here."""

from collections.abc import Iterator
from typing import NamedTuple

from anyops.core.region import Region
from anyops.engine.ir import numbers
from anyops.engine.ir.affine import Integer, are_both, is_less, maximum, minimum
from anyops.engine.ir.numbers import fma, fnma
from anyops.engine.ir.values import Value
from anyops.engine.kernels.elementwise import add, make_number
from anyops.engine.kernels.positions import select_active
from anyops.engine.kernels.schedule import Schedule, Span
from anyops.engine.kernels.tiles import Tile


class Structure(NamedTuple):
    """Where the factors of a product may be nonzero, and where its result is needed."""

    left: Region = Region.FULL
    right: Region = Region.FULL
    needed: Region = Region.FULL

    def transpose(self) -> "Structure":
        return Structure(self.right.transpose(), self.left.transpose(), self.needed.transpose())


def multiply(schedule: Schedule, c: Tile, a: Tile, b: Tile, structure: Structure) -> None:
    """Compute `c = a @ b`."""
    _accumulate(schedule, c, a, b, structure, subtracts=False)


def subtract_product(schedule: Schedule, c: Tile, a: Tile, b: Tile) -> None:
    """Compute `c -= a @ b`."""
    for _ in schedule.run_if(is_less(0, a.shape[1])):
        _accumulate(schedule, c, a, b, Structure(), subtracts=True)


def multiply_pairwise(schedule: Schedule, c: Tile, a: Tile, b: Tile, structure: Structure) -> None:
    """Compute `c[i, j]`, the sum of `t[p] * t[q]` over `p < q`, where `t = a[i, :] * b[:, j]`."""
    zero = make_number(schedule.builder, 0, c.dtype)
    for rows, cols in schedule.iterate_blocks(c, sums_per_entry=2):
        indices = [(i, j) for i in rows.positions for j in cols.positions]
        sums = [
            [schedule.make_variable(zero, parallel=c.is_contiguous(1)) for _ in range(2)]
            for _ in indices
        ]
        for p in schedule.range(*_get_inner_range(a.shape[1], rows, cols, structure)):
            right_entries = [b.load((p, j)) for j in cols.positions]
            lefts = (a.load((i, p)) for i in rows.positions)
            terms = (numbers.multiply(left, right) for left in lefts for right in right_entries)
            for term, (pair_total, running_total) in zip(terms, sums, strict=True):
                previous = running_total.read()
                pair_total.write(fma(term, previous, pair_total.read()))
                running_total.write(add(previous, term))
        for index, (pair_total, running_total) in zip(indices, sums, strict=True):
            c.store(index, fma(running_total.read(), zero, pair_total.read()))  # NaN for infinity.


def _accumulate(
    schedule: Schedule, c: Tile, a: Tile, b: Tile, structure: Structure, *, subtracts: bool
) -> None:
    is_dot = False
    if schedule.has_vector_loops and not c.is_contiguous(1):
        # Too few columns to fill a vector: the lanes follow the memory order of `a` instead.
        if _is_reversed(a, 0):
            c, a = c.flip(0), a.flip(0)
        if _is_reversed(a, 1):
            a, b = a.flip(1), b.flip(0)
        is_dot = not a.is_contiguous(0)
        if not is_dot:
            c, a, b, structure = c.transpose(), b.transpose(), a.transpose(), structure.transpose()
    zero, update = make_number(schedule.builder, 0, c.dtype), fnma if subtracts else fma
    inner_loop = schedule.parallel_range if is_dot else schedule.range
    for rows, cols in _iterate_needed_blocks(schedule, c, structure.needed):
        indices = [(i, j) for i in rows.positions for j in cols.positions]
        totals = [
            schedule.make_variable(
                c.load(index) if subtracts and not is_dot else zero,
                parallel=is_dot or c.is_contiguous(1),
            )
            for index in indices
        ]
        for p in inner_loop(*_get_inner_range(a.shape[1], rows, cols, structure)):
            right_entries, remaining = [b.load((p, j)) for j in cols.positions], iter(totals)
            for i in rows.positions:
                left = a.load((i, p))
                for right, total in zip(right_entries, remaining, strict=False):
                    previous = total.read()
                    total.write(select_active(p, update(left, right, previous), previous))
        results = [total.read() for total in totals]
        if is_dot:
            results = [schedule.combine_lanes(add, x) for x in results]
            if subtracts:
                results = [add(c.load(i), x) for i, x in zip(indices, results, strict=True)]
        for index, result in zip(indices, results, strict=True):
            c.store(index, result)


def _is_reversed(tile: Tile, axis: int) -> bool:
    stride = tile.strides[axis]
    return isinstance(stride, int) and stride < 0


def _iterate_needed_blocks(
    schedule: Schedule, c: Tile, needed: Region
) -> Iterator[tuple[Span, Span]]:
    for rows, cols in schedule.iterate_blocks(c):
        is_needed: Value | bool = are_both(
            Region.ABOVE in needed or is_less(cols.start, rows.stop),
            Region.BELOW in needed or is_less(rows.start, cols.stop),
        )
        for _ in schedule.run_if(is_needed):
            yield rows, cols


def _get_inner_range(
    size: Integer, rows: Span, cols: Span, structure: Structure
) -> tuple[Integer, Integer]:
    """Return the inner indices outside which every product of a block has a zero factor."""
    start: Integer = 0
    stop = size
    for span, nonzero in (rows, structure.left), (cols, structure.right.transpose()):
        if Region.BELOW not in nonzero:
            start = maximum(start, span.start)
        if Region.ABOVE not in nonzero:
            stop = minimum(stop, span.stop)
    return start, stop
