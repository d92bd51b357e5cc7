"""Rounding noise is not a pivot, and bad scaling is not singularity, on every path."""

import math

import dask
import dask.array as da
import jax
import numpy as np
import pytest
from support import to_numpy
from threadpoolctl import threadpool_limits

import anyops
from anyops.chunked import tiled_lu

SINGULAR = [[[2, 4], [3, 6]], [[1, 1], [3, 3]], np.arange(1, 10).reshape(3, 3).tolist()]
BADLY_SCALED = np.array([[1, 1e6, 1e6], [1, 1, 0], [1, 0, 1]], "float32")


@pytest.fixture(params=[(), (2000,)], ids=["alone", "stack"])
def tile(request):
    return lambda x, dtype=None: np.tile(np.asarray(x, dtype), (*request.param, 1, 1))


@pytest.mark.parametrize("matrix", SINGULAR)
def test_dependent_rows_are_singular(library, tile, matrix):
    a, b = library(tile(matrix, "float64")), np.ones(len(matrix))
    with pytest.raises(anyops.SingularMatrixError, match="rtol"):
        to_numpy(anyops.inv(a))
    with pytest.raises(anyops.SingularMatrixError):
        to_numpy(anyops.lu_solve(*anyops.lu_factor(a), b))
    assert np.isnan(to_numpy(anyops.solve(a, b, on_error="nan"))).all()
    sign, logabsdet = map(to_numpy, anyops.slogdet(a))
    assert (sign == 0).all()
    assert (logabsdet == -math.inf).all()


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("n", [2, 20])
@pytest.mark.parametrize("batch", [(), (9,), (2000,)])
def test_rtol_is_the_threshold_of_the_rule(batch, dtype, n):
    matrix = np.eye(n, dtype=dtype)
    matrix[:2, :2] = [[1, 1], [1, 1 + 2.0**-10]]
    matrix[:, 1] *= 1 if dtype == "float64" else 3 + 4j
    a, b = np.tile(matrix, (*batch, 1, 1)), np.ones(n)
    factors = anyops.lu_factor(a)
    for rtol, is_singular in (0.99 * 2.0**-10, False), (1.01 * 2.0**-10, True):
        options = {"rtol": rtol, "on_error": "nan"}
        for x in anyops.solve(a, b, **options), anyops.lu_solve(*factors, b, **options):
            assert (np.isnan(x) == is_singular).all()


def test_zero_rtol_is_lapacks_rule(library, tile):
    a = library(tile([[1, 1], [1, 1 + 2.0**-52]]))
    assert (to_numpy(anyops.inv(a, rtol=0))[..., 1, 1] == 2.0**52).all()
    assert (to_numpy(anyops.cholesky(a, rtol=0))[..., 1, 1] == 2.0**-26).all()
    assert np.isnan(to_numpy(anyops.cholesky(a, on_error="nan"))).all()
    assert np.isnan(
        to_numpy(anyops.inv(library(tile([[1.0, 2], [2, 4]])), rtol=0, on_error="nan"))
    ).all()


