"""Stacks of too few or too large matrices for one in each lane."""

import numpy as np
import pytest
import scipy.linalg
from calls import call, dense

import anyops

COUNT = 6
SIZES = [160, 161, 175, 191]

pytestmark = pytest.mark.parametrize("dtype", ["float64", "complex64"])


def assert_close(result, expected, scale=1):
    bound = 30 * np.finfo(result.dtype).eps * scale * np.abs(expected).max()
    np.testing.assert_allclose(result, expected, rtol=0, atol=bound)


@pytest.mark.parametrize("n", SIZES)
def test_cholesky_reads_one_triangle(n, dtype):
    (x,), _ = call("cholesky", (COUNT,), n, dtype)
    for upper in False, True:
        read = np.tri(n, dtype=bool).T if upper else np.tri(n, dtype=bool)
        for order in "CF":
            factor = anyops.cholesky(np.where(read, x, np.nan).copy(order), upper=upper)
            assert_close(factor, np.linalg.cholesky(x, upper=upper))
            assert not factor[:, ~read].any()
            assert not np.einsum("...ii->...i", factor).imag.any()


@pytest.mark.parametrize("place", [(0, 0), (40, 3), (162, 161), (162, 162)])
@pytest.mark.parametrize("value", [np.nan, np.inf, -1e3])
def test_cholesky_fails_alone(place, value, dtype):
    (x,), _ = call("cholesky", (COUNT,), 163, dtype)
    expected = anyops.cholesky(x)
    x[2][place], expected[2] = value, np.nan
    np.testing.assert_array_equal(anyops.cholesky(x, on_error="nan"), expected)
    with pytest.raises(anyops.NotPositiveDefiniteError) as caught:
        anyops.cholesky(x)
    assert caught.value.index == (2,)


def test_cholesky_with_rtol(dtype):
    x = np.tile(np.eye(163, dtype=dtype), (COUNT, 1, 1))
    x[4, -1, -2] = 0.999  # The last pivot is 0.002.
    assert np.isfinite(anyops.cholesky(x, rtol=0.001)).all()
    with pytest.raises(anyops.NotPositiveDefiniteError) as caught:
        anyops.cholesky(x, rtol=0.003)
    assert caught.value.index == (4,)


@pytest.mark.parametrize("n", SIZES)
def test_lu_is_lapacks(n, dtype):
    x = dense(np.random.default_rng(n), (COUNT, n, n), dtype)
    expected_lu, expected_pivots = scipy.linalg.lu_factor(x)
    for stored in x, x.mT.copy().mT:
        lu, pivots = anyops.lu_factor(stored)
        np.testing.assert_array_equal(pivots, expected_pivots + 1)
        assert_close(lu, expected_lu, scale=n)


@pytest.mark.parametrize("columns", [1, 15, 16, 33, 70])
def test_solve(columns, dtype):
    (a, b), _ = call("solve", (COUNT,), 163, dtype, r=columns)
    assert_close(anyops.solve(a, b), np.linalg.solve(a, b))
    assert_close(anyops.solve(a, b[0]), np.linalg.solve(a, b[0]))


@pytest.mark.parametrize("column", [0, 100, 162])
def test_singular_matrix_fails_alone(column, dtype):
    (a,), _ = call("inv", (COUNT,), 163, dtype)
    inverse, (sign, logabsdet) = np.linalg.inv(a), np.linalg.slogdet(a)
    a[3, :, column], sign[3], logabsdet[3] = 0, 0, -np.inf
    others = np.arange(COUNT) != 3

    result = anyops.inv(a, on_error="nan")
    assert np.isnan(result[3]).all()
    assert_close(result[others], inverse[others])
    with pytest.raises(anyops.SingularMatrixError) as caught:
        anyops.inv(a)
    assert caught.value.index == (3,)
    for own, expected in zip(anyops.slogdet(a), (sign, logabsdet), strict=True):
        np.testing.assert_allclose(own, expected, rtol=163 * np.finfo(dtype).eps)
    permutation, lower, upper = anyops.lu_unpack(*anyops.lu_factor(a))
    assert_close(permutation @ lower @ upper, a)


@pytest.mark.parametrize("scale", ["tiny", "max"])
def test_pivots_at_the_ends_of_the_range(scale, dtype):
    size = getattr(np.finfo(dtype), scale) / 8
    a = np.tile(size * np.eye(163, dtype=dtype)[::-1], (COUNT, 1, 1))
    assert_close(anyops.solve(a, a[..., :2]), np.tile(np.eye(163, 2), (COUNT, 1, 1)))
    sign, logabsdet = anyops.slogdet(a)
    np.testing.assert_array_equal(sign, -1)
    assert_close(logabsdet, np.full(COUNT, 163 * np.log(float(size))))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_entry_gives_nan_despite_a_zero_pivot(value, dtype):
    a = np.tile(np.eye(163, dtype=dtype), (COUNT, 1, 1))
    a[:, 0, 0], a[:, -1, -1] = 0, value
    sign, logabsdet = anyops.slogdet(a)
    assert np.isnan(sign).all()
    assert np.isnan(logabsdet).all()


def test_sign_of_a_subnormal_pivot(dtype):
    direction = np.array(1 + 1j if dtype == "complex64" else -1, dtype)
    a = np.tile(np.eye(163, dtype=dtype), (COUNT, 1, 1))
    a[:, -1, -1] = direction * np.finfo(dtype).smallest_subnormal
    assert_close(anyops.slogdet(a).sign, np.full(COUNT, direction / abs(direction)))
