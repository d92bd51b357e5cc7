"""Compiled and mapped programs call the engine, and inherit none of the frameworks' faults."""

import math
import os
import re
import tracemalloc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from calls import FLOATING, SPECTRAL, call, parts
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support import assert_close, run_python

import anyops
from anyops.engine.cpu.xla.callback import Callback

CALLBACK_BATCH_SIZE = 30_000  # Of 3×3 matrices. Shorter calls are direct.
A = np.array([[4.0, 2], [2, 5]])


def compile_text(function, *arrays):
    return jax.jit(function).lower(*arrays).compile().as_text()


def sum_inverse(a):
    return anyops.inv(a).sum()


def list_custom_calls(text):
    return re.findall(r'custom_call_target="(\w+)"', text)


@pytest.mark.parametrize(
    ("batch_size", "target"), [(1, "anyops_[0-9a-f]+"), (CALLBACK_BATCH_SIZE, "anyops_callback")]
)
def test_jitted_operator_is_one_call_of_the_engine(batch_size, target):
    (a,), _ = call("inv", (batch_size,))
    for function, count in (anyops.inv, 1), (jax.vmap(anyops.inv), 1), (jax.grad(sum_inverse), 2):
        targets = list_custom_calls(compile_text(function, a))
        assert re.fullmatch(target, targets[0])
        # XLA's own code multiplies small matrices.
        assert len(targets) == (count if batch_size > 1 else 1)


def test_direct_call_sums_the_gradient_of_a_broadcast_operand():
    (a, b), _ = call("solve", (3, 5))
    arrays = a[:, :1], b[0]
    result, pullback = anyops.vjp(anyops.solve, *arrays)
    assert_close(jax.vjp(anyops.solve, *arrays)[1](result), pullback(result))


@pytest.mark.parametrize("batch_size", [1, CALLBACK_BATCH_SIZE])
def test_operand_narrowed_after_x64_is_turned_off(batch_size):
    (a,), _ = call("inv", (batch_size,))
    wide = jnp.asarray(a)
    with jax.enable_x64(False):
        assert_close(anyops.inv(wide), np.linalg.inv(a), 1e-4)


def test_an_error_in_the_callback_reaches_the_caller(monkeypatch):
    def raise_memory_error(*args):
        raise MemoryError("injected fault")

    monkeypatch.setattr(Callback, "__call__", raise_memory_error)
    with pytest.raises(jax.errors.JaxRuntimeError, match="MemoryError: injected fault"):
        jax.jit(anyops.inv)(call("inv", (CALLBACK_BATCH_SIZE,))[0][0]).block_until_ready()


def test_exported_jax_program_has_no_callback():
    (a,), _ = call("inv", (1300,))
    exported = jax.export.export(jax.jit(jax.grad(sum_inverse)))(a)
    assert "custom_call @anyops" not in exported.mlir_module()
    assert_close(exported.call(a), jax.jit(jax.grad(sum_inverse))(a), 1e-10)


@pytest.mark.parametrize("batch_size", [701, CALLBACK_BATCH_SIZE])
def test_engine_call_reports_failures(batch_size):
    (a,), _ = call("inv", (batch_size,))
    a[700] = 0
    assert_close(jax.jit(anyops.inv)(a), anyops.inv(a, on_error="nan"))
    for grad, convert in (jax.grad, jnp.asarray), (torch.func.grad, torch.tensor):
        with pytest.raises(anyops.SingularMatrixError) as error:
            grad(sum_inverse)(convert(a))
        assert error.value.index == (700,)


@pytest.mark.parametrize("batch_size", [1, CALLBACK_BATCH_SIZE])
def test_engine_call_keeps_subnormal_numbers(batch_size):
    a = np.tile(np.diag([3e-310, 1, 1]), (batch_size, 1, 1))
    assert_close(jax.jit(anyops.slogdet)(a).logabsdet, np.full(batch_size, math.log(3e-310)))


def test_independent_factorizations_on_two_threads():
    code = """
        import jax, numpy as np, anyops
        def evaluate(a, b):
            return jax.jvp(lambda *x: sum(map(anyops.cholesky, x)), (a, b), (a, b))
        a = np.tile(np.eye(40, dtype="float32"), (200, 1, 1))
        compiled = jax.jit(evaluate)
        assert "lapack" not in compiled.lower(a, a).as_text()
        exported = jax.export.export(compiled)(a, a)
        for function in [compiled, exported.call] * 5:
            np.testing.assert_allclose(function(a, 4 * a), (3 * a, 1.5 * a), 1e-6)
    """
    run_python(code, env=os.environ | {"PJRT_NPROC": "2"})


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=str)
@pytest.mark.parametrize("batch_size", [2, 1300])
def test_sharded_batch_is_not_gathered(axis_type, batch_size):
    (a,), _ = call("inv", (batch_size,))
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(axis_type,))
    sharded = jax.device_put(a, NamedSharding(mesh, PartitionSpec("batch")))
    gradient = jax.grad(lambda a: anyops.slogdet(a).logabsdet.sum())
    inverse = np.linalg.inv(a)
    cases = (anyops.inv, inverse), (jax.vmap(anyops.inv), inverse), (gradient, inverse.mT)
    with jax.set_mesh(mesh):
        for function, expected in cases:
            compiled = jax.jit(function).lower(sharded).compile()
            assert "all-gather" not in compiled.as_text()
            assert batch_size == 2 or "lapack" not in compiled.as_text()
            result = compiled(sharded)
            assert result.sharding.is_equivalent_to(sharded.sharding, 3)
            assert_close(result, expected)
    assert anyops.inv(sharded).sharding.is_equivalent_to(sharded.sharding, 3)


