"""Forward and back substitution."""

from anyops.core.region import Region
from anyops.engine.ir.affine import Integer, get_upper_bound, minimum
from anyops.engine.ir.numbers import Number, fnma, prepare_division
from anyops.engine.kernels.matmul import subtract_product
from anyops.engine.kernels.schedule import Schedule, Span
from anyops.engine.kernels.tiles import Tile

_BLOCK_HEIGHT = 4
_PANEL_WIDTH = 32
"""Right-hand sides are solved this many at a time, so that they stay in the cache."""
_TRIANGULAR_PANEL_WIDTH = 4


def solve_triangular(
    schedule: Schedule,
    a: Tile,
    x: Tile,
    *,
    upper: bool,
    unit_diagonal: bool,
    nonzero: Region = Region.FULL,
    needed: Region = Region.FULL,
) -> None:
    """Solve with one triangle of `a`, in place in `x`.

    Rows that precede the `nonzero` region of `x`, or follow its `needed` region, are skipped.
    """
    size, cols = x.shape
    skips_above = Region.ABOVE not in (needed if upper else nonzero)
    skips_below = Region.BELOW not in (nonzero if upper else needed)
    width = _TRIANGULAR_PANEL_WIDTH if skips_above or skips_below else _PANEL_WIDTH
    if schedule.tuning.unrolls and (skips_above or skips_below):
        width = 1
    elif schedule.has_vector_loops:
        width = 2 * schedule.builder.lane_count
    for left in schedule.range(0, cols, width):
        right = left + minimum(width, cols - left)
        top = minimum(left, size) if skips_above else 0
        rows = slice(top, minimum(right, size) if skips_below else size)
        triangle, panel = a[rows, rows], x[rows, left:right]
        if upper:  # An upper triangle is a lower one when it is read from the end.
            triangle, panel = triangle.flip(0, 1), panel.flip(0)
        substitute_forward(schedule, triangle, panel, unit_diagonal=unit_diagonal)


def substitute_forward(schedule: Schedule, a: Tile, x: Tile, *, unit_diagonal: bool) -> None:
    size = x.shape[0]
    # With few columns each entry of `a` is used once, so `a` is best read in memory order.
    is_right_looking = schedule.has_vector_loops and not x.is_contiguous(1) and a.is_contiguous(0)
    for span in schedule.iterate_spans(size, _choose_block_height(schedule, size)):
        top = span.start
        bottom = top + minimum(len(span.positions), size - top)
        block = x[top:bottom, :]
        if not is_right_looking:
            subtract_product(schedule, block, a[top:bottom, :top], x[:top, :])
        _substitute_block(schedule, a, x, span, unit_diagonal)
        if is_right_looking:
            subtract_product(schedule, x[bottom:, :], a[bottom:, top:bottom], block)


def _choose_block_height(schedule: Schedule, size: Integer) -> int:
    bound = get_upper_bound(size)
    if bound is None:
        return _BLOCK_HEIGHT
    return max(bound if schedule.tuning.unrolls else min(bound, _BLOCK_HEIGHT), 1)


def _substitute_block(
    schedule: Schedule, a: Tile, x: Tile, span: Span, unit_diagonal: bool
) -> None:
    """Solve with one diagonal block, in registers."""
    rows = span.positions
    factors = [[a.load((i, p)) for p in rows[:count]] for count, i in enumerate(rows)]
    divisions = [] if unit_diagonal else [prepare_division(a.load((i, i))) for i in rows]
    for j in schedule.iterate_axis(x, 1):
        solved: list[Number] = []
        for count, i in enumerate(rows):
            total = x.load((i, j))
            for factor, known in zip(factors[count], solved, strict=True):
                total = fnma(factor, known, total)
            solved.append(total if unit_diagonal else divisions[count](total))
        # If the span repeats its last row, the first of the repeats has the right value.
        for i, entry in reversed(list(zip(rows, solved, strict=True))):
            x.store((i, j), entry)
