"""Tensors keep their storage, dtype and derivatives in eager mode and in recorded graphs."""

import numpy as np
import pytest
import torch
from calls import FLOATING, LOGICAL, call, parts
from support import assert_close
from test_frameworks import Problem, tensors

import anyops

CASES = [
    *((name, {}, "float64") for name in FLOATING),
    ("cholesky", {"upper": True}, "float64"),
    ("cholesky", {}, "complex128"),
]
graph_cases = pytest.mark.parametrize(("name", "options", "dtype"), CASES)
batches = pytest.mark.parametrize("batch", [(), (2000,)])
# `linearize` warns about the attributes that it creates itself.
ignore_linearize_warning = pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr Node")


def export_decomposed(function, inputs):
    class Module(torch.nn.Module):
        def forward(self, operands):
            return function(*operands)

    module = torch.export.export(Module(), (inputs,)).run_decompositions().module()
    return lambda *operands: module(operands)


@graph_cases
@ignore_linearize_warning
def test_linearize_matches_vjp(name, options, dtype):
    problem = Problem(name, options, dtype)
    values, compute_jvp = torch.func.linearize(problem, *tensors(problem.inputs))
    assert_close(values, problem.values)
    for _ in range(2):  # The graph must not corrupt its folded constants.
        problem.check_forward(compute_jvp(*tensors(problem.tangents)))


@graph_cases
def test_derivatives_of_decomposed_export_match_vjp(name, options, dtype):
    problem = Problem(name, options, dtype)
    exported = export_decomposed(problem, tensors(problem.inputs))
    values, pullback = torch.func.vjp(exported, *tensors(problem.inputs))
    assert_close(values, problem.values)
    assert_close(pullback(tensors(problem.cotangents)), problem.gradients, 1e-10)
    inputs, tangents = tensors(problem.inputs), tensors(problem.tangents)
    problem.check_forward(torch.func.jvp(exported, inputs, tangents)[1])


@batches
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("unread_value", [7.0, np.nan])
@ignore_linearize_warning
def test_cholesky_derivatives_ignore_the_unread_triangle(batch, requires_grad, unread_value):
    def tile(matrix, **options):
        return torch.tensor(np.tile(matrix, (*batch, 1, 1)), **options)

    def compute_logdet(x):
        return anyops.cholesky_logdet(anyops.cholesky(x))

    x = tile([[4, unread_value], [2, 5]], requires_grad=requires_grad)
    tangent, gradient = tile([[0, 1.0], [0, 0]]), tile([[5, -2], [-2, 4.0]]) / 16
    expected = tile([[0, 0], [0.25, -0.125]])
    assert_close(torch.func.jvp(anyops.cholesky, (x,), (tangent,))[1], expected)
    assert_close(torch.func.linearize(anyops.cholesky, x)[1](tangent), expected)
    exported = export_decomposed(compute_logdet, (x,))
    assert_close(torch.func.grad(lambda x: exported(x).sum())(x), gradient)


def test_gradient_of_an_exported_det_at_a_singular_matrix():
    x = torch.tensor([[1.0, 3], [2, 6]], dtype=torch.float64)
    assert_close(torch.func.grad(export_decomposed(anyops.det, (x,)))(x), [[6, -2], [-3, 1]])


def test_cholesky_hessian_is_the_same_in_every_mode():
    x = torch.tensor([[4, np.nan], [2, 5]], dtype=torch.float64)
    modes = torch.func.jacfwd, torch.func.jacrev
    first, *others = [outer(inner(anyops.cholesky))(x) for outer in modes for inner in modes]
    assert first.abs().max() > 0.01
    assert_close(tuple(others), (first,) * 3)


@batches
@pytest.mark.parametrize("name", FLOATING + LOGICAL)
def test_operands_and_cotangents_stay_resizable(name, batch):
    op, (arrays, options) = anyops.operators[name], call(name, batch)
    operands, cotangents = tensors(arrays), []
    op(*operands, **options)
    if name in FLOATING:
        inputs = [x.requires_grad_() for x in operands if x.is_floating_point()]
        outputs = [x for x in parts(op(*operands, **options)) if x.requires_grad]
        cotangents = [torch.ones_like(x) for x in outputs]
        gradients = torch.autograd.grad(outputs, inputs, cotangents)
        # A gradient that aliased a tensor through NumPy would dangle after resize_.
        addresses = {x.data_ptr() for x in (*operands, *cotangents)}
        assert addresses.isdisjoint(x.data_ptr() for x in gradients)
    for x in (*operands, *cotangents):
        size = x.numel() + 100
        assert x.requires_grad_(False).resize_(size).shape == (size,)


@batches
@pytest.mark.parametrize("name", FLOATING)
def test_conjugate_and_negative_views(name, batch):
    op, (arrays, options) = anyops.operators[name], call(name, batch, dtype="complex128")

    def compute_with_gradients(create_view):
        operands = [x if x.dtype == torch.int32 else create_view(x) for x in tensors(arrays)]
        inputs = [x.requires_grad_() for x in operands if x.is_complex()]
        outputs = [x for x in parts(op(*operands, **options)) if x.requires_grad]
        cotangents = [create_view(x.detach().clone()) for x in outputs]
        return (*outputs, *torch.autograd.grad(outputs, inputs, cotangents))

    expected = compute_with_gradients(lambda x: x)
    assert_close(compute_with_gradients(lambda x: x.conj_physical().conj()), expected)
    assert_close(compute_with_gradients(lambda x: torch._neg_view(-x)), expected)


@batches
@pytest.mark.parametrize("name", FLOATING)
def test_zero_tensor_cotangent(name, batch):
    arrays, options = call(name, batch)
    first, *others = tensors(arrays)
    result = parts(anyops.operators[name](first.requires_grad_(), *others, **options))
    sum(torch.sgn(x).sum() for x in result if x.requires_grad).backward()
    assert_close(first.grad, np.zeros(first.shape))


@pytest.mark.parametrize("shape", [(3, 3), (2000, 3, 3), (70, 70), (2, 0, 0)])
@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_wide_unsigned_tensors(dtype, shape):
    x = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)
    pivots = np.full(shape[:-1], shape[-1], dtype)
    for op, arrays in (
        (anyops.matmul, (x, x)),
        (anyops.lu_unpack, (x, pivots)),
        (anyops.logical_xor, (x, x % 2)),
    ):
        eager = op(*tensors(arrays))
        mapped = torch.vmap(op)(*(operand[None] for operand in tensors(arrays)))
        for first, second, expected in zip(*map(parts, (eager, mapped, op(*arrays))), strict=True):
            np.testing.assert_array_equal(first.numpy(), expected, strict=True)
            np.testing.assert_array_equal(second[0].numpy(), expected, strict=True)
