"""Generated extreme shapes and unusual strides, for the paths into LAPACK and `numpy.linalg`."""

import numpy as np
import pytest
import scipy.linalg
from calls import FLOATING, call, dense, parts
from hypothesis import given, settings
from hypothesis import strategies as st

import anyops
from anyops.engine.cpu import threads
from anyops.engine.cpu.slicing import SLICE_BYTES

DTYPES = st.sampled_from(["float32", "float64", "complex64", "complex128"])


def as_field(x, padding, is_leading=True):
    """`x` as a field of a structured array whose items have `padding` more bytes."""
    fields = [("padding", f"V{padding}"), ("value", x.dtype)]
    records = np.zeros(x.shape, fields if is_leading else fields[::-1])
    records["value"] = x
    return records["value"]


def pad_axis(x, axis, padding):
    """`x` with `padding` bytes added to the stride of `axis` (and to the outer strides)."""
    inner_shape = x.shape[axis % x.ndim + 1 :]
    fields = [("value", x.dtype, inner_shape), ("padding", f"V{padding}")]
    records = np.zeros(x.shape[: x.ndim - len(inner_shape)], fields)
    records["value"] = x
    return records["value"]


def assert_close(actual, expected, term_count):
    tolerance = 30 * np.finfo(expected.dtype).eps * term_count**0.5 * max(abs(expected).max(), 1)
    assert actual.shape == expected.shape
    assert abs(actual - expected).max() <= tolerance


def test_solve_on_a_field_of_a_structured_array():
    records = np.zeros((2, 2), [("w", "f8"), ("z", "c16")])
    records["z"] = [[4, 2], [2, 5]]
    np.testing.assert_allclose(anyops.solve(records["z"], [6, 7]), [1, 1], rtol=1e-15)


