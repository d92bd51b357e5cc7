"""The QR iteration on a real symmetric tridiagonal matrix, with or without its vectors."""

from functools import partial

from anyops.engine.ir.affine import Integer, is_less, to_value
from anyops.engine.ir.elementary.floats import FORMATS
from anyops.engine.ir.values import Value
from anyops.engine.kernels.implicit_qr import (
    Band,
    Rotation,
    compute_wilkinson_shift,
    deflate_band,
    diagonalize_band,
    make_rotation,
    make_variables,
)
from anyops.engine.kernels.schedule import Schedule
from anyops.engine.kernels.tiles import Tile

_NEWTON_STEP_COUNT = 2
_MAX_REFINED_SWEEP_COUNT = 4
"""For each eigenvalue. Later sweeps take Wilkinson's shift, which is proven to converge."""


def diagonalize_tridiagonal(schedule: Schedule, band: Band, rotations: Tile | None) -> Value:
    """Leave the eigenvalues on the diagonal, and accumulate the eigenvectors in `rotations`.

    Returns:
        0, or NaN if the iteration does not converge.
    """
    if rotations:
        sweep = partial(_sweep_band, schedule, band, rotations, _ShiftStrategy(schedule, band))
        return diagonalize_band(schedule, band, _is_coupled, sweep)
    for j in schedule.range(1, band.diagonal.shape[0]):
        coupling = band.off_diagonal.load([j]).real
        band.off_diagonal.store([j], coupling * coupling)
    sweep = partial(_sweep_squared_band, schedule, band)
    return diagonalize_band(schedule, band, _is_square_coupled, sweep)


def _compute_tolerance(first: Value, second: Value) -> Value:
    """It is relative, for graded matrices, down to where a bulge would underflow."""
    epsilon = FORMATS[first.kind].epsilon
    return (abs(first) + abs(second)).fma(epsilon / 2, epsilon**2)


def _is_coupled(first: Value, coupling: Value, second: Value) -> Value:
    return abs(coupling) > _compute_tolerance(first, second)


def _is_square_coupled(first: Value, square: Value, second: Value) -> Value:
    tolerance = _compute_tolerance(first, second)
    return square > tolerance * tolerance


class _ShiftStrategy:
    """Wilkinson's shift, refined by Newton's method, which saves a third of the sweeps.

    A shift affects only the rate of convergence, so its own rounding errors are harmless.
    """

    def __init__(self, schedule: Schedule, band: Band) -> None:
        self._schedule, self._band = schedule, band
        self._block_index, self._sweep_count = make_variables(schedule, band.diagonal.dtype, -1, 0)

    def deflate_and_compute_shift(self, last: Integer) -> Value:
        (first, coupling, second), block_index, _ = deflate_band(
            self._schedule, self._band, last, _is_coupled
        )
        is_repeated = block_index == self._block_index.value
        self._sweep_count.value = is_repeated.select(self._sweep_count.value + 1, 0)
        self._block_index.value = block_index
        shift = refined = compute_wilkinson_shift(first, coupling * coupling, second)
        for _ in range(_NEWTON_STEP_COUNT):
            refined += self._compute_newton_step(refined, block_index, last)
        # The comparison is false for the NaN of a minor that overflows or underflows.
        is_near = abs(refined - shift) <= abs(coupling)
        is_accepted = is_near & (self._sweep_count.value < _MAX_REFINED_SWEEP_COUNT)
        return is_accepted.select(refined, shift)

    def _compute_newton_step(self, shift: Value, block_index: Value, last: Integer) -> Value:
        """Return the step to a zero of the shifted matrix's pivot in row `block_index + 1`."""
        # The pivot is `minor / previous`, and its derivative is `-weight / previous**2`.
        schedule, band, kind = self._schedule, self._band, shift.kind
        previous, minor, weight = make_variables(schedule, kind, 1, 0, 1)
        minor.value = band.diagonal.load([0]).real - shift
        for i in schedule.range(0, last):
            (_, coupling, second), old = band.load_block(i), minor.value
            square = coupling * coupling
            is_active = to_value(schedule.builder, i).cast(kind) <= block_index
            weight.value = is_active.select(square.fma(weight.value, old * old), weight.value)
            minor.value = is_active.select(old.fma(second - shift, -(square * previous.value)), old)
            previous.value = is_active.select(old, previous.value)
        return minor.value * previous.value / weight.value


