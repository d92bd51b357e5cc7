"""The LAPACK shortcuts give the results of the portable bodies, for every batch layout."""

import numpy as np
import pytest
from calls import FLOATING, call, dense, parts
from support import assert_close

import anyops
from anyops.engine.cpu.backend import NumPyBackend

SOLVES = ["cholesky_solve", "lu_solve", "solve", "solve_triangular"]


@pytest.fixture(autouse=True)
def body_calls(monkeypatch):
    """Return the list of the operators whose body has run."""
    names, run = [], NumPyBackend.run

    def record_call(self, task, *arrays):
        names.append(task.name)
        return run(self, task, *arrays)

    monkeypatch.setattr(NumPyBackend, "run", record_call)
    anyops.register_backend("numpy", None)  # Discards the plans, which hold bound methods.
    yield names
    anyops.register_backend("numpy", None)


def compute_portably(name, *arrays, **options):
    anyops.register_backend("numpy", anyops.Backend)
    try:
        return anyops.operators[name](*arrays, **options)
    finally:
        anyops.register_backend("numpy", None)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize(
    ("matrix_batch", "rhs_batch"), [((), (5,)), ((1,), (2, 3)), ((3,), ()), ((2, 1), (3,))]
)
@pytest.mark.parametrize("name", [*SOLVES, "cholesky_update", "lstsq"])
def test_broadcast_operands(name, matrix_batch, rhs_batch, dtype, body_calls):
    (*matrices, _), options = call(name, matrix_batch, 4, dtype)
    b = dense(np.random.default_rng(1), (*rhs_batch, 4, 2), dtype)
    actual = anyops.operators[name](*matrices, b, **options)
    assert not body_calls
    assert_close(actual, compute_portably(name, *matrices, b, **options))


@pytest.mark.parametrize("name", FLOATING)
def test_matrices_that_are_only_aligned_to_their_entries(name):
    # SciPy overwrites a copy of an array that is less aligned than its wrapper declares.
    for dtype, r in ("float32", 1), ("float32", 2), ("complex64", 2):
        arrays, options = call(name, (3,), 3, dtype, r=r)
        if name in ("lstsq", "qr"):
            arrays = [np.concatenate([x[:, :3], x[:, :2] / 2], axis=1) for x in arrays[:2]]
        actual = anyops.operators[name](*arrays, **options)
        assert_close(actual, compute_portably(name, *arrays, **options), 1e-5)


@pytest.mark.parametrize("name", SOLVES)
def test_a_shared_singular_matrix_has_its_own_index(name):
    (a, *pivots, _), options = call(name, (1,), 4)
    a[..., 2] = 0
    with pytest.raises(anyops.SingularMatrixError) as caught:
        anyops.operators[name](a, *pivots, np.ones((5, 4, 1)), **options)
    assert caught.value.index == (0,)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("r", [1, 2])
def test_substitution_in_either_memory_order(r, order, dtype, body_calls):
    (lu, pivots, b), _ = call("lu_solve", (), 50, dtype, r=r)
    lu, original = lu.copy(order), b.copy()
    cases = [("lu_solve", (lu, pivots, b), {"adjoint": adjoint}) for adjoint in (False, True)]
    cases += [
        (
            "solve_triangular",
            (lu, b),
            {"upper": upper, "adjoint": adjoint, "unit_diagonal": not upper},
        )
        for upper in (False, True)
        for adjoint in (False, True)
    ]
    cases += [("cholesky_solve", (lu, b), {"upper": upper}) for upper in (False, True)]
    for name, arrays, options in cases:
        actual = anyops.operators[name](*arrays, **options)
        assert_close(actual, compute_portably(name, *arrays, **options))
    assert not body_calls
    np.testing.assert_array_equal(b, original)


@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (2, 30, 40), (300, 140), (140, 300)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_lu_unpack_of_rectangular_factors(shape, order, body_calls):
    x = dense(np.random.default_rng(0), shape)
    lu, pivots = anyops.lu_factor(x)
    permutation, lower, upper = anyops.lu_unpack(lu.copy(order), pivots)
    assert_close(permutation @ lower @ upper, x)
    np.testing.assert_array_equal(lower.diagonal(0, -2, -1), 1)
    assert not body_calls
    for invalid in -1, pivots.shape[-1] - 1, shape[-2] + 1:
        pivots[..., -1] = invalid
        with pytest.raises(ValueError, match="pivot"):
            anyops.lu_unpack(lu, pivots)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("n", [101, 700])
def test_triangles_of_one_large_matrix_in_any_layout(n, dtype, body_calls):
    x, pivots = dense(np.random.default_rng(0), (n, n), dtype), np.arange(1, n + 1)
    for lower, upper in (x, x.T), (x.T, x[::-1]), (x[:, ::-1], x):
        expected = np.tril(lower, -1), np.triu(upper)
        np.testing.assert_array_equal(anyops.lu_unpack_grad(lower, upper), sum(expected))
        np.testing.assert_array_equal(anyops.lu_unpack(lower, pivots).L, expected[0] + np.eye(n))
        np.testing.assert_array_equal(anyops.lu_unpack(upper, pivots).U, expected[1])
    assert not body_calls


@pytest.mark.parametrize("diagonal", [[1e-160, 1e-160, 1e200], [1e200, 1e200, 1e-250]])
def test_det_with_a_partial_product_out_of_range(diagonal):
    expected = diagonal[0] * (diagonal[1] * diagonal[2])
    np.testing.assert_allclose(anyops.det(np.diag(diagonal)), expected, rtol=1e-14)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("m", [50, 30_000])
def test_lstsq_with_weights_and_with_dependent_columns(m, dtype, body_calls):
    rng = np.random.default_rng(0)
    a, b, weights = dense(rng, (m, 6), dtype), dense(rng, (m, 2), dtype), rng.random(m)
    weights[3] = 0
    roots = np.sqrt(weights)[:, None]
    expected = np.linalg.lstsq(a * roots, b * roots)[:3]
    a[3] = np.nan
    assert_close(parts(anyops.lstsq(a, b, weights)), expected)
    assert not body_calls
    a[:, 5] = 2 * a[:, 0]
    assert anyops.lstsq(a, b, weights).rank == 5


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_lstsq_with_one_design_matrix_and_many_series(dtype, body_calls):
    rng = np.random.default_rng(0)
    a, b = dense(rng, (9, 3), dtype), dense(rng, (4, 5, 9, 2), dtype)
    actual = anyops.lstsq(a, b)
    assert not body_calls
    assert_close(actual, compute_portably("lstsq", a, b))
    b[1, 2], actual.solution[1, 2], actual.residuals[1, 2] = np.nan, np.nan, np.nan
    for output, expected in zip(anyops.lstsq(a, b), actual, strict=True):
        np.testing.assert_array_equal(output, expected, strict=True)


def test_triangle_indices_are_not_shared_between_calls():
    anyops.triu_indices(3)[...] = -1
    np.testing.assert_array_equal(anyops.triu_indices(3), np.triu_indices(3))
    with pytest.raises(TypeError, match="row"):
        anyops.triu_indices(3.0)


def test_the_callers_error_state_is_neither_used_nor_changed():
    x = np.full((2, 2), 1e200)
    with np.errstate(all="raise"):
        assert np.isinf(anyops.matmul(x, x)).all()
        assert np.isnan(anyops.cholesky(-x, on_error="nan")).all()
        assert anyops.cholesky_logdet(0 * x) == -np.inf
        assert set(np.geterr().values()) == {"raise"}
