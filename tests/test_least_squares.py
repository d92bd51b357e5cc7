"""`qr` and `lstsq` on known cases, at the limits of rank and scale, and on tall Dask arrays."""

import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
import torch
from calls import dense, parts
from dask.callbacks import Callback
from stress import force_dispatch
from support import assert_close, to_numpy

import anyops
from anyops.engine.kernels.schedule import Tuning

STACK_SIZE = 2003
SCHEDULES = {
    "unrolled": Tuning(4, unrolls=True),
    "lanes": Tuning(4),
    "rows": Tuning(4, lanes_along_rows=True),
}


def run_tiled(library, function, *arrays, **options):
    """Yield the results for the operands alone, and for the last of thousands of copies."""
    for batch in (), (STACK_SIZE,):
        stacks = [library(np.broadcast_to(x, batch + np.shape(x))) for x in arrays]
        outputs = [to_numpy(x) for x in parts(function(*stacks, **options)) if x is not None]
        yield [x[-1] if batch else x for x in outputs]


def fit_tiled(library, a, b, *weights, dtype="float64"):
    arrays = (np.asarray(x, dtype) for x in (a, b, *weights))
    return run_tiled(library, anyops.lstsq, *arrays, vector=True)


def make_conditioned(rng, shape, rank, condition, dtype="float64"):
    *batch, m, n = shape
    u, v = (np.linalg.qr(dense(rng, (*batch, size, rank), dtype)).Q for size in (m, n))
    return (u * np.geomspace(1, 1 / condition, rank) @ v.conj().mT).astype(dtype)


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ([[3, 1], [4, 2]], [[5, 2.2], [0, 0.4]]),
        ([[1.5e308, 1], [1, 1.5e308]], [[1.5e308, 2], [0, 1.5e308]]),
        ([[1e308, 1e308], [0, 1e300]], [[1e308, 1e308], [0, 1e300]]),
        ([[1, 1], [0, -1e-200]], [[1, 1], [0, 1e-200]]),
        ([[1e-285, 1], [1e-298, 2]], [[1e-285, 1 + 2e-13], [0, 2 - 1e-13]]),
        ([[1, 0], [0, np.inf]], np.full((2, 2), np.nan)),
    ],
)
def test_qr_known_factors(library, x, expected):
    for q, r in run_tiled(library, anyops.qr, np.array(x, float)):
        np.testing.assert_allclose(r, expected, 1e-13, 2 if x[0][0] == 1.5e308 else 0)
        assert_close(q.T @ q, np.eye(2) + 0 * r)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ([[1, 1], [1, 2], [1, 3]], [1, 2, 2], ([2 / 3, 1 / 2], 1 / 6, 2)),
        (np.eye(3), [1, 1, 1], ([1, 1, 1], 0, 3)),
        ([[0, 2, 0], [0, 0, 3], [0, 0, 0]], [1, 1, 1], ([0, 1 / 2, 1 / 3], 1, 2)),
        (np.ones((3, 2)), [1, 2, 3], ([1, 1], 2, 1)),
        ([[1, 2], [1, 2], [1, 2]], [5, 5, 5], ([1, 2], 0, 1)),
        (np.zeros((3, 2)), [1, 2, 3], ([0, 0], 14, 0)),
        (np.zeros((0, 2)), [], ([0, 0], 0, 0)),
        ([[1, 1], [1, np.inf], [1, 3]], [1, 2, 2], ([np.nan] * 2, np.nan, -1)),
        ([[1, 0], [0, 1], [0, 0]], [1, 2, np.inf], ([np.nan] * 2, np.nan, 2)),
    ],
)
def test_lstsq_known_solutions(library, a, b, expected):
    for outputs in fit_tiled(library, a, b):
        assert_close(tuple(outputs), tuple(map(np.array, expected)))


def test_lstsq_fits_calendar_years_in_single_precision(library):
    years = np.arange(2015, 2026)
    a, b = np.stack([years**0, years], axis=1), 0.3 * (years - 2015) + 1
    for solution, _, rank in fit_tiled(library, a, b, dtype="float32"):
        assert rank == 2
        assert solution[1] == pytest.approx(0.3, rel=1e-3)


