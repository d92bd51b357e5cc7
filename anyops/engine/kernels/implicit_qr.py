"""What the implicit QR iterations of `eigh` and `svd` share: scaling, rotations and deflation.

All lanes sweep the same range, each with the shift of its own last unreduced block. A zero
off-diagonal entry gives the identity rotation and restarts the bulge. So a lane's sequence of
sweeps, and its result, do not depend on the other lanes.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from anyops.core.region import Region
from anyops.engine.ir.affine import Integer, minimum, to_affine, to_value
from anyops.engine.ir.builder import Builder, Variable
from anyops.engine.ir.elementary.floats import FORMATS, clamp, get_bits
from anyops.engine.ir.numbers import multiply
from anyops.engine.ir.values import Value
from anyops.engine.kernels.elementwise import select_larger
from anyops.engine.kernels.positions import Position, select_active
from anyops.engine.kernels.schedule import Schedule
from anyops.engine.kernels.tiles import Tile

_LOOP_LENGTH = 8
_MIN_SWEEP_LIMIT, _SWEEP_LIMIT_PER_ROW = 64, 8
"""For one value. In a matrix that is graded upward, all rows above it may converge first."""
_UNROLLED_ROW_COUNT = 4
_MIN_BANDED_ROW_COUNT = 13


class Band(NamedTuple):
    """A real matrix that is symmetric tridiagonal, or upper bidiagonal."""

    diagonal: Tile
    off_diagonal: Tile
    """Entry `i` is `[i - 1, i]` of the matrix, and entry 0 is workspace."""

    def load_block(self, i: Integer) -> tuple[Value, Value, Value]:
        """Return the entries `[i, i]`, `[i, i + 1]` and `[i + 1, i + 1]`."""
        first, second = self.diagonal.load([i]), self.diagonal.load([i + 1])
        return first.real, self.off_diagonal.load([i + 1]).real, second.real


class RealVariable:
    """A real number for each item, which carries a value between the iterations of a loop."""

    def __init__(self, schedule: Schedule, initial: Value) -> None:
        self._variable = schedule.make_variable(initial)

    @property
    def value(self) -> Value:
        return self._variable.read().real

    @value.setter
    def value(self, x: Value) -> None:
        self._variable.write(x)


def make_variables(schedule: Schedule, kind: str, *literals: float) -> list[RealVariable]:
    return [RealVariable(schedule, schedule.builder.make_constant(x, kind)) for x in literals]


def fill_identity(schedule: Schedule, a: Tile) -> Tile:
    for region, literal in (Region.FULL, 0), (Region.DIAGONAL, 1):
        for index in schedule.iterate_entries(a, region):
            a.store(index, schedule.builder.make_constant(literal, a.buffer.kind))
    return a


def normalize_entries(
    schedule: Schedule, a: Tile, region: Region, mask: Value | None = None
) -> Value:
    """Divide `region` of `a` by a power of 2 near its largest entry, and return that power.

    It is 1 for the items outside `mask`.
    """
    kind, layout = a.buffer.kind, FORMATS[a.buffer.kind]
    largest = schedule.make_variable(schedule.builder.make_constant(0, kind), parallel=True)
    for index in schedule.iterate_entries(a, region):
        previous = candidate = largest.read().real
        for part in a.load(index).parts:
            candidate = select_larger(abs(part), candidate)
        for position in index:
            candidate = select_active(position, candidate, previous).real
        largest.write(candidate)
    magnitude = schedule.combine_lanes(select_larger, largest.read().real)
    magnitude = clamp(magnitude, layout.min_normal, 1 / layout.min_normal)
    scale = (get_bits(magnitude) & -1 << layout.fraction_bits).bitcast(kind)
    scale = scale if mask is None else mask.select(scale, 1)
    reciprocal = (-get_bits(scale) + (2 * layout.bias << layout.fraction_bits)).bitcast(kind)
    for index in schedule.iterate_entries(a, region):
        a.store(index, multiply(a.load(index), reciprocal))
    return scale


class Rotation(NamedTuple):
    cosine: Value
    sine: Value

    def apply(self, x: Value, y: Value) -> tuple[Value, Value]:
        return self.cosine.fma(x, self.sine * y), self.cosine.fma(y, -(self.sine * x))

    def apply_to_columns(
        self, schedule: Schedule, a: Tile, left: Integer, sweep_index: Integer
    ) -> None:
        """Rotate the columns `left` and `left + 1` of `a`, the product of the earlier rotations."""
        # Each sweep adds one nonzero diagonal below the main one.
        for i in _iterate_rows(schedule, a, left + 2 + sweep_index):
            x, y = self.apply(a.load((i, left)).real, a.load((i, left + 1)).real)
            a.store((i, left), x)
            a.store((i, left + 1), y)


def _iterate_rows(schedule: Schedule, a: Tile, stop: Integer) -> Iterator[Position]:
    """A parallel loop at least to row `stop`. It is partly unrolled, since its body is so short."""
    row_count = a.shape[0]
    if schedule.has_vector_loops or not isinstance(row_count, int):
        yield from schedule.parallel_range(0, row_count)
        return
    yield from range(row_count % _UNROLLED_ROW_COUNT)
    stop = minimum(stop, row_count) if row_count >= _MIN_BANDED_ROW_COUNT else row_count
    for top in schedule.range(row_count % _UNROLLED_ROW_COUNT, stop, _UNROLLED_ROW_COUNT):
        yield from (top + i for i in range(_UNROLLED_ROW_COUNT))


def make_rotation(x: Value, y: Value) -> tuple[Rotation, Value]:
    """Return the rotation that maps `(x, y)` to `(r, 0)`, and `r`, for a normalized matrix.

    It is exactly the identity if `y` is zero, or if both are too small to square.
    """
    layout, squared_norm = FORMATS[x.kind], x.fma(x, y * y)
    is_identity = (y == 0) | (squared_norm < layout.min_normal / layout.epsilon)
    norm = squared_norm.sqrt()
    reciprocal = norm * (1 / squared_norm)  # The division need not wait for the root.
    cosine, sine = is_identity.select(1, x * reciprocal), is_identity.select(0, y * reciprocal)
    return Rotation(cosine, sine), is_identity.select(x, norm)


def compute_wilkinson_shift(first: Value, square: Value, second: Value) -> Value:
    """Return the eigenvalue nearer to `second` of a 2 x 2 block, given its off-diagonal square."""
    half_gap = (first - second) * 0.5
    radius = half_gap.fma(half_gap, square).sqrt()
    denominator = half_gap + (half_gap < 0).select(-radius, radius)
    return second - (square == 0).select(0, square / denominator)


type DeflationTest = Callable[[Value, Value, Value], Value]
"""Whether a block's off-diagonal entry is too large to count as zero. It is false for NaN."""


