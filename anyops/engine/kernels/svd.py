"""The singular value decomposition: bidiagonalization, then Golub and Kahan's QR iteration."""

from collections.abc import Sequence
from functools import partial

from anyops.core.region import Region
from anyops.engine.ir.affine import Integer
from anyops.engine.ir.elementary.floats import FORMATS
from anyops.engine.ir.values import Value
from anyops.engine.kernels.environment import Environment
from anyops.engine.kernels.householder import apply_reflectors, make_reflector
from anyops.engine.kernels.implicit_qr import (
    Band,
    Rotation,
    compute_wilkinson_shift,
    deflate_band,
    diagonalize_band,
    fill_identity,
    make_rotation,
    make_variables,
    normalize_entries,
)
from anyops.engine.kernels.qr import multiply_by_q
from anyops.engine.kernels.schedule import Schedule
from anyops.engine.kernels.spectral_order import sort_spectrum
from anyops.engine.kernels.tiles import Tile, count_parts
from anyops.tracing.program import Node


def decompose_singular(schedule: Schedule, a: Tile, values: Tile, vectors: Sequence[Tile]) -> None:
    """Write the descending singular values of a square or tall `a`, which is destroyed.

    `vectors` is empty, or `U` (thin or square) and `V`. The results are NaN if the iteration does
    not converge.
    """
    (row_count, size), kind = a.shape, values.dtype
    assert isinstance(size, int)
    scale = normalize_entries(schedule, a, Region.FULL)
    band = Band(values, schedule.allocate((size,), kind))
    # A reflector of length 1 only makes an entry real.
    is_real = count_parts(a.dtype) == 1
    left_count, right_count = size - (is_real and row_count == size), max(size - 1 - is_real, 0)
    left_taus = schedule.allocate((size,), a.dtype)[:left_count,]
    right_taus = schedule.allocate((size,), a.dtype)[:right_count,]
    _bidiagonalize(schedule, a, band, left_taus, right_taus)
    # Rotations are real and square, so they accumulate apart from the reflectors.
    rotations = [fill_identity(schedule, schedule.allocate((size, size), kind, 0)) for _ in vectors]
    status = diagonalize_band(
        schedule, band, _is_coupled, partial(_sweep_band, schedule, band, rotations)
    )
    for j in schedule.range(0, size):
        value = values.load([j]).real
        values.store([j], abs(value))
        for right in rotations[1:]:
            for i in schedule.parallel_range(0, size):
                entry = right.load((i, j)).real
                right.store((i, j), (value < 0).select(-entry, entry))
    if vectors and row_count != size:
        fill_identity(schedule, vectors[0])
    pairs = list(zip(vectors, rotations, strict=True))
    sort_spectrum(schedule, values, pairs, status, descending=True)
    for i in schedule.parallel_range(0, size):
        values.store([i], values.load([i]).real * scale)
    if vectors and left_count:
        multiply_by_q(schedule, a, left_taus, vectors[0])
    if vectors and right_count:
        multiply_by_q(schedule, a.transpose().conjugate()[1:, :], right_taus, vectors[1][1:, :])
    for tile in band.off_diagonal, left_taus, right_taus, *rotations:
        schedule.release_buffer(tile.buffer)


def _bidiagonalize(
    schedule: Schedule, a: Tile, band: Band, left_taus: Tile, right_taus: Tile
) -> None:
    """Leave the reflectors of `Q` in `a` and those of `P` in `aᴴ[1:, :]`: `Qᴴ a P` is `band`."""

    def reduce_column(block: Tile, taus: Tile, j: Integer) -> None:
        tau = make_reflector(schedule, block[:, :1])
        taus.store([j], tau)
        if block.shape[1] != 1:
            apply_reflectors(schedule, block[:, :1], [tau], block[:, 1:], adjoint=True)

    for j in schedule.range(0, right_taus.shape[0]):
        reduce_column(a[j:, j:], left_taus, j)
        reduce_column(a[j:, j + 1 :].transpose().conjugate(), right_taus, j)
    for j in schedule.range(right_taus.shape[0], left_taus.shape[0]):
        reduce_column(a[j:, j:], left_taus, j)
    for j in schedule.range(0, a.shape[1]):
        band.diagonal.store([j], a.load((j, j)).real)
    for j in schedule.range(1, a.shape[1]):
        band.off_diagonal.store([j], a.load((j - 1, j)).real)


def _is_coupled(first: Value, coupling: Value, second: Value) -> Value:
    """The tolerance is eps/2 of the largest entry of the matrix, plus what a shift can resolve."""
    epsilon = FORMATS[first.kind].epsilon
    return abs(coupling) > (abs(first) + abs(second)).fma(epsilon, epsilon / 2)


def _sweep_band(
    schedule: Schedule, band: Band, rotations: Sequence[Tile], last: Integer, sweep_index: Integer
) -> None:
    """Chase a bulge from the top of each unreduced block to its end, or to row `last`.

    A negligible diagonal entry would absorb the bulge. Such a matrix takes Demmel and Kahan's
    sweep without a shift, which moves that entry to the end of its block and deflates it.
    """
    (first, coupling, second), _, smallest = deflate_band(schedule, band, last, _is_coupled)
    is_unshifted = smallest <= FORMATS[first.kind].epsilon / 2
    coupling_square, second_square = coupling * coupling, second * second
    squared_shift = compute_wilkinson_shift(
        first.fma(first, coupling_square), coupling_square * second_square, second_square
    )
    # Each step applies the previous left rotation to the column `(upper, lower)`.
    cosine, sine, upper, lower, above = make_variables(schedule, first.kind, 1, 0, 0, 0, 0)
    lower.value = band.diagonal.load([0]).real
    for i in schedule.range(0, last):
        (_, coupling, second), is_start = band.load_block(i), above.value == 0
        left, entry = Rotation(cosine.value, sine.value), lower.value
        pending, first = left.apply(upper.value, entry)
        # A row of the block, or of the shifted Gram matrix, decides the right rotation.
        pending = is_start.select(entry.fma(entry, -squared_shift), pending)
        bulge = is_start.select(entry, left.sine) * coupling
        right, norm = make_rotation(
            is_unshifted.select(entry, pending), is_unshifted.select(coupling, bulge)
        )
        band.off_diagonal.store([i], (is_start | is_unshifted).select(left.sine * norm, norm))
        first, rotated = right.apply(first, left.cosine * coupling)
        upper.value, lower.value = is_unshifted.select(0, rotated), right.cosine * second
        left, norm = make_rotation(first, right.sine * second)
        band.diagonal.store([i], norm)
        cosine.value, sine.value, above.value = *left, coupling
        for rotation, tile in zip((left, right), rotations, strict=False):
            rotation.apply_to_columns(schedule, tile, i, sweep_index)
    coupling, second = Rotation(cosine.value, sine.value).apply(upper.value, lower.value)
    band.off_diagonal.store([last], coupling)
    band.diagonal.store([last], second)


def lower_svd(environment: Environment, node: Node) -> list[Tile]:
    minor_axis = 0 if environment.schedule.has_vector_loops else None
    a = environment.take_tile(node.operands[0], minor_axis)
    if node.attributes["mode"] == "values":
        values = environment.allocate(node.results[0])
        decompose_singular(environment.schedule, a, values, [])
        return [values]
    values = environment.allocate(node.results[1])
    u, v = (environment.allocate(x, minor_axis) for x in node.results[::2])
    decompose_singular(environment.schedule, a, values, [u, v])
    return [u, values, v.transpose().conjugate()]
