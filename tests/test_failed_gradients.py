"""A failed item has a zero gradient, and adds nothing to that of an operand that it shares."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import assert_close

import anyops

MATRIX, RHS = np.array([[4.0, 2], [2, 5]]), np.array([[1.0], [2]])
NAN = {"on_error": "nan"}
FUNCTIONS = {
    "solve": partial(anyops.solve, **NAN),
    "solve_triangular": partial(anyops.solve_triangular, upper=False, **NAN),
    "lu_solve": lambda a, b: anyops.lu_solve(*anyops.lu_factor(a), b, **NAN),
    "cholesky_solve": lambda a, b: anyops.cholesky_solve(anyops.cholesky(a, **NAN), b),
    "failed_rhs": lambda a, b: anyops.solve(b * b.mT + b.mT**2 / b, anyops.inv(a, **NAN)),
    "cholesky_inverse": lambda a, b: anyops.cholesky_inverse(a, **NAN),
    "cholesky_logdet": lambda a, b: anyops.cholesky_logdet(a),
    "slogdet": lambda a, b: anyops.slogdet(a).logabsdet,
}


def differentiate_with_backward(loss, *arrays):
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    return torch.autograd.grad(loss(*tensors), tensors, materialize_grads=True)


def differentiate_with_torch_func(loss, *arrays):
    return torch.func.grad(loss, (0, 1))(*map(torch.tensor, arrays))


def differentiate_with_jax(loss, *arrays):
    return jax.grad(loss, (0, 1))(*map(jnp.asarray, arrays))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    ("differentiate", "repeat_count"),
    [
        (differentiate_with_backward, 1),
        (differentiate_with_backward, 700),
        (differentiate_with_torch_func, 1),
        (differentiate_with_jax, 1),
    ],
)
def test_frameworks_leave_out_failed_items(differentiate, repeat_count, name):
    function = FUNCTIONS[name]
    stack = np.tile([MATRIX, 0 * MATRIX, np.nan * MATRIX], (repeat_count, 1, 1))
    gradients = differentiate(lambda a, b: function(a, b)[0].sum(), stack, RHS)
    to_matrix, to_rhs = differentiate_with_backward(lambda a, b: function(a, b).sum(), MATRIX, RHS)
    expected = np.zeros_like(stack)
    expected[0] = to_matrix
    assert_close(tuple(gradients), (expected, to_rhs), 1e-9)


@pytest.mark.parametrize("count", [2, 2000])
def test_vjp_leaves_out_failed_items(library, count):
    stack = np.tile([np.eye(2), 0 * np.eye(2)], (count // 2, 1, 1))
    is_regular = stack[:, :1, :1]
    _, pullback = anyops.vjp(anyops.solve, library(stack), [1.0, 1], **NAN)
    expected = -is_regular * np.ones((2, 2)), np.full(2, count / 2)
    assert_close(pullback(is_regular[:, 0] * np.ones(2)), expected)
    _, pullback = anyops.vjp(anyops.slogdet, library(stack))
    assert_close(pullback((None, is_regular[:, 0, 0]))[0], stack)


def test_the_last_pivot_may_be_zero(library):
    matrix, expected = np.array([[4.0, 2], [2, 1]]), np.array([[0.25, -0.5], [-0.5, 1]])
    for reps in (1, 1), (2000, 1, 1):
        _, pullback = anyops.vjp(anyops.lu_factor, library(np.tile(matrix, reps)))
        gradient = pullback((np.tile(np.diag([0.0, 1]), reps), None))[0]
        assert_close(gradient, np.tile(expected, reps))


@pytest.mark.parametrize("differentiate", [differentiate_with_torch_func, differentiate_with_jax])
def test_the_last_pivot_may_be_zero_under_a_transform(differentiate):
    matrix = np.array([[4.0, 2], [2, 1]])
    gradient = differentiate(lambda a, b: anyops.lu_factor(a).lu[1, 1], matrix, RHS)[0]
    assert_close(gradient, np.array([[0.25, -0.5], [-0.5, 1]]))
