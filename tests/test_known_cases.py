"""Inputs that some library gets wrong, each with its right value, on every backend."""

import dask.array as da
import numpy as np
import pytest
from support import assert_close, to_numpy

import anyops

A, L = np.array([[4.0, 2], [2, 5]]), np.array([[2.0, 0], [1, 2]])
BAD, EYE, NAN = np.array([[1.0, 2], [2, 1]]), np.eye(2), np.full((2, 2), np.nan)


def test_cholesky_names_the_failed_matrix(library):
    with pytest.raises(anyops.NotPositiveDefiniteError) as caught:
        to_numpy(anyops.cholesky(library([A, BAD, -EYE])))
    assert caught.value.index in ([(1,), (2,)] if library.name == "dask" else [(1,)])
    assert_close(anyops.cholesky(library([A, BAD, -EYE]), on_error="nan"), [L, NAN, NAN])


def test_cholesky_on_one_dask_chunk_names_the_first_failure():
    with pytest.raises(anyops.NotPositiveDefiniteError) as caught:
        anyops.cholesky(da.from_array(np.array([A, BAD, -EYE]))).compute()
    assert caught.value.index == (1,)


def test_cholesky_reads_the_triangle_that_it_returns(library):
    x = library.floats([[4, 1], [2, 5]])
    assert_close(anyops.cholesky(x), L)
    assert_close(anyops.cholesky(x, upper=True), [[2, 0.5], [0, 4.75**0.5]])


@pytest.mark.parametrize("chunks", [(1, 2, 2), (1, 1, 1)])
def test_cholesky_on_dask_is_lower(chunks):
    assert_close(anyops.cholesky(da.from_array(A)), L)
    assert_close(anyops.cholesky(da.from_array(np.array([A, 4 * A]), chunks)), [L, 2 * L])


def test_cholesky_of_empty_arrays(library):
    with pytest.raises(ValueError, match="square"):
        anyops.cholesky(library(np.ones((3, 0))))
    for shape in (3, 0, 0), (0, 4, 4):
        assert to_numpy(anyops.cholesky(library(np.ones(shape)))).shape == shape


@pytest.mark.parametrize("library", ["numpy", "dask", "torch", "jax"], indirect=True)
def test_half_precision_is_computed_in_single(library):
    factor = to_numpy(anyops.cholesky(library(A, "float16")))
    assert (factor.dtype, factor.tolist()) == ("float16", L.tolist())
    x, y = library([[300, 1]], "float16"), library([[1], [1]], "float16")
    assert_close(anyops.fusion_squared_mat_sub(x, y, scalar=0.5), [[300]])


def test_gradient_of_the_log_determinant(library):
    factor, to_matrix = anyops.vjp(anyops.cholesky, library(A))
    _, to_factor = anyops.vjp(anyops.cholesky_logdet, factor)
    assert_close(to_matrix(to_factor(1.0)[0])[0], np.array([[5, -2], [-2, 4]]) / 16)


def test_log_determinant_where_the_determinant_overflows(library):
    logdet = anyops.cholesky_logdet(anyops.cholesky(library(100 * np.eye(400))))
    assert_close(logdet, 400 * np.log(100))


def test_jitter_touches_only_what_fails(library):
    factor, jitter = map(to_numpy, anyops.cholesky_jitter(library([A, np.ones((2, 2))])))
    assert factor[0].tolist() == L.tolist()
    assert jitter.tolist() == [0, 1e-10]
    with pytest.raises(anyops.NotPositiveDefiniteError):
        to_numpy(anyops.cholesky_jitter(library.floats([[1, 5], [5, 1]])).factor)


def test_derivative_of_a_broadcast_cholesky_solve(library):
    _, pullback = anyops.vjp(anyops.cholesky_solve, library([L, L]), library(EYE), wrt=0)
    units = np.eye(4).reshape(4, 1, 2, 2).repeat(2, axis=1)
    along = np.array([to_numpy(pullback(library(unit))[0])[:, 1, 0] for unit in units])
    assert_close(along.T.reshape(2, 2, 2), [[[0.125, -0.125], [-0.125, 0]]] * 2)


def test_pivots_are_swaps_in_order(library):
    permutation = anyops.lu_unpack(library(np.eye(3)), library([3, 3, 3])).P
    assert_close(permutation, [[0, 1, 0], [0, 0, 1], [1, 0, 0]])


