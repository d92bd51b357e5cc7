"""Lower a program to IR for one group of items. Each target writes the loop over the groups."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from anyops.engine.ir.numbers import select
from anyops.engine.ir.values import Value
from anyops.engine.kernels.assignment import assign, can_overwrite, count_costly_functions
from anyops.engine.kernels.elementwise import add, make_number
from anyops.engine.kernels.environment import ConstantTable, Environment, list_operands
from anyops.engine.kernels.expressions import Elementwise, Expression, Scalar
from anyops.engine.kernels.loops import lower_scan
from anyops.engine.kernels.rules import RULES
from anyops.engine.kernels.schedule import Schedule, Tuning
from anyops.engine.kernels.structure import analyze_regions
from anyops.engine.kernels.tiles import Tile, find_tiles
from anyops.tracing.program import Node, Program, Variable, find_dependents

_MAX_RECOMPUTED_OPERATIONS = 4
"""A vector that is used several times is stored if its expression has more operations."""
_MAX_EXPRESSION_SIZE = 64
_TRANSPOSED_SIZES = range(1 << 15, 1 << 19)
"""A smaller matrix stays in the cache, and a larger copy would take too much scratch memory."""


class Sum(NamedTuple):
    """A target to which an output is added, in the lanes where `is_new` holds."""

    tile: Tile
    is_new: Value


class Lowering:
    """Call `lower_shared` once, and then `lower_group` inside the loop over the groups."""

    def __init__(self, program: Program, schedule: Schedule, constants_address: Value) -> None:
        self.program, self.schedule, self._regions = program, schedule, analyze_regions(program)
        self.constants = ConstantTable(self.schedule, constants_address)
        self._item_nodes: list[Node] = []
        self._shared: dict[Variable, Expression] = {}

    def lower_shared(self, inputs: Mapping[Variable, Tile]) -> None:
        """Compute what depends only on `inputs`, which are the same for every item."""
        program = self.program
        varying = find_dependents(program, [x for x in program.inputs if x not in inputs])
        nodes = [node for node in program.nodes if node.results[0] not in varying]
        self._item_nodes = [node for node in program.nodes if node.results[0] in varying]
        uses = [*list_operands(self._item_nodes), *program.outputs]
        exported = list(dict.fromkeys(x for x in uses if x not in varying))
        schedule = self.schedule
        if schedule.has_item_per_lane:
            tuning = replace(schedule.tuning, accumulator_count=Tuning.accumulator_count)
            schedule = Schedule(schedule.builder, tuning)
        environment = Environment(
            schedule, self.constants, self._regions, inputs, [*list_operands(nodes), *exported]
        )
        _lower_nodes(environment, nodes)
        for x in exported:
            environment.select_schedule(math.prod(x.shape))
            value = environment.values[x]
            minor_axis = 0 if self._needs_transposition(x, value) else None
            self._shared[x] = environment.read_tile(x, minor_axis) if find_tiles(value) else value

    def _needs_transposition(self, x: Variable, value: Expression) -> bool:
        """Return whether a product, which reads columns, would fetch each cache line many times."""
        products = (node for node in self._item_nodes if node.primitive.endswith("matmul"))
        return (
            self.schedule.has_item_per_lane
            and math.prod(x.shape) in _TRANSPOSED_SIZES
            and not (isinstance(value, Tile) and value.get_minor_axis() == 0)
            and any(node.operands[1] is x for node in products)
        )

    def lower_group(
        self, inputs: Mapping[Variable, Tile], targets: Sequence[Tile | Sum], mask_count: int
    ) -> list[Value]:
        """Compute the outputs into `targets`.

        The last `mask_count` outputs are masks that are rarely true. Their targets must be false
        beforehand, and are written only if an entry is true. Returns whether each was written.
        """
        outputs, flags = self.program.outputs, []
        uses = [*list_operands(self._item_nodes), *outputs]
        environment = Environment(
            self.schedule, self.constants, self._regions, {**self._shared, **inputs}, uses
        )
        environment.destinations = {
            x: target
            for x, target in zip(outputs[: len(outputs) - mask_count], targets, strict=False)
            if isinstance(target, Tile) and environment.use_counts[x] == 1
        }
        _lower_nodes(environment, self._item_nodes)
        # Masks go first, since one that is still lazy would keep a result from being overwritten.
        for index in reversed(range(len(outputs))):
            x, target = outputs[index], targets[index]
            schedule = environment.select_schedule(math.prod(x.shape))
            if isinstance(target, Sum):
                source, (tile, is_new) = environment.read(x), target
                zero = Scalar((), x.dtype, make_number(schedule.builder, 0, x.dtype))
                operands = Scalar((), "bool", is_new), source, zero
                term = Elementwise(x.shape, x.dtype, select, operands)
                assign(schedule, tile, Elementwise(x.shape, x.dtype, add, (tile, term)))
            elif index < len(outputs) - mask_count:
                environment.store(x, target)
            else:
                mask = environment.read(x)
                flags.append(schedule.builder.reduce_any(_reduce_any(schedule, mask)))
                with schedule.builder.emit_if(flags[-1]):
                    for entry in schedule.iterate_indices(x.shape):
                        target.store(entry, mask.load(entry))
            environment.finish_uses([x])
        return flags


def measure_node(node: Node) -> float:
    """Return about how many operations the node takes when it is unrolled."""
    entry_count = max(math.prod(x.shape) for x in (*node.operands, *node.results))
    match node.primitive, [x.shape for x in node.operands]:
        case "matmul" | "pairwise_matmul", [(rows, inner), (_, cols)]:
            return max(rows * inner * cols / 2, entry_count)
        case "cholesky" | "solve_triangular", [(size, _), *_]:
            return entry_count * max(size / 6, 1)
        case "eigh" | "svd", [(_, size)]:
            return entry_count * size * len(node.results) / 2
        case "orthogonalize" | "project", [(_, size), *_]:
            return entry_count * (size / 2 + 4)
        case "argsort", _:
            return entry_count * 8
        case "lu_factor" | "swap_rows" | "qr_factor" | "qr_form" | "qr_apply", [(size, _), *_]:
            return entry_count * max(size / 2, 1)
    return entry_count


def _lower_nodes(environment: Environment, nodes: Sequence[Node]) -> None:
    for node in nodes:
        environment.select_schedule(measure_node(node))
        results = _RULES[node.primitive](environment, node)
        results = [results] if isinstance(results, Expression) else results
        environment.values.update(zip(node.results, results, strict=True))
        environment.finish_uses(node.operands)
        for x, result in zip(node.results, results, strict=True):
            if _is_worth_storing(result, environment.use_counts[x]):
                environment.select_schedule(math.prod(x.shape) * _measure_entry(result))
                environment.read_tile(x)


def _measure_entry(expression: Expression) -> int:
    """Return 1, or more for an entry whose code is too long to be unrolled many times."""
    return 1 + 4 * count_costly_functions(expression)


def _is_worth_storing(expression: Expression, use_count: int) -> bool:
    if isinstance(expression, Tile) or not use_count:
        return False
    parts = list(expression.walk())
    if len(parts) > _MAX_EXPRESSION_SIZE or _measure_entry(expression) > 1:
        return True
    if use_count == 1 or not find_tiles(expression):
        return False
    operation_count = sum(isinstance(x, Elementwise) for x in parts)
    return len(expression.shape) > 1 or operation_count > _MAX_RECOMPUTED_OPERATIONS


def _reduce_any(schedule: Schedule, mask: Expression) -> Value:
    found = schedule.make_variable(schedule.builder.make_constant(False, "bool"))
    for index in schedule.iterate_indices(mask.shape):
        found.write(found.read().real | mask.load(index).real)
    return found.read().real


def _lower_retry(environment: Environment, node: Node) -> Sequence[Expression]:
    schedule, attempt, parameters = environment.schedule, *node.attributes.values()
    carried, captured = node.operands[: len(node.results)], node.operands[len(node.results) :]
    sources = list(map(environment.get_unpacked, captured))
    tiles = list(map(environment.take_tile, carried))
    for index in schedule.builder.emit_loop(0, len(parameters)):
        failed = Scalar((), "bool", tiles[-1].load([]))
        with schedule.builder.emit_if(failed.value.real):
            dtype = attempt.inputs[0].dtype
            parameter = Scalar((), dtype, environment.constants.load(parameters, index, dtype))
            inner = environment.create_child(attempt, [parameter, *sources], is_rare=True)
            if schedule.retries_in_place and any(len(x.shape) > 1 for x in carried):
                _retry_in_place(schedule, inner, attempt, tiles)
            else:
                _lower_nodes(inner, attempt.nodes)
                for tile, x in zip(tiles, attempt.outputs, strict=True):
                    operands = (failed, inner.read(x), tile)
                    assign(schedule, tile, Elementwise(x.shape, x.dtype, select, operands))
                inner.finish_uses(attempt.outputs)
    return tiles


def _retry_in_place(
    schedule: Schedule, inner: Environment, attempt: Program, tiles: Sequence[Tile]
) -> None:
    """Replace `tiles` by the outputs of `attempt`, which may allocate the largest one's buffer."""
    pairs = sorted(zip(tiles, attempt.outputs, strict=True), key=lambda pair: pair[0].buffer.size)
    buffer = pairs[-1][0].buffer
    schedule.release_buffer(buffer)
    _lower_nodes(inner, attempt.nodes)
    for tile, x in pairs:
        source = inner.read(x)
        overlaps = any(own.buffer is tile.buffer for own in find_tiles(source))
        if overlaps and not can_overwrite(tile, source):
            source = inner.copy_to_tile(x)
        assign(inner.schedule, tile, source)
    inner.finish_uses(attempt.outputs)
    schedule.reclaim_buffer(buffer)


_RULES: dict[str, Callable[[Environment, Node], Expression | Sequence[Expression]]] = {
    **RULES,
    "retry": _lower_retry,
    "scan": partial(lower_scan, lower_nodes=_lower_nodes),
}
