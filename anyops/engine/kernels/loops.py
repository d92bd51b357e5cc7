"""The lowering of `scan`. The carry stays in tiles, and long `xs` and `ys` are streamed."""

import math
from collections.abc import Callable, Iterator, Sequence

from anyops.engine.ir.affine import Integer, minimum, to_affine
from anyops.engine.ir.builder import Builder
from anyops.engine.ir.numbers import select
from anyops.engine.kernels.assignment import assign, can_overwrite
from anyops.engine.kernels.elementwise import make_number
from anyops.engine.kernels.environment import Environment
from anyops.engine.kernels.expressions import Elementwise, Expression, Scalar
from anyops.engine.kernels.positions import AxisMap, View
from anyops.engine.kernels.tiles import Tile, find_tiles
from anyops.tracing.program import Loop, Node, Program, Variable

type NodeLowering = Callable[[Environment, Sequence[Node]], None]

_MAX_PACKED_XS_ENTRIES = 512
_MAX_PACKED_CAPTURED_ENTRIES = 1 << 14
_BLOCK_LENGTH = 128
"""The IR has no early exit, so a guarded loop is nested, and skips blocks of this many steps."""


def lower_scan(environment: Environment, node: Node, lower_nodes: NodeLowering) -> list[Tile]:
    body: Program = node.attributes["body"]
    loop: Loop = node.attributes["loop"]
    carry, xs, captured = loop.split(node.operands)
    tiles = []
    for x in carry:
        environment.select_schedule(math.prod(x.shape))
        tiles.append(environment.take_tile(x))
    sequences = [_read_operand(environment, x, _MAX_PACKED_XS_ENTRIES) for x in xs]
    invariants = [_read_operand(environment, x, _MAX_PACKED_CAPTURED_ENTRIES) for x in captured]
    ys = [_create_output(environment, x, loop) for x in node.results[len(carry) :]]

    for step in _iterate_steps(environment, loop, tiles, is_sized=bool(xs or ys)):
        index = loop.length - 1 - step if loop.reverse and (xs or ys) else step
        inputs = [*tiles, *(_get_row(x, index) for x in sequences), *invariants]
        inputs = [x if x.shape else Scalar((), x.dtype, x.load([])) for x in inputs]
        guard = None if loop.guard is None else inputs[loop.guard]
        for _ in environment.schedule.run_if(True if guard is None else guard.load([]).real):
            inner = environment.create_child(body, inputs)
            lower_nodes(inner, body.nodes)
            for y, target in zip(body.outputs[len(carry) :], ys, strict=True):
                _store_row(inner, y, _get_row(target, index), guard)
            _update_carry(inner, body.outputs[: len(carry)], tiles, guard)
            inner.finish_uses(body.outputs)
    return tiles + ys


def _read_operand(environment: Environment, x: Variable, max_packed_entries: int) -> Expression:
    value = environment.values[x]
    is_long = isinstance(value, Tile) and math.prod(x.shape) > max_packed_entries
    if is_long or not find_tiles(value):
        return value
    environment.select_schedule(math.prod(x.shape))
    return environment.read_tile(x)


def _create_zeros(builder: Builder, x: Variable) -> Scalar:
    return Scalar(x.shape, x.dtype, make_number(builder, 0, x.dtype))


def _create_output(environment: Environment, x: Variable, loop: Loop) -> Tile:
    if loop.guard is None and x in environment.destinations:
        return environment.destinations[x]
    schedule = environment.select_schedule(math.inf)
    tile = environment.allocate(x, len(x.shape) - 1)
    if loop.guard is not None:
        assign(schedule, tile, _create_zeros(schedule.builder, x))
    return tile


def _get_row[T: Expression](x: T, index: Integer) -> T:
    axes = (AxisMap(None, index), *map(AxisMap, range(len(x.shape) - 1)))
    return x.view(View(x.shape[1:], axes))  # type: ignore[return-value]


def _iterate_steps(
    environment: Environment, loop: Loop, carry: Sequence[Tile], *, is_sized: bool
) -> Iterator[Integer]:
    builder, length = environment.schedule.builder, min(loop.length, 1 << 52)
    # A length that no shape depends on is read at run time, so changing it compiles nothing.
    limit = length if is_sized else to_affine(environment.constants.load([length], 0, "int64"))
    if loop.guard is None or loop.guard >= loop.carry_count:
        return builder.emit_loop(0, limit)
    guard = carry[loop.guard]

    def iterate_blocks(start: Integer, stop: Integer, step: int) -> Iterator[Integer]:
        for first in builder.emit_loop(start, stop, step):
            if step == 1:
                yield first
                continue
            with builder.emit_if(guard.load([]).real):
                yield from iterate_blocks(first, minimum(first + step, stop), step // _BLOCK_LENGTH)

    step = _BLOCK_LENGTH
    while step * _BLOCK_LENGTH < length:
        step *= _BLOCK_LENGTH
    return iterate_blocks(0, limit, step)


def _select_guarded(guard: Expression | None, new: Expression, old: Expression) -> Expression:
    return new if guard is None else Elementwise(new.shape, new.dtype, select, (guard, new, old))


def _store_row(environment: Environment, y: Variable, row: Tile, guard: Expression | None) -> None:
    if guard is None:
        environment.store(y, row)
        return
    schedule = environment.select_schedule(math.prod(y.shape))
    zeros = _create_zeros(schedule.builder, y)
    assign(schedule, row, _select_guarded(guard, environment.read(y), zeros))


def _update_carry(
    environment: Environment,
    outputs: Sequence[Variable],
    tiles: Sequence[Tile],
    guard: Expression | None,
) -> None:
    """All new values are read before any tile that they depend on is overwritten."""
    buffers, values = {tile.buffer for tile in tiles}, []
    for x, tile in zip(outputs, tiles, strict=True):
        environment.select_schedule(math.prod(x.shape))
        value = environment.read(x)
        read = buffers.intersection(own.buffer for own in find_tiles(value))
        is_safe = not read or (read == {tile.buffer} and can_overwrite(tile, value))
        values.append(value if is_safe else environment.copy_to_tile(x))
    for x, tile, value in zip(outputs, tiles, values, strict=True):
        schedule = environment.select_schedule(math.prod(x.shape))
        assign(schedule, tile, _select_guarded(guard, value, tile))
