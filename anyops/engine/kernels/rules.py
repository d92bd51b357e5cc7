"""The lowering of each primitive: a view, a lazy expression, or a call of an algorithm."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

from anyops.core.dtypes import FLOATING, real_part
from anyops.core.region import Region
from anyops.engine.ir.affine import to_affine, to_value
from anyops.engine.ir.numbers import Number, join_parts, select
from anyops.engine.ir.values import Value
from anyops.engine.kernels import elementwise
from anyops.engine.kernels.assignment import assign
from anyops.engine.kernels.cholesky import factor_cholesky
from anyops.engine.kernels.cholesky_update import lower_cholesky_update
from anyops.engine.kernels.eigh import lower_eigh
from anyops.engine.kernels.environment import Environment
from anyops.engine.kernels.expressions import Elementwise, Expression, Indexed, RegionMask, Scalar
from anyops.engine.kernels.gram_schmidt import lower_orthogonalize, lower_project
from anyops.engine.kernels.lu import factor_lu
from anyops.engine.kernels.matmul import Structure, multiply, multiply_pairwise
from anyops.engine.kernels.positions import (
    AxisMap,
    Position,
    View,
    position_to_value,
)
from anyops.engine.kernels.qr import QR_RULES
from anyops.engine.kernels.reduction import lower_reduce
from anyops.engine.kernels.sorting import lower_argsort
from anyops.engine.kernels.svd import lower_svd
from anyops.engine.kernels.tiles import Tile, count_parts, find_tiles
from anyops.engine.kernels.triangular import solve_triangular
from anyops.tracing.program import Node, Variable

_INLINE_CONSTANTS = (0, 0.5, 1, 2)
_MAX_LAZY_REDUCTION_SIZE = 4


def _lower_constant(environment: Environment, node: Node) -> Expression:
    dtype, value = node.results[0].dtype, node.attributes["value"]

    def load_part(part: float) -> Value:
        if dtype in FLOATING and math.isfinite(part) and abs(part) not in _INLINE_CONSTANTS:
            return environment.constants.load([part], 0, real_part(dtype))
        return environment.schedule.builder.make_constant(part, real_part(dtype))

    parts = (value.real, value.imag)[: count_parts(dtype)]
    return Scalar((), dtype, join_parts(list(map(load_part, parts))))


def _lower_arange(environment: Environment, node: Node) -> Expression:
    builder, result = environment.schedule.builder, node.results[0]
    return Indexed(
        result.shape, result.dtype, lambda index: position_to_value(builder, index[0], result.dtype)
    )


def _lower_region_mask(environment: Environment, node: Node) -> Expression:
    builder = environment.schedule.builder
    return RegionMask(node.results[0].shape, builder, node.attributes["region"])


def _lower_elementwise(environment: Environment, node: Node) -> Expression:
    result, name = node.results[0], node.attributes.get("function")
    if name == "conj" and isinstance(source := environment.values[node.operands[0]], Tile):
        return source.conjugate()
    if node.primitive == "astype":
        function: Callable[..., Number] = partial(elementwise.convert_number, result.dtype)
    else:
        function = select if name is None else elementwise.FUNCTIONS[name]
    operands = list(map(environment.read, node.operands))
    expression = Elementwise(result.shape, result.dtype, function, operands)
    if math.prod(result.shape) == 1 or all(isinstance(x, Scalar) for x in operands):
        return Scalar(result.shape, result.dtype, expression.load([0] * len(result.shape)))
    return expression


def _lower_broadcast(environment: Environment, node: Node) -> Expression:
    (x,), (result,) = node.operands, node.results
    source = environment.read(x)
    if math.prod(x.shape) == 1:
        return Scalar(result.shape, x.dtype, source.load([0] * len(x.shape)))
    if find_tiles(source):  # Otherwise each entry would be computed once for each copy.
        source = environment.read_tile(x)
    first = len(result.shape) - len(x.shape)
    axes = (AxisMap(None if size == 1 else first + axis) for axis, size in enumerate(x.shape))
    return source.view(View(result.shape, tuple(axes)))


def _map_key(key: Sequence[int | range | None]) -> tuple[AxisMap, ...]:
    axes, axis = [], 0
    for item in key:
        if isinstance(item, range):
            axes.append(AxisMap(axis, item.start, item.step))
        elif item is not None:
            axes.append(AxisMap(None, item))
        axis += not isinstance(item, int)
    return tuple(axes)


def _lower_view(environment: Environment, node: Node) -> Expression:
    shape = node.results[0].shape
    if node.primitive == "diagonal":
        axes = (*map(AxisMap, range(len(shape))), AxisMap(len(shape) - 1))
    elif node.primitive == "permute":
        order = node.attributes["axes"]
        axes = tuple(AxisMap(order.index(axis)) for axis in range(len(order)))
    else:
        axes = _map_key(node.attributes["key"])
    return environment.values[node.operands[0]].view(View(shape, axes))


def _lower_reshape(environment: Environment, node: Node) -> Expression:
    (x,), (result,), source = node.operands, node.results, environment.values[node.operands[0]]

    def split_axis(flat: Tile, shape: tuple[int, ...]) -> Tile:
        strides = (flat.strides[0] * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return replace(flat, shape=shape, strides=tuple(strides))

    flat = source.flatten(range(len(x.shape))) if isinstance(source, Tile) else None
    if flat is None:
        flat = environment.allocate(Variable((math.prod(x.shape),), x.dtype))
        assign(environment.schedule, split_axis(flat, x.shape), source)
    return split_axis(flat, result.shape)


def _lower_update(environment: Environment, node: Node) -> Expression:
    x, values = node.operands
    tile = environment.take_tile(x)
    target = tile.view(View(values.shape, _map_key(node.attributes["key"])))
    schedule = environment.select_schedule(math.prod(values.shape))
    assign(schedule, target, environment.read(values))
    return tile


def _lower_take(environment: Environment, node: Node) -> Expression:
    (x, *indices), (result,) = node.operands, node.results
    value, rank = environment.values[x], len(indices[0].shape)
    source = value if isinstance(value, Tile) else environment.read_tile(x)
    environment.select_schedule(math.prod(result.shape))
    arrays = list(map(environment.read, indices))

    def load_entry(index: Sequence[Position]) -> Number:
        rows = [
            _clip(array.load(index[:rank]).real.cast("int64"), 0, size - 1)
            for array, size in zip(arrays, x.shape, strict=False)
        ]
        return source.load([*(i if i.varying else to_affine(i) for i in rows), *index[rank:]])

    # Gathers are slow, so each entry is loaded once.
    target = environment.allocate(result)
    gathered = Indexed(result.shape, x.dtype, load_entry, (source, *arrays))
    assign(environment.schedule, target, gathered)
    return target


def _lower_reduce(environment: Environment, node: Node) -> Expression:
    """A short last axis of a matrix's entries, such as coordinates, is reduced lazily."""
    (x,), (result,), (name, axes) = node.operands, node.results, node.attributes.values()
    if len(x.shape) < 3 or axes != (len(x.shape) - 1,) or x.shape[-1] > _MAX_LAZY_REDUCTION_SIZE:
        return lower_reduce(environment, node)
    source, kept = environment.read(x), list(map(AxisMap, range(len(result.shape))))
    terms = (source.view(View(result.shape, (*kept, AxisMap(None, i)))) for i in range(x.shape[-1]))
    combine = elementwise.FUNCTIONS[elementwise.REDUCTIONS[name]]
    return reduce(lambda *pair: Elementwise(result.shape, x.dtype, combine, pair), terms)


