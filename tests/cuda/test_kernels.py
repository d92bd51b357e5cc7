"""Each CUDA kernel is compiled by NVRTC, and run on the host against NumPy's backend."""

import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from calls import FLOATING, call, dense, parts
from emulation import EmulatedDevice, HostMemory
from jax.interpreters import mlir

import anyops
from anyops.backends.torch import backend as torch_backend
from anyops.backends.torch import cuda as torch_cuda
from anyops.engine.cpu.backend import NumPyBackend
from anyops.engine.cuda import printer, runners
from anyops.engine.cuda.backend import CudaBackend
from anyops.frameworks.jax import lowering as jax_cuda

runtime = pytest.importorskip("anyops.engine.cuda.runtime", reason="needs the cuda extra")
pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")

THREAD_SIZE, TEAM_SIZE = 3, 19
SIZES = THREAD_SIZE, TEAM_SIZE


class EmulatedBackend(CudaBackend, NumPyBackend):
    memory = HostMemory()

    def get_ordinal(self, x):
        return 0


@pytest.fixture(scope="module")
def shared_device(tmp_path_factory):
    return EmulatedDevice(tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def device(shared_device, monkeypatch):
    monkeypatch.setattr(runners, "find_device", lambda ordinal: shared_device)
    shared_device.launch_count, source_count = 0, len(shared_device.sources)
    yield shared_device
    for source in shared_device.sources[source_count:]:
        assert runtime.compile_source(source, "sm_90").startswith(b"\x7fELF")


def emulate(function, *arrays, **options):
    anyops.register_backend("numpy", EmulatedBackend)
    try:
        return function(*arrays, **options)
    finally:
        anyops.register_backend("numpy", None)


def assert_matches(result, expected):
    for x, y in zip(parts(result), parts(expected), strict=True):
        if y is not None:
            tolerance = 200 * np.finfo(y.dtype).eps if y.dtype.kind in "fc" else 0
            scale = np.nanmax(np.abs(y), initial=1)
            np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * scale, strict=True)


def assert_one_launch_matches(device, function, *arrays, **options):
    assert_matches(emulate(function, *arrays, **options), function(*arrays, **options))
    assert device.launch_count == 1


# Kernels for a team are slow to compile, so `solve` and `eigh` stand for these.
THREAD_ONLY = "inv", "lu_factor", "slogdet", "svd"


@pytest.mark.parametrize(
    ("name", "n", "dtype"),
    [(name, THREAD_SIZE, "float32") for name in FLOATING]
    + [(name, TEAM_SIZE, "float64") for name in FLOATING if name not in THREAD_ONLY],
)
def test_operator(device, name, n, dtype):
    arrays, options = call(name, (37,), n, dtype)
    assert_one_launch_matches(device, getattr(anyops, name), *arrays, **options)


@pytest.mark.parametrize(
    ("name", "batch", "n", "dtype"),
    [
        ("solve", (33,), 2, "complex128"),
        ("hermitian_log", (5,), 9, "complex64"),
        ("matrix_exp", (33,), 3, "float32"),
        ("cholesky_inverse", (3,), 17, "complex64"),
        ("cholesky", (), 4, "float32"),
        ("cholesky", (65,), 8, "float64"),
        ("cholesky", (2,), 64, "float32"),
        ("lu_factor", (5,), 9, "float64"),
        ("eigh", (2,), 9, "float64"),
    ],
)
def test_other_sizes_and_dtypes(device, name, batch, n, dtype):
    assert_one_launch_matches(device, getattr(anyops, name), *call(name, batch, n, dtype)[0])


@pytest.mark.parametrize("n", SIZES)
def test_strided_operands(device, n):
    x, y = dense(np.random.default_rng(0), (2, 3, 70, n, n))
    assert_one_launch_matches(device, anyops.matmul, x[:, ::-2].mT, y[:1, :35, ::-1, 1:])


@pytest.mark.parametrize("n", SIZES)
def test_a_team_reuses_a_shared_operand(device, n, monkeypatch):
    monkeypatch.setattr("anyops.engine.cuda.launch._MIN_WARP_COUNT", 2)
    (factor, b), _ = call("cholesky_solve", (2, 101), n, r=1)
    assert_one_launch_matches(device, anyops.cholesky_solve, factor[:, :1], b)


def test_many_columns_become_items(device):
    arrays, options = call("solve_triangular", (2,), 3, r=300)
    assert_one_launch_matches(device, anyops.solve_triangular, *arrays, **options)


@pytest.mark.parametrize("n", SIZES)
def test_pullback(device, n):
    (x,), _ = call("cholesky", (33,), n)

    def compute_gradient():
        return anyops.vjp(anyops.cholesky, x)[1](x)

    assert_matches(emulate(compute_gradient), compute_gradient())
    assert device.launch_count == 2


