"""`det` and `cholesky_update` on known cases, and at the limits of range and definiteness."""

import dask
import dask.array as da
import numpy as np
import pytest
import torch
from calls import call, dense
from stress import force_dispatch
from support import assert_close, to_numpy
from test_least_squares import SCHEDULES, run_tiled

import anyops


def compute_cofactors(a):
    indices = range(len(a))
    minors = [
        [np.linalg.det(np.delete(np.delete(a, i, 0), j, 1)) for j in indices] for i in indices
    ]
    return (-1.0) ** np.add.outer(indices, indices) * minors


@pytest.mark.parametrize(
    ("a", "expected", "tolerance"),
    [
        (30000.5 + 3 * np.eye(3), 810040.5, 3e-3),
        (np.diag([1e30, 1e30, 1e-30]), 1e30, 1e-6),
        (np.diag([1e-30, -1e-30, 1e30]), -1e-30, 1e-6),
        (np.diag([1e30, 1e30, -1]), -np.inf, 0),
        (np.diag([2, 2, 2]), 8, 0),
        (np.arange(1, 10).reshape(3, 3), 0, 0),
        (np.diag([np.nan, 0, 1]), np.nan, 0),
        ([[1, 1e6, 1e6], [1, 1, 0], [1, 0, 1]], -1999999, 1e-6),
    ],
)
def test_det_known_values(library, a, expected, tolerance):
    for (determinant,) in run_tiled(library, anyops.det, np.array(a, "float32")):
        np.testing.assert_allclose(determinant, expected, tolerance)


def test_det_of_many_pivots_whose_partial_products_overflow():
    a = np.diag(np.repeat(np.float32([1.4, 1 / 1.4]), 400))
    assert anyops.det(a) == pytest.approx(1, rel=1e-4)


def check_det_gradient(library, a):
    def compute_gradient(a):
        result, pullback = anyops.vjp(anyops.det, a)
        return pullback(np.ones(result.shape))

    expected = compute_cofactors(a).conj()
    for (gradient,) in run_tiled(library, compute_gradient, a):
        np.testing.assert_allclose(gradient, expected, 1e-12, 1e-14 * np.abs(a).max())


def test_det_gradient_at_a_singular_matrix(library):
    check_det_gradient(library, np.array([[1.0, 3], [2, 6]]))


@pytest.mark.parametrize(
    "a",
    [np.diag([1, 1j], 1), np.outer([1, 2, 3], [1, 1j, 2]), np.diag([1e-200, 1e-200])],
    ids=["nilpotent", "rank 1", "underflow"],
)
def test_det_gradient_at_any_rank(a):
    check_det_gradient(np.asarray, a)


@pytest.mark.parametrize("rank", [1, 2])
def test_det_derivatives_at_a_singular_matrix(rank):
    a = np.array([[1.0, 2], [0, 1], [3, 1]])[:, :rank] @ np.array([[1.0, 1, 2], [2, 0, 1]])[:rank]
    steps = np.eye(9).reshape(9, 3, 3)  # Cofactors are affine in each entry.
    gradient = compute_cofactors(a)
    hessian = np.array([compute_cofactors(a + x) - gradient for x in steps]).reshape(3, 3, 3, 3)
    assert_close(torch.func.grad(anyops.det)(torch.tensor(a)), gradient)
    assert_close(torch.func.hessian(anyops.det)(torch.tensor(a)), hessian)
    assert_close(torch.autograd.functional.hessian(anyops.det, torch.tensor(a)), hessian)


@pytest.mark.parametrize("scale", [1, 1e-300, 5e307])
def test_update_known_factor(library, scale):
    factor, expected = np.array([[2, np.nan], [1, 2]]), np.linalg.cholesky([[5, 3], [3, 6]])
    v, options = np.full(2, float(scale)), {"vector": True}
    for (updated,) in run_tiled(library, anyops.cholesky_update, factor * scale, v, **options):
        assert_close(updated / scale, expected)
    options["downdate"] = True
    for (restored,) in run_tiled(library, anyops.cholesky_update, expected * scale, v, **options):
        assert_close(restored / scale, np.tril(factor))


def test_update_of_a_zero_factor(library):
    v = dense(np.random.default_rng(0), (3, 4), "complex128")
    updated = anyops.cholesky_update(library(np.zeros((3, 3))), library(v))
    assert_close(updated, np.linalg.cholesky(v @ v.conj().T))


@pytest.mark.parametrize("count", [2, 2003])
@pytest.mark.parametrize("invalid", [[3, 0], [0.2, 2.1], [np.nan, 0], [2, 1]])
def test_a_downdate_that_loses_definiteness(library, count, invalid):
    factor, v = library.floats([[[2, 0], [1, 2]]]), np.zeros((count, 2))
    v[-1] = invalid
    options = {"downdate": True, "vector": True}
    with pytest.raises(anyops.NotPositiveDefiniteError, match=r"^cholesky_update: factor\[0\]"):
        to_numpy(anyops.cholesky_update(factor, library(v), **options))
    result = to_numpy(anyops.cholesky_update(factor, library(v), on_error="nan", **options))
    assert np.isnan(result[-1]).all()
    assert (result[:-1] == to_numpy(factor)).all()


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_update_under_every_schedule(schedule):
    (lower, v), _ = call(
        "cholesky_update", (33,), 3 if schedule == "unrolled" else 11, "complex128"
    )
    expected = np.linalg.cholesky(lower @ lower.conj().mT + v @ v.conj().mT, upper=True)
    with force_dispatch(SCHEDULES[schedule]):
        updated = anyops.cholesky_update(1j * lower.conj().mT, v, upper=True)
        restored = anyops.cholesky_update(updated, v, upper=True, downdate=True)
    assert_close((updated, restored), (expected, lower.conj().mT))


@pytest.mark.parametrize("name", ["cholesky_update", "lstsq", "qr"])
def test_a_square_matrix_larger_than_a_chunk_is_an_error(name):
    arrays = [da.from_array(x, 8) for x in call(name, (), 24)[0]]
    with (
        dask.config.set({"array.chunk-size": 2000}),
        pytest.raises(ValueError, match=rf"^{name}: .*array\.chunk-size"),
    ):
        anyops.operators[name](*arrays)
