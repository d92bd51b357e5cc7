"""Sorting eigenvalues or singular values together with their vectors."""

from collections.abc import Sequence
from typing import cast

from anyops.core.region import Region
from anyops.engine.ir.affine import to_value
from anyops.engine.ir.values import Value
from anyops.engine.kernels.implicit_qr import RealVariable
from anyops.engine.kernels.schedule import Schedule
from anyops.engine.kernels.tiles import Tile


def sort_spectrum(
    schedule: Schedule,
    values: Tile,
    vectors: Sequence[tuple[Tile, Tile]],
    addend: Value,
    *,
    descending: bool,
) -> None:
    """Sort `values` in place and stably, and copy columns in the same order.

    Args:
        schedule: The schedule.
        values: The real values.
        vectors: Pairs of a target and a real, square source, which may be overwritten.
        addend: It is added to all results: NaN to mark a failure, and otherwise zero, which clears
            the sign of a zero that an identity rotation for another lane's sweep may have changed.
        descending: The order.
    """
    (size,), kind = values.shape, values.buffer.kind
    assert isinstance(size, int)
    if schedule.tuning.unrolls or not vectors:
        _sort_by_insertion(schedule, values, [source for _, source in vectors], descending)
        for target, source in vectors:
            for index in schedule.iterate_entries(source, Region.FULL):
                target.store(index, source.load(index).real + addend)
    else:
        order = schedule.allocate((1, size), kind)  # Floats share the masks of the values.
        for j in schedule.range(0, size):
            order.store((0, j), to_value(schedule.builder, j).cast(kind))
        _sort_by_insertion(schedule, values, [order], descending)
        for j in schedule.range(0, size):
            column = order.load((0, j)).real.cast("int32")
            for target, source in vectors:
                load_entry = schedule.prepare_column_load(source, column)
                for i in schedule.unrolled_range(0, size):
                    target.store((i, j), load_entry(i).real + addend)
        schedule.release_buffer(order.buffer)
    for i in schedule.parallel_range(0, size):
        values.store([i], values.load([i]).real + addend)


def _sort_by_insertion(
    schedule: Schedule, values: Tile, vectors: Sequence[Tile], descending: bool
) -> None:
    """Sort without branches. The inserted column stays in variables, so no load waits for it."""
    rows: list[tuple[Tile, list[int]]] = [(values, [])]
    rows += [(tile, [i]) for tile in vectors for i in range(cast(int, tile.shape[0]))]
    for stop in schedule.range(1, values.shape[0]):
        inserted = [RealVariable(schedule, tile.load([*row, stop]).real) for tile, row in rows]
        for step in schedule.range(0, stop):
            right = stop - step
            first, second = values.load([right - 1]).real, inserted[0].value
            is_swapped = first < second if descending else first > second
            for (tile, row), variable in zip(rows, inserted, strict=True):
                x, y = tile.load([*row, right - 1]).real, variable.value
                tile.store([*row, right], is_swapped.select(x, y))
                variable.value = is_swapped.select(y, x)
        for (tile, row), variable in zip(rows, inserted, strict=True):
            tile.store([*row, 0], variable.value)
