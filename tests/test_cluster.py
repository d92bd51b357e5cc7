"""Worker processes on loopback."""

import os
import time

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from calls import FLOATING, UNTILED, call, parts
from distributed import Client, LocalCluster
from support import assert_close

import anyops

pytestmark = pytest.mark.xdist_group("cluster")


@pytest.fixture(scope="module")
def client():
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.mark.parametrize("name", FLOATING)
@pytest.mark.parametrize("limit", [64, 2**27])
def test_every_operator(client, name, limit):
    op, (arrays, options) = anyops.operators[name], call(name, n=4)
    limit = max(limit, 128) if name in UNTILED else limit
    with dask.config.set({"array.chunk-size": limit}):
        result = op(*(da.from_array(x, 2) for x in arrays), **options)
    assert_close(dask.compute(*parts(result)), op(*arrays, **options))


def test_indices(client):
    assert_close(anyops.tril_indices(5, xp=da, chunks=4).compute(), np.array(np.tril_indices(5)))


def test_errors_arrive_with_their_index(client):
    x = np.tile(np.eye(2), (8, 1, 1))
    x[5] = 0
    with pytest.raises(anyops.NotPositiveDefiniteError) as caught:
        anyops.cholesky(da.from_array(x, (2, 2, 2))).compute()
    assert caught.value.index == (5,)


def test_workers_agree_on_keys(client):
    def name():
        return anyops.inv(da.ones((4, 2, 2), chunks=2)).name

    assert set(client.run(name).values()) == {name()}


def test_tasks_start_no_threads(client):
    def pool_threads():
        import threading

        return [thread.name for thread in threading.enumerate() if thread.name.startswith("anyops")]

    (x,), _ = call("cholesky", (6,), 300)
    assert_close(anyops.cholesky(da.from_array(x)).compute(), np.linalg.cholesky(x))
    assert not any(client.run(pool_threads).values())


def test_losing_a_worker_leaves_the_result_right(client, tmp_path):
    (a,), _ = call("inv", (), 48)
    marker = tmp_path / "died"

    def die_once(tile):
        if not marker.exists():
            marker.touch()
            time.sleep(0.2)  # So that this worker holds results when it goes.
            os._exit(1)
        return tile

    with dask.config.set({"array.chunk-size": 4000}):
        lu, pivots = anyops.lu_factor(da.from_array(a, 16))
        x = anyops.lu_solve(lu.map_blocks(die_once, meta=lu._meta), pivots, np.ones(48))
    assert_close(x.compute(), np.linalg.solve(a, np.ones(48)))
    assert marker.exists()


def test_vectorized_gradient_from_zarr_to_zarr_survives_a_lost_worker(client, tmp_path):
    @anyops.vectorize("(n,n),(n)->()")
    def compute_distance(covariance, x):
        return (anyops.solve_triangular(anyops.cholesky(covariance), x, upper=False) ** 2).sum()

    def exit_once(chunk, block_id=None):
        if block_id[0] == 3 and not (marker := tmp_path / "exited").exists():
            marker.touch()
            os._exit(1)
        return chunk

    def differentiate(covariance):
        distance, pullback = anyops.vjp(compute_distance, covariance, np.arange(3.0))
        return distance, *pullback(distance)

    (covariance,), _ = call("cholesky", (24,))
    source = da.from_zarr(zarr.create_array(tmp_path / "in", data=covariance, chunks=(4, 2, 3)))
    results = differentiate(source.map_blocks(exit_once, meta=source._meta))
    targets = [
        zarr.create_array(tmp_path / f"out{i}", shape=x.shape, chunks=x.chunksize, dtype=x.dtype)
        for i, x in enumerate(results)
    ]
    da.store(results, targets, lock=False)
    assert (tmp_path / "exited").exists()
    assert_close(tuple(x[...] for x in targets), differentiate(covariance))