@pytest.mark.parametrize("name", FLOATING)
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize(("batch", "n"), [((), 3), ((3,), 5), ((), 101), ((), 400), ((200,), 7)])
def test_every_operator_on_a_field(name, dtype, batch, n):
    arrays, options = call(name, batch, n, dtype)
    expected = anyops.operators[name](*arrays, **options)
    actual = anyops.operators[name](*(as_field(x, x.itemsize // 2) for x in arrays), **options)
    for output, expected_output in zip(parts(actual), parts(expected), strict=True):
        np.testing.assert_allclose(output, expected_output, rtol=1e-11, atol=1e-11)


@settings(max_examples=300)
@given(
    name=st.sampled_from(FLOATING),
    dtype=DTYPES,
    batch=st.sampled_from([(), (2,), (2, 3)]),
    n=st.sampled_from([1, 2, 5, 65]),
    r=st.integers(1, 3),
    data=st.data(),
)
def test_strides_that_are_no_multiple_of_the_item_size(name, dtype, batch, n, r, data):
    arrays, options = call(name, batch, n, dtype, r=r)
    expected = anyops.operators[name](*arrays, **options)
    padded = []
    for x in arrays:
        padding = data.draw(st.sampled_from([x.itemsize // 2, 3 * x.itemsize // 2, 1]))
        axis = data.draw(st.integers(-x.ndim, -1))
        if x.ndim > 1 and data.draw(st.booleans()):
            padded.append(pad_axis(x.mT, axis, padding).mT)
        else:
            padded.append(pad_axis(x, axis, padding))
    actual = anyops.operators[name](*padded, **options)
    for output, expected_output in zip(parts(actual), parts(expected), strict=True):
        if output.dtype.kind == "i":
            np.testing.assert_array_equal(output, expected_output)
        else:
            assert_close(output, expected_output, n)


@pytest.mark.parametrize("name", FLOATING)
@pytest.mark.parametrize("count", [2, 200])
def test_forty_batch_axes(name, count):
    arrays, options = call(name, (count,), 7)
    new_axes = (None,) * 39
    expected = anyops.operators[name](*arrays, **options)
    actual = anyops.operators[name](*(x[new_axes] for x in arrays), **options)
    for output, expected_output in zip(parts(actual), parts(expected), strict=True):
        assert output.shape == expected_output[new_axes].shape
        np.testing.assert_array_equal(output.ravel(), expected_output.ravel())


@pytest.mark.parametrize("length", [262_144, 262_145, 2**20 + 1])
def test_matrix_times_long_vector(length):
    assert anyops.matmul(np.ones((2, length)), np.ones(length)).tolist() == [length, length]


@st.composite
def draw_threshold_length(draw, dtype):
    """A length at which a few vectors are just below, at or just above a slice's size."""
    byte_count = SLICE_BYTES * draw(st.sampled_from([1, 2])) // draw(st.integers(1, 4))
    return byte_count // np.dtype(dtype).itemsize + draw(st.integers(-1, 1))


@settings(max_examples=40)
@given(
    name=st.sampled_from(["matmul", "fusion_squared_mat_sub"]),
    dtype=DTYPES,
    short_sides=st.lists(st.integers(1, 3), min_size=3, max_size=3),
    long_axis=st.integers(0, 3),
    shares_y=st.booleans(),
    data=st.data(),
)
def test_products_at_slicing_thresholds(name, dtype, short_sides, long_axis, shares_y, data):
    sides = [*short_sides]
    sides.insert(long_axis, data.draw(draw_threshold_length(dtype)))
    count, m, p, n = sides
    # Small integers keep every sum exact.
    rng = np.random.default_rng(0)
    x = rng.integers(-1, 2, (count, m, p), "int8").astype(dtype)
    y = rng.integers(-1, 2, (p, n) if shares_y else (count, p, n), "int8").astype(dtype)
    expected = x @ y if name == "matmul" else (x @ y) ** 2 - (x * x) @ (y * y)
    assert_close(anyops.operators[name](x, y), expected, 1)


@settings(max_examples=30)
@given(
    name=st.sampled_from(["solve", "solve_triangular", "cholesky_solve", "lu_solve"]),
    dtype=DTYPES,
    batch=st.sampled_from([(), (2,)]),
    n=st.integers(1, 3),
    data=st.data(),
)
def test_solves_at_slicing_thresholds(name, dtype, batch, n, data):
    (*factors, b), options = call(name, batch, n, dtype, r=data.draw(draw_threshold_length(dtype)))
    inverse = anyops.operators[name](*factors, np.eye(n, dtype=dtype), **options)
    assert_close(anyops.operators[name](*factors, b, **options), inverse @ b, n)


@settings(max_examples=30)
@given(
    dtype=DTYPES,
    short_side=st.sampled_from([1, 2, 8, 33]),
    long_side=st.sampled_from([387, 388, 8192, 8193, 30_000, 70_001]),
    is_wide=st.booleans(),
)
def test_lu_factor_at_extreme_aspect_ratios(dtype, short_side, long_side, is_wide):
    shape = (short_side, long_side) if is_wide else (long_side, short_side)
    x = dense(np.random.default_rng(0), shape, dtype)
    lu, pivots = anyops.lu_factor(x)
    _, lower, upper = anyops.lu_unpack(lu, pivots, unpack_pivots=False)
    laswp = scipy.linalg.get_lapack_funcs("laswp", dtype=dtype)
    assert_close(lower @ upper, laswp(x, pivots - 1), short_side)


@given(
    count=st.integers(1, 5000),
    cost=st.floats(0.1, 1e8),
    multiple=st.integers(1, 32),
    max_length=st.none() | st.integers(1, 100),
)
def test_slices_partition_the_batch(count, cost, multiple, max_length):
    slices = threads.split_batch(count, cost, multiple=multiple, max_length=max_length)
    assert [index for part in slices for index in range(count)[part]] == list(range(count))
    assert all(part.start % multiple == 0 for part in slices)
    assert all(part.stop - part.start >= min(multiple, count) for part in slices)
