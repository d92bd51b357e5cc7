"""Which cache lines a kernel prefetches."""

import numpy as np
import pytest

from anyops.engine.cpu.jit import load_function
from anyops.engine.cpu.memory import get_address, reserve_scratch
from anyops.engine.cpu.prefetch import spread_prefetches
from anyops.engine.ir.builder import Builder
from anyops.engine.kernels.lane_schedule import LaneSchedule
from anyops.engine.kernels.qr import factor_qr
from anyops.engine.kernels.schedule import Tuning
from anyops.engine.kernels.tiles import Tile

LANE_COUNT, LINE_SIZE = 4, 8


def replace_prefetches_with_stores(builder, body, marks):
    for index, instruction in enumerate(body):
        replace_prefetches_with_stores(builder, instruction.body, marks)
        if instruction.opcode == "prefetch":
            with builder.append_to(stores := []):
                builder.store(marks, instruction.operands[0], 1)
            (body[index],) = stores


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("n", [9, 16, 37])
def test_spread_prefetches_cover_one_group(n, direction):
    builder, group_size = Builder(LANE_COUNT), LANE_COUNT * n * n
    schedule = LaneSchedule(builder, Tuning(LANE_COUNT))
    x, marks = np.ones(8 * group_size), np.zeros(8 * group_size)
    buffer, mark_buffer = (builder.bind_buffer(builder.add_parameter(), "float64") for _ in "xm")
    stack = Tile(builder, buffer, "float64", (n, n), (n, 1), len(x) // 2, 1, direction * n * n)
    with spread_prefetches(builder, [(stack, stack.lane_stride)], LANE_COUNT):
        tile = schedule.allocate((n, n), "float64")
        schedule.copy(tile, stack)
        factor_qr(schedule, tile, schedule.allocate((n,), "float64"))
    replace_prefetches_with_stores(builder, builder.function.body, mark_buffer)
    code = load_function(builder.function)
    code.call(reserve_scratch(code.scratch_bytes), get_address(x), get_address(marks))
    distances = np.sort(direction * (np.flatnonzero(marks) - stack.offset))
    assert group_size < distances[0] < 2 * group_size
    assert (np.diff(distances) == LINE_SIZE).all()
    assert np.ptp(distances) == pytest.approx(group_size, rel=0.1)