def _lower_concat(environment: Environment, node: Node) -> Expression:
    target, axis, start = environment.allocate(node.results[0]), node.attributes["axis"], 0
    for x in node.operands:
        key = [slice(None)] * len(x.shape)
        key[axis] = slice(start, start + x.shape[axis])
        assign(environment.schedule, target[tuple(key)], environment.values[x])
        start += x.shape[axis]
    return target


def _clip(x: Value, low: Value | int, high: int) -> Value:
    """Keep an index that depends on data inside its array."""
    return x.emitter.apply("minimum", x.emitter.apply("maximum", x, low), high)


def _lower_take_rows(environment: Environment, node: Node) -> Expression:
    x, order = node.operands
    source, rows = environment.read(x), environment.read_tile(order)

    def load_entry(index: Sequence[Position]) -> Number:
        row = _clip(rows.load(index[:1]).real, 0, x.shape[0] - 1).cast("int64")
        return source.load([row if row.varying else to_affine(row), *index[1:]])

    return Indexed(node.results[0].shape, x.dtype, load_entry, (source, rows))


def _lower_swap_rows(environment: Environment, node: Node) -> Expression:
    schedule, (x, pivots) = environment.schedule, node.operands
    others, step_count = environment.read(pivots), pivots.shape[0]
    tile = environment.take_tile(x, schedule.choose_minor_axis(x.shape))
    for step in schedule.range(0, step_count):
        row = step_count - 1 - step if node.attributes["reverse"] else step
        other = others.load([row]).real.cast("int32") - 1
        first = to_value(schedule.builder, row).cast("int32")
        schedule.swap_rows(tile, row, _clip(other, first, x.shape[0] - 1))
    return tile


