"""Simple kriging from each target's nearest neighbors, with an exponential kernel."""

from functools import partial

import numpy as np

import anyops
from benchmarks.jobs.job import Job

LENGTH_SCALE, NUGGET = 0.7, 0.1


@anyops.vectorize("(k,2),(k),(2)->(),()")
def krige(points, values, target):
    distances = np.sqrt(((points[:, None] - points) ** 2).sum(-1))
    nugget = NUGGET * np.eye(len(points), dtype=points.dtype)
    factor = anyops.cholesky(np.exp(distances * (-1 / LENGTH_SCALE)) + nugget)
    cross = np.exp(np.sqrt(((points - target) ** 2).sum(-1)) * (-1 / LENGTH_SCALE))
    weights = anyops.cholesky_solve(factor, cross)
    return weights @ values, 1 - weights @ cross


def krige_batched(xp, points, values, target):
    x, y = points[..., 0], points[..., 1]
    distances = xp.sqrt((x[:, None] - x[..., None]) ** 2 + (y[:, None] - y[..., None]) ** 2)
    nugget = NUGGET * xp.eye(x.shape[1], dtype=x.dtype)
    covariance = xp.exp(distances * (-1 / LENGTH_SCALE)) + nugget
    cross = xp.exp(xp.sqrt((x - target[:, :1]) ** 2 + (y - target[:, 1:]) ** 2) / -LENGTH_SCALE)
    weights = xp.linalg.solve(covariance, cross[..., None])[..., 0]
    return xp.sum(weights * values, axis=-1), 1 - xp.sum(weights * cross, axis=-1)


def make_job(rng, dtype):
    k = int(rng.integers(10, 31))
    count = int(rng.uniform(8e6, 1e7)) // k**2
    arrays = [rng.random(shape, dtype) for shape in [(count, k, 2), (count, k), (count, 2)]]

    def prepare_numba():
        from benchmarks.jobs.numba_loops import krige_targets

        return partial(krige_targets, *arrays, np.array([-1 / LENGTH_SCALE, NUGGET], dtype))

    title = f"Kriging, {k} neighbors, {count} targets"
    return Job(title, 10, krige, arrays, krige_batched, others={"numba": prepare_numba})