def _sweep_band(
    schedule: Schedule,
    band: Band,
    rotations: Tile,
    strategy: _ShiftStrategy,
    last: Integer,
    sweep_index: Integer,
) -> None:
    """Chase a bulge from the top of each unreduced block to its end, or to row `last`."""
    shift = strategy.deflate_and_compute_shift(last)
    cosine, sine, pending, transfer, above = make_variables(schedule, shift.kind, 1, 1, 0, 0, 0)

    def accumulate_rotation(left: Integer) -> None:
        Rotation(cosine.value, sine.value).apply_to_columns(schedule, rotations, left, sweep_index)

    for i in schedule.range(0, last):
        (first, coupling, _), is_start = band.load_block(i), above.value == 0
        rotation, norm = make_rotation(
            is_start.select(first - shift, pending.value),
            is_start.select(coupling, sine.value * coupling),
        )
        band.off_diagonal.store([i], is_start.select(0, norm))
        for _ in schedule.run_if(is_less(0, i)):
            accumulate_rotation(i - 1)  # It overlaps the latency of this rotation's square root.
        first, coupling, second = band.load_block(i)  # A second load is cheaper than a spill.
        rotated = cosine.value * coupling
        first -= transfer.value
        # The rotation moves `sine * mixture` from the second diagonal entry to the first.
        mixture = (second - first).fma(rotation.sine, rotation.cosine * (rotated + rotated))
        transfer.value = rotation.sine * mixture
        band.diagonal.store([i], first + transfer.value)
        pending.value = rotation.cosine.fma(mixture, -rotated)
        cosine.value, sine.value, above.value = *rotation, coupling
    accumulate_rotation(last - 1)
    band.diagonal.store([last], band.diagonal.load([last]).real - transfer.value)
    band.off_diagonal.store([last], pending.value)


def _sweep_squared_band(
    schedule: Schedule, band: Band, last: Integer, sweep_index: Integer
) -> None:
    """Pal, Walker and Kahan's form of the sweep, on squared off-diagonal entries, without roots."""
    shift = compute_wilkinson_shift(*deflate_band(schedule, band, last, _is_square_coupled).block)
    layout = FORMATS[shift.kind]
    # The rotations' squared cosine and sine, the shifted diagonal entry and the squared pivot.
    cosine, sine, gamma, pivot, above = make_variables(schedule, shift.kind, 1, 0, 0, 0, 0)
    gamma.value = band.diagonal.load([0]).real - shift
    pivot.value = gamma.value * gamma.value
    for i in schedule.range(0, last):
        first, square, second = band.load_block(i)
        is_end, is_zero = square == 0, pivot.value < layout.min_normal / layout.epsilon
        total, old_gamma = pivot.value + square, gamma.value
        band.off_diagonal.store([i], sine.value * total)
        # The end of a block gets the identity. Both divisions start before the rotation is known.
        weight, fallback = is_end.select(1, pivot.value), cosine.value * square
        numerator = weight.fma(second - shift, -(square * old_gamma))
        reciprocal, quotient = 1 / (weight + square), numerator / weight
        # A pivot near underflow has lost digits, so it must count as zero in every formula.
        is_zero, new_gamma = is_zero & ~is_end, numerator * reciprocal
        cosine.value = is_zero.select(0, weight * reciprocal)
        sine.value = is_zero.select(1, square * reciprocal)
        gamma.value = is_zero.select(0, new_gamma)
        updated = is_end.select(old_gamma + shift, old_gamma + (second - gamma.value))
        band.diagonal.store([i], (is_end & (above.value == 0)).select(first, updated))
        pivot.value = is_zero.select(fallback, new_gamma * quotient)
        above.value = square
    band.off_diagonal.store([last], sine.value * pivot.value)
    unchanged = band.diagonal.load([last]).real
    band.diagonal.store([last], (above.value == 0).select(unchanged, gamma.value + shift))
