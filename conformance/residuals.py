"""Backward errors as LAPACK's tests define them. Each is a few eps for a stable algorithm."""

import numpy as np

from .matrices import HostArray


def _compute_norms(x: HostArray) -> HostArray:
    """Return the 1-norm of each matrix. It squares no entry, so it does not overflow."""
    return np.asarray(np.abs(x).sum(axis=-2).max(axis=-1, initial=0))


def _compute_max_ratio(errors: HostArray, norms: HostArray, n: int) -> float:
    return float(np.max(np.where(errors == 0, 0, errors / norms), initial=0)) / max(n, 1)


def compute_factorization_error(product: HostArray, a: HostArray) -> float:
    return _compute_max_ratio(_compute_norms(product - a), _compute_norms(a), max(a.shape[-2:]))


def compute_solution_error(a: HostArray, x: HostArray, b: HostArray) -> float:
    return _compute_max_ratio(
        _compute_norms(a @ x - b), _compute_norms(a) * _compute_norms(x), a.shape[-1]
    )


def compute_inverse_error(a: HostArray, inverse: HostArray) -> float:
    """Use the smaller of the left and right residuals, since stability bounds only one."""
    identity = np.eye(a.shape[-1])
    errors = np.minimum(
        _compute_norms(a @ inverse - identity), _compute_norms(inverse @ a - identity)
    )
    return _compute_max_ratio(errors, _compute_norms(a) * _compute_norms(inverse), a.shape[-1])
