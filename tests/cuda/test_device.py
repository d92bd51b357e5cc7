"""What only a GPU can show. `anyops-conformance` checks the values of every operator there."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from calls import call, parts

import anyops
from anyops.engine.cuda.dispatch import IS_ENABLED

if not torch.cuda.is_available():
    pytest.skip("needs an NVIDIA GPU", allow_module_level=True)
if not IS_ENABLED:
    pytest.skip("needs ANYOPS_CUDA=1", allow_module_level=True)
cupy = pytest.importorskip("cupy")

from anyops.engine.cuda import runtime  # noqa: E402

jax.config.update("jax_enable_x64", True)

CONVERTERS = {
    "torch": lambda x: torch.from_numpy(x).cuda(),
    "cupy": cupy.asarray,
    "jax": jnp.asarray,
}
to_tensor = CONVERTERS["torch"]


def assert_matches(result, expected, tolerance=1e-9):
    for x, y in zip(parts(result), parts(expected), strict=True):
        x = x.numpy(force=True) if isinstance(x, torch.Tensor) else cupy.asnumpy(x)
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance)


@pytest.fixture
def launches(monkeypatch):
    streams, launch = [], runtime.Kernel.launch

    def record_launch(kernel, stream, *arguments):
        streams.append(stream)
        launch(kernel, stream, *arguments)

    monkeypatch.setattr(runtime.Kernel, "launch", record_launch)
    return streams


@contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("library", CONVERTERS)
@pytest.mark.parametrize("n", [3, 20])
def test_a_call_is_one_launch(library, n, launches):
    arrays, _ = call("solve", (100,), n)
    assert_matches(anyops.solve(*map(CONVERTERS[library], arrays)), np.linalg.solve(*arrays))
    assert len(launches) == 1


@pytest.mark.parametrize("library", CONVERTERS)
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_large_matrices_use_the_library(library, dtype, batch, launches):
    for name in "cholesky", "solve", "cholesky_solve":
        arrays, _ = call(name, batch, 200, dtype)
        operator = getattr(anyops, name)
        assert_matches(operator(*map(CONVERTERS[library], arrays)), operator(*arrays))
    with pytest.raises(anyops.NotPositiveDefiniteError):
        anyops.cholesky(CONVERTERS[library](arrays[0] - 100 * np.diag(np.arange(200) == 150)))
    assert not launches


@pytest.mark.parametrize("library", CONVERTERS)
@pytest.mark.parametrize("n", [3, 20])
def test_a_failure_names_its_matrix(library, n):
    (x,), _ = call("cholesky", (50, 70), n)
    x[31, 64] *= -1
    with pytest.raises(anyops.NotPositiveDefiniteError) as error:
        anyops.cholesky(CONVERTERS[library](x))
    assert error.value.index == (31, 64)


def test_torch_launches_on_the_current_stream(launches):
    (x,), _ = call("cholesky", (100,), 3)
    tensor, stream = to_tensor(x), torch.cuda.Stream()
    anyops.cholesky(tensor)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        factor = anyops.cholesky(4 * tensor, on_error="nan")
    stream.synchronize()
    assert launches[-1] == stream.cuda_stream
    assert_matches(factor, 2 * np.linalg.cholesky(x))


def test_cupy_launches_on_the_current_stream(launches):
    (x,), _ = call("cholesky", (100,), 3)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        assert_matches(anyops.cholesky(cupy.asarray(x)), np.linalg.cholesky(x))
    assert launches == [stream.ptr]


def test_a_new_thread_needs_no_context():
    (x,), _ = call("cholesky", (100,), 3)
    with ThreadPoolExecutor(1) as pool:
        factor = pool.submit(anyops.cholesky, to_tensor(x), on_error="nan").result()
    assert_matches(factor, np.linalg.cholesky(x))


@pytest.mark.parametrize("n", [5, 21])
def test_graph_capture(n):
    (lu, pivots, b), _ = call("lu_solve", (100,), n)
    expected = anyops.lu_solve(lu, pivots, 2 * b)
    pivots[7], expected[7] = 0, np.nan
    tensors, graph = list(map(to_tensor, (lu, pivots, b))), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x = anyops.lu_solve(*tensors, on_error="nan")
    tensors[2] *= 2
    graph.replay()
    assert_matches(x, expected)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
@pytest.mark.parametrize("n", [3, 200])
@pytest.mark.parametrize("name", ["cholesky", "solve", "cholesky_solve", "lu_solve"])
def test_ignoring_failures_never_synchronizes(name, n):
    arrays, _ = call(name, (40,), n)
    tensors, operator = list(map(to_tensor, arrays)), getattr(anyops, name)
    with forbid_synchronization():
        result = operator(*tensors, on_error="nan")
    assert_matches(result, operator(*arrays))


def test_memory_is_the_result_alone():
    a, b = map(to_tensor, call("solve", (4096,), 8)[0])
    torch.cuda.reset_peak_memory_stats()
    baseline = torch.cuda.memory_allocated()
    x = anyops.solve(a.mT, b[0], on_error="nan")
    assert torch.cuda.max_memory_allocated() - baseline == x.nbytes


@pytest.mark.parametrize("n", [2, 32])
def test_offsets_exceed_32_bits(n):
    count = 2**31 // n**2 + 1001
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of GPU memory")
    x = torch.eye(n, device="cuda").repeat(count, 1, 1)
    x[-1] *= 4
    factor = anyops.cholesky(x)
    x[-1] /= 2
    assert torch.equal(factor, x)
    del x, factor
    torch.cuda.empty_cache()


def test_a_pullback_is_one_launch(launches):
    (x,), _ = call("cholesky", (100,), 4)
    tensor = to_tensor(x).requires_grad_()
    anyops.cholesky(tensor).sum().backward()
    assert len(launches) == 2
    on_host = torch.from_numpy(x).requires_grad_()
    torch.linalg.cholesky(on_host).sum().backward()
    assert_matches(tensor.grad, on_host.grad.numpy())


@pytest.mark.parametrize("library", CONVERTERS)
@pytest.mark.parametrize("n", [3, 12, 40])
def test_a_vectorized_function_is_one_launch(library, n, launches):
    (a, series), _ = call("solve", (100,), n, r=30)
    offset = np.arange(n) / n

    @anyops.vectorize("(n,n),(n,t)->(t),(n)")
    def filter_series(a, series):
        def step(state, x):
            state = np.tanh(anyops.solve(a, 0.1 * state + x)) + offset
            return state, np.exp(state).max()

        state, maxima = anyops.scan(step, series[:, 0], series.T)
        return maxima, np.sort(state)

    convert = CONVERTERS[library]
    assert_matches(filter_series(convert(a), convert(series)), filter_series(a, series))
    assert len(launches) == 1
    a[77] = 0
    with pytest.raises(anyops.SingularMatrixError) as error:
        filter_series(convert(a), convert(series))
    assert error.value.index == (77,)


@pytest.mark.parametrize("shared", [False, True])
def test_gradient_of_a_vectorized_function(shared):
    (a, b), _ = call("solve", (100,), 3)
    function = anyops.vectorize("(n,n),(n,r)->()")(lambda a, b: np.sin(anyops.solve(a, b)).sum())
    gradients = []
    for convert in to_tensor, torch.from_numpy:
        tensor = convert(a[0] if shared else a).requires_grad_()
        function(tensor, convert(b)).sum().backward()
        gradients.append(tensor.grad)
    assert_matches(gradients[0], gradients[1].numpy())


def test_second_derivatives():
    tensors = [to_tensor(x).requires_grad_() for x in call("solve", (2,), 3)[0]]
    assert torch.autograd.gradgradcheck(anyops.solve, tensors)


def test_jax_transformations(launches):
    (a, b), _ = call("solve", (100,), 3)
    assert_matches(jax.jit(jax.vmap(anyops.solve))(a, b), np.linalg.solve(a, b))
    assert len(launches) == 1
    expected = jax.grad(lambda a: jnp.linalg.inv(a).sum())(a)
    assert_matches(jax.jit(jax.grad(lambda a: anyops.inv(a).sum()))(a), expected)


@pytest.mark.parametrize("n", [8, 512])
def test_tf32_does_not_lower_accuracy(n, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    for name in "matmul", "cholesky_solve", "cholesky", "solve":
        arrays, _ = call(name, (2,), n, "float32", r=n)
        operator = getattr(anyops, name)
        expected = operator(*(x.astype("float64") for x in arrays))
        error = operator(*map(to_tensor, arrays)).cpu().numpy() - expected
        assert np.linalg.norm(error) < 5e-6 * np.linalg.norm(expected), name


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64"])
def test_integer_matmul(dtype):
    x, y = np.random.default_rng(0).integers(100, size=(2, 3, 300, 300)).astype(dtype)
    assert_matches(anyops.matmul(to_tensor(x), to_tensor(y)), x @ y, tolerance=0)


@pytest.mark.parametrize("chunk_size", [2048, 1 << 27])
@pytest.mark.parametrize("name", ["cholesky", "solve", "inv", "slogdet", "cholesky_solve"])
def test_dask_arrays_of_cupy_chunks(name, chunk_size):
    import dask.array

    arrays, _ = call(name, (2,), 24)
    operator = getattr(anyops, name)
    with dask.config.set({"array.chunk-size": chunk_size}):
        lazy = [dask.array.from_array(cupy.asarray(x), chunks=12, asarray=False) for x in arrays]
        results = dask.compute(*parts(operator(*lazy)))
    assert all(isinstance(x, cupy.ndarray) for x in results)
    assert_matches(results, operator(*arrays))


def test_a_launch_error_names_its_cause():
    source = f'extern "C" __global__ void {runtime.KERNEL_NAME}(long long unused) {{}}'
    kernel = runtime.Device(0).load_kernel(source, 4096, 0)
    with pytest.raises(RuntimeError, match="launch a CUDA kernel: CUDA_ERROR_INVALID_VALUE"):
        kernel.launch(0, 1, [0])
