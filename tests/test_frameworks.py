"""PyTorch's and JAX's own autodiff, batching and compilers."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from calls import FLOATING, call, dense, parts
from support import assert_close, to_numpy

import anyops

VARIANTS = [
    *((name, {}) for name in FLOATING),
    ("cholesky", {"upper": True}),
    ("lu_factor", {"cut": np.s_[..., :2]}),
    ("lu_factor", {"cut": np.s_[..., :2, :]}),
    ("lu_solve", {"adjoint": True}),
    ("solve", {"cut": np.s_[0]}),
    ("cholesky_solve", {"cut": np.s_[:1]}),
    ("solve_triangular", {"adjoint": True, "unit_diagonal": True}),
]
A, L = np.array([[4.0, 2], [2, 5]]), np.array([[2.0, 0], [1, 2]])


class Problem:
    """An operator as a function of its floating arguments, with its value and gradient."""

    def __init__(self, name, variant, dtype):
        (first, *rest), options = call(name, dtype=dtype)
        self.options = options | {key: value for key, value in variant.items() if key != "cut"}
        self.op, self.arrays = anyops.operators[name], [first[variant.get("cut", ...)], *rest]
        self.inputs = [x for x in self.arrays if x.dtype.kind != "i"]
        result, pullback = anyops.vjp(self.op, *self.arrays, **self.options)
        rng = np.random.default_rng(1)
        cotangents = [dense(rng, x.shape, x.dtype.name) for x in parts(result)]
        gradients = pullback(tuple(cotangents) if isinstance(result, tuple) else cotangents[0])
        self.kept = [place for place, x in enumerate(parts(result)) if x.dtype.kind != "i"]
        self.values = tuple(parts(result)[place] for place in self.kept)
        self.cotangents = tuple(cotangents[place] for place in self.kept)
        self.gradients = tuple(x for x in gradients if x is not None)
        self.tangents = tuple(dense(rng, x.shape, dtype) for x in self.inputs)

    def __call__(self, *inputs):
        given = iter(inputs)
        arrays = [x if x.dtype.kind == "i" else next(given) for x in self.arrays]
        result = parts(self.op(*arrays, **self.options))
        return tuple(result[place] for place in self.kept)

    def check_forward(self, derivatives):
        """Forward and reverse derivatives are each other's adjoints."""
        forward = sum(map(np.vdot, self.cotangents, map(to_numpy, derivatives), strict=True))
        assert_close(
            forward.real, sum(map(np.vdot, self.gradients, self.tangents, strict=True)).real, 1e-10
        )


@pytest.fixture(params=VARIANTS, ids=lambda variant: f"{variant[0]}-{'-'.join(variant[1])}")
def variant(request):
    return request.param


@pytest.fixture(params=["float64", "complex128"])
def problem(request, variant):
    return Problem(*variant, request.param)


def tensors(arrays, **options):
    return tuple(torch.tensor(x, **options) for x in arrays)


def test_torch_derivatives(problem):
    inputs, cotangents = tensors(problem.inputs, requires_grad=True), tensors(problem.cotangents)
    pairs = zip(problem(*inputs), cotangents, strict=True)
    loss = sum((value * cotangent.conj()).real.sum() for value, cotangent in pairs)
    assert_close(torch.autograd.grad(loss, inputs), problem.gradients, 1e-10)
    values, pullback = torch.func.vjp(problem, *tensors(problem.inputs))
    assert_close(values, problem.values)
    assert_close(pullback(cotangents), problem.gradients, 1e-10)
    problem.check_forward(
        torch.func.jvp(problem, tensors(problem.inputs), tensors(problem.tangents))[1]
    )


def _hermitian(problem, first, *rest):
    """Finite differences see Cholesky's Hermitian gradient only along Hermitian changes."""
    if problem.op in (anyops.cholesky, anyops.cholesky_jitter):
        first = (first + first.conj().mT) / 2
    # The fast mode of gradcheck miscounts after a result with no gradient, such as P.
    return problem(first, *rest)[-2:]


