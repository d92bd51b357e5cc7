"""The rank-one update of a Cholesky factor, by plane or hyperbolic rotations."""

from functools import reduce

from anyops.core.region import Region
from anyops.engine.ir.elementary.floats import FORMATS, clamp
from anyops.engine.ir.numbers import Number, fma, fnma, multiply, select
from anyops.engine.ir.values import Value
from anyops.engine.kernels.assignment import assign
from anyops.engine.kernels.elementwise import make_number, select_larger
from anyops.engine.kernels.environment import Environment
from anyops.engine.kernels.expressions import Expression, Scalar
from anyops.engine.kernels.schedule import Schedule
from anyops.engine.kernels.tiles import Tile
from anyops.tracing.program import Node


def _square_modulus(x: Number) -> Value:
    first, *others = x.parts
    return reduce(lambda total, part: part.fma(part, total), others, first * first)


def update_cholesky(schedule: Schedule, factor: Tile, v: Tile, *, downdate: bool) -> None:
    """Overwrite the lower triangle `L` with the factor of `L Lᴴ ± v vᴴ`, and destroy `v`.

    A failure leaves a zero, infinity or NaN on the diagonal.
    """
    (size, vector_count), min_scale = v.shape, 2 * FORMATS[factor.buffer.kind].min_normal
    zero, one = (make_number(schedule.builder, x, factor.dtype) for x in (0, 1))
    for j in schedule.range(0, size):
        for k in schedule.range(0, vector_count):
            pivot, entry = factor.load((j, j)), v.load((j, k))
            largest = reduce(select_larger, map(abs, (*pivot.parts, *entry.parts)))
            scale = clamp(largest, min_scale, 1 / min_scale)
            pivot, entry = multiply(pivot, 1 / scale), multiply(entry, 1 / scale)
            first, second = _square_modulus(pivot), _square_modulus(entry)
            square = first - second if downdate else first + second
            is_zero, root = square <= 0, square.sqrt()
            factor.store((j, j), is_zero.select(0, root * scale))
            c = select(is_zero, one, multiply(pivot, 1 / root))
            s = select(is_zero, zero, multiply(entry, 1 / root))
            for i in schedule.parallel_range(j + 1, size):
                old, x = factor.load((i, j)), v.load((i, k))
                if downdate:  # The mixed form of a hyperbolic rotation, which is the stable one.
                    new = fnma(s.conjugate(), x, multiply(old, c.conjugate()))
                    x = multiply(fnma(s, new, x), multiply(pivot, root / first))
                else:
                    new = fma(s.conjugate(), x, multiply(old, c.conjugate()))
                    x = fnma(s, old, multiply(x, c))
                factor.store((i, j), new)
                v.store((i, k), x)


def lower_cholesky_update(environment: Environment, node: Node) -> Expression:
    schedule, (result,) = environment.schedule, node.results
    minor_axis = 0 if schedule.has_vector_loops else None
    factor, v = (environment.take_tile(x, minor_axis) for x in node.operands)
    update_cholesky(schedule, factor, v, **node.attributes)
    if Region.ABOVE in environment.regions.needed[result]:
        zero = make_number(schedule.builder, 0, result.dtype)
        assign(schedule, factor, Scalar(result.shape, result.dtype, zero), Region.ABOVE)
    return factor
