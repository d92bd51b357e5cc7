"""Bad input to vectorized functions, and items that fail."""

import math
import re

import numpy as np
import pytest
import torch
from array_api_compat import array_namespace
from support import assert_close, to_numpy

import anyops

X = np.arange(12.0).reshape(4, 3)


def assign_to_numpy_array(x):
    np.zeros(3)[0] = x[0]


def add_to_numpy_array(x):
    total = np.zeros(3)
    total += x


def modify_argument(x):
    x[0] = 1


def modify_transpose(x):
    a = np.outer(x, x)
    a.T[0] = 0
    return a[0]


def modify_outer_array(x):
    y = x + 1

    def step(carry, value):
        y[0] = value
        return carry, None

    anyops.scan(step, 0, x)


def leak_from_loop(x):
    leaked = []
    anyops.scan(lambda carry, value: (carry, leaked.append(value)), 0, x)
    return x + leaked[0]


def unroll_long_loop(x):
    for _ in range(10**9):
        x = x + 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x[0] > 0 else -x, "Use where"),
        (lambda x: max(x[0], 0), "maximum"),
        (lambda x: math.exp(x[0]), "math module"),
        (lambda x: np.array([x[0], x[1]]), "stack"),
        (lambda x: X[x.argmax()], "take"),
        (lambda x: x[x > 0], r"where\(mask"),
        (lambda x: x[: x.argmax()], "slice bound"),
        (lambda x: np.unique(x), "unique is not supported.*sort"),
        (lambda x: np.fft.fft(x), "fft is not supported"),
        (lambda x: np.linalg.eig(np.outer(x, x)), "linalg.eig is not supported"),
        (lambda x: array_namespace(x).nonzero(x), "nonzero is not supported"),
        (lambda x: np.max(x, initial=0), "unexpected keyword argument 'initial'"),
        (lambda x: x.tobytes(), "tobytes is not supported"),
        (lambda x: x & 1, "bitwise_and is not defined for float64"),
        (lambda x: x + "a", "must hold bools"),
        (lambda x: anyops.scan(lambda c, v: (c * x, None), 0.0, x), r"carry must keep.*\(3,\)"),
        (lambda x: anyops.scan(lambda c, v: c + v, 0.0, x), r"return \(carry, y\)"),
        (lambda x: anyops.while_loop(lambda c: c > 0, abs, x, max_iterations=2), "any or all"),
        (assign_to_numpy_array, "zeros_like"),
        (add_to_numpy_array, "zeros_like"),
        (modify_argument, "copy"),
        (modify_transpose, "transposed or reshaped view"),
        (modify_outer_array, "carry"),
        (leak_from_loop, "escaped"),
        (unroll_long_loop, "more than 5000 operations.*scan"),
    ],
)
def test_unsupported_code(function, message):
    with pytest.raises(TypeError, match=rf"{re.escape(__file__)}:\d+: .*{message}"):
        anyops.vectorize("(n)->(n)")(function)(X)


def test_escaped_tracer():
    leaked = []
    identity = anyops.vectorize("(n)->(n)")(lambda x: leaked.append(x) or x)
    identity(X)
    add_leaked = anyops.vectorize("(n)->(n)")(lambda x: x + leaked[0])
    for use in (np.exp, identity, float, lambda x: x[0], lambda x: add_leaked(X)):
        with pytest.raises(TypeError, match="escaped"):
            use(leaked[0])


