"""Vectorized functions give the results of a plain loop over their items."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cloudpickle
import dask.array as da
import jax
import numpy as np
import pytest
import torch
from array_api_compat import array_namespace
from programs import assert_gradients_match, loop_over_items
from support import assert_close, to_numpy

import anyops
from anyops.engine.cpu import jit

RNG = np.random.default_rng(0)


def make_covariances(*shape):
    x = RNG.normal(size=(*shape, shape[-1]))
    return x @ x.mT + np.eye(shape[-1])


F, H, Q = RNG.normal(size=(4, 4)) / 2, RNG.normal(size=(2, 4)), np.eye(4) / 10


@anyops.vectorize("(n),(n,n),(m),(m,m)->(n),(n,n)")
def update_track(x, p, z, r):
    x, p = F @ x, F @ p @ F.T + Q
    gain = anyops.cholesky_solve(anyops.cholesky(H @ p @ H.T + r), H @ p).T
    return x + gain @ (z - H @ x), p - gain @ H @ p


@anyops.vectorize("(t,m),(m,m)->(t,n),()")
def filter_track(zs, r):
    def step(state, z):
        x, p = update_track(*state, z, r)
        return (x, p), (x, np.linalg.slogdet(p).logabsdet)

    xs, logs = anyops.scan(step, (np.zeros(4), np.eye(4)), zs)[1]
    return xs, logs.sum()


@anyops.vectorize("()->(),()")
def find_root(a):
    def improve(state):
        return (state[0] + a / state[0]) / 2, state[1] + 1

    return anyops.while_loop(
        lambda state: abs(state[0] ** 2 - a) > 1e-12 * a, improve, (a, 0), max_iterations=50
    )


def make_tracks(count):
    x, z = RNG.normal(size=(count, 4)), RNG.normal(size=(count, 2))
    return x, make_covariances(count, 4), z, make_covariances(count, 2)


@pytest.mark.parametrize("count", [1, 3, 37])
def test_kalman_step(library, count):
    arrays = make_tracks(count)
    actual = update_track(*map(library, arrays))
    assert array_namespace(*actual) is array_namespace(library(0.0))
    assert_close(actual, loop_over_items(update_track.__wrapped__, *arrays), 1e-10)


def test_scan(library):
    arrays = RNG.normal(size=(11, 7, 2)), make_covariances(11, 2)
    assert_close(
        filter_track(*map(library, arrays)),
        loop_over_items(filter_track.__wrapped__, *arrays),
        1e-10,
    )


def test_each_item_stops_on_its_own(library):
    a = np.logspace(-3, 9, 13)
    actual, expected = find_root(library(a)), loop_over_items(find_root.__wrapped__, a)
    assert_close(actual, expected)
    assert to_numpy(actual[1]).dtype == np.int64


@pytest.mark.parametrize("shape", [(), (1,), (0,), (45,), (3, 1, 7)])
def test_sum(library, shape):
    @anyops.vectorize("(n)->(n,n),(),()", reduction="sum")
    def compute_moments(x):
        return np.outer(x, x), x[0] > 0, 1.0

    x = RNG.normal(size=(*shape, 3))
    rows = x.reshape(-1, 3)
    expected = rows.T @ rows, np.sum(rows[:, 0] > 0), np.float64(len(rows))
    assert_close(compute_moments(library(x)), expected)


def test_sum_of_many_singles_is_accurate():
    total = anyops.vectorize("()->()", reduction="sum")(lambda x: x)(np.full(3_000_001, 0.1, "f4"))
    assert total.dtype == np.float32
    np.testing.assert_allclose(total, 300_000.1, rtol=1e-5)


@anyops.vectorize("(n,n),(n),()->(n),()")
def transform(a, x, scale):
    return np.tanh(a @ x) * scale, x @ x


@pytest.mark.parametrize("batches", [((), (5, 9), (9,)), ((5, 1), (9,), ()), ((0,), (), (1,))])
def test_gradients_of_broadcast_operands(library, batches):
    cores = (3, 3), (3,), ()
    arrays = [RNG.normal(size=batch + core) for batch, core in zip(batches, cores, strict=True)]
    assert_gradients_match(transform, arrays, library)


def test_gradients_through_loops(library):
    arrays = RNG.normal(size=(5, 3, 2)), make_covariances(2)
    symmetric = anyops.vectorize("(t,m),(m,m)->(t,n),()", reduction="sum")(
        lambda zs, r: filter_track(zs, (r + r.T) / 2)
    )
    assert_gradients_match(symmetric, arrays, library)


def test_gradient_of_shared_operand_makes_no_copies():
    a, x = RNG.normal(size=(20, 20)), RNG.normal(size=(50_000, 20))
    result, pullback = anyops.vjp(transform, a, x, 1.0, wrt=0)
    pullback(result)
    tracemalloc.start()
    pullback(result)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < x.nbytes


@pytest.mark.parametrize("dtype", ["float64", "float16"])
def test_large_batch_in_slices(dtype):
    x = RNG.integers(2, size=(3, 150, 300)).astype(dtype)
    compute = anyops.vectorize("(n)->(n),()")(lambda x: ((np.outer(x, x) + 1).min(0), x[0]))
    assert_close(compute(x), (np.ones_like(x), x[..., 0]))


def test_replayed_slices_report_the_first_failure():
    factor = anyops.vectorize("(n,n)->(n,n)")(lambda x: 3 * anyops.cholesky(4 * x))
    x = np.tile(np.eye(240, dtype="float32"), (2, 60, 1, 1))
    expected = 6 * x
    x[1, 59], x[0, 50], expected[1, 59], expected[0, 50] = 0, 0, np.nan, np.nan
    np.testing.assert_array_equal(jax.jit(factor)(x), expected)
    with pytest.raises(anyops.NotPositiveDefiniteError) as caught:
        factor(x)
    assert caught.value.index == (0, 50)


def test_register_backend_discards_cached_plans():
    class Doubling(anyops.Backend):
        def matmul(self, x, y):
            return 2 * (x @ y)

    square, x = anyops.vectorize("(n,n)->(n,n)")(lambda x: anyops.matmul(x, x)), np.eye(2)
    assert_close(square(x), x)
    anyops.register_backend("numpy", Doubling)
    try:
        assert_close(square(x), 2 * x)
    finally:
        anyops.register_backend("numpy", None)
    assert_close(square(x), x)


def compute_root_loss(a):
    return (find_root(a)[0] * a).sum()


def test_torch_transforms():
    a = torch.tensor([1.0, 2.0, 50.0], dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(compute_root_loss(a[1:]), a, create_graph=True)
    assert_close(gradient[1:], 1.5 * a[1:].sqrt(), 1e-6)
    assert_close(torch.autograd.grad(gradient.sum(), a)[0][1:], 0.75 / a[1:].sqrt(), 1e-4)
    a = a.detach()[1:]
    assert_close(torch.func.grad(compute_root_loss)(a), 1.5 * a.sqrt(), 1e-6)
    assert_close(torch.vmap(compute_root_loss)(a), a**1.5)
    assert_close(torch.func.jvp(compute_root_loss, (a,), (1 / a,))[1], (1.5 / a.sqrt()).sum(), 1e-6)
    assert_close(torch.compile(compute_root_loss, backend="eager")(a), (a**1.5).sum())


def test_torch_maps_scan():
    zs, r = RNG.normal(size=(3, 4, 2)), make_covariances(3, 2)
    assert_close(torch.vmap(filter_track)(torch.asarray(zs), torch.asarray(r)), filter_track(zs, r))


def test_jax_transforms():
    a = jax.numpy.array([2.0, 50.0])
    assert_close(jax.jit(jax.grad(compute_root_loss))(a), 1.5 * a**0.5, 1e-6)
    assert_close(jax.vmap(compute_root_loss)(a), a**1.5)
    assert_close(jax.jvp(compute_root_loss, (a,), (1 / a,))[1], (1.5 / a**0.5).sum(), 1e-6)
    assert_close(jax.hessian(compute_root_loss)(a), np.diag(0.75 / a**0.5), 1e-4)


def test_jax_differentiates_scan():
    zs, r = RNG.normal(size=(3, 4, 2)), make_covariances(2)
    result, pullback = anyops.vjp(filter_track, zs, r)
    assert_close(jax.vjp(filter_track, zs, r)[1](result), pullback(result), 1e-9)


def test_captured_tensor_gets_gradient():
    x = RNG.normal(size=(20, 3))

    def compute_loss(weights, convert):
        return anyops.vectorize("(n)->()", reduction="sum")(lambda x: weights @ x)(convert(x))

    weights = torch.ones(3, dtype=torch.float64, requires_grad=True)
    compute_loss(weights, torch.asarray).backward()
    assert_close(weights.grad, x.sum(0))
    assert_close(jax.grad(compute_loss)(np.ones(3), jax.numpy.asarray), x.sum(0))


SCALE = 3.0


def test_captured_values_are_never_stale(library, monkeypatch):
    offset, settings, table = np.ones(2), SimpleNamespace(gain=5.0), np.zeros(5000)

    def add_offset(x):
        return x + offset.sum() * offset

    plain = anyops.vectorize("(n)->(n)")(lambda x, shift=7: add_offset(x) * SCALE + shift)
    opaque = anyops.vectorize("(n)->(n)")(lambda x, shift: x * settings.gain + table[:2] + shift)
    x = RNG.normal(size=(9, 2))
    for value in (3.0, 1.0, 0.0, -0.0, 2.0):
        offset[0] = table[1] = settings.gain = value
        monkeypatch.setitem(globals(), "SCALE", value)
        for function in (plain, plain, opaque):
            expected = function.__wrapped__(x, shift=int(value))
            assert_close(function(library(x), shift=int(value)), expected)
        if value == 3:
            kernel_count = len(jit._loaded)
        offset = offset + 1
    assert len(jit._loaded) == kernel_count


def test_function_with_hidden_state_runs_in_every_call():
    counts = [0]

    def count_calls(x):
        counts[0] += 1
        return x + counts[0]

    for function in (count_calls, lambda x: x + np.random.random()):
        vectorized = anyops.vectorize("()->()")(function)
        assert len({float(vectorized(np.zeros(()))) for _ in range(4)}) == 4


def test_array_that_changes_between_uses():
    @anyops.vectorize("(n)->(n)")
    def add_units(x):
        unit = np.zeros(len(x))
        for index in range(len(x)):
            unit[:], unit[index] = 0, index
            x = x + unit
        return x

    assert_close(add_units(np.zeros((2, 3))), np.tile(np.arange(3.0), (2, 1)))


def test_results_are_new_arrays():
    for dtype in ("float64", "int8"):
        x = np.ones((4, 3), dtype)
        first, second = anyops.vectorize("(n)->(n),(n)")(lambda x: (x, x))(x)
        assert not np.shares_memory(first, x)
        assert not np.shares_memory(first, second)


def test_python_numbers_take_the_precision_of_arrays():
    x = np.ones((2, 3), "float32")
    assert transform(np.eye(3, dtype="float32"), x, 0.5)[0].dtype == np.float32
    assert transform(np.eye(3, dtype="float32"), x, 2)[0].dtype == np.float32
    add_up = anyops.vectorize("(n)->()")(lambda x: anyops.scan(lambda a, b: (a + b, None), 0, x)[0])
    np.testing.assert_array_equal(add_up(x), np.float32([3, 3]), strict=True)


def test_infer():
    specs = anyops.Spec((None, 1000, 2), "float32"), anyops.Spec((2, 2), "float64")
    expected = anyops.Spec((None, 1000, 4), "float64"), anyops.Spec((None,), "float64")
    assert anyops.infer(filter_track, *specs) == expected


def test_long_scan_and_long_limit():
    @anyops.vectorize("(t)->(t),()")
    def accumulate(x):
        count = anyops.while_loop(
            lambda i: i < 300 * x[0], lambda i: i + 1, 0, max_iterations=10**12
        )
        return anyops.scan(lambda a, b: (a + b, a + b), 0.0, x, reverse=True)[1], count

    x = RNG.random((5, 20_000))
    assert_close(accumulate(x), (x[:, ::-1].cumsum(1)[:, ::-1], np.ceil(300 * x[:, 0])))


def test_dask_has_one_task_for_each_chunk_and_pickles():
    arrays = make_tracks(12)
    x, p = update_track(*(da.from_array(own, (4, *own.shape[1:])) for own in arrays))
    assert sum(str(key[0]).startswith("update_track-") for key in x.dask) == 3 + 3
    assert_close(pickle.loads(pickle.dumps((x, p))), update_track(*arrays))
    assert_close(pickle.loads(cloudpickle.dumps(lambda: find_root(4.0)[0]))(), np.float64(2))


def test_threads_keep_their_own_keywords():
    scale = anyops.vectorize("(n)->(n)")(lambda x, factor: x * factor)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda i: scale(np.ones(2), factor=float(i))[0], range(400))
        assert list(results) == list(range(400))


@pytest.mark.parametrize("name", ["matmul", "solve", "cholesky_solve"])
@pytest.mark.parametrize("batches", [((), (5000,)), ((5000,), ()), ((70, 1), (70,))])
def test_operator_gradient_is_summed_in_the_kernel(name, batches):
    a, b = make_covariances(*batches[0], 3), RNG.normal(size=(*batches[1], 3, 2))
    assert_gradients_match(anyops.operators[name], [a, b])