def test_exported_sharded_batch_is_factored_one_matrix_at_a_time():
    (a,), _ = call("inv", (6, 5))
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(AxisType.Auto,))
    sharded = jax.device_put(a, NamedSharding(mesh, PartitionSpec("batch")))
    exported = jax.export.export(jax.jit(anyops.inv))(sharded)
    compiled = jax.jit(exported.call).lower(sharded).compile()
    text = compiled.as_text()
    assert "all-gather" not in text
    assert set(re.findall(r"f64\[([\d,]+)\].* custom-call.*lapack", text)) == {"1,3,3"}
    assert_close(compiled(sharded), np.linalg.inv(a))


def test_automatically_sharded_rows_of_a_product_are_not_gathered():
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(AxisType.Auto,))
    x = jax.device_put(np.ones((40_000, 8)), NamedSharding(mesh, PartitionSpec("rows")))
    assert "all-gather" not in compile_text(anyops.fusion_squared_mat_sub, x, np.ones((8, 2)))


def test_explicitly_sharded_rows():
    sharding = NamedSharding(jax.make_mesh((2,), ("rows",)), PartitionSpec("rows", None))
    result = anyops.inv(jax.device_put(A, sharding))
    assert result.sharding.is_equivalent_to(sharding, 2)
    assert_close(result, np.linalg.inv(A))


def test_gradients_under_jax_options():
    with jax.debug_nans(True):
        gradient = jax.grad(lambda a: anyops.slogdet(a).logabsdet)(A)
    assert_close(gradient, np.linalg.inv(A))
    previous = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    try:
        gradient = jax.grad(lambda a: anyops.cholesky_logdet(anyops.cholesky_jitter(a)[0]))(A)
    finally:
        jax.config.update("jax_remat3", previous)
    assert_close(gradient, np.linalg.inv(A))


def test_large_slogdet_with_two_torch_threads():
    code = """
        import math, torch, anyops
        torch.set_num_threads(2)
        a = (torch.eye(180, dtype=torch.float64) + 1).repeat(3, 1, 1)
        compiled = torch.compile(lambda a: anyops.slogdet(a), backend="aot_eager", fullgraph=True)
        class Subclass(torch.Tensor):  # It takes PyTorch's kernels, as an exported program does.
            pass
        replayed = lambda a: anyops.slogdet(a.as_subclass(Subclass))
        for function in torch.vmap(anyops.slogdet), compiled, replayed:
            assert (function(a).logabsdet - math.log(181)).abs().max() < 1e-10
    """
    run_python(code)


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("shape", [(2, 150, 150), (2, 40, 150), (2, 150, 70), (64, 65)], ids=str)
def test_replayed_lu_factor_in_panels(shape):
    x = np.random.default_rng(0).standard_normal(shape)
    actual = anyops.lu_factor(torch.tensor(x).as_subclass(Subclass))
    assert_close(actual, anyops.lu_factor(x), 1e-9)


def test_mapped_slogdet_of_a_subnormal_pivot():
    a = torch.tensor([[[3e-40, 1, 0], [0, 2, 1], [0, 1, 3]]] * 2)
    assert_close(torch.vmap(anyops.slogdet)(a), ([1, 1], [-89.395] * 2), 1e-5)


@pytest.mark.parametrize("tensor_type", [torch.Tensor, type("Subclass", (torch.Tensor,), {})])
@pytest.mark.parametrize("name", [*FLOATING, *SPECTRAL])
def test_mapping_an_empty_batch(name, tensor_type):
    arrays, options = call(name, (0,))
    operator = partial(anyops.operators[name], **options)
    actual = torch.vmap(operator)(*(torch.tensor(x).as_subclass(tensor_type) for x in arrays))
    assert [x.shape for x in parts(actual)] == [x.shape for x in parts(operator(*arrays))]


def measure_allocated_bytes(function):
    """Return NumPy's peak plus all that PyTorch allocates."""
    function()
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        tracemalloc.start()
        try:
            function()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    return peak + sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


def test_a_shared_operand_is_not_copied():
    a, b = map(torch.tensor, call("solve", (), 100, r=5000)[0])
    vectors, columns = b.T.contiguous(), b.T.contiguous()[..., None]
    solve = torch.vmap(anyops.solve, (None, 0))
    assert_close(solve(a, vectors), np.linalg.solve(a, b).T, 1e-10)
    assert measure_allocated_bytes(lambda: solve(a, vectors)) < 10 * b.nbytes

    def compute_gradients():
        return torch.func.vjp(anyops.matmul, a, columns)[1](columns)

    assert_close(compute_gradients()[0], b @ b.T, 1e-9)
    assert measure_allocated_bytes(compute_gradients) < 10 * b.nbytes


def test_many_operators_in_one_inductor_graph():
    (a, b), _ = call("solve", (1300,))
    arrays = (a, b, call("cholesky", (1300,))[0][0])

    def evaluate(a, b, definite):
        factor, (lu, pivots) = anyops.cholesky(definite), anyops.lu_factor(a)
        solutions = anyops.solve(a, b), anyops.lu_solve(lu, pivots, b)
        inverses = anyops.inv(a), anyops.cholesky_inverse(factor)
        return *solutions, *inverses, anyops.cholesky_solve(factor, b), anyops.slogdet(a)[1]

    def differentiate(function):
        inputs = [torch.tensor(x, requires_grad=True) for x in arrays]
        outputs = function(*inputs)
        return *outputs, *torch.autograd.grad(outputs, inputs, [x.detach() for x in outputs])

    torch.compiler.reset()
    compiled = torch.compile(evaluate, backend="inductor", fullgraph=True)
    assert_close(differentiate(compiled), differentiate(evaluate), 1e-10)
