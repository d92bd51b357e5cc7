"""First-call latency and peak memory, each measured in a new process. Linux only.

Run `python -m benchmarks.fresh`.
"""

import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import anyops
from benchmarks import workloads


def run_in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def get_peak_mib() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _time_first_call(name: str, cache_directory: str) -> float:
    os.environ["ANYOPS_CACHE_DIR"] = cache_directory
    x = np.tile(np.eye(8), (50_000, 1, 1))
    start = time.perf_counter()
    anyops.operators[name](*[x] * (2 if name in ("solve", "matmul") else 1))
    return time.perf_counter() - start


def _time_solve_for_all_sizes(cache_directory: str) -> float:
    os.environ["ANYOPS_CACHE_DIR"] = cache_directory
    stacks = [np.tile(np.eye(n), (max(200_000 // n**2, 500), 1, 1)) for n in range(1, 65)]
    start = time.perf_counter()
    for a in stacks:
        anyops.solve(a, np.ones(a.shape[:-1]), vector=True)
    return time.perf_counter() - start


def _measure_memory_overhead(case: workloads.Case) -> tuple[float, float]:
    """Return the size of the results and the peak memory beyond them, in MiB."""
    op, rng = anyops.operators[case.op], np.random.default_rng(0)
    arrays = workloads.make_arguments(case, rng)
    op(*(x[: len(x) // 8] if len(x) == case.count else x for x in arrays))
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak resident set size.
    before, result = get_peak_mib(), op(*arrays)
    size = sum(x.nbytes for x in (result if isinstance(result, tuple) else [result])) / 2**20
    return size, get_peak_mib() - before - size


if __name__ == "__main__":
    print("The first large call, median of 3")
    for name in "cholesky", "lu_factor", "solve", "matmul":
        runs = []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as cache_directory:
                runs.append(
                    [run_in_new_process(_time_first_call, name, cache_directory) for _ in range(2)]
                )
        cold, warm = map(statistics.median, zip(*runs, strict=True))
        print(f"{name:<12}{cold:.2f} s compiling, {warm:.2f} s from the cache")

    with tempfile.TemporaryDirectory() as cache_directory:
        seconds = run_in_new_process(_time_solve_for_all_sizes, cache_directory)
        print(f"solve for every n from 1 to 64: {seconds:.1f} s")

    print("\nPeak memory of a call on 100 to 500 MB")
    names = "cholesky", "cholesky_jitter", "solve", "inv", "lu_unpack"
    cases = [workloads.make_stack_case(name, n, "float64", 400) for name in names for n in (7, 301)]
    names = (
        "qr",
        "det",
        "cholesky_update",
        "eigh",
        "svd",
        "pinv",
        "polar",
        "matrix_exp",
        "hermitian_log",
    )
    cases += [workloads.make_stack_case(name, n, "float64", 100) for name in names for n in (7, 61)]
    cases += [
        workloads.Case("lstsq", 16, 20_000, layout=layout, rows=200)
        for layout in ("weighted", "broadcast weighted")
    ]
    for case in *cases, workloads.Case("fusion_squared_mat_sub", 100, 500_000, columns=16):
        size, overhead = run_in_new_process(_measure_memory_overhead, case)
        print(f"{case!s:<48}results {size:.0f} MiB, peak {overhead:+.0f} MiB beyond them")
