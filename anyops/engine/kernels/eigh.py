"""The Hermitian eigenproblem: Householder tridiagonalization, then the implicit QR iteration."""

from collections.abc import Iterator, Sequence

from anyops.core.region import Region
from anyops.engine.ir.affine import Integer
from anyops.engine.ir.numbers import Number, fma, fnma, multiply
from anyops.engine.kernels.elementwise import add, make_number
from anyops.engine.kernels.environment import Environment
from anyops.engine.kernels.householder import make_reflector
from anyops.engine.kernels.implicit_qr import Band, fill_identity, normalize_entries
from anyops.engine.kernels.positions import Position, select_active
from anyops.engine.kernels.qr import multiply_by_q
from anyops.engine.kernels.schedule import Schedule
from anyops.engine.kernels.spectral_order import sort_spectrum
from anyops.engine.kernels.tiles import Tile, count_parts
from anyops.engine.kernels.tridiagonal_qr import diagonalize_tridiagonal
from anyops.tracing.program import Node


def decompose_hermitian(schedule: Schedule, a: Tile, values: Tile, vectors: Tile | None) -> None:
    """Write the ascending eigenvalues, and the eigenvectors, of the lower triangle of `a`.

    `a` is destroyed. The results are NaN if the iteration does not converge.
    """
    (size,), kind = values.shape, values.dtype
    assert isinstance(size, int)
    scale = normalize_entries(schedule, a, Region.LOWER)
    band = Band(values, schedule.allocate((size,), kind))
    taus = schedule.allocate((size,), a.dtype)
    # The last reflector only makes an entry real.
    reflector_count = size - 1 if count_parts(a.dtype) == 2 else max(size - 2, 0)
    _tridiagonalize(schedule, a, band, taus[:reflector_count,])
    # Rotations are real, so they accumulate apart from the reflectors.
    rotations = vectors and fill_identity(schedule, schedule.allocate((size, size), kind, 0))
    status = diagonalize_tridiagonal(schedule, band, rotations)
    pairs = [(vectors, rotations)] if vectors and rotations else []
    sort_spectrum(schedule, values, pairs, status, descending=False)
    for i in schedule.parallel_range(0, size):
        values.store([i], values.load([i]).real * scale)
    if vectors and reflector_count:
        multiply_by_q(schedule, a[1:, :], taus[:reflector_count,], vectors[1:, :])
    for tile in filter(None, (band.off_diagonal, taus, rotations)):
        schedule.release_buffer(tile.buffer)


def _tridiagonalize(schedule: Schedule, a: Tile, band: Band, taus: Tile) -> None:
    """Leave the reflectors of `Q`, where `Qᴴ a Q` is `band`, in `a[1:, :]`."""
    size, (reflector_count,) = a.shape[0], taus.shape
    assert isinstance(size, int)
    workspace = schedule.allocate((size, 1), a.dtype, 0)
    for j in schedule.range(0, reflector_count):
        v = a[j + 1 :, j : j + 1]
        tau = make_reflector(schedule, v)
        taus.store([j], tau)
        band.off_diagonal.store([j + 1], v.load((0, 0)).real)
        v.store((0, 0), make_number(schedule.builder, 1, a.dtype))
        _reflect_both_sides(schedule, a[j + 1 :, j + 1 :], v, tau, workspace[j + 1 :, :])
    for j in schedule.range(reflector_count, size - 1):
        band.off_diagonal.store([j + 1], a.load((j + 1, j)).real)
    for j in schedule.range(0, size):
        band.diagonal.store([j], a.load((j, j)).real)
    schedule.release_buffer(workspace.buffer)


def _reflect_both_sides(schedule: Schedule, a: Tile, v: Tile, tau: Number, w: Tile) -> None:
    """Overwrite the lower triangle of `a` with that of `Hᴴ a H = a - v wᴴ - w vᴴ`."""
    size, zero = a.shape[0], make_number(schedule.builder, 0, a.dtype)
    for i in schedule.parallel_range(0, size):
        w.store((i, 0), zero)
    overlap = schedule.make_variable(zero)
    for columns in _iterate_column_blocks(schedule, a):  # w = tau a v
        factors = [v.load((k, 0)) for k in columns]
        mirrored = [schedule.make_variable(zero, parallel=True) for _ in columns]
        for i in schedule.parallel_range(columns[-1] + 1, size):
            v_i, w_i = v.load((i, 0)), w.load((i, 0))
            for k, factor, variable in zip(columns, factors, mirrored, strict=True):
                entry, previous = a.load((i, k)), variable.read()
                w_i = fma(entry, factor, w_i)
                variable.write(select_active(i, fma(entry.conjugate(), v_i, previous), previous))
            w.store((i, 0), w_i)
        for p, k in enumerate(columns):
            total = fma(factors[p], a.load((k, k)).real, w.load((k, 0)))
            for q, j in enumerate(columns):
                if q != p:
                    entry = a.load((k, j)) if q < p else a.load((j, k)).conjugate()
                    total = fma(entry, factors[q], total)
            total = multiply(add(total, schedule.combine_lanes(add, mirrored[p].read())), tau)
            w.store((k, 0), total)
            overlap.write(fma(total.conjugate(), factors[p], overlap.read()))
    weight = multiply(overlap.read(), tau).real * -0.5
    for i in schedule.parallel_range(0, size):
        w.store((i, 0), fma(v.load((i, 0)), weight, w.load((i, 0))))
    for columns in _iterate_column_blocks(schedule, a):
        terms = [(k, v.load((k, 0)).conjugate(), w.load((k, 0)).conjugate()) for k in columns]
        for p, k in enumerate(columns[:-1]):
            _update_row(a, v, w, k, terms[: p + 1])
        for i in schedule.parallel_range(columns[-1], size):
            _update_row(a, v, w, i, terms)


def _iterate_column_blocks(schedule: Schedule, a: Tile) -> Iterator[Sequence[Integer]]:
    """Yield adjacent columns, which share the loads of a pass down the rows."""
    is_blocked = schedule.has_item_per_lane and not schedule.tuning.unrolls
    size, width = a.shape[1], 2 if is_blocked and count_parts(a.dtype) == 1 else 1
    remainder = divmod(size, width)[1] if width > 1 else 0
    yield from ([k] for k in schedule.range(0, remainder))
    yield from ([k + i for i in range(width)] for k in schedule.range(remainder, size, width))


def _update_row(
    a: Tile, v: Tile, w: Tile, i: Position, terms: Sequence[tuple[Integer, Number, Number]]
) -> None:
    """Subtract `v wᴴ + w vᴴ` from row `i`, given the conjugates of `v` and `w` for each column."""
    v_i, w_i = v.load((i, 0)), w.load((i, 0))
    for k, v_k, w_k in terms:
        a.store((i, k), fnma(w_i, v_k, fnma(v_i, w_k, a.load((i, k)))))


def lower_eigh(environment: Environment, node: Node) -> list[Tile]:
    minor_axis = 0 if environment.schedule.has_vector_loops else None
    a = environment.take_tile(node.operands[0], minor_axis)
    values = environment.allocate(node.results[0])
    vectors = [environment.allocate(x, minor_axis) for x in node.results[1:]]
    decompose_hermitian(environment.schedule, a, values, vectors[0] if vectors else None)
    return [values, *vectors]
