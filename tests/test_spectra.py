"""The values of the eigenvalue and singular value operators, and of the matrix functions."""

from contextlib import nullcontext
from functools import partial
from math import inf, nan

import array_api_strict
import dask
import dask.array as da
import numpy as np
import pytest
import stress
from calls import SPECTRAL, call, dense, parts
from spectral_matrices import THRESHOLD, adjoint, make_hard_matrices, measure_errors
from support import assert_close, to_numpy

import anyops
from anyops.engine.kernels import implicit_qr, tridiagonal_qr
from anyops.engine.kernels.schedule import Tuning

STACK_SIZE = 2003
ROTATION = np.linalg.qr(dense(np.random.default_rng(0), (3, 3))).Q
SCHEDULES = {
    "unrolled": Tuning(4, unrolls=True),
    "lanes": Tuning(8),
    "rows": Tuning(4, lanes_along_rows=True),
}


@pytest.fixture(params=[1, STACK_SIZE], ids=["alone", "stack"])
def evaluate(request, library):
    """Run an operator on some matrices, repeated to a stack, and return its results for them."""

    def run_operator(name, matrices, dtype="float64", **options):
        matrices = np.array(matrices, dtype)
        count = -(-request.param // len(matrices))
        result = anyops.operators[name](library(np.tile(matrices, (count, 1, 1))), **options)
        outputs = [to_numpy(x) for x in parts(result)]
        for x in outputs:
            np.testing.assert_array_equal(x[-len(matrices) :], x[: len(matrices)])
        outputs = tuple(x[: len(matrices)] for x in outputs)
        return outputs if isinstance(result, tuple) else outputs[0]

    return run_operator


def test_eigvalsh_reads_one_triangle(evaluate):
    values = evaluate("eigvalsh", [[[nan, 0], [0, 2]], [[2, nan], [1, 2]], [[2, 0], [inf, 2]]])
    assert_close(values, [[nan, nan], [1, 3], [nan, nan]])


def test_a_tie_does_not_flip_an_eigenvector(evaluate):
    _, vectors = evaluate("eigh", [[[2 + offset, 1], [1, 2]] for offset in (1e-15, -1e-15)])
    assert_close(vectors, np.array([[[1, 1], [-1, 1]]] * 2) / np.sqrt(2))


def test_close_eigenvalues_stay_apart(evaluate):
    expected = np.outer([1, 1e-6, 1e30], [1e-5, 2e-5, 1])
    values = evaluate("eigvalsh", ROTATION * expected[:, None, :] @ ROTATION.T, "float32")
    assert np.abs((values - expected) / expected[:, -1:]).max() < 6 * np.finfo("float32").eps


def test_infinity_gives_nan_for_that_matrix_alone(evaluate):
    u, values, vh = evaluate("svd", [[[inf, 1], [0, 1]], [[0, -2], [3, 0]]])
    assert_close(values, [[nan, nan], [3, 2]])
    assert_close(u, [np.full((2, 2), nan), [[0, 1], [1, 0]]])
    assert_close(vh, [np.full((2, 2), nan), [[1, 0], [0, -1]]])


def test_matrix_rank(evaluate):
    singular = np.array([[1, 2], [2, 4]])
    matrices = [singular, [[nan, 0], [0, 1]], 0 * singular, [[1e308, 1.7e308], [1.7e308, 1e308]]]
    assert evaluate("matrix_rank", matrices).tolist() == [1, -1, 0, 2]


def test_pinv_cutoff(evaluate):
    left, right = np.array([0.1, 0.7, 0.3]), np.array([0.9, 0.2, 1.1])
    inverses = evaluate("pinv", [np.diag([1, 1e-6, 1]), np.outer(left, right)], "float32")
    assert_close(inverses[0], np.diag([1, 1e6, 1]), 1e-6)
    assert_close(inverses[1], np.outer(right, left) / (left @ left * (right @ right)), 1e-6)
    assert inverses[1].max() == pytest.approx(0.634, abs=5e-4)


def test_polar_near_overflow(evaluate):
    u, stretch = evaluate("polar", [[[1.2e308, 1e308], [1e308, 1.2e308]], [[0, -2], [3, 0]]])
    assert_close(u, [np.eye(2), [[0, -1], [1, 0]]])
    assert_close(stretch, [[[1.2e308, 1e308], [1e308, 1.2e308]], np.diag([3, 2])])


def test_matrix_exp_scales_each_matrix(evaluate):
    angles = np.geomspace(1e-9, 100, 12)
    others = [[[-1e300, 0], [0, 1]], [[1, 1e10], [0, -1]], [[-50, 0], [0, -60]], [[nan, 0], [0, 1]]]
    results = evaluate("matrix_exp", [*([[0, t], [-t, 0]] for t in angles), *others])
    rotations = [[[np.cos(t), np.sin(t)], [-np.sin(t), np.cos(t)]] for t in angles]
    expected = [
        np.diag([0, np.e]),
        [[np.e, 1e10 * np.sinh(1)], [0, 1 / np.e]],
        np.diag(np.exp([-50, -60])),
        np.full((2, 2), nan),
    ]
    np.testing.assert_allclose(results, rotations + expected, rtol=2e-13)


def test_the_domain_of_a_square_root(evaluate):
    x, graded = np.outer([1, 2, 3], [1, 2, 3]), np.diag([1, 1e-40, 4])
    roots = evaluate("hermitian_power", [x, graded], exponent=0.5)
    np.testing.assert_allclose(roots, [x / np.sqrt(14), np.sqrt(graded)], rtol=1e-13)
    roots = evaluate("hermitian_power", [x - 1e-9 * np.eye(3), x], exponent=0.5, on_error="nan")
    assert_close(roots, [nan * x, x / np.sqrt(14)])


@pytest.mark.parametrize("count", [3, 300])
@pytest.mark.parametrize("exponent", [None, -0.5, -1])
def test_a_singular_matrix_has_no_logarithm_or_negative_power(count, exponent):
    op = anyops.hermitian_log
    op = op if exponent is None else partial(anyops.hermitian_power, exponent=exponent)
    factors = dense(np.random.default_rng(0), (count, 3, 2))
    factors[::3, 1] = 0
    x = factors @ factors.mT
    assert np.isnan(op(x, on_error="nan")).all()
    x[:2] += np.eye(3)
    with pytest.raises(anyops.NotPositiveDefiniteError, match=r"x\[2\] has a negative") as caught:
        op(x)
    assert caught.value.index == (2,)


@pytest.mark.parametrize("count", [1, 50])
@pytest.mark.parametrize("exponent", [-2, 0, 1, 3])
def test_an_integer_power_accepts_negative_eigenvalues(count, exponent):
    x = np.tile(ROTATION * [-2, 1, 3] @ ROTATION.T, (count, 1, 1))
    assert_close(anyops.hermitian_power(x, exponent=exponent), np.linalg.matrix_power(x, exponent))


@pytest.mark.parametrize("scale", [1e308, 1e-310])
def test_hermitian_functions_at_extreme_scales(scale):
    x = np.array([[1.25, 1], [1, 1.25]])
    root = anyops.hermitian_power(scale * x, exponent=0.5) / np.sqrt(scale)
    assert_close(root, [[1, 0.5], [0.5, 1]])
    # The eigenvalues are 2.25 and 0.25, with the eigenvectors (1, 1) and (1, -1).
    expected = np.log([[0.75, 3], [3, 0.75]]) + np.log(scale) * np.eye(2)
    assert_close(anyops.hermitian_log(scale * x), expected)


def decompose_on(path, name, x, **options):
    if path == "portable":
        with array_api_strict.ArrayAPIStrictFlags(enabled_extensions=()):
            result = anyops.operators[name](array_api_strict.asarray(x), **options)
        return [to_numpy(own) for own in parts(result)]
    if path == "lapack":
        results = [parts(anyops.operators[name](own, **options)) for own in x]
        return [np.stack(own) for own in zip(*results, strict=True)]
    with stress.force_dispatch(SCHEDULES[path]) if path in SCHEDULES else nullcontext():
        return parts(anyops.operators[name](x, **options))


@pytest.mark.parametrize(
    ("path", "m", "n", "dtype"),
    [
        ("unrolled", 1, 1, "complex128"),
        ("unrolled", 4, 3, "float32"),
        ("lanes", 2, 2, "float64"),
        ("lanes", 7, 10, "complex64"),
        ("rows", 11, 9, "complex128"),
        ("default", 21, 21, "float64"),
        ("default", 48, 48, "float32"),
        ("lapack", 5, 6, "complex64"),
        ("portable", 7, 5, "complex128"),
        ("portable", 6, 6, "float32"),
    ],
)
def test_hard_matrices_have_small_residuals(path, m, n, dtype):
    x = make_hard_matrices(n, n, dtype, hermitian=True)
    values, vectors = decompose_on(path, "eigh", x)
    assert measure_errors(x, vectors, values, adjoint(vectors)).max() < THRESHOLD
    assert (np.diff(values) >= 0).all()
    moduli = np.abs(vectors)
    rows = (moduli >= 0.999 * moduli.max(-2, keepdims=True)).argmax(-2, keepdims=True)
    anchors = np.take_along_axis(vectors, rows, -2)
    assert (anchors == np.abs(anchors)).all()

    x = make_hard_matrices(m, n, dtype)
    u, values, vh = decompose_on(path, "svd", x, full_matrices=m > n)
    assert measure_errors(x, u, values, vh).max() < THRESHOLD
    assert (np.diff(values, append=0) <= 0).all()


@pytest.mark.parametrize("name", ["eigh", "eigvalsh", "svd", "matrix_exp"])
def test_a_matrix_has_the_same_bits_beside_any_neighbors(name):
    x = np.concatenate(
        [make_hard_matrices(6, 6, "float32", hermitian=True, seed=i) for i in (0, 1)]
    )
    x[::7, 1, 0] = nan
    op, order = anyops.operators[name], np.random.default_rng(0).permutation(len(x))
    for shuffled, original in zip(parts(op(x[order])), parts(op(x)), strict=True):
        is_number = ~np.isnan(shuffled)
        np.testing.assert_array_equal(shuffled, original[order])
        assert shuffled[is_number].tobytes() == original[order][is_number].tobytes()


@pytest.mark.parametrize("name", ["eigh", "svd"])
def test_a_matrix_that_does_not_converge_gives_nan(name, monkeypatch):
    x = np.tile([np.diag([3.0, 2, 1]), ROTATION * [1, 2, 3] @ ROTATION.T], (200, 1, 1))
    monkeypatch.setattr(implicit_qr, "_MIN_SWEEP_LIMIT", 1)
    monkeypatch.setattr(implicit_qr, "_SWEEP_LIMIT_PER_ROW", 0)
    for output in decompose_on("lanes", name, x):
        assert np.isfinite(output[::2]).all()
        assert np.isnan(output[1::2]).all()


def test_wilkinsons_shift_replaces_a_refined_shift_that_stalls(monkeypatch):
    # A sweep with the shift 0 maps this matrix to itself.
    x = np.tile([[0.0, 1], [1, 0]], (64, 1, 1))
    strategy = tridiagonal_qr._ShiftStrategy
    monkeypatch.setattr(strategy, "_compute_newton_step", lambda _, shift, *__: -shift)
    assert_close(decompose_on("lanes", "eigh", x)[0], [[-1, 1]] * len(x))


@pytest.mark.parametrize("name", ["eigh", "svd"])
def test_a_large_matrix_that_is_graded_upward_converges(name):
    grades = np.geomspace(np.finfo(float).eps ** 2, 1, 150)
    x = dense(np.random.default_rng(0), (8, 150, 150)) * np.outer(grades, grades)
    x += x.mT
    outputs = decompose_on("lanes", name, x)
    factors = outputs if name == "svd" else (outputs[1], outputs[0], outputs[1].mT)
    assert measure_errors(x, *factors).max() < THRESHOLD


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize(("m", "n"), [(8000, 4), (800, 40), (4, 8000), (75, 70)])
def test_a_large_matrix_at_any_scale(m, n, dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    for scale in 1, float(info.tiny) * 64, float(info.max) / 2**12:
        x = dense(rng, (1, m, n), dtype) * scale
        u, values, vh = decompose_on("lapack", "svd", x, full_matrices=False)
        (alone,), eps = decompose_on("lapack", "svdvals", x), info.eps
        np.testing.assert_allclose(alone / scale, values / scale, atol=THRESHOLD * eps * max(m, n))
        assert_close(u * (values / scale)[:, None] @ vh, x / scale, 100 * eps)
        assert_close(adjoint(u) @ u, np.eye(min(m, n))[None], 100 * eps)


@pytest.mark.parametrize("name", [x for x in [*SPECTRAL, "svd"] if x != "matrix_exp"])
def test_a_few_large_matrices_match_each_one_alone(name):
    (x,), options = call(name, (2, 3), 105)
    x[1, 1, -1, 0] = nan
    options |= {"on_error": "nan"} if name.startswith("hermitian") else {}
    op = partial(anyops.operators[name], **options)
    results = parts(op(x))
    for index in np.ndindex(2, 3):
        assert_close(tuple(own[index] for own in results), tuple(parts(op(x[index]))), 1e-10)


def test_a_few_large_matrices_name_the_one_that_fails():
    (x,), _ = call("hermitian_log", (2, 3), 105)
    x[1, 2] *= -1
    with pytest.raises(anyops.NotPositiveDefiniteError) as caught:
        anyops.hermitian_log(x)
    assert caught.value.index == (1, 2)


@pytest.mark.parametrize("shape", [(2, 300, 4), (5, 200)])
@pytest.mark.parametrize("name", ["svd", "svdvals", "pinv", "matrix_rank"])
def test_a_long_dask_matrix_goes_through_a_tree(name, shape):
    x, op = dense(np.random.default_rng(0), shape, "complex128"), anyops.operators[name]
    op = partial(op, full_matrices=False) if name == "svd" else op
    with dask.config.set({"array.chunk-size": 4000}):
        result = op(da.from_array(x, chunks=60))
    assert max(max(own.chunksize, default=0) for own in parts(result)) <= 60
    assert_close(result, op(x))


@pytest.mark.parametrize("name", [*SPECTRAL, "svd"])
def test_a_square_dask_matrix_must_fit_a_chunk(name):
    (x,), options = call(name, (), 40)
    lazy, op = da.from_array(x, chunks=10), partial(anyops.operators[name], **options)
    assert_close(op(lazy), op(x), 1e-10)
    with (
        dask.config.set({"array.chunk-size": 4000}),
        pytest.raises(ValueError, match=r"array\.chunk-size \(4000 bytes\)"),
    ):
        op(lazy)


def describe_matrix(x):
    values, vectors = np.linalg.eigh(x @ x.T)
    u, _, vh = np.linalg.svd(x, full_matrices=False)
    return (
        vectors * np.sqrt(values) @ vectors.T - anyops.hermitian_power(x @ x.T, exponent=0.5),
        u @ vh + anyops.matrix_exp(x) @ np.linalg.pinv(x),
        np.linalg.matrix_rank(x) * np.linalg.norm(x, 2),
    )


def test_operators_inside_vectorize(library):
    (x,), _ = call("svd", (40,))
    expected = tuple(map(np.stack, zip(*map(describe_matrix, x), strict=True)))
    function = anyops.vectorize("(n,n)->(n,n),(n,n),()")(describe_matrix)
    assert_close(function(library(x)), expected, 1e-11)


@pytest.mark.parametrize(
    ("path", "n", "dtype"),
    [("unrolled", 3, "float32"), ("lanes", 9, "complex128"), ("rows", 30, "float32")],
)
def test_eigvalsh_of_hard_matrices(path, n, dtype):
    x = make_hard_matrices(n, n, dtype, hermitian=True)
    (values,) = decompose_on(path, "eigvalsh", x)
    expected = np.linalg.eigvalsh(x.astype("complex128"))
    bounds = THRESHOLD * n * np.finfo(dtype).eps * np.abs(expected).max(-1, keepdims=True)
    assert (np.abs(values - expected) <= bounds).all()


@pytest.mark.parametrize("name", [*SPECTRAL, "svd"])
def test_a_small_call_has_the_same_bits_beside_a_matrix_with_nan(name):
    (x,), options = call(name, (3,), 4, "complex128")
    options |= {"on_error": "nan"} if name.startswith("hermitian") else {}
    op, corrupted = partial(anyops.operators[name], **options), x * [[[1]], [[nan]], [[1]]]
    for actual, expected in zip(parts(op(corrupted)), parts(op(x)), strict=True):
        np.testing.assert_array_equal(actual[::2], expected[::2])
        np.testing.assert_array_equal(actual[1], -1 if name == "matrix_rank" else nan)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize(
    ("path", "n"), [("unrolled", 3), ("lanes", 8), ("lapack", 4), ("lapack", 13)]
)
def test_eigvalsh_where_squares_underflow(path, n, dtype):
    info, rng, steps = np.finfo(dtype), np.random.default_rng(0), np.arange(n - 1)
    x = np.zeros((2000, n, n), dtype)
    x[:, steps + 1, steps] = float(info.tiny) ** rng.uniform(0, 0.6, (len(x), n - 1))
    x[:, -1, -2] = 1
    x += x.mT
    (values,) = decompose_on(path, "eigvalsh", x)
    expected = np.linalg.eigh(x.astype("complex128")).eigenvalues
    np.testing.assert_allclose(values, expected, rtol=0, atol=THRESHOLD * n * info.eps)


def test_eigvalsh_with_one_tiny_coupling(evaluate):
    x = np.diag([2e-162, 0.75], -1)
    assert_close(evaluate("eigvalsh", [x + x.T]), [[-0.75, 0, 0.75]])


@pytest.mark.parametrize("eigenvalue", [3.0, 5.0, 8.0, -5.0])
def test_matrix_exp_is_accurate_at_moderate_norms(evaluate, eigenvalue):
    (result,) = evaluate("matrix_exp", [np.array([[2, 1], [1, 2]]) * eigenvalue / 4])
    large, small = np.exp([0.75 * eigenvalue, 0.25 * eigenvalue])
    expected = (large + small * np.array([[1, -1], [-1, 1]])) / 2
    np.testing.assert_allclose(result, expected, rtol=40 * np.finfo(float).eps)
