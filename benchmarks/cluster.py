"""Time, peak memory and fault tolerance on a local `distributed` cluster. Linux only.

Workers import this module, so it must not import PyTorch or JAX, which take 500 MB.
"""

import math
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
import zarr
from distributed import Client, LocalCluster

import anyops

_CHUNK_LENGTH = 65_536
"""32 MiB of 8×8 matrices, or of rows with 64 columns."""


@contextmanager
def _start_cluster(memory_limit: str = "8GB") -> Iterator[Client]:
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 40}
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, memory_limit=memory_limit, **options
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def _get_worker_pids(client: Client) -> set[int]:
    return set(client.run(os.getpid).values())


def _measure_compute(client: Client, *collections: Any) -> tuple[Any, float, float]:
    """Return the results, the seconds, and the larger of the workers' peak memories in MiB."""
    pids = _get_worker_pids(client)
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak resident set size.
    start = time.perf_counter()
    results = dask.compute(*collections)
    seconds = time.perf_counter() - start
    assert _get_worker_pids(client) == pids, "a worker was restarted"
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return results, seconds, max(int(x.partition("VmHWM:")[2].split()[0]) for x in statuses) / 1024


def measure_spilling() -> None:
    """One 2 GB matrix on two workers of 700 MB each, at Dask's defaults. Takes minutes."""
    n = 16_000
    points = da.random.default_rng(0).random(n, chunks=2000)
    a, b = da.exp(-abs(points[:, None] - points)) + da.eye(n, chunks=2000), np.ones(n)
    solutions = {
        "cholesky, cholesky_solve": anyops.cholesky_solve(anyops.cholesky(a), b),
        "lu_factor, lu_solve": anyops.lu_solve(*anyops.lu_factor(a), b),
        "solve": anyops.solve(a, b),
    }
    with _start_cluster("700MB") as client:
        for title, solution in solutions.items():
            (x,), seconds, peak = _measure_compute(client, solution)
            error, norm = dask.compute(abs(a @ x - b).max(), a.sum(axis=1).max())
            residual = error / (norm * abs(x).max() * n * np.finfo(float).eps)
            print(f"{title:<28}{seconds:.0f} s, peak {peak:.0f} MiB, residual {residual:.2g} n·eps")


def measure_qr_tree() -> None:
    """A matrix with 64 columns in 32 MiB chunks, at 0.25 GiB and at 2.5 GiB, on two workers."""
    calls = {
        'qr(mode="r")': lambda a, b: anyops.qr(a, mode="r").R,
        "qr, sum of Q": lambda a, b: anyops.qr(a).Q.sum(axis=0),
        "lstsq with weights": lambda a, b: anyops.lstsq(a, b, b).solution,
        "svdvals": lambda a, b: anyops.svdvals(a),
        "thin svd, sum of U": lambda a, b: anyops.svd(a, full_matrices=False).U.sum(axis=0),
    }
    rng = da.random.default_rng(0)
    with _start_cluster() as client:
        for title, call in calls.items():
            print(f"{title:<28}", end="")
            for chunk_count in 8, 80:
                a = rng.random((chunk_count * _CHUNK_LENGTH, 64), chunks=(_CHUNK_LENGTH, 64))
                b = rng.random(len(a), chunks=_CHUNK_LENGTH)
                _, seconds, peak = _measure_compute(client, call(a, b))
                print(f"{seconds:6.1f} s, peak {peak:.0f} MiB", end="", flush=True)
            print()


@anyops.vectorize("(n,n),(n)->()")
def compute_log_likelihood(covariance: Any, anomaly: Any) -> Any:
    factor = anyops.cholesky(covariance)
    whitened = anyops.solve_triangular(factor, anomaly, upper=False)
    constant = len(anomaly) * math.log(2 * math.pi)
    return -(constant + anyops.cholesky_logdet(factor) + (whitened**2).sum()) / 2


def _store_arrays(directory: Path, **arrays: da.Array) -> Any:
    """Return the delayed write of each array to an uncompressed Zarr array of its name."""
    targets = [
        zarr.create_array(
            directory / name,
            shape=x.shape,
            chunks=x.chunksize,
            dtype=x.dtype,
            compressors=None,
            overwrite=True,
        )
        for name, x in arrays.items()
    ]
    return da.store(list(arrays.values()), targets, lock=False, compute=False)


def _write_inputs(directory: Path, chunk_count: int) -> None:
    shape = chunk_count * _CHUNK_LENGTH, 8
    anomaly = da.random.default_rng(0).standard_normal(shape, chunks=(_CHUNK_LENGTH, 8))
    covariance = anomaly[:, :, None] * anomaly[:, None, :] + np.eye(8)
    dask.compute(_store_arrays(directory, covariance=covariance, anomaly=anomaly))


def _build_job(directory: Path) -> Any:
    operands = (da.from_zarr(directory / name) for name in ("covariance", "anomaly"))
    likelihood, pullback = anyops.vjp(compute_log_likelihood, *operands, wrt=0)
    gradient, _ = pullback(da.ones_like(likelihood))
    return _store_arrays(directory, likelihood=likelihood, gradient=gradient)


def _measure_job_error(directory: Path) -> float:
    """Return the largest error of the stored results, from the Sherman-Morrison formula."""
    v, likelihood, gradient = (
        da.from_zarr(directory / name) for name in ("anomaly", "likelihood", "gradient")
    )
    det = 1 + (v * v).sum(axis=1)
    expected_likelihood = -(8 * math.log(2 * math.pi) + da.log(det) + 1 - 1 / det) / 2
    outer = v[:, :, None] * v[:, None, :] * (1 / det + 1 / det**2)[:, None, None]
    expected_gradient = (outer - np.eye(8)) / 2
    errors = abs(likelihood - expected_likelihood), abs(gradient - expected_gradient)
    return float(np.max(dask.compute(*(x.max() for x in errors))))


def measure_zarr_job() -> None:
    """A vectorized log-likelihood and its gradient, from Zarr to Zarr on two workers."""
    with tempfile.TemporaryDirectory() as root, _start_cluster() as client:
        medians = []
        for chunk_count in 8, 80:
            directory = Path(root, str(chunk_count))
            _write_inputs(directory, chunk_count)
            runs = [_measure_compute(client, _build_job(directory))[1:] for _ in range(3)]
            medians.append(np.median(runs, axis=0))
            print("{:.2f} GiB: {:.2f} s, peak {:.0f} MiB".format(chunk_count / 32, *medians[-1]))
        print("time {:.1f}×, peak memory {:.2f}×".format(*(medians[1] / medians[0])))
        futures = client.compute([_build_job(directory)])
        while len(list(directory.glob("gradient/c/*"))) < chunk_count // 3:
            time.sleep(0.01)
        os.kill(min(_get_worker_pids(client)), signal.SIGKILL)
        client.gather(futures)
        print(f"after killing a worker: largest error {_measure_job_error(directory):.1e}")
