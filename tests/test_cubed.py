"""Cubed's backend on chunked, broadcast and empty operands."""

import cubed
import numpy as np
import pytest
from anyops_conformance import load_target, run
from anyops_conformance.recipe import Recipe
from support import assert_close

import anyops


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(batch=(2, 3), broadcast="both", m=3, n=2, r=2, variant=-1, layout=1),
        Recipe(batch=(3,), broadcast="first", m=2, n=0, r=None, variant=-1, layout=2),
        Recipe(batch=(0,), broadcast="first", m=2, n=2, variant=-1),
    ],
    ids=["broadcast", "empty matrices", "empty batch"],
)
def test_values_and_gradients_conform(recipe):
    pattern = "^(solve|lu_unpack|lstsq|fusion_squared_mat_sub):(values|gradient)"
    results = run(load_target("cubed"), pattern, recipe=recipe)
    assert [result.finding for result in results] == [None] * 8


def test_a_failed_matrix_is_nan_and_raises_no_error():
    stack = cubed.asarray(np.stack([np.eye(2), -np.eye(2), 4 * np.eye(2)]), chunks=2)
    with cubed.raise_if_computes():
        factors = anyops.cholesky(stack)
    np.testing.assert_array_equal(factors.compute()[:, 0, 0], [1, np.nan, 2])
    with pytest.raises(anyops.NotPositiveDefiniteError):  # NumPy's backend still raises.
        anyops.cholesky(-np.eye(2))


def test_the_cotangent_of_a_shared_result_counts_once():
    x, y = cubed.ones((2, 2)), cubed.ones((4, 2, 2), chunks=(1, 2, 2))
    result, pullback = anyops.vjp(anyops.fusion_squared_mat_sub, x, y, return_intermediates=True)
    np.testing.assert_array_equal(result[1].compute(), np.ones((2, 2)))
    x_gradient, _ = pullback((None, cubed.ones((2, 2)), None, None))
    np.testing.assert_array_equal(x_gradient.compute(), np.full((2, 2), 2))


def test_a_vectorized_sum_adds_the_chunks():
    @anyops.vectorize("(n,n)->()", reduction="sum")
    def sum_determinants(x):
        return anyops.det(x)

    x = np.random.default_rng(0).standard_normal((5, 2, 2))
    total = sum_determinants(cubed.asarray(x, chunks=(2, 1, 2)))
    assert_close(total.compute(), np.linalg.det(x).sum(), 1e-12)


def test_chunks_fit_the_allowed_memory():
    spec = cubed.Spec(allowed_mem="20MB", reserved_mem=0)
    stack = cubed.ones((1000, 100, 100), chunks=(1000, 10, 10), spec=spec)
    factors = anyops.cholesky(stack)
    assert factors.chunksize[1:] == (100, 100)
    assert not factors.plan().exceeds_memory
    # One matrix is larger than allowed_mem, so the product must keep its tiles.
    large = cubed.ones((2000, 2000), chunks=200, spec=spec)
    assert not anyops.matmul(large, large).plan().exceeds_memory
