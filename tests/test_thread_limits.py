"""The size of the pool, and BLAS's thread count under concurrent callers."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import dask.array as da
import numpy as np
import pytest
import threadpoolctl
from calls import call

import anyops
from anyops.engine.cpu import blas_threads, threads
from anyops.engine.cpu.launch import BatchedProgram


@pytest.mark.parametrize(
    ("anyops_value", "omp_value", "expected"),
    [
        ("", "3", 3),
        ("", " 4, 2", 4),
        ("", "99", 8),
        ("5", "1", 5),
        *(("", invalid, 8) for invalid in ("", "0", "-1", "two", ",2")),
    ],
)
def test_thread_count_from_the_environment(anyops_value, omp_value, expected, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    monkeypatch.setenv("ANYOPS_NUM_THREADS", anyops_value)
    monkeypatch.setenv("OMP_NUM_THREADS", omp_value)
    assert threads.get_thread_count.__wrapped__() == expected


def get_blas_counts():
    """The thread counts that threadpoolctl reports, and those in effect."""
    libraries = blas_threads._find_libraries()[0].values()
    return (
        {library.get_num_threads() for library in libraries},
        {type(library).get_num_threads.__wrapped__(library) for library in libraries},
    )


@pytest.fixture
def two_blas_threads():
    with threadpoolctl.threadpool_limits(2, user_api="blas"):
        yield


@contextmanager
def background_call():
    """Hold the limit of a Dask task in another thread. Yields a function that ends the task."""
    started, finish = threading.Event(), threading.Event()

    def run_task():
        with blas_threads.single_threaded_blas():
            started.set()
            finish.wait(60)

    def finish_task():
        finish.set()
        thread.join()

    thread = threading.Thread(target=run_task)
    thread.start()
    try:
        assert started.wait(60)
        yield finish_task
    finally:
        finish_task()


@pytest.mark.usefixtures("two_blas_threads")
@pytest.mark.parametrize("limit", [1, 3])
def test_user_limit_that_begins_during_a_call(limit):
    with background_call() as finish_task, threadpoolctl.threadpool_limits(limit, "blas"):
        assert get_blas_counts() == ({limit}, {1})
        finish_task()
        assert get_blas_counts() == ({limit}, {limit})
    assert get_blas_counts() == ({2}, {2})


@pytest.mark.usefixtures("two_blas_threads")
@pytest.mark.parametrize("limit", [1, 3])
def test_user_limit_that_ends_during_a_call(limit):
    limiter = threadpoolctl.threadpool_limits(limit, "blas")
    with background_call():
        limiter.restore_original_limits()
        assert get_blas_counts() == ({2}, {1})
    assert get_blas_counts() == ({2}, {2})


@pytest.mark.usefixtures("two_blas_threads")
def test_only_multithreaded_blas_calls_are_serialized():
    with (lock := blas_threads.get_blas_lock()):
        assert lock.locked()
        assert blas_threads.get_blas_lock() is lock
        with threadpoolctl.threadpool_limits(1, "blas"):
            assert blas_threads.get_blas_lock() is not lock
        with blas_threads.single_threaded_blas():
            assert blas_threads.get_blas_lock() is not lock


@pytest.mark.usefixtures("two_blas_threads")
@pytest.mark.parametrize(("name", "n"), [("inv", 700), ("inv", 200), ("lu_factor", 200)])
def test_sixteen_calling_threads(name, n):
    (a,), _ = call(name, (), n)
    function = anyops.inv if name == "inv" else lambda a: anyops.lu_factor(a).lu
    expected = function(a)
    with ThreadPoolExecutor(16) as pool:
        for result in pool.map(function, [a] * 16):
            np.testing.assert_array_equal(result, expected)
    assert get_blas_counts() == ({2}, {2})


@pytest.mark.parametrize(("chunk_count", "expected"), [(1, {False}), (2, {True})])
def test_only_a_single_dask_chunk_may_use_the_pool(chunk_count, expected, monkeypatch):
    observed, run = set(), BatchedProgram.run

    def record_limit(self, *arrays):
        observed.add(threads.is_single_threaded())
        return run(self, *arrays)

    monkeypatch.setattr(BatchedProgram, "run", record_limit)
    x = da.from_array(np.tile(np.eye(3), (2000, 1, 1)), (2000 // chunk_count, 3, 3))
    anyops.cholesky(x).compute()
    assert observed == expected