@pytest.mark.parametrize(
    ("signature", "arrays", "message"),
    [
        ("(n),(n)->(n)", (X, X.T), r"y must end in the axes \(n\) with n = 3"),
        ("(2),(n)->(n)", (X, X), r"x must end in the axes \(2\)"),
        ("(a,b,c),(n)->(n)", (X, X), r"x must end in the axes \(a,b,c\)"),
        ("(n),(n)->(n)", (X, X[:2]), "batch shapes must broadcast"),
        ("(n),(m)->(m)", (X, X[:, :2]), r"errors.py:\d+.*result 1 must end in the axes \(m\)"),
        ("(n),(n)->()", (X, X), r"result 1 must have the axes \(\)"),
        ("(n),(n)->(n),(n)", (X, X), "2 results, but the function returned 1"),
        ("n->n", (), "signature must list each core shape"),
    ],
)
def test_shapes_that_contradict_the_signature(signature, arrays, message):
    with pytest.raises(ValueError, match=message):
        anyops.vectorize(signature)(lambda x, y: x)(*arrays)


def test_bad_arguments():
    with pytest.raises(TypeError, match="signature must be a string"):
        anyops.vectorize(abs)
    with pytest.raises(ValueError, match="reduction"):
        anyops.vectorize("()->()", reduction="mean")
    with pytest.raises(TypeError, match="1 positional arguments, got 2"):
        anyops.vectorize("()->()")(abs)(X, X)
    with pytest.raises(ValueError, match="one number of steps"):
        anyops.scan(lambda carry, x: (carry, x), 0, X, length=3)
    with pytest.raises(ValueError, match="max_iterations must be at least 0"):
        anyops.while_loop(bool, abs, 0, max_iterations=-1)


@anyops.vectorize("(n),(n,n)->(n)")
def whiten(x, a, on_error="raise"):
    factor = anyops.cholesky(a, on_error=on_error)
    whitened = anyops.solve_triangular(factor, x, upper=False, on_error=on_error)
    return np.where(x[0] > 9, whitened, x) if on_error == "raise" else whitened * x


def test_failure_names_item_and_line(library):
    a = np.tile(np.eye(2), (7, 1, 1))
    a[5] *= -1
    line = whiten.__wrapped__.__code__.co_firstlineno + 2
    with pytest.raises(anyops.NotPositiveDefiniteError, match=f"py:{line}: .*cholesky") as caught:
        to_numpy(whiten(library(np.ones((2, 1, 2))), library(a)))
    assert caught.value.index[1] == 5


def test_failed_item_affects_itself_alone():
    a = torch.eye(2, dtype=torch.float64).repeat(9, 1, 1)
    a[5] *= -1
    x = torch.ones(2, dtype=torch.float64, requires_grad=True)
    result = whiten(x, a.requires_grad_(), on_error="nan")
    assert result.isnan().any(1).tolist() == [index == 5 for index in range(9)]
    result.nansum().backward()
    assert_close(x.grad, np.full(2, 16.0))
    assert_close(a.grad[4:6], np.stack([np.full((2, 2), -0.5), np.zeros((2, 2))]))


def test_finished_item_cannot_fail(library):
    @anyops.vectorize("(),()->()")
    def shrink(x, limit):
        def subtract(x):
            return anyops.cholesky(x[None, None])[0, 0] ** 2 - 1

        return anyops.while_loop(lambda x: x > limit, subtract, x, max_iterations=9)

    x = np.array([-1.5, 0.5, 4.5, 2.5])
    result, pullback = anyops.vjp(shrink, library(x), 0.0, wrt=0)
    assert_close((result, pullback(np.ones(4))[0]), ([-1.5, -0.5, -0.5, -0.5], np.ones(4)))
    with pytest.raises(anyops.NotPositiveDefiniteError) as caught:
        to_numpy(shrink(library(x), library([0, 0, -1.0, 0])))
    assert caught.value.index == (2,)


@pytest.mark.parametrize("index", [3, -4, 2**40])
def test_index_out_of_range(library, index):
    def assign(x, i):
        y = x.copy()
        y[i] = 0
        return y[0]

    for function in (lambda x, i: x[i], assign):
        with pytest.raises(IndexError, match=r"errors.py:\d+: in item \[2\]"):
            to_numpy(
                anyops.vectorize("(n),()->()")(function)(library(X), library([0, -3, index, 2]))
            )