def test_torch_second_derivatives(problem):
    inputs = tensors(problem.inputs, requires_grad=True)
    function = partial(_hermitian, problem)
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True, check_fwd_over_rev=True)


def test_jax_derivatives(problem):
    def gradient(*inputs):
        pullback = jax.vjp(partial(_hermitian, problem), *inputs)[1]
        return pullback(tuple(x.conj() for x in problem.cotangents[-2:]))

    @jax.jit
    def everything(inputs, tangents):
        values, pullback = jax.vjp(problem, *inputs)
        gradients = pullback(tuple(x.conj() for x in problem.cotangents))
        return (
            values,
            gradients,
            jax.jvp(problem, inputs, tangents)[1],
            jax.jvp(gradient, inputs, tangents),
        )

    inputs, step = tuple(problem.inputs), 1e-6
    values, gradients, derivatives, (_, second) = everything(inputs, problem.tangents)
    assert_close(values, problem.values)
    assert_close(tuple(x.conj() for x in gradients), problem.gradients, 1e-10)
    problem.check_forward(derivatives)
    ahead, behind = (
        everything(tuple(x + h * t for x, t in zip(inputs, problem.tangents, strict=True)), inputs)[
            3
        ][0]
        for h in (step, -step)
    )
    assert_close(
        second, tuple((x - y) / (2 * step) for x, y in zip(ahead, behind, strict=True)), 1e-6
    )


@pytest.mark.parametrize("name", [*FLOATING, "logical_xor"])
def test_batching_and_compiling(name):
    arrays, options = call(name, dtype="float32")
    op = partial(anyops.operators[name], **options)
    expected = op(*arrays)
    assert_close(torch.vmap(op)(*tensors(arrays)), expected, 1e-5)
    torch.compiler.reset()
    compiled = torch.compile(lambda *xs: op(*xs), backend="aot_eager", fullgraph=True)
    assert_close(compiled(*tensors(arrays)), expected, 1e-5)
    on_meta = parts(op(*tensors(arrays, device="meta")))
    assert [(x.shape, x.is_meta) for x in on_meta] == [(x.shape, True) for x in parts(expected)]
    with jax.enable_x64(False):
        device = jax.devices()[1]
        result = jax.vmap(op)(*jax.device_put(arrays, device))
    assert_close(result, expected, 1e-5)
    assert all(x.devices() == {device} for x in parts(result))


@pytest.mark.parametrize("name", FLOATING)
def test_jitted_program_does_not_grow(name):
    def length(n):
        arrays, options = call(name, n=n)
        program = jax.export.export(jax.jit(partial(anyops.operators[name], **options)))(*arrays)
        return sum(not line.startswith("#loc") for line in program.mlir_module().splitlines())

    assert length(64) == length(20)  # Up to 16 columns, `lstsq` has another rank screen.


@pytest.mark.parametrize("name", ["cholesky", "inv", "matmul"])
def test_large_jax_arrays_under_eager_transforms(name):
    (first, *rest), _ = call(name, (900,), 7, r=7)
    op, x = lambda x: anyops.operators[name](x, *rest), jnp.asarray(first)
    result, pullback = anyops.vjp(anyops.operators[name], first, *rest)
    assert_close(jax.vjp(op, x)[1](result)[0], pullback(result)[0], 1e-10)
    assert_close(jax.jvp(op, (x,), (x,))[0], result)
    assert_close(jax.vmap(op)(x[None])[0], result)