@pytest.mark.parametrize(("n", "dtype"), [(THREAD_SIZE, "float32"), (TEAM_SIZE, "float64")])
def test_failures(device, n, dtype):
    (x,), _ = call("cholesky", (2, 37), n, dtype)
    x[1, [30, 35], -1, -1] = -1
    assert_one_launch_matches(device, anyops.cholesky, x, on_error="nan")
    with pytest.raises(anyops.NotPositiveDefiniteError) as error:
        emulate(anyops.cholesky, x)
    assert error.value.index == (1, 30)


@pytest.mark.parametrize(("n", "dtype"), [(THREAD_SIZE, "float32"), (TEAM_SIZE, "float64")])
def test_only_failed_items_are_retried(device, n, dtype):
    (x,), _ = call("cholesky", (37,), n, dtype)
    x[5, 0] = x[5, :, 0] = 0
    assert_one_launch_matches(device, anyops.cholesky_jitter, x, on_error="nan")


@pytest.mark.parametrize(("n", "dtype"), [(THREAD_SIZE, "float32"), (TEAM_SIZE, "float64")])
def test_singular_and_tiny_matrices(device, n, dtype):
    (a, b), _ = call("solve", (37,), n, dtype)
    a[3, 1] = a[3, 0]
    for x in a, b:
        x[20] *= np.finfo(dtype).tiny
    result = emulate(anyops.solve, a, b, on_error="nan")
    assert np.isnan(result).any(axis=(1, 2)).nonzero()[0].tolist() == [3]
    assert_matches(result, anyops.solve(a, b, on_error="nan"))


@pytest.mark.parametrize("n", SIZES)
def test_vectorized_function(device, n):
    (a, b), _ = call("cholesky_solve", (33,), n, r=5)

    @anyops.vectorize("(t,n),(n,n)->(t),()")
    def filter_series(series, a):
        factor = anyops.cholesky(a + a.T)

        def step(state, x):
            state = np.tanh(anyops.cholesky_solve(factor, state + x))
            return state, 0.3 * state.max()

        state, maxima = anyops.scan(step, series[0], series)
        return maxima, state[np.argmin(state)]

    a = a @ a.mT
    expected = zip(*map(filter_series.__wrapped__, b.mT, a, strict=True), strict=True)
    assert_matches(emulate(filter_series, b.mT.copy(), a), tuple(map(np.stack, expected)))
    assert device.launch_count == 1
    a[11] *= -1
    with pytest.raises(anyops.NotPositiveDefiniteError) as error:
        emulate(filter_series, b.mT.copy(), a)
    assert error.value.index == (11,)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_elementwise_functions_and_conversions(device, dtype):
    x = np.resize(np.array([0, -1.5, 3e-40, 77, 1e9, np.inf, np.nan], dtype), 35)

    def evaluate(x):
        integer = np.where(abs(x) < 2e9, x, 0).astype("int32")
        wrapped = integer * 7919 + (integer >> 3) % 5
        return np.exp(-abs(x)), np.log(x), np.sin(x), wrapped, integer.astype("int64") << 33, x > 0

    with np.errstate(all="ignore"):
        expected = evaluate(x)
    results = emulate(anyops.vectorize("()->(),(),(),(),(),()")(evaluate), x)
    for result, own in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, own, rtol=4 * np.finfo(dtype).eps, strict=True)
    assert device.launch_count == 1


def test_summed_results_use_the_library(device):
    compute_total = anyops.vectorize("(n)->()", reduction="sum")(lambda x: x @ x)
    assert emulate(compute_total, np.ones((40, 3))) == 120
    assert device.launch_count == 0


def test_invalid_pivots(device):
    (lu, pivots, b), _ = call("lu_solve", (37,), THREAD_SIZE, "float32")
    pivots = pivots.astype("int64")
    pivots[20, 1] += 1 << 32
    with pytest.raises(ValueError, match=r"pivots\[20, 1\]"):
        emulate(anyops.lu_solve, lu, pivots, b)
    x = emulate(anyops.lu_solve, lu, pivots, b, on_error="nan")
    assert np.isnan(x).all(axis=(1, 2)).nonzero()[0].tolist() == [20]


def test_accesses_stay_in_bounds(device, monkeypatch):
    monkeypatch.setenv("ANYOPS_CHECK_BOUNDS", "1")
    assert_one_launch_matches(device, anyops.cholesky_solve, *call("cholesky_solve", (3,), 17)[0])


