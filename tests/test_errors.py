"""The words and the attributes of errors."""

import pickle
import re

import array_api_strict
import numpy as np
import pytest
from calls import FLOATING, call
from support import assert_close, to_numpy

import anyops
from anyops import cholesky, lu_solve, lu_unpack, matmul, solve, tril_indices, triu_indices, vjp

ones, EYE = np.ones, np.eye(2)

MESSAGES = [
    (
        lambda: cholesky(ones((2, 3))),
        ValueError,
        "cholesky: x must be square in its last two axes, got shape (2, 3)",
    ),
    (
        lambda: cholesky(EYE, rtol=-1),
        ValueError,
        "cholesky: rtol must be at least 0 and below 1, got -1",
    ),
    (
        lambda: cholesky(EYE, rtol=np.nan),
        ValueError,
        "cholesky: rtol must be at least 0 and below 1, got nan",
    ),
    (
        lambda: cholesky(EYE, rtol=[0.1]),
        TypeError,
        "cholesky: rtol must be a Python or NumPy number, got [0.1]",
    ),
    (lambda: cholesky(EYE, upper="L"), TypeError, "cholesky: upper must be True or False, got 'L'"),
    (
        lambda: cholesky(EYE, on_error="skip"),
        ValueError,
        """cholesky: on_error must be "raise" or "nan", got 'skip'""",
    ),
    (
        lambda: cholesky(anyops.Spec((2, 2), "float32")),
        TypeError,
        "cholesky: a Spec has no data. Pass it to anyops.infer",
    ),
    (
        lambda: anyops.cholesky_jitter(EYE, max_jitter=np.inf),
        ValueError,
        "cholesky_jitter: max_jitter must be at least 0 and below inf",
    ),
    (
        lambda: solve(EYE, ones(3)),
        ValueError,
        "solve: b must have 2 entries in its last axis for a of shape (2, 2), got shape (3,)",
    ),
    (
        lambda: solve(ones((5, 2, 2)), ones((5, 2))),
        ValueError,
        "solve: b must have 2 rows for a of shape (5, 2, 2), got shape (5, 2). "
        "If b is a stack of vectors, pass vector=True",
    ),
    (
        lambda: solve(ones((5, 2, 2)), ones((4, 2, 1))),
        ValueError,
        "solve: the batch shapes must broadcast, got (5,) for a and (4,) for b",
    ),
    (
        lambda: lu_solve(EYE, [[1, 2]], EYE),
        ValueError,
        "lu_solve: pivots must have shape (2,) for lu of shape (2, 2), got (1, 2)",
    ),
    (
        lambda: lu_unpack(EYE, [1.0, 2.0]),
        TypeError,
        "lu_unpack: pivots must have an integer dtype, got float64",
    ),
    (
        lambda: anyops.lu_unpack_grad(ones((3, 2)), ones((2, 3))),
        ValueError,
        "lu_unpack_grad: l_grad and u_grad must have shapes (*, m, k) and (*, k, n) "
        "with k = min(m, n), got (3, 2) and (2, 3)",
    ),
    (
        lambda: matmul(ones(2, "uint64"), ones(2, "int8")),
        TypeError,
        "matmul: no integer dtype holds both x (uint64) and y (int8)",
    ),
    (
        lambda: anyops.fusion_squared_mat_sub(EYE, EYE, scalar=1j),
        TypeError,
        "fusion_squared_mat_sub: scalar must be real for float64 operands, got 1j",
    ),
    (
        lambda: anyops.logical_or(ones(2), ones(3)),
        ValueError,
        "logical_or: the shapes must broadcast, got (2,) for x and (3,) for y",
    ),
    (
        lambda: triu_indices(-1),
        ValueError,
        "triu_indices: row must be at least 0 and below 2**63, got -1",
    ),
    (
        lambda: triu_indices(3, offset=1.0),
        TypeError,
        "triu_indices: offset must be an integer, got 1.0",
    ),
    (
        lambda: triu_indices(129, dtype=np.int8),
        ValueError,
        "triu_indices: dtype must hold the largest index, 128, got int8",
    ),
    (
        lambda: tril_indices(3, dtype="float32"),
        TypeError,
        "tril_indices: dtype must be an integer dtype, got 'float32'",
    ),
    (
        lambda: tril_indices(3, chunks=2),
        ValueError,
        "tril_indices: chunks applies only with xp=dask.array, got chunks=2",
    ),
    (
        lambda: tril_indices(3, xp="torch"),
        TypeError,
        "tril_indices: xp must be an Array API namespace such as numpy or torch, got 'torch'",
    ),
    (lambda: vjp(triu_indices, 3), TypeError, "vjp: triu_indices has no gradient"),
    (lambda: vjp(anyops.logical_not, EYE), TypeError, "vjp: logical_not has no gradient"),
    (
        lambda: vjp(np.linalg.inv, EYE),
        TypeError,
        "vjp: op must be one of the functions in anyops.operators",
    ),
    (
        lambda: vjp(solve, EYE, EYE, wrt=2),
        ValueError,
        "vjp: wrt must hold positions in 0..1 for solve, got 2",
    ),
    (
        lambda: vjp(cholesky, EYE)[1](ones(2)),
        ValueError,
        "cholesky's pullback: the cotangent must have the result's shape (2, 2), got (2,)",
    ),
    (
        lambda: vjp(cholesky, EYE)[1](1j * EYE),
        TypeError,
        "cholesky's pullback: the cotangent of a float64 result cannot have dtype complex128",
    ),
    (
        lambda: vjp(anyops.slogdet, EYE)[1](1.0),
        TypeError,
        "slogdet's pullback: the cotangent must be a tuple of 2 parts like the result",
    ),
    (
        lambda: anyops.infer(cholesky, EYE, lower=True),
        TypeError,
        "cholesky: got an unexpected keyword argument 'lower'",
    ),
    (
        lambda: anyops.register_backend("cupy", object),
        TypeError,
        "register_backend: cls must be a subclass of anyops.Backend",
    ),
]