def test_badly_scaled_rows_solve(library, tile):
    a, expected = library(tile(BADLY_SCALED)), np.float32([1, 2, 3])
    b = (BADLY_SCALED.astype(float) @ expected).astype("float32")
    x, pullback = anyops.vjp(anyops.solve, a, b, wrt=0)
    np.testing.assert_allclose(to_numpy(x) / expected, 1, rtol=1e-5)
    gradient = -np.outer(np.linalg.solve(BADLY_SCALED.T.astype(float), [1, 0, 0]), expected)
    cotangent = np.broadcast_to(np.float32([1, 0, 0]), x.shape)
    np.testing.assert_allclose(to_numpy(pullback(cotangent)[0]) / gradient, 1, rtol=1e-4)
    sign, logabsdet = map(to_numpy, anyops.slogdet(a))
    assert (sign == -1).all()
    np.testing.assert_allclose(logabsdet, math.log(2e6 - 1), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
@pytest.mark.parametrize("n", [3, 20])
def test_small_batches_find_one_singular_matrix(dtype, n):
    a = np.tile(np.eye(n, dtype=dtype), (7, 1, 1))
    a[5, :3, :3] = SINGULAR[2]
    for function in anyops.inv, lambda a: anyops.solve(a, np.ones(n, dtype)):
        with pytest.raises(anyops.SingularMatrixError) as caught:
            function(a)
        assert caught.value.index == (5,)
    assert anyops.slogdet(a).sign.tolist() == [index != 5 for index in range(7)]


def test_a_shared_matrix_is_retried_in_its_own_stage():
    b = np.tile(BADLY_SCALED @ np.float32([1, 2, 3]), (50, 1))
    x = anyops.solve(da.from_array(BADLY_SCALED), da.from_array(b, chunks=(10, 3)), vector=True)
    np.testing.assert_allclose(x.compute(), np.tile([1, 2, 3], (50, 1)), rtol=1e-5)


def test_the_retry_runs_under_jit():
    a = np.stack([BADLY_SCALED, np.float32(SINGULAR[2])])
    inverses = np.asarray(jax.jit(anyops.inv)(a))
    np.testing.assert_allclose(inverses[0], np.linalg.inv(a[0].astype(float)), rtol=1e-5)
    assert np.isnan(inverses[1]).all()


@pytest.mark.parametrize(("matrix", "attempt_count"), [(np.eye(3), 1), (BADLY_SCALED, 2)])
def test_tiled_dask_factors_again_only_after_a_failure(monkeypatch, matrix, attempt_count):
    factor_panel, panel_shapes = tiled_lu._factor, []

    def _factor(backend, *column):
        panel_shapes.append(column[-1].shape)
        return factor_panel(backend, *column)

    monkeypatch.setattr(tiled_lu, "_factor", _factor)
    with dask.config.set({"array.chunk-size": "16B"}):
        inverse = to_numpy(anyops.inv(da.from_array(matrix, chunks=1)))
    np.testing.assert_allclose(inverse, np.linalg.inv(matrix.astype(float)), rtol=1e-5)
    assert sum(shape[0] == 3 for shape in panel_shapes) == attempt_count


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize(("count", "n"), [(1, 300), (30, 6), (500, 9)])
@threadpool_limits.wrap(1)  # BLAS threads spin when other tests occupy the cores.
def test_ill_conditioned_matrices_solve(dtype, count, n):
    rng, eps = np.random.default_rng(n), np.finfo(dtype).eps
    left, right = np.linalg.qr(rng.standard_normal((2, count, n, n))).Q
    a = (left * np.geomspace(1, 100 * eps, n) @ right).astype(dtype)
    b = np.ones((count, n, 1), dtype)
    x = anyops.solve(a, b)
    assert (abs(a @ x - b).max((1, 2)) < 30 * n * eps * abs(x).max((1, 2))).all()


def test_rank_deficient_regressions_fail(library):
    design = np.random.default_rng(0).standard_normal((1000, 12, 4))
    design[..., 3] = design[..., 1]
    gram = library(design.mT @ design)
    assert np.isnan(to_numpy(anyops.cholesky(gram, on_error="nan"))).all()
    assert np.isnan(to_numpy(anyops.solve(gram, np.ones(4), on_error="nan"))).all()


@pytest.mark.parametrize("entry", [-2e-16, 0, 2e-16])
def test_jitter_repairs_a_diagonal_entry_that_is_rounding_noise(library, tile, entry):
    matrix = np.diag([0.5, entry, 1e-17])
    matrix[1, 2] = matrix[2, 1] = 3e-16
    factor, jitter = map(to_numpy, anyops.cholesky_jitter(library(tile(matrix))))
    np.testing.assert_allclose(factor @ factor.mT, tile(matrix), atol=1e-4)
    assert (jitter == 1e-10).all()


def test_jitter_repairs_noise_free_gaussian_process_posteriors():
    rng = np.random.default_rng(0)
    observed = rng.uniform(0, 10, (200, 8))
    queried = np.concatenate([observed[:, :4], rng.uniform(0, 10, (200, 8))], axis=1)

    def compute_kernel(x, y):
        return np.exp(-(abs(x[:, :, None] - y[:, None, :]) ** 2))

    cross = compute_kernel(observed, queried)
    whitened = np.linalg.solve(np.linalg.cholesky(compute_kernel(observed, observed)), cross)
    posterior = compute_kernel(queried, queried) - whitened.mT @ whitened
    factor = anyops.cholesky_jitter(posterior).factor
    np.testing.assert_allclose(factor @ factor.mT, posterior, atol=1e-4)


@pytest.mark.parametrize("entry", [-1e-9, 1e-9])
def test_the_gradient_follows_the_entries_that_the_mean_repairs(entry):
    matrix = np.array([[2, 0, 0], [0, entry, 2e-6], [0, 2e-6, 1e-9]])
    (_, jitter), pullback = anyops.vjp(anyops.cholesky_jitter, matrix)
    assert jitter == 1e-5
    gradient, step = pullback((np.tri(3), None))[0], np.diag([1e-5, 0, 0])
    ahead, behind = (anyops.cholesky_jitter(x).factor.sum() for x in (matrix + step, matrix - step))
    assert gradient[0, 0] == pytest.approx((ahead - behind) / 2e-5, rel=1e-6)


def test_rtol_is_validated():
    with pytest.raises(ValueError, match="solve: rtol must be at least 0 and below 1"):
        anyops.solve(np.eye(2), [1, 1], rtol=-1)
