"""Householder reflectors `H = I - tau v vᴴ`, stored as LAPACK stores them.

A reflector occupies a column of a tile. The first entry of `v` is an implicit 1, and its position
holds another number. Loops run down columns, so a column-major tile suits vector loops.
"""

from collections.abc import Callable, Sequence

from anyops.engine.ir.elementary.floats import FORMATS, copy_sign, make_constant_like
from anyops.engine.ir.numbers import Complex, Number, fma, fnma, map_parts, multiply
from anyops.engine.kernels.column_sums import sum_column_squares, sum_rows
from anyops.engine.kernels.elementwise import add, make_number
from anyops.engine.kernels.positions import Position
from anyops.engine.kernels.schedule import Schedule
from anyops.engine.kernels.tiles import Tile, count_parts

_RESCALE_FACTORS = {"float32": 2.0**100, "float64": 2.0**600}
"""Brings the square of any number that is too small or too large into the safe range."""
_MAX_BLOCK_WIDTH = 4


def _scale_column(schedule: Schedule, column: Tile, start: int, factor: Number) -> None:
    for i in schedule.parallel_range(start, column.shape[0]):
        column.store((i, 0), multiply(column.load((i, 0)), factor))


def make_reflector(schedule: Schedule, column: Tile, chain_count: int = 1) -> Number:
    """Overwrite a tile `x` of one column with a reflector such that `Hᴴ x = beta e₁`.

    The real `beta` replaces the first entry. Returns `tau`, which is 0 for a zero column.
    `chain_count` above 1 hides the latency of the sums over a long column.
    """
    layout, factor = FORMATS[column.buffer.kind], _RESCALE_FACTORS[column.buffer.kind]
    min_square = layout.min_normal / layout.epsilon
    square = sum_column_squares(schedule, column, chain_count)
    one = make_constant_like(square, 1)
    scaled_square, unit = schedule.make_variable(square), schedule.make_variable(one)
    is_small, is_large = square < min_square, square > 1 / min_square
    with schedule.builder.emit_if(is_small | is_large):
        scale = is_small.select(factor, is_large.select(1 / factor, one))
        _scale_column(schedule, column, 0, scale)
        unit.write(1 / scale)
        rescaled_square = sum_column_squares(schedule, column)
        scaled_square.write((is_small | is_large).select(rescaled_square, square))
    alpha, norm = column.load((0, 0)), scaled_square.read().real.sqrt()
    is_zero = norm == 0
    minus_beta = copy_sign(is_zero.select(one, norm), alpha.real)
    head: Number = alpha.real + minus_beta  # The first entry of `v` before it is normalized.
    reciprocal: Number
    if isinstance(alpha, Complex):
        head = Complex(head.real, alpha.imag)
        reciprocal = multiply(head.conjugate(), 1 / head.real.fma(head.real, head.imag * head.imag))
    else:
        reciprocal = 1 / head.real
    _scale_column(schedule, column, 1, reciprocal)
    column.store((0, 0), is_zero.select(0, -minus_beta * unit.read().real))
    return map_parts(lambda part: is_zero.select(0, part / minus_beta), head)


def apply_reflectors(
    schedule: Schedule,
    panel: Tile,
    taus: Sequence[Number],
    target: Tile,
    *,
    adjoint: bool,
    chain_count: int = 1,
) -> None:
    """Multiply `target` from the left by `Q = H₀ H₁ ...`, or by `Qᴴ` if `adjoint`.

    Reflector `p` starts at entry `(p, p)` of `panel`, which has as many rows as `target`. They are
    applied together, in two passes over `target`, so `taus` should hold no more than four.
    """
    count, (row_count, column_count) = len(taus), target.shape
    order = range(count) if adjoint else range(count)[::-1]
    zero, lower_rows = make_number(schedule.builder, 0, target.dtype), slice(count, row_count)

    def multiply_by_panel(
        pairs: Sequence[tuple[int, int]], load: Callable[[Position], list[Number]]
    ) -> list[Number]:
        """Return `v[p]ᴴ x[q]` over the rows below the panel's triangle, for each `(p, q)`."""

        def add_row(i: Position, sums: Sequence[Number]) -> list[Number]:
            v, x = [panel.load((i, p)).conjugate() for p in range(count)], load(i)
            return [fma(v[p], x[q], total) for (p, q), total in zip(pairs, sums, strict=True)]

        return sum_rows(schedule, lower_rows, [zero] * len(pairs), add_row, chain_count)

    def add_triangle(p: int, load: Callable[[int], Number], total: Number) -> Number:
        """Add the terms of `v[p]ᴴ x` for the rows of the panel's triangle."""
        for i in range(p + 1, count):
            total = fma(panel.load((i, p)).conjugate(), load(i), total)
        return add(total, load(p))

    overlaps: dict[tuple[int, int], Number] = {}
    if pairs := [(p, q) for p in range(count) for q in range(p)]:
        sums = multiply_by_panel(pairs, lambda i: [panel.load((i, q)) for q in range(count - 1)])
        for (p, q), total in zip(pairs, sums, strict=True):
            overlaps[p, q] = add_triangle(p, lambda i, q=q: panel.load((i, q)), total)  # type: ignore[misc]
            overlaps[q, p] = overlaps[p, q].conjugate()

    def reflect_columns(columns: Sequence[Position]) -> None:
        pairs = [(p, q) for q in range(len(columns)) for p in range(count)]
        sums = multiply_by_panel(pairs, lambda i: [target.load((i, j)) for j in columns])
        top = [[target.load((i, j)) for i in range(count)] for j in columns]
        coefficients: list[dict[int, Number]] = [{} for _ in columns]
        for q, known in enumerate(coefficients):
            for p in order:
                total = add_triangle(p, top[q].__getitem__, sums[q * count + p])
                for earlier, coefficient in known.items():
                    total = fnma(overlaps[p, earlier], coefficient, total)
                known[p] = multiply(total, taus[p].conjugate() if adjoint else taus[p])
        for j, entries, known in zip(columns, top, coefficients, strict=True):
            for row, entry in enumerate(entries):
                for p in range(row):
                    entry = fnma(panel.load((row, p)), known[p], entry)
                target.store((row, j), add(entry, -known[row]))
        for i in schedule.parallel_range(count, row_count):
            v = [panel.load((i, p)) for p in range(count)]
            # All loads precede the stores, since the last block may repeat a column.
            entries = [target.load((i, j)) for j in columns]
            for j, entry, known in zip(columns, entries, coefficients, strict=True):
                for p in range(count):
                    entry = fnma(v[p], known[p], entry)
                target.store((i, j), entry)

    width = schedule.tuning.accumulator_count // (count * count_parts(target.dtype))
    width = 1 if schedule.tuning.unrolls else min(max(width, 1), _MAX_BLOCK_WIDTH)
    for span in schedule.iterate_spans(column_count, width):
        reflect_columns(span.positions)
