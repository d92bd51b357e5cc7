"""The LAPACK drivers: integer widths, panels, and the fallback to an operator's body."""

import ctypes

import numpy as np
import pytest
import scipy.linalg
from calls import FLOATING, call, dense, parts

import anyops
from anyops.engine.cpu.lapack import bindings, factorizations, small_batch, wrappers
from anyops.registry.lookup import plans

make_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


def clear_caches():
    plans.clear()
    bindings._get_integer_type.cache_clear()
    bindings._load_routine.cache_clear()


@pytest.fixture
def ilp64_calls(monkeypatch):
    """Simulate a SciPy build with 64-bit integers, and return the list of called routines."""
    get_capsule, get_routine = bindings._get_capsule, wrappers.get_scipy_routine
    calls, references = [], []

    def get_ilp64_capsule(symbol):
        capsule = get_capsule(symbol)
        signature = bindings._get_capsule_name(capsule)
        types = signature.removeprefix(b"void (").removesuffix(b")").split(b", ")
        prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(types))
        routine = prototype(bindings._get_capsule_pointer(capsule, signature))

        def call_with_narrow_integers(*addresses):
            def view_integers(index, length=1):
                return np.ctypeslib.as_array(
                    (ctypes.c_int64 * length).from_address(addresses[index])
                )

            wide = {i: view_integers(i) for i, name in enumerate(types) if name == b"int *"}
            match symbol[1:]:
                case "getrf":
                    wide[4] = view_integers(4, min(wide[0][0], wide[1][0]))
                case "getri":
                    wide[3] = view_integers(3, wide[0][0])
                case "laswp":
                    wide[5] = view_integers(5, wide[4][0])
            narrow = {index: x.astype("int32") for index, x in wide.items()}
            routine(*(narrow[i].ctypes.data if i in narrow else p for i, p in enumerate(addresses)))
            for index, x in wide.items():
                x[...] = narrow[index]
            calls.append(symbol[1:])

        callback, name = (
            prototype(call_with_narrow_integers),
            signature.replace(b"int *", b"int64_t *"),
        )
        references.append((callback, name))
        return make_capsule(ctypes.cast(callback, ctypes.c_void_p), name, None)

    def get_ilp64_wrapper(name, dtype):
        wrapper = get_routine(name, dtype)

        def call_getrf(*arguments):
            lu, pivots, info = wrapper(*arguments)
            return lu, pivots.astype("int64"), info

        return call_getrf if name == "getrf" else wrapper

    monkeypatch.setattr(bindings, "_get_capsule", get_ilp64_capsule)
    monkeypatch.setattr(wrappers, "get_scipy_routine", get_ilp64_wrapper)
    clear_caches()
    yield calls
    clear_caches()


@pytest.mark.parametrize("n", [4, 400])
def test_64_bit_lapack_integers(n, request, monkeypatch):
    monkeypatch.setattr(small_batch, "_MAX_FACTORED_ENTRY_COUNT", 0 if n > 4 else n * n)
    clear_caches()  # An earlier test's plan would keep its shortcut.
    problems = {name: call(name, (), n, r=5) for name in FLOATING}

    def run_operators():
        return [
            output
            for name, (arrays, options) in problems.items()
            for output in parts(anyops.operators[name](*arrays, **options))
        ]

    expected = run_operators()
    calls = request.getfixturevalue("ilp64_calls")
    for output, expected_output in zip(run_operators(), expected, strict=True):
        np.testing.assert_array_equal(output, expected_output, strict=True)
    assert n == 4 or {"getrf", "getri", "potrf", "potri", "trsm"} <= set(calls)


@pytest.mark.parametrize("is_ilp64", [False, True])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("shape", [(1, 30), (8, 9), (9, 9), (17, 17), (20, 45), (45, 20)])
def test_getrf_in_panels(shape, dtype, is_ilp64, monkeypatch, request):
    if is_ilp64:
        request.getfixturevalue("ilp64_calls")
    monkeypatch.setattr(factorizations, "MAX_COLUMN_COUNT", 8)
    x = dense(np.random.default_rng(0), shape, dtype)
    lu, pivots = x.copy("F"), np.zeros(min(shape), "int32")
    factorizations.getrf(lu, pivots)
    expected_lu, expected_pivots = scipy.linalg.lu_factor(x)
    np.testing.assert_array_equal(pivots, expected_pivots + 1)
    np.testing.assert_allclose(lu, expected_lu, rtol=0, atol=1e-12)


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("n", [9, 16, 17, 30])
def test_potrf_in_panels(n, dtype, upper, monkeypatch):
    monkeypatch.setattr(factorizations, "MAX_COLUMN_COUNT", 8)
    (x,), _ = call("cholesky", (), n, dtype)
    factor = (np.triu(x) if upper else np.tril(x)).copy("F")
    assert factorizations.potrf(factor, upper=upper)
    np.testing.assert_allclose(factor, np.linalg.cholesky(x, upper=upper), rtol=0, atol=1e-14)
    x[-1, -1] = -1
    assert not factorizations.potrf(x.copy("F"), upper=upper)


def test_lu_factor_of_a_wide_matrix():
    x = dense(np.random.default_rng(0), (64, 30_000))
    permutation, lower, upper = anyops.lu_unpack(*anyops.lu_factor(x))
    np.testing.assert_allclose(permutation @ lower @ upper, x, rtol=0, atol=1e-12)


def test_a_large_gram_matrix_avoids_syrk(monkeypatch):
    # The overflow needs a result of several GiB, so the limit is lowered instead.
    monkeypatch.setattr(factorizations, "MAX_COLUMN_COUNT", 8)
    matmul, aliased = np.matmul, []

    def record_aliasing(x, y, out):
        aliased.append(np.shares_memory(x, y))
        return matmul(x, y, out)

    monkeypatch.setattr(np, "matmul", record_aliasing)
    x = dense(np.random.default_rng(0), (70, 90))
    np.testing.assert_allclose(anyops.matmul(x, x.T), x @ x.T, rtol=0, atol=1e-12)
    assert aliased == [False]


SOLVERS = ["cholesky_inverse", "cholesky_solve", "inv", "lu_solve", "solve", "solve_triangular"]


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize(
    ("name", "count", "n"),
    [(name, count, n) for name in ["cholesky", *SOLVERS] for count, n in [(3, 9), (3, 101)]]
    + [("inv", 7, 5), ("solve", 7, 5), ("cholesky_inverse", 3, 250)],
)
def test_a_failed_matrix_does_not_change_the_others(name, count, n, dtype):
    arrays, options = call(name, (count,), n, dtype, r=1)
    expected = anyops.operators[name](*arrays, **options)
    arrays[0][1, :, 2], expected[1] = 0, np.nan
    actual = anyops.operators[name](*arrays, **options, on_error="nan")
    np.testing.assert_array_equal(actual, expected)
    with pytest.raises(np.linalg.LinAlgError) as caught:
        anyops.operators[name](*arrays, **options)
    assert caught.value.index == (1,)


def test_a_singular_matrix_does_not_change_the_other_determinants():
    (a,), _ = call("slogdet", (5,), 9)
    expected = anyops.slogdet(a)
    a[1, :, 2], expected.sign[1], expected.logabsdet[1] = 0, 0, -np.inf
    np.testing.assert_array_equal(anyops.slogdet(a), expected)
