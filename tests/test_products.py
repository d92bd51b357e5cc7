"""`matmul` on stacks of vectors, and the accuracy of the squared product."""

import dask.array as da
import jax
import numpy as np
import pytest
import torch
from calls import dense
from support import assert_close, to_numpy

import anyops


@pytest.mark.parametrize("count", [3, 3000])
def test_matmul_of_a_stack_of_vectors(library, count):
    rng = np.random.default_rng(0)
    x, y = dense(rng, (count, 4, 3)), dense(rng, (count, 3))
    for matrices in x, x[0], x[0, 0]:
        product, pullback = anyops.vjp(anyops.matmul, library(matrices), library(y), vector=True)
        expected = (matrices @ y[..., None])[..., 0]
        assert_close(product, expected)
        assert [to_numpy(z).shape for z in pullback(product)] == [matrices.shape, y.shape]
    with pytest.raises(ValueError, match=r"^matmul: the inner sizes must match, got 3 .* and 4"):
        anyops.matmul(library(x), library(x[..., 0]), vector=True)


def compute_exact_pairs(x, y):
    """Return the sum of the pairwise products, and the sum of their moduli."""
    wide = np.result_type(x, np.longdouble)
    terms = x.astype(wide)[..., :, None, :] * y.astype(wide).mT[..., None, :, :]
    return tuple(2 * (t[..., 1:] * t.cumsum(-1)[..., :-1]).sum(-1) for t in (terms, abs(terms)))


def assert_no_cancellation(actual, x, y):
    expected, moduli = compute_exact_pairs(x, y)
    assert (abs(to_numpy(actual) - expected) <= 30 * np.finfo(x.dtype).eps * moduli).all()


@pytest.mark.parametrize("repeats", [(1, 1), (3000, 1), (3000, 1, 1)])
@pytest.mark.parametrize(("row", "expected"), [([1e8, 1], 2e8), ([1e30, 1], 2e30), ([0, 0.3], 0)])
def test_one_large_feature(library, repeats, row, expected):
    x = np.tile(np.float32(row), repeats)
    out = anyops.fusion_squared_mat_sub(library(x), library(np.ones((2, 1), "float32")))
    np.testing.assert_array_equal(to_numpy(out), np.float32(expected))


def make_one_hot_problem(row_count, column_count, dtype):
    """Return three one-hot fields beside a column of Unix times, and their embeddings."""
    rng = np.random.default_rng(row_count)
    fields = [np.eye(size)[rng.integers(size, size=row_count)] for size in (7, 12, 31)]
    times = 1.7e9 + 1e7 * rng.random((row_count, 1))
    x = np.hstack([*fields[:2], times, fields[2]]).astype(dtype)
    return x, dense(rng, (x.shape[1], column_count), dtype)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize(("row_count", "column_count"), [(5, 4), (3001, 7), (70, 90)])
def test_one_hot_fields_and_times(library, row_count, column_count, dtype):
    x, y = make_one_hot_problem(row_count, column_count, dtype)
    assert_no_cancellation(anyops.fusion_squared_mat_sub(library(x), library(y)), x, y)
    result = anyops.fusion_squared_mat_sub(library(x), library(y), return_intermediates=True)
    assert_no_cancellation(result.out, x, y)
    assert_close(result.squared_x, x * x, 1e-6)


def test_squared_product_where_values_are_hidden_or_chunked():
    x, y = make_one_hot_problem(40, 4, "float32")
    product = anyops.fusion_squared_mat_sub
    assert_no_cancellation(jax.jit(product)(x, y), x, y)
    batched = torch.vmap(product, (0, None))(torch.tensor(x[None]), torch.tensor(y))
    assert_no_cancellation(batched[0], x, y)
    assert_no_cancellation(product(da.from_array(x, (15, 9)), da.from_array(y, 20)), x, y)


@pytest.mark.parametrize("count", [2, 3000])
@pytest.mark.parametrize("name", ["matmul", "fusion_squared_mat_sub"])
def test_a_failed_item_does_not_reach_a_shared_gradient(name, count):
    op, y = anyops.operators[name], np.array([[1.0], [3.0]])
    x = np.tile([[2.0, 0], [1, 2]], (count, 1, 1))
    expected = anyops.vjp(op, x[1:], y)[1](np.ones((count - 1, 2, 1)))[1]
    x[0] = np.nan
    cotangent = np.ones((count, 2, 1))
    cotangent[0] = 0
    assert_close(anyops.vjp(op, x, y)[1](cotangent)[1], expected)
    assert_close(jax.grad(lambda y: op(x, y)[1:].sum())(jax.numpy.asarray(y)), expected)
    tensor = torch.tensor(y, requires_grad=True)
    assert_close(torch.autograd.grad(op(x, tensor)[1:].sum(), tensor)[0], expected)


@pytest.mark.parametrize("row_count", [1, 9000])
@pytest.mark.parametrize("row", [[np.nan], [np.inf], [1, np.inf], [np.inf, 1, 1]])
def test_a_feature_that_is_not_finite_gives_nan(library, row, row_count):
    x, y = np.tile(row, (row_count, 1)), np.ones((len(row), 1))
    assert np.isnan(to_numpy(anyops.fusion_squared_mat_sub(library(x), library(y)))).all()


def test_squared_product_with_a_matrix_that_the_kernel_transposes():
    rng = np.random.default_rng(0)
    x, y = dense(rng, (37, 181), "float32"), dense(rng, (181, 191), "float32")
    assert_no_cancellation(anyops.fusion_squared_mat_sub(x, y), x, y)


@pytest.mark.parametrize("name", ["matmul", "fusion_squared_mat_sub"])
def test_jitted_gradient_of_a_tall_product(name):
    rng, op = np.random.default_rng(0), anyops.operators[name]
    x, y = dense(rng, (20_000, 31)), dense(rng, (31, 3))
    result, pullback = anyops.vjp(op, x, y)
    gradient = jax.jit(jax.grad(lambda x, y: (op(x, y) ** 2).sum() / 2, (0, 1)))
    assert_close(gradient(x, y), pullback(result), 1e-10)


@pytest.mark.parametrize("shape", [(3, 500, 3), (2, 2000, 3), (100, 20, 7), (5, 110, 90)])
def test_a_stack_of_products_with_one_long_side(shape):
    (m, k, n), rng = shape, np.random.default_rng(0)
    x, y = (1 + rng.random((40, *own), "float32") for own in [(m, k), (k, n)])
    expected = x.astype("float64") @ y
    np.testing.assert_allclose(anyops.matmul(x, y), expected, rtol=16 * np.finfo("float32").eps)
