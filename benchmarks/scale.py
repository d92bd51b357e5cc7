"""anyops on Dask, against what Dask itself offers. `--only` selects parts."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np

import anyops
from benchmarks import cluster, timing


def _compare(title: str, call: Callable[[], Any], baseline: Callable[[], Any]) -> None:
    """Print the speed-up of `call`. The times include building the graphs."""
    seconds = timing.measure_medians(
        {"call": lambda: dask.persist(call()), "baseline": lambda: dask.persist(baseline())}
    )
    call_ms, baseline_ms = (x * 1e3 for x in seconds.values())
    ratio = baseline_ms / call_ms
    print(f"{title:<52}{call_ms:8.1f} ms against {baseline_ms:7.1f} ms: {ratio:.2f}×")


def _map_peer(function: Callable[..., Any], arrays: list[da.Array], templates: Any) -> Any:
    """Return `function` mapped over chunks, as arrays of the ranks of `templates`.

    Unlike the main benchmark's peer, it separates the outputs, which dominates on many tiny chunks.
    """
    if isinstance(templates, da.Array):
        dropped = range(templates.ndim, arrays[0].ndim)
        return da.map_blocks(function, *arrays, drop_axis=dropped, meta=templates._meta)
    tuples = da.map_blocks(function, *arrays, meta=arrays[0]._meta)
    axes = tuple(range(tuples.ndim))
    return [
        da.blockwise(_get_output, axes[: x.ndim], tuples, axes, index, None, meta=x._meta)
        for index, x in enumerate(templates)
    ]


def _get_output(outputs: Any, index: int) -> Any:
    return _get_output(outputs[0], index) if isinstance(outputs, list) else outputs[index]


def _compare_stack(case: Any, chunk_count: int) -> None:
    # These import PyTorch and JAX, and the workers of a cluster import this module.
    from benchmarks import peers, spectra, workloads

    arrays = workloads.make_arguments(case, np.random.default_rng(0))
    length = -(-len(arrays[0]) // chunk_count)
    lazy = [da.from_array(x, (length, *x.shape[1:])).persist() for x in arrays]
    call = partial(anyops.operators[case.op], *lazy, **spectra.OPTIONS.get(case.op, {}))
    # The peers of `lstsq` return only the solution.
    select = (lambda: call().solution) if case.op == "lstsq" else call
    _compare(str(case), select, partial(_map_peer, peers.PEERS["numpy"][case.op], lazy, select()))


def compare_small_inputs() -> None:
    """4×4 matrices, where Dask's overhead dominates, against `map_blocks` of NumPy."""
    from benchmarks.workloads import Case

    for count, chunk_count in (None, 1), (8, 4), (200, 100):
        for op in "matmul", "cholesky", "solve", "det", "qr", "lstsq", "eigh", "svd":
            _compare_stack(Case(op, 4, count), chunk_count)


def _print_residual(x: Any, reconstructed: Any) -> None:
    scale = np.linalg.norm(x, 1) * len(x) * np.finfo(float).eps
    print(f"{'':<52}residual {np.linalg.norm(x - reconstructed, 1) / scale:.2g} n·eps")


def compare_tiled() -> None:
    """A matrix of 5,000 in tiles of 1,000, against `dask.array.linalg`, which pivots by tile."""
    n, rng = 5000, np.random.default_rng(0)
    dense = rng.standard_normal((n, n))
    a, b = da.from_array(dense, 1000).persist(), da.ones(n, chunks=1000)
    x = (a + a.T + 4 * n**0.5 * da.eye(n, chunks=1000)).persist()
    _compare("cholesky", lambda: anyops.cholesky(x), lambda: da.linalg.cholesky(x, lower=True))
    factor = anyops.cholesky(x).compute()
    _print_residual(x.compute(), factor @ factor.T)
    _compare(
        "cholesky_jitter, against anyops.cholesky",
        lambda: anyops.cholesky_jitter(x),
        lambda: anyops.cholesky(x),
    )
    _compare("lu_factor", lambda: anyops.lu_factor(a), lambda: da.linalg.lu(a))
    permutation, lower, upper = dask.compute(*anyops.lu_unpack(*anyops.lu_factor(a)))
    _print_residual(dense, (lower @ upper)[permutation.argmax(axis=1)])
    _compare("solve", lambda: anyops.solve(a, b), lambda: da.linalg.solve(a, b))
    _compare(
        "solve_triangular",
        lambda: anyops.solve_triangular(x, b, upper=False),
        lambda: da.linalg.solve_triangular(x, b, lower=True),
    )


def compare_tall() -> None:
    """A matrix of 500,000×40 in 8 chunks, against `dask.array.linalg`."""
    rng = da.random.default_rng(0)
    a = rng.standard_normal((500_000, 40), chunks=(62_500, 40)).persist()
    b = rng.standard_normal(500_000, chunks=62_500).persist()
    _compare("qr", lambda: anyops.qr(a), lambda: da.linalg.qr(a))
    _compare('qr(mode="r")', lambda: anyops.qr(a, mode="r").R, lambda: da.linalg.qr(a)[1])
    _compare("lstsq", lambda: anyops.lstsq(a, b), lambda: da.linalg.lstsq(a, b)[:3])
    _compare("svd", lambda: anyops.svd(a, full_matrices=False), lambda: da.linalg.svd(a))
    _compare("svdvals", lambda: anyops.svdvals(a), lambda: da.linalg.svd(a)[1])


def measure_graphs() -> None:
    """The size of large graphs, and the time to build them."""
    x, a = da.ones((100_000 * 50, 4, 4), chunks=(50, 4, 4)), da.ones((44_000, 44_000))
    builds = {
        "cholesky over 100,000 chunks": lambda: anyops.cholesky(x),
        "lu_factor over 100,000 chunks": lambda: anyops.lu_factor(x).lu,
        "solve over 100,000 chunks": lambda: anyops.solve(x, x),
        "solve with n = 44,000": lambda: anyops.solve(a, np.ones(len(a))),
        "triu_indices(10**6)": lambda: anyops.triu_indices(10**6, xp=da),
    }
    for title, seconds in timing.measure_medians(builds).items():
        task_count = sum(map(len, builds[title]().dask.layers.values()))
        print(f"{title:<52}{seconds * 1e3:8.1f} ms, {task_count:,} tasks")


PARTS = {
    "small": compare_small_inputs,
    "tiled": compare_tiled,
    "tall": compare_tall,
    "graphs": measure_graphs,
    "zarr_job": cluster.measure_zarr_job,
    "qr_tree": cluster.measure_qr_tree,
    "spilling": cluster.measure_spilling,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.scale",
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {x:<10}{part.__doc__}" for x, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART")
    for name in parser.parse_args().only:
        print(f"\n{PARTS[name].__doc__}")
        PARTS[name]()
