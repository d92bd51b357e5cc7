"""Checking and timing one job."""

import os
import tempfile
import timeit
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import timing
from benchmarks.fresh import get_peak_mib
from benchmarks.jobs import fitting, kriging, mixture, tracking
from benchmarks.jobs.job import Job

JOBS = {
    "kalman-small": partial(tracking.make_step_job, sizes=range(3, 9), target=10),
    "kalman-medium": partial(tracking.make_step_job, sizes=range(9, 33), target=4),
    "smoother": tracking.make_smoother_job,
    "gradient": tracking.make_gradient_job,
    "kriging": kriging.make_job,
    "fitting": fitting.make_job,
    "mixture": mixture.make_job,
}


class JobTiming(NamedTuple):
    job: Job
    interface_seconds: dict[str, float]
    peer_seconds: dict[str, float]


def make_job(name: str, dtype: str, seed: int) -> Job:
    return JOBS[name](np.random.default_rng([seed, *name.encode(), *dtype.encode()]), dtype)


def measure_new_process(name: str, dtype: str, seed: int) -> str:
    """Describe the first call with an empty cache, the memory of a call, and a call's overhead."""
    job = make_job(name, dtype, seed)
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["ANYOPS_CACHE_DIR"] = cache_directory
        first_seconds = timing.time_call(partial(job.run, *job.arrays))
        Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
        before = get_peak_mib()
        result_mib = sum(x.nbytes for x in job.run(*job.arrays)) / 2**20
        extra_mib = max(get_peak_mib() - before - result_mib, 0)
        # One item with one time step, so that nearly all of the time is overhead.
        arrays = [x[:1, :1] if x.shape[1] == tracking.STEP_COUNT else x[:1] for x in job.arrays]
        overhead = min(timeit.repeat(partial(job.run, *arrays), number=1, repeat=300))
    return (
        f"first call {first_seconds:.2f} s, overhead {overhead * 1e6:.0f} µs, "
        f"peak memory {extra_mib:.1f} MiB beyond the results"
    )


def time_job(job: Job, interfaces: Sequence[str]) -> JobTiming:
    """Check that all results agree, and time the job on NumPy, on `interfaces` and in each peer."""
    # Imported here, so that they stay out of the process of `measure_new_process`.
    import array_api_compat.torch
    import jax
    import torch

    from benchmarks.interfaces import bind_operands

    torch.compiler.reset()  # Dynamo stops compiling a function after a few variants.
    bind = partial(bind_operands, arrays=job.arrays, item_count=len(job.arrays[0]))
    own = {name: bind(name, job.run) for name in ("numpy", *interfaces)}
    namespaces = {"numpy": np, "torch": array_api_compat.torch, "jax": jax.numpy}
    peers = {
        name: bind("jit" if name == "jax" else name, partial(job.run_batched, namespaces[name]))
        for name in job.libraries
    }
    peers |= {name: prepare() for name, prepare in job.others.items()}
    calls = {f"anyops {name}": call for name, call in own.items()} | peers
    actual = job.run(*job.arrays)
    tolerance = max(job.tolerance, 1e-3 if job.arrays[0].dtype == np.float32 else 1e-9)
    for name, call in calls.items():
        for result, expected in zip(actual, map(np.asarray, call()), strict=True):
            limit = tolerance * abs(expected).max()
            np.testing.assert_allclose(result, expected, 0, limit, err_msg=name, strict=True)
    seconds = timing.measure_medians(calls)
    return JobTiming(job, {x: seconds[f"anyops {x}"] for x in own}, {x: seconds[x] for x in peers})
