"""Hard matrices for eigenvalue and singular value solvers, and LAPACK's measures of error."""

import numpy as np
from calls import dense

THRESHOLD = 30
"""LAPACK's bound on an error in units of `n * eps`."""


def adjoint(x):
    return x.conj().mT


def make_spectra(rng, k, eps):
    """Return clustered, graded, rank-deficient and ordinary values of modulus at most 1."""
    steps = np.arange(k)
    return np.array(
        [
            rng.random(k),
            np.ones(k),
            np.zeros(k),
            1 - eps * steps,
            1 - np.sqrt(eps) * rng.random(k),
            np.where(steps == 0, 1, eps),
            np.where(steps == k - 1, eps, 1),
            np.geomspace(1, eps, k),
            np.geomspace(1, eps**3, k),
            steps == 0,
            steps < k / 2,
            np.round(3 * rng.random(k)) / 3,
        ]
    )


def make_hard_matrices(m, n, dtype, *, hermitian=False, seed=0):
    """Return a stack of hard matrices, also at extreme scales, shuffled among easy ones."""
    rng, info, k = np.random.default_rng(seed), np.finfo(dtype), min(m, n)
    wide_dtype, eps = np.result_type(dtype, np.float64).name, float(info.eps)
    spectra = make_spectra(rng, k, eps)
    left, right = (np.linalg.qr(dense(rng, (len(spectra), x, k), wide_dtype)).Q for x in (m, n))
    if hermitian:
        spectra = np.concatenate([spectra, spectra * rng.choice([-1, 1], spectra.shape)])
        left = right = np.concatenate([left, right])
    noise, identity, band = dense(rng, (m, n), wide_dtype), np.eye(m, n), np.eye(m, n, 1)
    grades = np.outer(np.geomspace(1, eps**2, m), np.geomspace(1, eps**2, n))
    structured = [
        noise * grades,
        noise * grades[::-1, ::-1],
        noise * (identity + band) * grades,
        noise * (identity + band) * grades[::-1, ::-1],
        noise * (identity + band) * (rng.random((m, n)) < 0.6),
        noise * (identity + band) * eps ** rng.uniform(0, 3, (m, n)),
        noise * (rng.random((m, n)) < 0.2),
        identity * np.abs(np.arange(n) - (n - 1) / 2) + band,  # Wilkinson's close pairs.
        identity + 2 * eps * band,
        band,
        identity[::-1],
        np.ones((m, n)),
    ]
    if hermitian:
        structured = [x + adjoint(x) for x in structured]
    hard = np.concatenate([left * spectra[:, None, :] @ adjoint(right), structured])
    easy = dense(rng, hard.shape, wide_dtype)
    largest = np.abs(hard).max(axis=(-2, -1), keepdims=True)
    hard = hard / np.where(largest > 0, largest, 1)
    scales = 1, float(info.max) / (2 * max(m, n)), float(info.tiny) / eps**1.5, 1 / eps**2
    stack = np.concatenate([easy, *(scale * hard for scale in scales)])
    if hermitian:
        stack = stack / 2 + adjoint(stack) / 2
    return rng.permutation(stack).astype(dtype)


def measure_errors(x, u, values, vh):
    """Return the worst residual, orthogonality error and value error, over `n * eps`."""
    unit, k = max(x.shape[-2:]) * float(np.finfo(x.dtype).eps), values.shape[-1]
    x, u, values, vh = (own.astype(np.result_type(own, np.float64)) for own in (x, u, values, vh))
    largest = np.abs(x).max(axis=(-2, -1), keepdims=True)
    scale = 2.0 ** np.floor(np.log2(np.where(largest > 0, largest, 1)))
    x, values = x / scale, values / scale[..., 0]
    expected = np.linalg.svdvals(x)
    norms = np.maximum(expected[..., :1], 1)
    residual = (u[..., :k] * values[..., None, :] @ vh[..., :k, :] - x) / norms[..., None]
    errors = [
        residual,
        adjoint(u) @ u - np.eye(u.shape[-1]),
        vh @ adjoint(vh) - np.eye(vh.shape[-2]),
        (np.sort(np.abs(values))[..., ::-1] - expected) / norms,
    ]
    return np.array([np.abs(error).max() for error in errors]) / unit
