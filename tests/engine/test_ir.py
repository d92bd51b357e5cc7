"""The builder, the verifier and the bounds checks."""

import numpy as np
import pytest

from anyops.engine.cpu.jit import load_function
from anyops.engine.cpu.memory import get_address, reserve_scratch
from anyops.engine.ir.affine import get_upper_bound, minimum, to_affine
from anyops.engine.ir.builder import OUT_OF_BOUNDS, Builder, Variable
from anyops.engine.ir.instructions import format_function
from anyops.engine.ir.verifier import InvalidIRError, verify_function
from anyops.engine.kernels.lane_schedule import LaneSchedule
from anyops.engine.kernels.schedule import Tuning


def run_kernel(builder, *parameters):
    code = load_function(builder.function)
    return code.call(reserve_scratch(code.scratch_bytes), *parameters)


def test_a_loop_carries_a_variable():
    builder = Builder(4)
    out, stop = builder.bind_buffer(builder.add_parameter(), "int64"), builder.add_parameter()
    total = Variable(builder, builder.make_constant(0, "int64"), varying=True)
    for i in builder.emit_loop(1, to_affine(stop), 2):
        total.write(total.read() + builder.get_lane_index() * i.value)
    builder.store_lanes(out, 0, 1, [total.read()], None)
    result = np.empty(4, "int64")
    for stop, expected in (6, 9), (-3, 0):
        assert run_kernel(builder, get_address(result), stop) == 0
        assert result.tolist() == [0, expected, 2 * expected, 3 * expected]
    assert "= for 1, v" in format_function(builder.function)


def test_sizes_stay_static():
    i = to_affine(Builder(1).add_parameter())
    assert (i + 4) - i == 4
    assert minimum(i + 4, i + 7) - i == 4
    assert get_upper_bound(i + minimum(4, 9 - i) - i) == 4


def test_a_value_has_no_truth():
    with pytest.raises(TypeError, match="not known until the kernel runs"):
        bool(Builder(1).add_parameter() > 0)


def test_a_value_cannot_leave_its_loop():
    builder = Builder(1)
    for i in builder.emit_loop(0, 3):
        inner = i.value + 1
    builder.apply("add", inner, 1)
    with pytest.raises(InvalidIRError, match=r"add uses .* outside its scope"):
        verify_function(builder.function)


@pytest.mark.parametrize(
    "emit",
    [
        lambda builder, x: x + x.cast("float32"),
        lambda builder, x: x.sqrt(),
        lambda builder, x: builder.store(
            builder.bind_buffer(x, "int64"), 0, builder.get_lane_index()
        ),
        lambda builder, x: builder.load(builder.allocate("int32", 2, "private", False), 2),
    ],
    ids=["mixed kinds", "integer root", "varying value at a uniform offset", "static overrun"],
)
def test_invalid_types(emit):
    builder = Builder(4)
    emit(builder, builder.add_parameter())
    with pytest.raises(InvalidIRError, match="cannot have operands and results of types"):
        verify_function(builder.function)


@pytest.mark.parametrize(("row", "status"), [(1, 0), (2, OUT_OF_BOUNDS), (-1, OUT_OF_BOUNDS)])
def test_bounds_checks_see_a_view_within_its_buffer(row, status):
    builder = Builder(4, checks_bounds=True)
    tile = LaneSchedule(builder, Tuning(4)).allocate((5, 5), "float64")[1:3, :]
    tile.store((to_affine(builder.add_parameter()), 0), builder.make_constant(1, "float64"))
    assert run_kernel(builder, row) == status


@pytest.mark.parametrize("lane_count", [1, 2, 4, 16])
@pytest.mark.parametrize(("stride", "count"), [(1, 1), (2, 2), (4, 4), (7, 1), (7, 2), (7, 4)])
def test_transposing_loads_and_stores(lane_count, stride, count):
    builder = Builder(lane_count)
    source, target = (builder.bind_buffer(builder.add_parameter(), "float32") for _ in range(2))
    values = builder.load_lanes(source, 0, stride, count, None)
    lanes = builder.get_lane_index("int32").cast("float32")
    builder.store_lanes(target, 0, stride, [x + lanes for x in reversed(values)], None)
    x = np.arange(lane_count * stride, dtype="float32").reshape(lane_count, stride)
    out, expected = np.zeros_like(x), np.zeros_like(x)
    run_kernel(builder, get_address(x), get_address(out))
    expected[:, :count] = x[:, count - 1 :: -1] + np.arange(lane_count)[:, None]
    np.testing.assert_array_equal(out, expected)


def test_the_address_of_an_array():
    x = np.ones((5, 4))[2:, ::-1]
    assert get_address(x) == x.ctypes.data
