"""Threads, forks, cold caches, signals and limits, mostly in interpreters of their own."""

import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from calls import call
from support import ROOT, run_python

import anyops

STACK = """
import numpy as np, anyops
x = np.tile([[4.0, 2], [2, 5]], (200_000, 1, 1))
big = np.tile(4 * np.eye(156), (7, 1, 1))  # A few large matrices.
def is_right(_=None):
    lanes, lapack = anyops.cholesky(x), anyops.cholesky(big)
    return bool((lanes == [[2, 0], [1, 2]]).all() and (lapack == big / 2).all())
"""


def environment(**variables):
    return os.environ | {name: str(value) for name, value in variables.items()}


def test_import_and_small_calls_load_nothing_heavy():
    run_python("""
        import sys, numpy as np, anyops
        x = np.tile(np.eye(4), (7, 1, 1))
        anyops.cholesky(x), anyops.solve(x, x), anyops.inv(x), anyops.matmul(x, x)
        assert "scipy" not in sys.modules
        anyops.lu_unpack(*anyops.lu_factor(x)), anyops.cholesky(np.eye(100))
        anyops.eigh(x), anyops.svd(x), anyops.qr(x), anyops.lstsq(x, x), anyops.det(x)
        anyops.solve(x[0], x), anyops.cholesky(np.tile(x, (4, 1, 1)))
        anyops.triu_indices(100), anyops.logical_and(x, 1), anyops.fusion_squared_mat_sub(x, x)
        assert {"llvmlite", "dask", "torch", "jax"}.isdisjoint(sys.modules)
    """)


def test_eight_threads_at_once():
    problems = [call("solve", (9000,), 5)[0], *(call("solve", (7,), n)[0] for n in (156, 170))] * 11
    expected = [anyops.solve(*problem) for problem in problems]
    before = threadpoolctl.threadpool_info()
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda problem: anyops.solve(*problem), problems))
    assert all(map(np.array_equal, results, expected, strict=True))
    assert threadpoolctl.threadpool_info() == before


def test_fork_while_another_thread_is_calling():
    run_python(
        STACK
        + """
import os, signal, threading, threadpoolctl, warnings
warnings.filterwarnings("ignore", "This process .* is multi-threaded")
assert is_right()
before, stop = threadpoolctl.threadpool_info(), threading.Event()
def keep_calling():
    while not stop.is_set():
        is_right()
threading.Thread(target=keep_calling).start()
try:
    for _ in range(10):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(0 if is_right() and threadpoolctl.threadpool_info() == before else 1)
        assert os.waitpid(child, 0)[1] == 0
finally:
    stop.set()
"""
    )


@pytest.mark.parametrize(
    "limit", ["os.sched_setaffinity(0, {0})", "os.environ['ANYOPS_NUM_THREADS'] = '1'"]
)
def test_one_cpu(limit):
    run_python(
        f"import os, threading\n{limit}\n{STACK}assert is_right() and threading.active_count() == 1"
    )


def test_ctrl_c_in_a_long_call():
    run_python(
        STACK
        + """
import signal, threadpoolctl, pytest
from numpy.lib.stride_tricks import as_strided
assert is_right()
before = threadpoolctl.threadpool_info()
signal.signal(signal.SIGALRM, signal.default_int_handler)
for n, count in (60, 10**7), (300, 10**5):  # Minutes of work.
    # Overlapping matrices take little memory, and unlike broadcast ones are all different.
    stack = as_strided(np.random.default_rng(0).random(count + n * n), (count, n, n), (8, 8 * n, 8))
    anyops.slogdet(stack[:32])
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    with pytest.raises(KeyboardInterrupt):
        anyops.slogdet(stack)
assert is_right() and threadpoolctl.threadpool_info() == before
"""
    )


def test_request_that_cannot_fit():
    run_python("""
        import resource, anyops, pytest
        resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
        for n in 10**7, 4 * 10**9:
            with pytest.raises(MemoryError, match="triu_indices: .* do not fit .* xp=dask"):
                anyops.triu_indices(n)
    """)


def test_batch_that_cannot_fit():
    code = """
        import resource, anyops, numpy as np, pytest
        from pathlib import Path
        from calls import FLOATING, LOGICAL, call
        resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
        for name in FLOATING + LOGICAL:
            for n, dtype in (4, "float64"), (500, "complex128"):
                arrays, options = call(name, (), n, dtype)
                arrays = [np.broadcast_to(x, (10**12, *x.shape)) for x in arrays]
                with pytest.raises(MemoryError, match=r"allocate [\\d,.]+ [GTPE]iB"):
                    anyops.operators[name](*arrays, **options)
        peak_kib = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        assert int(peak_kib) < 1 << 20
    """
    run_python(code, env=environment(PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}"))


def test_ten_thousand_calls_leak_nothing():
    run_python("""
        import gc, threading, numpy as np, psutil, anyops
        x = np.tile(np.eye(6), (2000, 1, 1))
        def state(calls):
            for turn in range(calls):
                anyops.solve(x[: 1 + turn % 1999], x[0])
            gc.collect()
            return psutil.Process().memory_info().rss, threading.active_count()
        (before, threads), (after, threads_after) = state(3000), state(10_000)
        assert after - before < 4 << 20 and threads_after == threads
    """)


@pytest.mark.parametrize("name", ["cholesky_solve", "lu_solve", "solve", "solve_triangular"])
def test_one_matrix_against_many_vectors_takes_the_memory_of_b(name):
    (*factors, _), options = call(name, (), 500)
    b = np.ones((10_000, 500))
    tracemalloc.start()
    x, pullback = anyops.vjp(anyops.operators[name], *factors, b, vector=True, **options)
    forward = tracemalloc.get_traced_memory()[1]
    pullback(x)
    backward = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert forward < 1.5 * b.nbytes
    assert backward < 4 * b.nbytes
    np.testing.assert_allclose(x[-1], anyops.operators[name](*factors, b[-1], **options), 1e-10)