@pytest.mark.parametrize("name", [name for name in FLOATING if re.search("solve|inv|slog", name)])
def test_a_jax_gradient_makes_no_lapack_calls(name):
    """Side by side they can deadlock XLA's threads."""
    problem = Problem(name, {}, "float64")
    loss = jax.value_and_grad(lambda inputs: problem(*inputs)[-1].sum())
    assert "custom_call @lapack" not in jax.jit(loss).lower(problem.inputs).as_text()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: anyops.lstsq(x, x[0]).solution.sum(),
        anyops.vectorize("(n,n)->()")(lambda x: anyops.solve(x, x[0]).sum()),
    ],
)
def test_mapped_second_derivatives_make_no_lapack_calls(function):
    lowered = jax.jit(jax.vmap(jax.jacrev(jax.grad(function)))).lower(np.ones((3000, 2, 2)))
    assert "custom_call @lapack" not in lowered.as_text()


def test_gradient_of_the_cholesky_solve_of_a_long_vector():
    for upper, dtype in (False, "float64"), (True, "complex128"):
        (factor, b), _ = call("cholesky_solve", (2,), 17, dtype)
        factor = factor.mT if upper else factor
        x, pullback = anyops.vjp(anyops.cholesky_solve, factor, b, upper=upper)
        tensor = torch.tensor(factor, requires_grad=True)
        read = tensor.triu() if upper else tensor.tril()
        solution = torch.cholesky_solve(torch.tensor(b), read, upper=upper)
        assert_close(pullback(x)[0], torch.autograd.grad(solution, tensor, torch.tensor(x))[0])


def _loss(x):
    return anyops.cholesky_logdet(anyops.cholesky(x, on_error="nan")).sum()


def test_compiled_gradient_with_changing_batch_sizes():
    torch.compiler.reset()
    compiled = torch.compile(_loss, backend="aot_eager", fullgraph=True)
    for count in 2, 3, 5:
        x = torch.tensor(np.array([A] * count), requires_grad=True)
        compiled(x).backward()
        assert_close(x.grad, [np.linalg.inv(A)] * count)


def test_failed_cholesky_passes_back_zero():
    x = np.array([A, -A, np.nan * A, np.inf * A, [[4, np.nan], [2, 5]]])
    expected = [np.linalg.inv(A), 0 * A, 0 * A, 0 * A, np.linalg.inv(A)]
    (tensor,) = tensors([x], requires_grad=True)
    assert_close(torch.autograd.grad(_loss(tensor), tensor)[0], expected)
    assert_close(torch.func.grad(_loss)(tensor), expected)
    assert_close(torch.vmap(torch.func.grad(_loss))(tensor), expected)
    assert_close(jax.grad(_loss)(x), expected)


def test_failures_raise_where_values_show_and_are_nan_elsewhere():
    x, nan = np.array([A, -A]), np.nan * A
    for grad, convert in (jax.grad, jnp.asarray), (torch.func.grad, torch.tensor):
        with pytest.raises(anyops.NotPositiveDefiniteError):
            grad(lambda x: anyops.cholesky(x).sum())(convert(x))
    lu, pivots = np.array([np.eye(2)] * 2), np.array([[1, 2], [0, 1]])
    for hide, convert in (jax.jit, jnp.asarray), (torch.vmap, torch.tensor):
        assert_close(hide(anyops.cholesky)(convert(x)), [L, nan])
        assert_close(hide(anyops.lu_unpack)(convert(lu), convert(pivots)).P, [np.eye(2), nan])
        assert_close(hide(anyops.lu_solve)(convert(lu), convert(pivots), convert(x)), [A, nan])


def test_forward_derivative_of_a_broadcast_cholesky_solve():
    factor, along = np.array([L, L]), np.array([[[0.0, 0], [1, 0]]] * 2)
    expected = [[[0.125, -0.125], [-0.125, 0]]] * 2
    for jvp, convert in (jax.jvp, jnp.asarray), (torch.func.jvp, torch.tensor):
        solve = lambda x: anyops.cholesky_solve(x, np.eye(2))  # noqa: E731
        assert_close(jvp(solve, (convert(factor),), (convert(along),))[1], expected)