def test_the_emulation_detects_missing_barriers(tmp_path, monkeypatch):
    device = EmulatedDevice(tmp_path)
    monkeypatch.setattr(runners, "find_device", lambda ordinal: device)
    monkeypatch.setattr(printer, "insert_barriers", lambda body, facts: body)
    arrays, _ = call("matmul", (32,), THREAD_SIZE)
    assert not np.allclose(emulate(anyops.matmul, *arrays), np.matmul(*arrays))


def test_a_kernel_that_exceeds_shared_memory_falls_back(tmp_path, monkeypatch):
    device = EmulatedDevice(tmp_path)
    device.max_shared_bytes = 1024
    monkeypatch.setattr(runners, "find_device", lambda ordinal: device)
    arrays, _ = call("solve", (3,), TEAM_SIZE)
    assert_matches(emulate(anyops.solve, *arrays), np.linalg.solve(*arrays))
    assert device.launch_count == 0


def test_a_compile_error_names_its_cause():
    with pytest.raises(RuntimeError, match=r"(?s)compile a CUDA kernel for sm_90.*missing_name"):
        runtime.compile_source("__global__ void kernel() { missing_name(); }", "sm_90")


def test_torch_runs_the_forward_and_backward_kernels(device, monkeypatch):
    monkeypatch.setattr(torch_backend, "can_launch_on", torch_backend.can_view_as_numpy)
    for module in "backends.torch.backend", "frameworks.torch.autograd":
        monkeypatch.setattr(f"anyops.{module}.can_view_as_numpy", lambda _: False)
    for name in "get_stream", "is_capturing":
        monkeypatch.setattr(torch_cuda.TorchMemory, name, getattr(HostMemory, name))
    x = torch.from_numpy(call("cholesky", (33,), THREAD_SIZE)[0][0]).requires_grad_()
    gradients = [
        torch.autograd.grad(operator(x), x, x.detach())[0].numpy()
        for operator in (anyops.cholesky, torch.linalg.cholesky)
    ]
    assert_matches(*gradients)
    assert device.launch_count == 2


@pytest.mark.parametrize("dtype", ["int8", "int64"])
def test_integer_products_without_a_native_kernel(dtype, monkeypatch):
    monkeypatch.setattr(torch_cuda, "_MAX_INTEGER_TERMS", 100)
    x, y = np.random.default_rng(0).integers(-128, 128, (2, 2, 4, 9)).astype(dtype)
    product = torch_cuda.multiply_integers(torch.from_numpy(x), torch.from_numpy(y[0].T))
    assert_matches(product.numpy(), x @ y[0].T)


@pytest.fixture
def jax_device(device, monkeypatch):
    """Lower JAX's CUDA primitive for the CPU, with emulated kernels."""
    monkeypatch.setattr(jax_cuda, "has_cuda_backend", lambda: True)
    monkeypatch.setattr(jax_cuda, "_get_address", lambda buffer: np.asarray(buffer).ctypes.data)
    monkeypatch.setattr(jax_cuda, "_get_stream", lambda execution: 0)
    register = partial(mlir.register_lowering, jax_cuda.primitive, platform="cpu")
    register(jax_cuda._lower_cuda)
    jax.clear_caches()
    anyops.register_backend("jax", None)  # Discards the prepared calls.
    yield device
    register(jax_cuda._lower_cpu)
    jax.clear_caches()
    anyops.register_backend("jax", None)


def test_jax_launches_eagerly_and_under_transformations(jax_device):
    (a, b), _ = call("solve", (37,), THREAD_SIZE, "float32")
    assert_matches(anyops.solve(jnp.asarray(a), b), np.linalg.solve(a, b))
    assert_matches(jax.jit(jax.vmap(anyops.solve))(a, b), np.linalg.solve(a, b))
    mapped = jax.vmap(partial(anyops.solve, on_error="nan"), (1, None), 1)(a[None, :2], b)
    assert_matches(mapped, np.linalg.solve(a[:2], b[:, None]))
    assert jax_device.launch_count == 3
    a[9] = 0
    with pytest.raises(anyops.SingularMatrixError) as error:
        anyops.solve(jnp.asarray(a), b)
    assert error.value.index == (9,)


def test_jax_derivatives(jax_device):
    (x,), _ = call("cholesky", (2,), 2)

    def compute_gradient(operator):
        return jax.jit(jax.grad(lambda x: jnp.sin(operator(x + x.mT)).sum()))(x)

    expected = compute_gradient(jnp.linalg.cholesky)
    np.testing.assert_allclose(compute_gradient(anyops.cholesky), expected, atol=1e-12)


def test_jax_export_uses_native_operators(jax_device):
    (x,), _ = call("cholesky", (2,), 2)
    exported = jax.export.export(jax.jit(anyops.cholesky))(x)
    assert_matches(exported.call(x), np.linalg.cholesky(x))
    assert jax_device.launch_count == 0
