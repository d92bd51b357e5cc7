"""The suite must detect a backend that reintroduces each kind of numerical fault."""

import re

import numpy as np
import pytest
from anyops_conformance import load_target, run

import anyops


class AmplifiesRoundingNoise(anyops.Backend):
    def lu_factor(self, x):
        lu, pivots = super().lu_factor(x)
        noise = np.finfo(x.dtype).eps * abs(x).max((-2, -1), keepdims=True)
        return np.where((lu != 0) & (abs(lu) < 4 * noise), 1e4 * lu, lu), pivots


class DropsNonfiniteEntries(anyops.Backend):
    def lu_factor(self, x):
        return super().lu_factor(np.where(np.isfinite(x), x, 0))


class NeverRetries(anyops.Backend):
    def retry(self, attempt, parameters, x, outputs):
        return outputs


class RoundsPivotsUp(anyops.Backend):
    def cholesky(self, x):
        return super().cholesky(
            x * (1 + 20 * np.finfo(x.dtype).eps * np.eye(x.shape[-1], dtype=x.dtype))
        )


class RepairsOnlyInProportion(anyops.Backend):
    def retry(self, attempt, parameters, x, outputs):
        return super().retry(attempt, [value for value in parameters if value > 0], x, outputs)


class SubtractsTheSquares(anyops.Backend):
    def pairwise_matmul(self, x, y):
        return (x @ y) ** 2 - x**2 @ y**2


class SumsFailedProducts(anyops.Backend):
    def pull_back(self, task, needs_gradient, *arrays):
        result = arrays[1]  # Its product with a zero cotangent is NaN for a failed matrix.
        return tuple(x + 0 * result.sum() for x in super().pull_back(task, needs_gradient, *arrays))


FAULTS = {
    AmplifiesRoundingNoise: "inv:numerics",
    DropsNonfiniteEntries: "slogdet:numerics",
    NeverRetries: "solve:numerics",
    RoundsPivotsUp: "cholesky:numerics",
    RepairsOnlyInProportion: "cholesky_jitter:numerics",
    SubtractsTheSquares: "fusion_squared_mat_sub:numerics",
    SumsFailedProducts: "cholesky_solve:failed-gradient",
}


def run_check(backend, name):
    anyops.register_backend("numpy", backend)
    try:
        with np.errstate(all="ignore"):
            (result,) = run(load_target("numpy"), f"^{name}$")
    finally:
        anyops.register_backend("numpy", None)
    return result.finding


@pytest.mark.parametrize("backend", FAULTS)
def test_an_injected_fault_is_detected(backend):
    assert run_check(anyops.Backend, FAULTS[backend]) is None
    finding = run_check(backend, FAULTS[backend])
    # A wrong outcome, rather than a crash of the faulty backend.
    assert re.search("is wrong for|was accepted|changed the gradient|on_error", finding.problem)
