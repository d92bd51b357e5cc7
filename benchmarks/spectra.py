"""The cases, data and peers for eigenvalues, singular values and matrix functions."""

from collections.abc import Callable
from typing import Any

import numpy as np

OPTIONS: dict[str, dict[str, Any]] = {
    "hermitian_power": {"exponent": 0.5},
    "svd": {"full_matrices": False},
}
OPERATORS = (
    *("eigh", "eigvalsh", "svd", "svdvals", "pinv", "matrix_rank", "polar"),
    *("matrix_exp", "hermitian_power", "hermitian_log"),
)
UNIQUE_OUTPUT_INDICES = {"eigh": 0, "svd": 1}
"""Libraries choose different signs for vectors, so only the values are compared."""


def make_matrices(op: str, noise: Any) -> Any:
    """Return random matrices: of condition below 100 where the result depends on it."""
    m, n = noise.shape[-2:]
    if op.startswith("eig"):
        return noise + noise.conj().mT
    if op.startswith("hermitian"):
        return noise @ noise.conj().mT / n + np.eye(n, dtype=noise.dtype) / 100
    if op in ("pinv", "matrix_rank", "polar"):
        return noise + np.eye(m, n, dtype=noise.dtype)[::-1] * n**0.5
    return noise * (4 / n**0.5)


def create_peers(xp: Any, exponentiate: Callable[[Any], Any]) -> dict[str, Any]:
    """Return each operator as a user of NumPy, PyTorch or JAX would write it."""

    def apply_function(function: Callable[[Any], Any], x: Any) -> Any:
        values, vectors = xp.linalg.eigh(x)
        return vectors * function(values)[..., None, :] @ vectors.conj().mT

    def compute_polar(x: Any) -> Any:
        u, values, vh = xp.linalg.svd(x, full_matrices=False)
        return u @ vh, vh.conj().mT * values[..., None, :] @ vh

    names = ("eigh", "eigvalsh", "svdvals", "pinv", "matrix_rank")
    return {name: getattr(xp.linalg, name) for name in names} | {
        "hermitian_log": lambda x: apply_function(xp.log, x),
        "hermitian_power": lambda x: apply_function(xp.sqrt, x),
        "matrix_exp": exponentiate,
        "polar": compute_polar,
        "svd": lambda x: xp.linalg.svd(x, full_matrices=False),
    }
