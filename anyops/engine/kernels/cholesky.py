"""The Cholesky factorization, left-looking in nested panels."""

from collections.abc import Sequence

from anyops.engine.ir.affine import Integer
from anyops.engine.ir.numbers import Number, fnma, multiply
from anyops.engine.ir.values import Value
from anyops.engine.kernels.matmul import subtract_product
from anyops.engine.kernels.positions import Position
from anyops.engine.kernels.schedule import Schedule
from anyops.engine.kernels.tiles import Tile


def factor_cholesky(schedule: Schedule, u: Tile) -> None:
    """Overwrite the upper triangle of `x` with `U`, where `x = Uᴴ U`.

    The lower triangle becomes junk. A failure leaves a zero, infinity or NaN on the diagonal.
    """
    size = u.shape[0]
    assert isinstance(size, int)
    widths = (size,) if schedule.tuning.unrolls else schedule.tuning.panel_widths
    _factor_rows(schedule, u, size, widths)


def _factor_rows(schedule: Schedule, u: Tile, height: int, widths: Sequence[int]) -> None:
    """Factor a panel of rows that starts at the diagonal."""
    width, *inner_widths = widths

    def factor_panel(top: Integer, rows: int) -> None:
        panel, finished = u[top : top + rows, top:], u[:top, top:]
        subtract_product(schedule, panel, finished[:, :rows].transpose().conjugate(), finished)
        if inner_widths:
            _factor_rows(schedule, panel, rows, inner_widths)
        else:
            _factor_unblocked(schedule, panel, rows)

    # The short panel comes first, where it needs no update, so that all others have one size.
    if first_height := height % width:
        factor_panel(0, first_height)
    for top in schedule.range(first_height, height, width):
        factor_panel(top, width)


def _factor_unblocked(schedule: Schedule, u: Tile, height: int) -> None:
    """Factor a few rows, with their diagonal block in registers."""
    block_columns: list[list[Number]] = []
    reciprocals: list[Value] = []

    def reduce_entry(i: int, j: Position, above: Sequence[Number]) -> Number:
        total = u.load((i, j))
        for factor, entry in zip(block_columns[i], above, strict=True):
            total = fnma(factor.conjugate(), entry, total)
        return total

    def finish_column(j: Position) -> list[Number]:
        column: list[Number] = []
        for i, reciprocal in enumerate(reciprocals):
            column.append(multiply(reduce_entry(i, j, column), reciprocal))
            u.store((i, j), column[i])
        return column

    for j in range(height):
        block_columns.append(finish_column(j))
        root = reduce_entry(j, j, block_columns[j]).real.sqrt()
        u.store((j, j), root)
        reciprocals.append(1 / root)  # A root is never subnormal, so this does not overflow.
    for position in schedule.iterate_axis(u, 1, height):
        finish_column(position)
