"""One EM step of a Gaussian mixture with full covariances."""

import numpy as np

import anyops
from benchmarks.jobs.job import Job, make_covariances


@anyops.vectorize("(d)->(k),(k,d),(k,d,d)", reduction="sum")
def sum_moments(x, *, whitening, offsets, log_weights):
    scores = log_weights - ((whitening @ x - offsets) ** 2).sum(-1) / 2
    shares = np.exp(scores - scores.max())
    shares = shares / shares.sum()
    return shares, np.outer(shares, x), shares[:, None, None] * np.outer(x, x)


def sum_moments_batched(xp, x, *, whitening, offsets, log_weights):
    k, d = offsets.shape
    errors = xp.reshape(x @ xp.reshape(whitening, (k * d, d)).T, (-1, k, d)) - offsets
    scores = log_weights - xp.einsum("nkd,nkd->nk", errors, errors) / 2
    shares = xp.exp(scores - xp.max(scores, axis=1, keepdims=True))
    shares = shares / xp.sum(shares, axis=1, keepdims=True)
    second = xp.stack([(shares[:, i, None] * x).T @ x for i in range(k)])
    counts = xp.ones_like(x[:, 0]) @ shares  # NumPy's sum along axis 0 loses 3 digits in float32.
    return counts, shares.T @ x, second


def update_parameters(counts, first, second):
    means = first / counts[:, None]
    return means, second / counts[:, None, None] - means[:, :, None] * means[:, None, :]


def make_job(rng, dtype):
    k, d, count = int(rng.integers(4, 9)), int(rng.integers(3, 9)), int(rng.integers(3e5, 4e5))
    means, covariances = rng.standard_normal((k, d), dtype), make_covariances(rng, k, d, dtype)
    x = means[rng.integers(k, size=count)] + rng.standard_normal((count, d), dtype)
    whitening = np.linalg.inv(np.linalg.cholesky(covariances))
    model = {
        "whitening": whitening,
        "offsets": np.matvec(whitening, means),
        "log_weights": np.linalg.slogdet(whitening).logabsdet - np.log(k, dtype=dtype),
    }

    def run_batched(xp, x):
        own = {name: xp.asarray(value) for name, value in model.items()}
        return update_parameters(*sum_moments_batched(xp, x, **own))

    def prepare_scikit_learn():
        from sklearn.mixture import GaussianMixture

        mixture = GaussianMixture(k, reg_covar=0)

        def run_step():  # `fit` would add a second E step.
            mixture.weights_, mixture.means_ = np.full(k, 1 / k, dtype), means
            mixture.precisions_cholesky_ = whitening.mT
            mixture._m_step(x, mixture._e_step(x)[1])
            return mixture.means_, mixture.covariances_

        return run_step

    return Job(
        f"Mixture EM step, k={k}, d={d}, {count} points",
        5,
        lambda x: update_parameters(*sum_moments(x, **model)),
        [x],
        run_batched,
        others={"scikit-learn": prepare_scikit_learn},
    )
