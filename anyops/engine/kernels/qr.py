"""The Householder QR factorization, its unitary factor, and the order of column pivoting."""

from collections.abc import Callable, Iterator, Sequence
from typing import cast

from anyops.core.region import Region
from anyops.engine.ir.affine import Integer, is_less, to_value
from anyops.engine.ir.numbers import multiply, select
from anyops.engine.kernels.column_sums import count_chains, sum_column_squares
from anyops.engine.kernels.elementwise import add, make_number, select_larger
from anyops.engine.kernels.environment import Environment
from anyops.engine.kernels.expressions import Expression
from anyops.engine.kernels.householder import apply_reflectors, make_reflector
from anyops.engine.kernels.schedule import Schedule
from anyops.engine.kernels.tiles import Tile, count_parts
from anyops.tracing.program import Node

_MIN_PAIRED_COLUMN_COUNT = 6
_MIN_WIDE_PANEL_COLUMN_COUNT = 48


def _get_static_shape(tile: Tile) -> tuple[int, ...]:
    return cast("tuple[int, ...]", tile.shape)


def _iterate_panels(
    schedule: Schedule, step_count: int, target: Tile, *, reverse: bool = False
) -> Iterator[tuple[Integer, int]]:
    """Yield the first index and the size of each group of reflectors that update `target`."""
    column_count, width = _get_static_shape(target)[1], 1
    if column_count >= _MIN_PAIRED_COLUMN_COUNT and not schedule.tuning.unrolls:
        is_wide = column_count >= _MIN_WIDE_PANEL_COLUMN_COUNT and count_parts(target.dtype) == 1
        width = 4 if is_wide else 2
    stop = step_count - step_count % width
    if reverse:
        yield from ((step_count - 1 - i, 1) for i in schedule.range(0, step_count - stop))
        yield from ((stop - width - i, width) for i in schedule.range(0, stop, width))
    else:
        yield from ((i, width) for i in schedule.range(0, stop, width))
        yield from ((i, 1) for i in schedule.range(stop, step_count))


def _apply_panel(
    schedule: Schedule, a: Tile, taus: Tile, panel: tuple[Integer, int], target: Tile, adjoint: bool
) -> None:
    """Apply a group of reflectors to `target`, which has all the rows of `a`."""
    start, width = panel
    for _ in schedule.run_if(is_less(0, target.shape[1])):
        apply_reflectors(
            schedule,
            a[start:, start : start + width],
            [taus.load([start + p]) for p in range(width)],
            target[start:, :],
            adjoint=adjoint,
            chain_count=count_chains(schedule, a),
        )


def factor_qr(schedule: Schedule, a: Tile, taus: Tile) -> None:
    """Factor `a` in place as LAPACK's `geqrf` does."""
    for start, width in _iterate_panels(schedule, _get_static_shape(taus)[0], a):
        for p in schedule.range(0, width):
            j = start + p
            taus.store([j], make_reflector(schedule, a[j:, j : j + 1], count_chains(schedule, a)))
            if width > 1:
                trailing = a[:, j + 1 : start + width]
                for k in schedule.range(0, trailing.shape[1]):
                    _apply_panel(schedule, a, taus, (j, 1), trailing[:, k : k + 1], True)
        _apply_panel(schedule, a, taus, (start, width), a[:, start + width :], True)


def form_q(schedule: Schedule, a: Tile, taus: Tile, q: Tile) -> None:
    """Write the leading columns of the product of the reflectors in `a` to `q`."""
    zero, one = (make_number(schedule.builder, x, q.dtype) for x in (0, 1))
    for region, value in (Region.FULL, zero), (Region.DIAGONAL, one):
        for index in schedule.iterate_entries(q, region):
            q.store(index, value)
    for start, width in _iterate_panels(schedule, _get_static_shape(taus)[0], q, reverse=True):
        if width > 1:
            _apply_panel(schedule, a, taus, (start, width), q[:, start:], False)
            continue
        # Column `start` is still a unit vector, so its product needs no sum.
        _apply_panel(schedule, a, taus, (start, 1), q[:, start + 1 :], False)
        minus_tau = -taus.load([start])
        q.store((start, start), add(one, minus_tau))
        for i in schedule.parallel_range(start + 1, q.shape[0]):
            q.store((i, start), multiply(a.load((i, start)), minus_tau))


def multiply_by_q(schedule: Schedule, a: Tile, taus: Tile, target: Tile) -> None:
    """Multiply `target` from the left by the product of the reflectors in `a`."""
    for panel in _iterate_panels(schedule, _get_static_shape(taus)[0], target, reverse=True):
        _apply_panel(schedule, a, taus, panel, target, False)


def find_column_order(schedule: Schedule, a: Tile, order: Tile) -> None:
    """Write the order in which a QR factorization with column pivoting takes the columns of `a`.

    `order` has one int32 column. `a` is destroyed, and its columns must have norms near 1 or 0.
    """
    builder, (row_count, column_count) = schedule.builder, _get_static_shape(a)
    for j in schedule.range(0, column_count):
        order.store((j, 0), to_value(builder, j).cast("int32"))
    for j in schedule.range(0, min(row_count, column_count - 1)):
        best_index = schedule.make_variable(to_value(builder, j).cast("int32"))
        best_square = schedule.make_variable(builder.make_constant(0, a.buffer.kind))
        for k in schedule.range(j, column_count):
            square, largest = sum_column_squares(schedule, a[j:, k : k + 1]), best_square.read()
            index = to_value(builder, k).cast("int32")
            best_index.write(select(square > largest.real, index, best_index.read()))
            best_square.write(select_larger(square, largest.real))
        for tile in a[j:, :].transpose(), order:
            schedule.swap_rows(tile, j, best_index.read().real)
        column = a[j:, j : j + 1]
        tau = make_reflector(schedule, column)
        apply_reflectors(schedule, column, [tau], a[j:, j + 1 :], adjoint=True)


def _choose_minor_axis(environment: Environment) -> int | None:
    return 0 if environment.schedule.has_vector_loops else None


def _lower_qr_factor(environment: Environment, node: Node) -> tuple[Expression, Expression]:
    a = environment.take_tile(node.operands[0], _choose_minor_axis(environment))
    taus = environment.allocate(node.results[1])
    factor_qr(environment.schedule, a, taus)
    return a, taus


def _lower_qr_form(environment: Environment, node: Node) -> Expression:
    a, taus = map(environment.read_tile, node.operands)
    q = environment.allocate(node.results[0], _choose_minor_axis(environment))
    form_q(environment.schedule, a, taus, q)
    return q


def _lower_qr_apply(environment: Environment, node: Node) -> Expression:
    schedule, (a, taus) = environment.schedule, map(environment.read_tile, node.operands[:2])
    b = environment.take_tile(node.operands[2], _choose_minor_axis(environment))
    for panel in _iterate_panels(schedule, _get_static_shape(taus)[0], b):
        _apply_panel(schedule, a, taus, panel, b, True)
    return b


def _lower_column_order(environment: Environment, node: Node) -> Expression:
    a = environment.take_tile(node.operands[0], _choose_minor_axis(environment))
    order = environment.allocate(node.results[0])
    find_column_order(environment.schedule, a, order)
    return order


QR_RULES: dict[str, Callable[[Environment, Node], Expression | Sequence[Expression]]] = {
    "column_order": _lower_column_order,
    "qr_apply": _lower_qr_apply,
    "qr_factor": _lower_qr_factor,
    "qr_form": _lower_qr_form,
}
