"""Derivatives at repeated values, where those of the frameworks' own kernels are NaN."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from calls import dense
from spectral_matrices import adjoint
from support import assert_close, to_numpy

import anyops

STEP = 1e-6


def compute_rank_one_part(x):
    u, values, vh = anyops.svd(x)
    return u[..., :1] * values[..., None, :1] * vh[..., :1, :]


def compute_projector(x):
    vectors = anyops.eigh(x).eigenvectors[..., :2]
    return vectors @ vectors.conj().mT


def compute_complement_projector(x):
    vectors = anyops.svd(x).U[..., 3:]
    return vectors @ vectors.conj().mT


def differentiate(mode, function, x):
    """Return the gradient of the sum of `function(x)`."""
    if mode == "vectorize":
        vectorized = anyops.vectorize("(m,n)->()")(lambda x: function(x).sum())
        result, pullback = anyops.vjp(vectorized, x)
        return pullback(np.ones_like(result))[0]
    if mode == "jax":
        return jax.jit(jax.grad(lambda x: function(x).sum()))(jnp.asarray(x))
    if mode == "torch.func":
        return torch.vmap(torch.func.grad(lambda x: function(x).sum()))(torch.tensor(x))
    tensor = torch.tensor(x, requires_grad=True)
    return torch.autograd.grad(function(tensor).sum(), tensor)[0]


@pytest.mark.parametrize(
    ("mode", "count"),
    [("torch", 1), ("torch", 2003), ("torch.func", 2), ("jax", 2), ("vectorize", 2003)],
)
@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: anyops.polar(x).U, np.eye(2), np.zeros((2, 2))),
        (partial(anyops.hermitian_power, exponent=0.5), 4 * np.eye(2), np.full((2, 2), 0.25)),
        (compute_rank_one_part, np.diag([3.0, 0, 0]), [[1, 1, 1], [1, 0, 0], [1, 0, 0]]),
    ],
    ids=["polar", "hermitian_power", "svd"],
)
def test_known_gradients(mode, count, function, x, expected):
    gradient = differentiate(mode, function, np.tile(x, (count, 1, 1)))
    assert_close(gradient, np.tile(expected, (count, 1, 1)))


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [("polar", {}, 0), ("hermitian_power", {"exponent": 0.5}, 0.25), ("hermitian_log", {}, 0.25)],
)
def test_known_pullbacks_on_every_library(library, name, options, expected):
    result, pullback = anyops.vjp(anyops.operators[name], library(4 * np.eye(2)), **options)
    ones = library(np.ones((2, 2)))
    (gradient,) = pullback((ones, None) if isinstance(result, tuple) else ones)
    assert_close(gradient, np.full((2, 2), expected))


FUNCTIONS = {
    "eigh": (compute_projector, None, [1, 1, 3, 3]),
    "eigvalsh": (lambda x: (anyops.eigvalsh(x) ** 3).sum(-1), None, [1, 1, 1, -2]),
    "root": (partial(anyops.hermitian_power, exponent=-0.5), None, [2, 2, 2 + 1e-11, 9]),
    "cube": (partial(anyops.hermitian_power, exponent=3), None, [-1, -1, 0, 0, 2]),
    "log": (anyops.hermitian_log, None, [1, 1, 1 + 1e-7, 1.4, 5]),
    "matrix_exp": (anyops.matrix_exp, None, [3, 3, 3]),
    "svd": (compute_rank_one_part, (4, 5), [3, 1, 1, 0]),
    "complement": (compute_complement_projector, (5, 3), [2, 2, 2]),
    "svdvals": (lambda x: (anyops.svdvals(x) ** 2).sum(-1), (3, 4), [2, 2, 0]),
    "pinv": (anyops.pinv, (5, 3), [2, 2, 1]),
    "truncated": (partial(anyops.pinv, rtol=0.3), (4, 5), [2, 2, 0.1, 0.1]),
    "isometry": (lambda x: anyops.polar(x).U, (3, 4), [1, 1, 1]),
    "stretch": (lambda x: anyops.polar(x).P, (4, 3), [2, 1, 1]),
}
"""Each function, its operand's shape (`None` for a Hermitian one), and that operand's spectrum."""


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives_at_repeated_values_match_finite_differences(name, dtype):
    (function, shape, spectrum), rng = FUNCTIONS[name], np.random.default_rng(0)
    m, n = shape or (len(spectrum),) * 2
    left, right = (np.linalg.qr(dense(rng, (8, size, len(spectrum)), dtype)).Q for size in (m, n))
    x, direction = left * spectrum @ adjoint(right if shape else left), dense(rng, (8, m, n), dtype)
    direction = direction if shape else direction + adjoint(direction)
    expected = (function(x + STEP * direction) - function(x - STEP * direction)) / (2 * STEP)
    derivative = torch.func.jvp(function, (torch.tensor(x),), (torch.tensor(direction),))[1]
    assert_close(derivative, expected, 1e-6)
    tensor, cotangent = torch.tensor(x, requires_grad=True), dense(rng, expected.shape, dtype)
    cotangent = cotangent if np.iscomplexobj(expected) else cotangent.real
    (gradient,) = torch.autograd.grad(function(tensor), tensor, torch.tensor(cotangent))
    assert_close(
        np.vdot(to_numpy(gradient), direction).real, np.vdot(cotangent, expected).real, 1e-6
    )


def test_forward_over_forward_matches_reverse_over_reverse():
    x = torch.tensor([[2.0, 1], [0.5, 3]], dtype=torch.float64)

    def compute_isometry(x):
        u, _, vh = torch.linalg.svd(x)
        return u @ vh

    expected = torch.func.jacrev(torch.func.jacrev(compute_isometry))(x)
    for transform in torch.func.jacfwd, torch.func.jacrev:
        assert_close(transform(transform(lambda x: anyops.polar(x).U))(x), expected)


@pytest.mark.parametrize("mode", ["torch", "torch.func", "jax", "vectorize"])
def test_a_failed_matrix_has_a_zero_gradient(mode):
    x = np.array([4 * np.eye(2), -np.eye(2), np.full((2, 2), np.nan)])
    gradient = differentiate(mode, partial(anyops.hermitian_log, on_error="nan"), x)
    assert_close(gradient, np.multiply.outer([0.25, 0, 0], np.ones((2, 2))))


@pytest.mark.parametrize("mode", ["torch.func", "jax", "vectorize"])
def test_the_gradient_of_matrix_exp_under_transforms(mode):
    x = dense(np.random.default_rng(0), (3, 2, 2)) * np.array([1e-3, 1, 20])[:, None, None]
    tensor = torch.tensor(x, requires_grad=True)
    (expected,) = torch.autograd.grad(torch.linalg.matrix_exp(tensor).sum(), tensor)
    assert_close(differentiate(mode, anyops.matrix_exp, x), expected, 1e-9)


def test_a_compiled_gradient_at_repeated_values():
    x = torch.tensor(np.array([4 * np.eye(2), -np.eye(2)]), requires_grad=True)
    torch.compiler.reset()
    compile_graph = partial(torch.compile, backend="aot_eager", fullgraph=True)
    compile_graph(lambda x: anyops.hermitian_power(x, exponent=0.5))(x).sum().backward()
    assert_close(x.grad, np.multiply.outer([0.25, 0], np.ones((2, 2))))
