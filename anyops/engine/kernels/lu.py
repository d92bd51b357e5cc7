"""The LU factorization with partial pivoting, in Crout's order in nested panels."""

from collections.abc import Sequence

from anyops.engine.ir.affine import Integer, is_less, minimum, to_value
from anyops.engine.ir.numbers import fnma, prepare_division, select, sum_abs_parts
from anyops.engine.ir.values import Value
from anyops.engine.kernels.elementwise import make_number, select_larger, select_smaller
from anyops.engine.kernels.matmul import subtract_product
from anyops.engine.kernels.positions import position_to_value, select_active
from anyops.engine.kernels.schedule import Schedule
from anyops.engine.kernels.tiles import Tile
from anyops.engine.kernels.triangular import substitute_forward


def factor_lu(schedule: Schedule, a: Tile, pivots: Tile) -> None:
    """Factor `a` in place as LAPACK's `getrf` does, with 1-based row swaps in `pivots`."""
    (rows, cols), (step_count,) = a.shape, pivots.shape
    assert isinstance(rows, int)
    assert isinstance(step_count, int)
    widths = (step_count,) if schedule.tuning.unrolls else schedule.tuning.panel_widths
    # Pivoting works down columns, so lanes along rows need the panel in column-major order.
    workspace = None
    if schedule.has_vector_loops and not a.is_contiguous(0):
        workspace = schedule.allocate((rows, widths[-1]), a.dtype, minor_axis=0)

    def factor_columns(start: Integer, stop: Integer, end: Integer, widths: Sequence[int]) -> None:
        """Factor columns `start:stop`, and finish those rows of `U` up to column `end`."""
        for left in schedule.range(start, stop, widths[0]):
            right = left + minimum(widths[0], stop - left)
            panel, done = a[left:, left:right], slice(start, left)
            subtract_product(schedule, panel, a[left:, done], a[done, left:right])
            if widths[1:]:
                factor_columns(left, right, right, widths[1:])
            elif workspace:
                staged = workspace[: panel.shape[0], : panel.shape[1]]
                schedule.copy(staged, panel)
                _factor_unblocked(schedule, staged, left, pivots, [staged, a[left:, :]])
                schedule.copy(panel, staged)
            else:
                _factor_unblocked(schedule, panel, left, pivots, [a[left:, :]])
            for _ in schedule.run_if(is_less(right, end)):
                upper = a[left:right, right:end]
                subtract_product(schedule, upper, a[left:right, done], a[done, right:end])
                substitute_forward(schedule, a[left:right, left:right], upper, unit_diagonal=True)

    factor_columns(0, step_count, cols, widths)
    if workspace:
        schedule.release_buffer(workspace.buffer)


def _factor_unblocked(
    schedule: Schedule, panel: Tile, first_step: Integer, pivots: Tile, swapped: Sequence[Tile]
) -> None:
    """Factor a panel of columns that starts at the diagonal, swapping the rows of `swapped`."""
    builder, (rows, cols) = schedule.builder, panel.shape
    for j in schedule.range(0, cols):
        row, largest = _find_pivot(schedule, panel, j)
        pivots.store([first_step + j], row + to_value(builder, first_step + 1).cast(row.kind))
        for tile in swapped:
            schedule.swap_rows(tile, j, row)
        one = make_number(builder, 1, panel.dtype)
        divide = prepare_division(select(largest == 0, one, panel.load((j, j))))
        for i in schedule.parallel_range(j + 1, rows):
            panel.store((i, j), divide(panel.load((i, j))))
        for k in schedule.range(j + 1, cols):
            above = panel.load((j, k))
            for i in schedule.parallel_range(j + 1, rows):
                panel.store((i, k), fnma(panel.load((i, j)), above, panel.load((i, k))))


def _find_pivot(schedule: Schedule, panel: Tile, j: Integer) -> tuple[Value, Value]:
    """Return the row and the size of the first largest entry of column `j`, from row `j` on."""
    builder, rows = schedule.builder, panel.shape[0]
    # Indices as wide as the entries share their comparison masks.
    kind = "int64" if panel.buffer.kind == "float64" else "int32"
    best_row = schedule.make_variable(to_value(builder, j).cast(kind), parallel=True)
    best_size = schedule.make_variable(builder.make_constant(-1, panel.buffer.kind), parallel=True)
    for i in schedule.parallel_range(j, rows):
        largest = best_size.read().real
        size = select_active(i, sum_abs_parts(panel.load((i, j))), largest).real
        best_row.write(select(size > largest, position_to_value(builder, i, kind), best_row.read()))
        best_size.write(select_larger(size, largest))
    row, size = best_row.read().real, best_size.read().real
    largest = schedule.combine_lanes(select_larger, size)
    if schedule.has_vector_loops:
        row = (size == largest).select(row, to_value(builder, rows).cast(kind))
    return schedule.combine_lanes(select_smaller, row), largest
