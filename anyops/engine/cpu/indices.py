"""The kernel that writes the indices of a triangle's entries."""

from functools import cache, lru_cache

from anyops.core.aliases import HostArray
from anyops.core.triangle import Triangle
from anyops.engine.cpu import threads
from anyops.engine.cpu.jit import MachineCode, load_function
from anyops.engine.cpu.memory import get_address
from anyops.engine.ir.affine import is_less, maximum, minimum, to_affine, to_value
from anyops.engine.ir.builder import Builder, Variable
from anyops.engine.kernels.positions import position_to_value
from anyops.engine.kernels.row_schedule import RowSchedule
from anyops.engine.kernels.schedule import Tuning
from anyops.engine.kernels.tiles import Tile

_LANE_COUNT = 8

_find_entry = lru_cache(256)(Triangle.entry)  # The bisection takes as long as 10,000 entries.


@cache
def _compile_kernel(dtype: str, upper: bool) -> MachineCode:
    builder = Builder(_LANE_COUNT)
    schedule = RowSchedule(builder, Tuning(_LANE_COUNT))
    address, *others = (builder.add_parameter() for _ in range(8))
    stride, length, first_row, rows, first_col, cols, offset = map(to_affine, others)
    out = Tile(builder, builder.bind_buffer(address, dtype), dtype, (2, length), (stride, 1))
    written = Variable(builder, builder.make_constant(0, "int64"), varying=False)
    for row in builder.emit_loop(first_row, rows):
        start = maximum(row + offset, 0) if upper else 0
        is_first = row.value == to_value(builder, first_row)
        start = to_affine(is_first.select(to_value(builder, first_col), to_value(builder, start)))
        stop = cols if upper else row + minimum(offset + 1, cols - row)  # Cannot overflow.
        done = to_affine(written.read().real)
        run = out[:, done : done + minimum(stop - start, length - done)]
        for j in schedule.parallel_range(0, run.shape[1]):
            run.store((0, j), row.value)
            run.store((1, j), position_to_value(builder, j) + to_value(builder, start))
        written.write(to_value(builder, done + run.shape[1]))
        for _ in schedule.run_if(is_less(length - 1, done + run.shape[1])):
            builder.emit_return(0)
    return load_function(builder.function)


def write_indices(out: HostArray, triangle: Triangle, first: int) -> None:
    """Fill `out`, of shape `(2, N)`, with the rows and columns of the entries from `first` on."""
    code, stride = _compile_kernel(f"int{8 * out.itemsize}", triangle.upper), out.shape[1]

    def write_slice(positions: slice) -> None:
        row, col = _find_entry(triangle, first + positions.start)
        address, length = get_address(out[:, positions]), positions.stop - positions.start
        code.call(
            0, address, stride, length, row, triangle.rows, col, triangle.cols, triangle.offset
        )

    threads.map_slices(write_slice, threads.split_batch(out.shape[1], cost=1))