@pytest.mark.parametrize(
    ("pivots", "message"),
    [
        ([0, 2], r"pivot 1 must lie in 1\.\.2, but pivots\[0\] holds 0\. .* pass pivots \+ 1"),
        ([1, 3], r"pivot 2 must lie in 2\.\.2, but pivots\[1\] holds 3$"),
        ([1, 1], r"pivot 2 must lie in 2\.\.2, but pivots\[1\] holds 1\. .* pass pivots \+ 1"),
    ],
)
def test_pivots_out_of_range(library, pivots, message):
    with pytest.raises(ValueError, match=message):
        to_numpy(anyops.lu_unpack(library(EYE), library(pivots)).P)
    with pytest.raises(ValueError, match=message):
        to_numpy(anyops.lu_solve(library(EYE), library(pivots), library(EYE)))


@pytest.mark.parametrize("shape", [(2, 2), (3,), (0,), ()])
def test_pivots_of_the_wrong_shape(library, shape):
    with pytest.raises(ValueError, match=r"pivots must have shape \(2, 3\)"):
        anyops.lu_unpack(library(np.ones((2, 4, 3))), library(np.ones(shape), "int32"))


def test_unused_part_of_lu_unpack_has_zero_gradient(library):
    _, pullback = anyops.vjp(anyops.lu_unpack, library(A), library([1, 2]))
    ones = library(np.ones((2, 2)))
    assert_close(pullback((None, ones, None)), ([[0, 0], [1, 0]], None))
    assert_close(pullback((None, None, ones)), ([[1, 1], [0, 1]], None))


def test_lu_factor_pivots(library):
    assert_close(anyops.lu_factor(library.floats([[1, 2], [4, 4]])), ([[4, 4], [0.25, 1]], [2, 2]))


def test_solve_names_the_singular_matrix(library):
    a = library([A, 0 * EYE])
    with pytest.raises(anyops.SingularMatrixError) as caught:
        to_numpy(anyops.solve(a, [6, 7]))
    assert caught.value.index == (1,)
    assert_close(anyops.solve(a, [6, 7], on_error="nan"), [[1, 1], [np.nan, np.nan]])


def test_solve_triangular_reads_one_triangle(library):
    x = anyops.solve_triangular(library.floats([[2, 99], [1, 2]]), library(EYE), upper=False)
    assert_close(x, [[0.5, 0], [-0.25, 0.5]])


def test_pivoting_crosses_chunks(library):
    convert = (lambda x: da.from_array(x, 2)) if library.name == "dask" else library
    assert_close(anyops.solve(convert(np.eye(4)[::-1]), [1, 2, 3, 4]), [4, 3, 2, 1])
    assert_close(anyops.solve(convert(np.eye(5) + 1), [6] * 5), np.ones(5))
    a = np.block([[1e-20 * EYE, EYE], [EYE, EYE]])
    assert_close(anyops.solve(convert(a), [1, 1, 2, 2]), np.ones(4))
    assert_close(anyops.slogdet(library.floats([[0, 2], [3, 0]])), (-1, np.log(6)))


def test_fusion(library):
    x = library.floats([[1, 2]])
    assert_close(anyops.fusion_squared_mat_sub(x, library.floats([[3], [4]]), scalar=0.5), [[24]])
    with pytest.raises(ValueError, match=r"got 2 for x .* and 5 for y"):
        anyops.fusion_squared_mat_sub(x, library(np.ones((5, 1))))


def test_indices_cost_what_they_return(library):
    xp = library.xp
    assert anyops.triu_indices(0, col=2, offset=3, xp=xp).shape == (2, 0)
    assert anyops.triu_indices(4, xp=xp).shape == (2, 10)
    assert_close(
        anyops.triu_indices(46341, offset=46339, xp=xp), [[0, 0, 1], [46339, 46340, 46340]]
    )
    assert_close(
        anyops.tril_indices(3, col=10**10, xp=xp), [[0, 1, 1, 2, 2, 2], [0, 0, 1, 0, 1, 2]]
    )


def test_logical_operands_are_tested_before_any_conversion(library):
    assert to_numpy(anyops.logical_and(library([1, 1], "int8"), 256)).all()
    assert to_numpy(anyops.logical_and(library([1, 1], "float32"), 1e-60)).all()
    assert to_numpy(anyops.logical_and(library([1, 1], "float32"), 10**400)).all()


@pytest.mark.parametrize("count", [1, 3, 2000])
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_subnormal_pivots(count, dtype):
    """OpenBLAS gives 0.83 for the first entry of this solution."""
    scale = np.finfo(dtype).tiny / 8
    a = np.tile((np.array([[2, 1], [1, 3]]) * scale).astype(dtype), (count, 1, 1))
    tolerance = 100 * np.finfo(dtype).eps
    assert_close(anyops.solve(a, a), [EYE] * count, tolerance)
    assert_close(anyops.lu_solve(*anyops.lu_factor(a), a), [EYE] * count, tolerance)
    assert_close(
        anyops.slogdet(a), ([1] * count, [np.log(5) + 2 * np.log(scale)] * count), tolerance
    )
