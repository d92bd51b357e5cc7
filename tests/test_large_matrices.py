"""NumPy's paths for matrices beyond the sizes that are drawn elsewhere."""

import numpy as np
import pytest
import scipy.linalg
import torch
from calls import LOGICAL, call, dense

import anyops


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(130, 129), (900, 900), (257, 700), (700, 257)])
def test_lu_unpack(shape, order):
    x = dense(np.random.default_rng(0), shape)
    lu, pivots = scipy.linalg.lu_factor(x)
    unpacked = anyops.lu_unpack(lu.copy(order), pivots + 1)
    for part, expected in zip(unpacked, scipy.linalg.lu(x), strict=True):
        np.testing.assert_allclose(part, expected, rtol=0, atol=1e-10)
    pivots[-1] = shape[0]
    with pytest.raises(ValueError, match=f"holds {shape[0] + 1}"):
        anyops.lu_unpack(lu, pivots + 1)


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("n", [99, 100, 256, 400])
def test_cholesky_reads_one_triangle(n, upper):
    (x,), _ = call("cholesky", (), n, "complex128")
    read = np.tri(n, dtype=bool).T if upper else np.tri(n, dtype=bool)
    for order in "CF":
        factor = anyops.cholesky(np.where(read, x, np.nan).copy(order), upper=upper)
        np.testing.assert_allclose(factor, np.linalg.cholesky(x, upper=upper), rtol=0, atol=1e-13)


@pytest.mark.parametrize("adjoint", [False, True])
def test_a_vector_for_each_of_several_lu_factors(adjoint):
    (a, b), _ = call("solve", (5,), 470, "complex128", r=1)
    x = anyops.lu_solve(*anyops.lu_factor(a), b, adjoint=adjoint)
    np.testing.assert_allclose((a.conj().mT if adjoint else a) @ x, b, rtol=0, atol=1e-12)


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize(("count", "n"), [(2, 5), (2, 161), (12, 161), (3, 250)])
def test_failed_matrices_leave_the_bits_of_the_others(count, n, upper):
    (x,), _ = call("cholesky", (2, count), n, "complex64")
    clean, clean_with_jitter = (
        anyops.cholesky(x, upper=upper),
        anyops.cholesky_jitter(x, upper=upper),
    )
    x[0, 0], x[1, 1] = 1, -1
    factor, jitter = anyops.cholesky_jitter(x, upper=upper, on_error="nan")
    assert jitter[0, 0] > 0
    assert np.isnan(jitter[1, 1])
    assert np.count_nonzero(jitter) == 2
    others = jitter == 0
    np.testing.assert_array_equal(factor[others], clean_with_jitter.factor[others])
    np.testing.assert_array_equal(
        anyops.cholesky(x, upper=upper, on_error="nan")[others], clean[others]
    )
    with pytest.raises(anyops.NotPositiveDefiniteError) as caught:
        anyops.cholesky_jitter(x)
    assert caught.value.index == (1, 1)


@pytest.mark.parametrize("adjoint", [False, True])
@pytest.mark.parametrize("columns", [1, 3])
def test_solve_triangular_in_column_order(columns, adjoint):
    rng, n = np.random.default_rng(0), 1025
    a, b = np.tril(dense(rng, (n, n), "complex128")) / n + np.eye(n), dense(rng, (n, columns))
    for order in "CF":
        x = anyops.solve_triangular(a.copy(order), b, upper=False, adjoint=adjoint)
        np.testing.assert_allclose((a.conj().T if adjoint else a) @ x, b, rtol=0, atol=1e-13)


@pytest.mark.parametrize("count", [1024, 1031])
def test_one_matrix_for_vectors_that_share_lanes(count):
    (a, _), _ = call("solve", (), 45)
    b = dense(np.random.default_rng(0), (count, 45))
    b[-1] = np.nan
    x = anyops.solve(a, b, vector=True)
    np.testing.assert_allclose(x[:-1] @ a.T, b[:-1], rtol=0, atol=1e-13)
    assert np.isnan(x[-1]).all()
    a[:, 7] = 0
    assert np.isnan(anyops.solve(a, b, vector=True, on_error="nan")).all()
    with pytest.raises(anyops.SingularMatrixError) as caught:
        anyops.solve(a, b, vector=True)
    assert caught.value.index == ()