class Deflation(NamedTuple):
    """What a shift depends on, among the 2 x 2 blocks whose off-diagonal entry is not zero."""

    block: tuple[Value, Value, Value]
    """The entries of the last such block."""
    block_index: Value
    """Its first row, as a float, which shares the masks of the entries."""
    min_modulus: Value
    """Of a diagonal entry in any such block."""


def deflate_band(
    schedule: Schedule, band: Band, last: Integer, is_coupled: DeflationTest
) -> Deflation:
    """Zero the negligible off-diagonal entries before `last`."""
    kind = band.diagonal.buffer.kind
    *trailing, smallest = make_variables(schedule, kind, 0, 0, 0, 0, math.inf)
    for i in schedule.range(0, last):
        first, coupling, second = block = band.load_block(i)
        is_kept, row = is_coupled(*block), to_value(schedule.builder, i).cast(kind)
        band.off_diagonal.store([i + 1], is_kept.select(coupling, 0))
        for variable, entry in zip(trailing, (*block, row), strict=True):
            variable.value = is_kept.select(entry, variable.value)
        modulus = (abs(first) < abs(second)).select(abs(first), abs(second))
        smallest.value = (is_kept & (modulus < smallest.value)).select(modulus, smallest.value)
    first, coupling, second, row = (variable.value for variable in trailing)
    return Deflation((first, coupling, second), row, smallest.value)


def diagonalize_band(
    schedule: Schedule,
    band: Band,
    is_coupled: DeflationTest,
    sweep: Callable[[Integer, Integer], None],
) -> Value:
    """Call `sweep(last, sweep_index)` until the band is diagonal. Return 0, or else NaN."""
    size, (status,) = band.diagonal.shape[0], make_variables(schedule, band.diagonal.dtype, 0)
    assert isinstance(size, int)
    sweep_limit = max(_MIN_SWEEP_LIMIT, _SWEEP_LIMIT_PER_ROW * size)
    sweep_count = Variable(
        schedule.builder, schedule.builder.make_constant(0, "int64"), varying=False
    )
    for step in schedule.range(1, size):
        last = size - step

        def is_unconverged(last: Integer = last) -> Value:
            return is_coupled(*band.load_block(last - 1))

        for _ in _iterate_while(schedule.builder, is_unconverged, sweep_limit):
            sweep(last, to_affine(sweep_count.read().real))
            sweep_count.write(sweep_count.read().real + 1)
        status.value = is_unconverged().select(math.nan, status.value)
    return status.value


def _iterate_while(
    builder: Builder, evaluate_condition: Callable[[], Value], min_bound: int
) -> Iterator[None]:
    """Loop while any lane's condition holds, to a bound of at least `min_bound` iterations.

    Nested short loops make the exit cheap.
    """
    is_running = Variable(builder, builder.reduce_any(evaluate_condition()), varying=False)

    def iterate(count: int) -> Iterator[None]:
        for _ in builder.emit_loop(0, min(count, _LOOP_LENGTH)):
            with builder.emit_if(is_running.read().real):
                yield from iterate(-(-count // _LOOP_LENGTH)) if count > _LOOP_LENGTH else [None]

    for _ in iterate(min_bound):
        yield
        is_running.write(builder.reduce_any(evaluate_condition()))