def _lower_matmul(environment: Environment, node: Node) -> Expression:
    (x, y), (result,), (nonzero, needed) = node.operands, node.results, environment.regions
    minor_axis = environment.schedule.choose_minor_axis(result.shape)
    right, left = environment.read_tile(y, minor_axis), environment.read_tile(x)
    target = environment.allocate(result, minor_axis)
    structure = Structure(nonzero[x], nonzero[y], needed[result])
    algorithm = multiply if node.primitive == "matmul" else multiply_pairwise
    algorithm(environment.schedule, target, left, right, structure)
    return target


def _lower_cholesky(environment: Environment, node: Node) -> Expression:
    schedule, (x,) = environment.schedule, node.operands
    # The transpose of x = L Lᴴ is Uᴴ U with U = Lᵀ.
    tile = environment.take_tile(x, 0 if schedule.has_vector_loops else None)
    factor_cholesky(schedule, tile.transpose())
    if Region.ABOVE in environment.regions.needed[node.results[0]]:
        zero = elementwise.make_number(schedule.builder, 0, x.dtype)
        assign(schedule, tile, Scalar(x.shape, x.dtype, zero), Region.ABOVE)
    return tile


def _lower_lu_factor(environment: Environment, node: Node) -> Sequence[Expression]:
    schedule = environment.schedule
    tile = environment.take_tile(node.operands[0], 1 if schedule.has_vector_loops else None)
    pivots = environment.allocate(node.results[1])
    factor_lu(schedule, tile, pivots)
    return tile, pivots


def _lower_solve_triangular(environment: Environment, node: Node) -> Expression:
    schedule, (a, b), (nonzero, needed) = environment.schedule, node.operands, environment.regions
    x = environment.take_tile(b, schedule.choose_minor_axis(b.shape))
    triangle, result = environment.read_tile(a), node.results[0]
    solve_triangular(
        schedule, triangle, x, nonzero=nonzero[b], needed=needed[result], **node.attributes
    )
    return x


RULES: dict[str, Callable[[Environment, Node], Expression | Sequence[Expression]]] = {
    **QR_RULES,
    "arange": _lower_arange,
    "argsort": lower_argsort,
    "astype": _lower_elementwise,
    "broadcast": _lower_broadcast,
    "cholesky": _lower_cholesky,
    "cholesky_update": lower_cholesky_update,
    "concat": _lower_concat,
    "constant": _lower_constant,
    "diagonal": _lower_view,
    "eigh": lower_eigh,
    "elementwise": _lower_elementwise,
    "index": _lower_view,
    "lu_factor": _lower_lu_factor,
    "matmul": _lower_matmul,
    "orthogonalize": lower_orthogonalize,
    "pairwise_matmul": _lower_matmul,
    "permute": _lower_view,
    "project": lower_project,
    "reduce": _lower_reduce,
    "region_mask": _lower_region_mask,
    "reshape": _lower_reshape,
    "solve_triangular": _lower_solve_triangular,
    "svd": lower_svd,
    "swap_rows": _lower_swap_rows,
    "take": _lower_take,
    "take_rows": _lower_take_rows,
    "update": _lower_update,
    "where": _lower_elementwise,
}
