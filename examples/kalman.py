"""A Kalman filter over many tracks at once, written once for every array library."""

import argparse
import statistics
import time

import numpy as np

import anyops

# Position and velocity in the plane, of which the position is observed.
MOTION = np.eye(4) + np.eye(4, k=2)
OBSERVATION = np.eye(2, 4)
MOTION_NOISE = 0.01 * np.eye(4)


@anyops.vectorize("(4),(4,4),(2),(2,2)->(4),(4,4)")
def update_track(state, covariance, observed, noise):
    """Predict and update one track."""
    state, covariance = MOTION @ state, MOTION @ covariance @ MOTION.T + MOTION_NOISE
    projected = OBSERVATION @ covariance
    factor = anyops.cholesky(projected @ OBSERVATION.T + noise)
    gain = anyops.cholesky_solve(factor, projected).T
    return state + gain @ (observed - OBSERVATION @ state), covariance - gain @ projected


def update_tracks_with_numpy(state, covariance, observed, noise):
    state, covariance = state @ MOTION.T, MOTION @ covariance @ MOTION.T + MOTION_NOISE
    projected = OBSERVATION @ covariance
    gain = np.linalg.solve(projected @ OBSERVATION.T + noise, projected).mT
    return state + np.matvec(gain, observed - state @ OBSERVATION.T), covariance - gain @ projected


def simulate_tracks(track_count, step_count):
    """Return the arguments of `run_filter` after the first, and the true final states."""
    rng = np.random.default_rng(0)
    truth = rng.standard_normal((track_count, 4))
    deviations = rng.uniform(0.2, 1, (track_count, 1))
    observations = []
    for _ in range(step_count):
        truth = truth @ MOTION.T + 0.1 * rng.standard_normal(truth.shape)
        observations.append(truth[:, :2] + deviations * rng.standard_normal((track_count, 2)))
    prior = np.zeros((track_count, 4)), np.tile(np.eye(4), (track_count, 1, 1))
    return (*prior, deviations[..., None] ** 2 * np.eye(2), *observations), truth


def run_filter(update, state, covariance, noise, *observations):
    for observed in observations:
        state, covariance = update(state, covariance, observed, noise)
    return state


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tracks", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    arrays, truth = simulate_tracks(args.tracks, args.steps)
    estimate = run_filter(update_track, *arrays)
    np.testing.assert_allclose(estimate, run_filter(update_tracks_with_numpy, *arrays), atol=1e-9)

    seconds = {update_track: [], update_tracks_with_numpy: []}
    for update in list(seconds) * 5:
        start = time.perf_counter()
        run_filter(update, *arrays)
        seconds[update].append(time.perf_counter() - start)
    anyops_time, numpy_time = map(statistics.median, seconds.values())
    print(f"position error  {np.std((estimate - truth)[:, :2]):.2f}")
    print(f"anyops {anyops_time:.3f} s, NumPy {numpy_time:.3f} s")
    print(f"speed-up        {numpy_time / anyops_time:.1f}×")


if __name__ == "__main__":
    main()
