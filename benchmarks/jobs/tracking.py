"""Kalman filters: one step, a filter with a smoother, and the gradient of the likelihood."""

from functools import partial

import numpy as np

import anyops
from benchmarks.jobs.job import Job, is_jax, make_covariances, scan_batched

STEP_COUNT = 1000


def make_model(rng, n, m, dtype):
    f = 0.95 * np.linalg.qr(rng.standard_normal((n, n))).Q
    h = rng.standard_normal((m, n)) / n**0.5
    return f.astype(dtype), h.astype(dtype), np.eye(n, dtype=dtype) / 10


def update(x, p, z, r, f, h, q):
    """Return the new mean and covariance of one track, and its log-likelihood."""
    x, p = f @ x, f @ p @ f.T + q
    factor, error = anyops.cholesky(h @ p @ h.T + r), z - h @ x
    gain = anyops.cholesky_solve(factor, h @ p).T
    cost = anyops.cholesky_logdet(factor) + error @ anyops.cholesky_solve(factor, error)
    return x + gain @ error, p - gain @ (h @ p), -cost / 2


def update_batched(xp, x, p, z, r, f, h, q, *, scores=False):
    x, p = x @ f.T, f @ p @ f.T + q
    projected, error = h @ p, z - x @ h.T
    s = projected @ h.T + r
    solved = xp.linalg.solve(s, xp.concat([projected, error[..., None]], axis=-1))
    gain = solved[..., :-1].mT
    state = x + (gain @ error[..., None])[..., 0], p - gain @ projected
    if not scores:
        return state
    roots = xp.linalg.diagonal(xp.linalg.cholesky(s))
    return *state, -xp.sum(xp.log(roots) + error * solved[..., -1] / 2, axis=-1)


def make_step_job(rng, dtype, sizes, target):
    n = int(rng.choice(sizes))
    m, count = max(n // 2, 1), int(rng.uniform(3e6, 4e6)) // n**2
    model = make_model(rng, n, m, dtype)
    arrays = [
        rng.standard_normal((count, n), dtype),
        make_covariances(rng, count, n, dtype),
        rng.standard_normal((count, m), dtype),
        make_covariances(rng, count, m, dtype),
    ]

    @anyops.vectorize("(n),(n,n),(m),(m,m)->(n),(n,n)")
    def run(x, p, z, r):
        return update(x, p, z, r, *model)[:2]

    def run_batched(xp, *arrays):
        return update_batched(xp, *arrays, *map(xp.asarray, model))

    def prepare_numba():
        from benchmarks.jobs.numba_loops import update_tracks

        return partial(update_tracks, *arrays, *model)

    title = f"Kalman step, n={n}, {count} tracks"
    return Job(title, target, run, arrays, run_batched, others={"numba": prepare_numba})


def _make_series(rng, dtype):
    n, count = int(rng.integers(4, 7)), int(rng.integers(150, 250))
    zs = rng.standard_normal((count, STEP_COUNT, n // 2), dtype)
    return n, make_model(rng, n, n // 2, dtype), [zs, make_covariances(rng, count, n // 2, dtype)]


def _start_batch(xp, zs, n):
    identity = xp.eye(n, dtype=zs.dtype)
    return xp.zeros((len(zs), n), dtype=zs.dtype), xp.broadcast_to(identity, (len(zs), n, n))


def make_smoother_job(rng, dtype):
    n, model, arrays = _make_series(rng, dtype)
    (f, _, q), start = model, (np.zeros(n, dtype), np.eye(n, dtype=dtype))

    @anyops.vectorize("(t,m),(m,m)->(t,n),(n,n)")
    def run(zs, r):
        def filter_step(state, z):
            state = update(*state, z, r, *model)[:2]
            return state, state

        def smooth_step(later, state):
            x, p = state
            predicted = f @ p @ f.T + q
            gain = anyops.cholesky_solve(anyops.cholesky(predicted), f @ p).T
            x, p = x + gain @ (later[0] - f @ x), p + gain @ (later[1] - predicted) @ gain.T
            return (x, p), x

        (x, p), states = anyops.scan(filter_step, start, zs)
        (_, p), xs = anyops.scan(smooth_step, (f @ x, f @ p @ f.T + q), states, reverse=True)
        return xs, p

    def run_batched(xp, zs, r):
        f, h, q = map(xp.asarray, model)

        def filter_step(state, z):
            state = update_batched(xp, *state, *z, r, f, h, q)
            return state, state

        def smooth_step(later, state):
            x, p = state
            projected = f @ p
            predicted = projected @ f.T + q
            gain = xp.linalg.solve(predicted, projected).mT
            x = x + (gain @ (later[0] - x @ f.T)[..., None])[..., 0]
            return (x, p + gain @ (later[1] - predicted) @ gain.mT), (x,)

        series = (xp.moveaxis(zs, 1, 0),)
        (x, p), states = scan_batched(xp, filter_step, _start_batch(xp, zs, n), series)
        states = tuple(xp.flip(own, axis=0) for own in states)
        (_, p), (xs,) = scan_batched(xp, smooth_step, (x @ f.T, f @ p @ f.T + q), states)
        return xp.moveaxis(xp.flip(xs, axis=0), 0, 1), p

    return Job(f"Filter and smoother, n={n}, {len(arrays[0])} tracks", 10, run, arrays, run_batched)


def make_gradient_job(rng, dtype):
    n, (f, h, q), arrays = _make_series(rng, dtype)
    start = np.zeros(n, dtype), np.eye(n, dtype=dtype), 0.0

    @anyops.vectorize("(t,m),(m,m),(n,n)->()", reduction="sum")
    def compute_likelihood(zs, r, q):
        def step(state, z):
            x, p, score = update(*state[:2], z, r, f, h, q)
            return (x, p, state[2] + score), None

        return anyops.scan(step, start, zs)[0][2]

    def run(zs, r):
        likelihood, pullback = anyops.vjp(compute_likelihood, zs, r, q, wrt=(1, 2))
        return likelihood, *(x + x.mT for x in pullback(1.0)[1:])

    def run_batched(xp, zs, r):
        def compute_total(r, q):
            def step(state, z):
                *state, score = update_batched(xp, *state, *z, r, *model, q, scores=True)
                return tuple(state), (score,)

            model, series = (xp.asarray(f), xp.asarray(h)), (xp.moveaxis(zs, 1, 0),)
            return scan_batched(xp, step, _start_batch(xp, zs, n), series)[1][0].sum()

        if is_jax(xp):
            import jax

            likelihood, gradients = jax.value_and_grad(compute_total, (0, 1))(r, q)
        else:
            import torch

            leaves = r.detach().requires_grad_(), torch.tensor(q, requires_grad=True)
            total = compute_total(*leaves)
            likelihood, gradients = total.detach(), torch.autograd.grad(total, leaves)
        return likelihood, *(x + x.mT for x in gradients)

    title = f"Likelihood gradient, n={n}, {len(arrays[0])} tracks"
    return Job(title, 5, run, arrays, run_batched, libraries=("torch", "jax"))