@pytest.mark.parametrize("unit", [False, True])
@pytest.mark.parametrize("adjoint", [False, True])
@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize(("n", "dtype"), [(163, "float64"), (323, "float32")])
def test_a_vector_for_each_of_many_triangles(upper, adjoint, unit, n, dtype):
    (a, b), _ = call("solve_triangular", (3, 3), n, dtype, r=1)
    read = np.tri(n, k=-unit, dtype=bool)
    read = read.T if upper else read
    matrix = np.where(read, a, 0) + unit * np.eye(n)
    expected = np.linalg.solve(matrix.mT if adjoint else matrix, b)
    a = np.where(read, a, np.nan)
    options = {"upper": upper, "adjoint": adjoint, "unit_diagonal": unit}
    for stored in a, a.mT.copy().mT, a.copy("F"):
        x = anyops.solve_triangular(stored, b, **options)
        np.testing.assert_allclose(
            x, expected, rtol=0, atol=30 * np.finfo(dtype).eps * np.nanmax(abs(expected))
        )
    if not unit:
        a[1, 2, 30, 30], expected[1, 2] = 0, np.nan
        x = anyops.solve_triangular(a, b, on_error="nan", **options)
        np.testing.assert_allclose(
            x, expected, rtol=0, atol=30 * np.finfo(dtype).eps * np.nanmax(abs(expected))
        )
        with pytest.raises(anyops.SingularMatrixError) as caught:
            anyops.solve_triangular(a, b, **options)
        assert caught.value.index == (1, 2)


@pytest.mark.parametrize("upper", [False, True])
def test_a_matrix_fails_alone_in_a_stack_for_lapack(upper):
    (x,), _ = call("cholesky", (7,), 156)
    expected = anyops.cholesky(x, upper=upper)
    np.testing.assert_allclose(expected, np.linalg.cholesky(x, upper=upper), rtol=0, atol=1e-13)
    x[4, 150, 150], expected[4] = -1, np.nan
    np.testing.assert_array_equal(anyops.cholesky(x, upper=upper, on_error="nan"), expected)
    with pytest.raises(anyops.NotPositiveDefiniteError) as caught:
        anyops.cholesky(x, upper=upper)
    assert caught.value.index == (4,)


@pytest.mark.parametrize("mode", ["reduced", "complete"])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("shape", [(401, 401), (610, 270), (270, 610)])
def test_qr_forms_q_from_blocks_of_reflectors(shape, dtype, mode):
    x = dense(np.random.default_rng(0), shape, dtype)
    x[:, 40], x[:, 70] = 0, x[:, 3]
    q, r = anyops.qr(x, mode=mode)
    tolerance = max(shape) * np.finfo(dtype).eps
    np.testing.assert_allclose(q.conj().T @ q, np.eye(len(r)), rtol=0, atol=tolerance)
    np.testing.assert_allclose(q @ np.triu(r), x, rtol=0, atol=tolerance * abs(x).max())


@pytest.mark.parametrize("name", LOGICAL)
@pytest.mark.parametrize("y_dtype", ["float64", ">f8", "complex64"])
def test_logical_operators_on_special_values(name, y_dtype):
    rng, values = np.random.default_rng(0), [0, -0.0, 1e-45, np.nan, -np.inf]
    x, y = rng.choice(values, (601, 503)).astype("float32"), rng.choice(values, (503, 601))
    for other in y.astype(y_dtype).T, y[::-1, 0].astype(y_dtype):
        operands = (x,) if name == "logical_not" else (x, other)
        expected = getattr(np, name)(*operands)
        np.testing.assert_array_equal(getattr(anyops, name)(*operands), expected, strict=True)
    tensors = [torch.tensor(x, requires_grad=True).T, torch.tensor(y)][: len(operands)]
    assert torch.equal(getattr(anyops, name)(*tensors), getattr(torch, name)(*tensors))