@pytest.mark.parametrize(
    ("mistake", "error", "message"), MESSAGES, ids=[row[2][:50] for row in MESSAGES]
)
def test_message(mistake, error, message):
    with pytest.raises(error, match="^" + re.escape(message)) as caught:
        mistake()
    assert type(caught.value) is error


@pytest.mark.parametrize("name", FLOATING)
def test_too_few_axes(library, name):
    (_, *rest), options = call(name)
    with pytest.raises(
        ValueError, match=rf"^{name}: \w+ must have at least \d ax.s, got shape \(\)$"
    ):
        anyops.operators[name](library(1.0), *rest, **options)


FAILURES = {
    "cholesky": "cholesky: x[1, 0, 2] is not positive definite, or has NaN or infinity",
    "cholesky_jitter": "cholesky_jitter: x[1, 0, 2] is not positive definite with any jitter",
    "cholesky_inverse": "cholesky_inverse: factor[1, 0, 2] is singular (it has a zero on its diag",
    "cholesky_solve": "cholesky_solve: factor[1, 0, 2] is singular (it has a zero on its diagonal)",
    "solve_triangular": "solve_triangular: a[1, 0, 2] is singular (it has a zero on its diagonal)",
    "lu_solve": "lu_solve: lu[1, 0, 2] is singular (a pivot is zero to within rtol)",
    "solve": "solve: a[1, 0, 2] is singular (a pivot is zero to within rtol)",
    "inv": "inv: a[1, 0, 2] is singular (a pivot is zero to within rtol)",
}


@pytest.mark.parametrize("name", FAILURES)
@pytest.mark.parametrize(("count", "n"), [(3, 2), (40, 9), (3, 200)])
def test_failure_is_per_matrix(name, count, n):
    op, (arrays, options) = anyops.operators[name], call(name, (2, 1, count), n)
    sound = op(*arrays, **options)
    arrays[0][1, 0, 2:] = 0
    with pytest.raises(np.linalg.LinAlgError, match="^" + re.escape(FAILURES[name])) as caught:
        op(*arrays, **options)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), copy.index) == (type(caught.value), str(caught.value), (1, 0, 2))
    result = op(*arrays, **options, on_error="nan")
    if name == "cholesky_jitter":
        sound, result = sound.factor, result.factor
    sound[1, 0, 2:] = np.nan
    np.testing.assert_array_equal(result, sound)


def test_index_is_in_the_arguments_own_batch(library):
    a = library([[EYE], [0 * EYE]])
    with pytest.raises(anyops.SingularMatrixError) as caught:
        to_numpy(solve(a, library(ones((3, 2, 4, 2, 1)))))
    assert caught.value.index == (1, 0)


@pytest.mark.parametrize("value", [np.nan, np.inf, complex(1, np.nan)])
@pytest.mark.parametrize("place", [(0, 0), (1, 0), (1, 1)])
@pytest.mark.parametrize("count", [1, 2000])
def test_non_finite_entries_fail_only_where_read(library, value, place, count):
    x = np.tile(np.eye(2, dtype=type(value)), (count, 1, 1))
    x[:, 0, 1] = value
    assert_close(cholesky(library(x)), [EYE] * count)
    x[-1][place] = value
    with pytest.raises(anyops.NotPositiveDefiniteError):
        to_numpy(cholesky(library(x)))


def test_nan_flows_through_without_raising(library):
    factor = cholesky(library([EYE, -EYE]), on_error="nan")
    assert_close(anyops.cholesky_solve(factor, [1, 2]), [[1, 2], [np.nan, np.nan]])
    assert_close(anyops.cholesky_logdet(factor), [0, np.nan])
    for op in anyops.cholesky_inverse, anyops.inv:
        assert_close(op(factor), [EYE, np.nan * EYE])
    assert_close(anyops.slogdet(factor), ([1, np.nan], [0, np.nan]))


@pytest.mark.parametrize("count", [1, 2000])
def test_rtol_catches_what_rounding_lets_through(library, count):
    x = library(np.tile([[1, 1], [1, 1 + 1e-15]], (count, 1, 1)))
    assert np.isfinite(to_numpy(cholesky(x, rtol=0))).all()
    assert np.isnan(to_numpy(cholesky(x, rtol=1e-12, on_error="nan"))).all()


def test_indices_keep_the_device():
    device = array_api_strict.Device("no_x64")
    indices = triu_indices(3, xp=array_api_strict, device=device)
    assert (indices.device, indices.dtype) == (device, array_api_strict.int32)