def test_lstsq_ignores_a_column_of_rounding_noise(library):
    t = np.arange(40) / 4
    harmonics = [f(k * np.pi * t) for k in (2, 4) for f in (np.cos, np.sin)]
    a, b = np.stack([t**0, t, *harmonics], axis=1), np.cos(t)
    expected = [*np.linalg.lstsq(a[:, :5], b)[0], 0]
    for solution, _, rank in fit_tiled(library, a, b):
        assert (rank, solution[5]) == (5, 0)
        assert_close(solution, np.array(expected))


@pytest.mark.parametrize("copy_count", [1, 2])
def test_lstsq_keeps_an_intercept_beside_nanoseconds(library, copy_count):
    t = 1.7e18 + 1e16 * np.arange(9)
    a, weights = np.stack([t**0, *[t] * copy_count], axis=1), np.arange(9.0)
    a[0] = np.nan
    for solution, _, rank in fit_tiled(library, a, 5 + 2e-18 * t, weights):
        assert rank == 2
        np.testing.assert_allclose(solution, [5, *[2e-18 / copy_count] * copy_count], 1e-11)


def test_lstsq_weights(library):
    a, b = np.array([[1, 0], [1, 1], [np.nan, 2], [1, 3]]), np.array([1, 2, np.inf, 7])
    weights = np.array([[2, 1, 0, 3], [2, -1, 0, 3], [2, 1, 1, 3], [0, 0, 0, 0]], float)
    repeated = [0, 0, 1, 3, 3, 3]
    solution, (squares,), *_ = np.linalg.lstsq(a[repeated], b[repeated])
    expected = [solution, *np.full((2, 2), np.nan), [0, 0]], [squares, np.nan, np.nan, 0]
    for count in 1, 500:
        fit = anyops.lstsq(library(a), library(b), library(np.tile(weights, (count, 1))))
        outputs = tuple(to_numpy(x)[-4:] for x in fit)
        assert_close(outputs, tuple(map(np.array, (*expected, [2, -1, -1, 0]))))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_lstsq_is_backward_stable_with_a_large_residual_and_extreme_columns(dtype):
    rng, info, n = np.random.default_rng(0), np.finfo(dtype), 7
    a = make_conditioned(rng, (300, 41, n), n, 1e-3 / info.eps, dtype)
    b = dense(rng, (300, 41, 1), dtype)
    expected = anyops.lstsq(a, b, rtol=0)
    wide, errors = a.astype(np.longdouble), b - a.astype(np.longdouble) @ expected.solution
    norms = np.linalg.norm(expected.solution, axis=-2) + np.linalg.norm(b, axis=-2)
    assert (abs(wide.mT @ errors).max(-2) < 30 * info.eps * norms).all()
    scales = 2.0 ** rng.integers(-info.maxexp // 2, info.maxexp // 2, (300, 1, n))
    fit = anyops.lstsq(a * scales.astype(dtype), b, rtol=0)
    np.testing.assert_array_equal(fit.solution * scales.mT, expected.solution)


@pytest.mark.parametrize("count", [1, 300])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_accuracy_across_condition_and_scale(count, dtype):
    rng, info, m, n = np.random.default_rng(0), np.finfo(dtype), 21, 7
    for condition in 1, 1e-3 / info.eps:
        unit = make_conditioned(rng, (count, m, n), n, condition, dtype)
        b = unit @ dense(rng, (count, n, 1), dtype) / 4
        for scale in 1.0, float(info.tiny / info.eps), 2.0 ** (info.maxexp - 1):
            q, r = anyops.qr(unit * scale)
            assert_close(q @ (r / scale), unit, 30 * n * info.eps / 8)
            assert_close(q.conj().mT @ q, np.tile(np.eye(n), (count, 1, 1)), 30 * info.eps)
            weights = np.full(m, scale, info.dtype)
            for fit in (anyops.lstsq(unit * scale, b * scale, *w) for w in ((), (weights,))):
                assert (fit.rank == n).all()
                assert_close(unit @ fit.solution, b, 30 * info.eps)


@pytest.mark.parametrize(
    ("schedule", "shape", "dtype"),
    [
        ("unrolled", (3, 2), "complex128"),
        ("lanes", (35, 7), "float64"),
        ("lanes", (21, 17), "float64"),
        ("lanes", (4, 7), "complex128"),
        ("rows", (55, 50), "float64"),
        ("rows", (37, 7), "complex128"),
    ],
)
def test_kernels_under_every_schedule(schedule, shape, dtype):
    rng, ranks = np.random.default_rng(0), [min(shape), 1, min(shape) - 1] * 99
    a = np.stack([make_conditioned(rng, shape, rank, 10, dtype) for rank in ranks])
    b = dense(rng, (len(a), shape[0], 2), dtype)
    with force_dispatch(SCHEDULES[schedule]):
        (q, r), fit = anyops.qr(a, mode="complete"), anyops.lstsq(a, b, rtol=1e-10)
    assert_close(q @ r, a)
    assert_close(q @ q.conj().mT, np.tile(np.eye(shape[0]), (len(a), 1, 1)))
    expected = np.linalg.pinv(a, 1e-10) @ b
    assert_close(fit, (expected, (abs(b - a @ expected) ** 2).sum(-2), np.array(ranks)), 1e-10)


@pytest.mark.parametrize(("shape", "rank"), [((5, 3), 3), ((3, 4), 2)])
def test_lstsq_derivatives_at_constant_rank(shape, rank):
    rng, (m, n) = np.random.default_rng(0), shape
    shapes = (m, rank), (rank, n), (2, m, 2), (2, m)
    inputs = [torch.tensor(dense(rng, x, "complex128"), requires_grad=True) for x in shapes]

    def fit(left, right, b, roots):
        return anyops.lstsq(left @ right, b, abs(roots) ** 2, rtol=1e-12)[:2]

    assert torch.autograd.gradcheck(fit, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(fit, inputs, fast_mode=True)


@pytest.mark.parametrize("shape", [(5, 3), (3, 5)])
@pytest.mark.parametrize("mode", ["reduced", "complete", "r"])
def test_qr_derivatives(shape, mode):
    x = torch.tensor(dense(np.random.default_rng(0), shape, "complex128"), requires_grad=True)

    def factor(x):
        q, r = anyops.qr(x, mode=mode)
        return (r,) if q is None else (q[:, :3], q[:, 2:] @ q[:, 2:].mH, r)

    assert torch.autograd.gradcheck(factor, x, fast_mode=True, check_forward_ad=True)


@pytest.mark.parametrize("framework", ["torch", "torch.func"])
def test_gaps_and_failures_leave_shared_gradients_finite(framework):
    a = np.array([[1.0, 0], [1, 1], [1, 2], [1, 4]])
    b, weights = np.array([[1, np.nan, 2, 4], [np.nan] * 4]), np.array([[1.0, 0, 2, 1], [1] * 4])

    def compute_loss(*arrays):
        solution, residuals, _ = anyops.lstsq(*arrays, vector=True)
        return solution[0].sum() + residuals[0]

    kept = [0, 2, 3]
    _, pullback = anyops.vjp(anyops.lstsq, a[kept], b[0, kept], weights[0, kept])
    expected = tuple(map(np.zeros_like, (a, b, weights)))
    expected[0][kept], expected[1][0, kept], expected[2][0, kept] = pullback((np.ones(2), 1, None))
    tensors = [torch.tensor(x, requires_grad=True) for x in (a, b, weights)]
    if framework == "torch":
        gradients = torch.autograd.grad(compute_loss(*tensors), tensors)
    else:
        gradients = torch.func.grad(compute_loss, (0, 1, 2))(*tensors)
    assert_close(gradients, expected)


@pytest.mark.parametrize(
    ("m", "n", "layout"), [(40, 6, "weights"), (300, 40, "stack"), (40, 6, "columns")]
)
def test_one_design_matrix_is_never_copied_for_each_item(m, n, layout):
    rng, count = np.random.default_rng(0), 4_000_000 // m
    a, b = dense(rng, (m, n)), dense(rng, (m, count) if layout == "columns" else (count, m))
    arrays = (a, b, np.ones_like(b))[: 2 + (layout == "weights")]
    anyops.lstsq(*arrays, vector=layout != "columns")
    tracemalloc.start()
    solution = anyops.lstsq(*arrays, vector=layout != "columns").solution
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < b.nbytes * 3 / 4
    solution, b = (solution, b) if layout == "columns" else (solution.T, b.T)
    assert_close(solution[:, -3:], np.linalg.lstsq(a, b[:, -3:])[0])


def test_tree_matches_the_whole_matrix():
    rng, chunks = np.random.default_rng(0), ((1, 1), (2, 0, 60, 1, 37), (1, 3))
    a, b = dense(rng, (2, 100, 4), "complex128"), dense(rng, (2, 100, 4), "complex128")
    a[:, :62, 1], a[1, :, 3], b[0, 7, 0] = a[:, :62, 0], 1e-20, np.nan
    weights = rng.integers(3, size=100).astype(float)
    weights[7] = 1
    with dask.config.set({"array.chunk-size": 1000}):
        lazy = da.from_array(a, chunks)
        factors = anyops.qr(lazy)
        fit, pullback = anyops.vjp(anyops.lstsq, lazy[:1], da.from_array(b, chunks), weights)
        gradients, intercept_fit = pullback(fit), anyops.lstsq(lazy[1], b[1])
        with pytest.raises(ValueError, match=r"^qr: .*array\.chunk-size"):
            anyops.qr(lazy, mode="complete")
    expected, pull_expected = anyops.vjp(anyops.lstsq, a[:1], b, weights)
    assert_close(dask.compute(*factors, scheduler="sync"), anyops.qr(a), 1e-10)
    assert_close(dask.compute(*fit, scheduler="sync"), expected, 1e-10)
    assert_close(dask.compute(*gradients, scheduler="sync"), pull_expected(expected), 1e-9)
    np.testing.assert_allclose(to_numpy(intercept_fit[0]), anyops.lstsq(a[1], b[1])[0], 1e-9)


@pytest.mark.parametrize("name", ["qr", "lstsq"])
def test_tree_holds_a_few_chunks(name):
    rng, chunk_bytes, live_bytes = da.random.default_rng(0), 2000 * 4 * 8, []
    a = rng.standard_normal((64 * 2000, 4), chunks=(2000, 4))
    b = rng.uniform(size=len(a), chunks=2000)
    with dask.config.set({"array.chunk-size": chunk_bytes}):
        result = anyops.qr(a).Q.sum(axis=0) if name == "qr" else anyops.lstsq(a, b, b).solution

    def measure_cache(key, value, graph, state, worker):
        live_bytes.append(sum(getattr(x, "nbytes", 0) for x in state["cache"].values()))

    with Callback(posttask=measure_cache):
        result.compute(scheduler="sync")
    assert 0 < max(live_bytes) <= 8 * chunk_bytes


def test_inside_vectorize():
    @anyops.vectorize("(m,n),(m),(m)->(n),(n,n),(),(n,n)")
    def summarize(a, b, weights):
        r = anyops.qr(a).R
        updated = anyops.cholesky_update(r, a[0], upper=True)
        return anyops.lstsq(a, b, weights).solution, r, np.linalg.det(r), updated

    rng = np.random.default_rng(0)
    arrays = dense(rng, (50, 6, 3)), dense(rng, (50, 6)), rng.uniform(size=(50, 6))
    expected = [summarize.__wrapped__(*item) for item in zip(*arrays, strict=True)]
    assert_close(summarize(*arrays), tuple(map(np.stack, zip(*expected, strict=True))), 1e-10)
    result, pullback = anyops.vjp(summarize, *arrays)
    tensors = [torch.tensor(x[0], requires_grad=True) for x in arrays]
    solution, r = anyops.lstsq(*tensors).solution, anyops.qr(tensors[0]).R
    outputs = solution, r, anyops.det(r), anyops.cholesky_update(r, tensors[0][0], upper=True)
    expected = torch.autograd.grad(outputs, tensors, [x.detach() for x in outputs])
    assert_close(tuple(x[0] for x in pullback(result)), expected, 1e-9)