def test_a_host_cotangent_joins_the_device_of_each_call():
    for device in "meta", "cpu", "meta":
        x = torch.ones(7, 2, 2, device=device)
        for function in anyops.matmul, anyops.vectorize("(n,n),(n,n)->(n,n)")(lambda x, y: x @ y):
            gradients = anyops.vjp(function, x, x)[1](np.ones((7, 2, 2)))
            assert [gradient.device for gradient in gradients] == [x.device] * 2


@pytest.mark.parametrize("function", [anyops.inv, anyops.vectorize("(n,n)->(n,n)")(anyops.inv)])
def test_vjp_inside_a_compiled_function(function):
    def compute_gradient(x):
        result, pullback = anyops.vjp(function, 2 * x)
        return pullback(result)[0] + anyops.infer(function, x).shape[-1]

    torch.compiler.reset()
    x = torch.tensor(np.array([A] * 3000))
    assert_close(torch.compile(compute_gradient, backend="aot_eager")(x), compute_gradient(x))


def test_autocast_does_not_lower_precision():
    (x, y), _ = call("matmul", dtype="float32")
    with torch.autocast("cpu"):
        assert_close(anyops.matmul(*tensors([x, y])), x @ y, 1e-6)
        to_x, _ = anyops.vjp(anyops.matmul, *tensors([x, y]))[1](y)
    assert_close(to_x, y @ y.mT, 1e-6)


def test_numbers_that_vary_under_compile():
    def function(x, scalar):
        rows, cols = anyops.tril_indices(x.shape[-1], xp=torch)
        return anyops.fusion_squared_mat_sub(anyops.cholesky(x), x, scalar=scalar)[:, rows, cols]

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", dynamic=True, fullgraph=True)
    for count, scalar in (4, 0.5), (5, 2.0):
        (x,) = tensors(call("cholesky", (count,))[0])
        assert_close(compiled(x, scalar), function(x, scalar))


@pytest.mark.parametrize("name", FLOATING)
def test_export_with_a_dynamic_batch(name):
    (arrays, options), larger = call(name, (4,)), call(name, (7,))[0]

    class Module(torch.nn.Module):
        def forward(self, given):
            return tuple(parts(anyops.operators[name](*given, **options)))

    batch = ({0: torch.export.Dim("batch")},) * len(arrays)
    program = torch.export.export(Module(), (tensors(arrays),), dynamic_shapes=(batch,))
    assert_close(program.module()(tensors(larger)), anyops.operators[name](*larger, **options))


def test_vectorized_jacobian(variant):
    problem = Problem(*variant, "float64")
    jacobian = partial(torch.autograd.functional.jacobian, lambda *xs: problem(*xs)[-1])
    inputs = tensors(problem.inputs)
    assert_close(jacobian(inputs, vectorize=True), jacobian(inputs))


@pytest.mark.parametrize("name", ["matmul", "cholesky_logdet", "slogdet", "lu_unpack"])
def test_editing_a_result_that_the_gradient_does_not_need(name):
    first, *rest = call(name, (600,))[0]
    (x,) = tensors([first], requires_grad=True)
    result = parts(anyops.operators[name](x, *rest))[-1]
    (expected,) = torch.autograd.grad(result.sum(), x, retain_graph=True)
    result += 1
    assert_close(torch.autograd.grad(result.sum(), x)[0], expected)


def test_operands_on_two_devices():
    with pytest.raises(ValueError, match=r"^solve: .* one device, got a on cpu and b on meta"):
        anyops.solve(torch.eye(2), torch.ones(2, device="meta"))


@pytest.mark.parametrize("n", [3, 200])
def test_jax_constants_do_not_depend_on_their_size(n):
    x = jnp.eye(n)
    bad, elsewhere = -x, jax.device_put(x, jax.devices()[1])
    assert jnp.isnan(jax.jit(lambda scale: anyops.cholesky(bad) * scale)(1.0)).all()
    assert anyops.inv(elsewhere).devices() == elsewhere.devices()
    with jax.enable_x64(False):
        assert anyops.inv(x).dtype == "float32"
