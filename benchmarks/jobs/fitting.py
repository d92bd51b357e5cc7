"""Levenberg–Marquardt fits of a Gaussian peak over a constant background."""

import numpy as np

import anyops
from benchmarks.jobs.job import Job, is_jax

MAX_ITERATIONS, INITIAL_DAMPING = 100, 1e-2
TOLERANCE = 1e-5
"""A fit has converged when a step changes its cost by less than this fraction."""


@anyops.vectorize("(m),(4)->(4),()")
def fit_peak(y, guess, *, t):
    def compute_residuals(parameters):
        height, center, sharpness, background = parameters
        return height * np.exp(-sharpness * (t - center) ** 2) + background - y

    def improve(state):
        parameters, cost, damping, _ = state
        j = anyops.jacobian(compute_residuals)(parameters)
        normal = j.T @ j
        factor = anyops.cholesky(normal + damping * np.diag(np.diag(normal)), on_error="nan")
        gradient = j.T @ compute_residuals(parameters)
        trial = parameters - anyops.cholesky_solve(factor, gradient, on_error="nan")
        new_cost = (compute_residuals(trial) ** 2).sum()
        is_better = new_cost < cost
        return (
            np.where(is_better, trial, parameters),
            np.where(is_better, new_cost, cost),
            np.where(is_better, damping / 10, damping * 10),
            abs(cost - new_cost) < TOLERANCE * cost,
        )

    cost = (compute_residuals(guess) ** 2).sum()
    start = guess, cost, np.full_like(cost, INITIAL_DAMPING), np.False_
    return anyops.while_loop(lambda x: ~x[3], improve, start, max_iterations=MAX_ITERATIONS)[:2]


def fit_batched(xp, y, guess, t):
    def evaluate(parameters, y):
        height, center, sharpness, background = (parameters[:, i, None] for i in range(4))
        offset = t - center
        shape = xp.exp(-sharpness * offset**2)
        return height * shape + background - y, shape, offset

    def improve(y, parameters, cost, damping):
        residuals, shape, offset = evaluate(parameters, y)
        slope = parameters[:, :1] * shape * offset
        j = xp.stack(
            [shape, 2 * parameters[:, 2:3] * slope, -slope * offset, xp.ones_like(y)], axis=1
        )
        normal = j @ j.mT * (1 + damping[:, None, None] * xp.eye(4, dtype=y.dtype))
        trial = parameters - xp.linalg.solve(normal, j @ residuals[..., None])[..., 0]
        new_cost = xp.sum(evaluate(trial, y)[0] ** 2, axis=1)
        is_better = new_cost < cost
        return (
            xp.where(is_better[:, None], trial, parameters),
            xp.where(is_better, new_cost, cost),
            xp.where(is_better, damping / 10, damping * 10),
            abs(cost - new_cost) < TOLERANCE * cost,
        )

    cost = xp.sum(evaluate(guess, y)[0] ** 2, axis=1)
    state = [guess + 0, cost, xp.full_like(cost, INITIAL_DAMPING), cost < 0]
    if is_jax(xp):
        import jax

        def run_step(carry):
            count, *old = carry
            new = improve(y, *old[:3])
            return [
                count + 1,
                *(xp.where(old[3], a.T, b.T).T for a, b in zip(old, new, strict=True)),
            ]

        return jax.lax.while_loop(
            lambda carry: (carry[0] < MAX_ITERATIONS) & ~carry[4].all(), run_step, [0, *state]
        )[1:3]
    for _ in range(MAX_ITERATIONS):  # Only the unfinished fits are computed.
        (active,) = xp.nonzero(~state[3])
        if not len(active):
            break
        for old, new in zip(
            state, improve(y[active], *(x[active] for x in state[:3])), strict=True
        ):
            old[active] = new
    return state[:2]


def make_job(rng, dtype):
    m, count = int(rng.integers(24, 65)), int(rng.integers(20_000, 30_000))
    t = np.linspace(-3, 3, m, dtype=dtype)
    height, center, sharpness, background = rng.uniform(
        [2, -1, 0.7, 0], [4, 1, 2, 1], (count, 4)
    ).T[..., None]
    y = (
        height * np.exp(-sharpness * (t - center) ** 2)
        + background
        + rng.normal(0, 0.1, (count, m))
    )
    guess = np.stack([np.ptp(y, axis=1), t[y.argmax(1)], np.ones(count), y.min(1)], axis=1)
    return Job(
        f"Levenberg–Marquardt, {m} points, {count} fits",
        10,
        lambda y, guess: fit_peak(y, guess, t=t),
        [y.astype(dtype), guess.astype(dtype)],
        lambda xp, y, guess: fit_batched(xp, y, guess, xp.asarray(t)),
        tolerance=1e-3,  # Rounding can end a fit one step sooner.
    )
