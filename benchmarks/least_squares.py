"""Data and peers for `qr`, `lstsq`, `det` and `cholesky_update`.

Peers return the same outputs as anyops where that adds no work. The signs of their QR factors are
normalized outside the timing.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import torch


def make_lstsq_arguments(
    draw: Callable[[tuple[int, ...]], Any], batch: tuple[int, ...], m: int, n: int, layout: str
) -> list[Any]:
    """`layout` may contain `broadcast`, for one design matrix, and `weighted`."""
    a = draw((*(() if "broadcast" in layout else batch), m, n))
    a += np.eye(m, n, dtype=a.dtype) * (1 + n**0.5)
    arrays = [a, draw((*batch, m, 1))]
    return [*arrays, draw((*batch, m)) + 1] if "weighted" in layout else arrays


def align_qr_signs(q: Any, r: Any) -> list[Any]:
    signs = np.sign(r.diagonal(0, -2, -1))
    return [q * signs[..., None, :], r * signs[..., None]]


def _make_lstsq(xp: Any, solve: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Return a peer that gives the solution alone, by an orthogonal factorization."""

    def lstsq(a: Any, b: Any, weights: Any = None) -> Any:
        if weights is not None:
            roots = xp.sqrt(weights)[..., None]
            a, b = a * roots, b * roots
        if a.ndim < b.ndim:  # One design matrix: its pseudoinverse, and then one product.
            return (b[..., 0] @ xp.linalg.pinv(a).mT)[..., None]
        return solve(a, b)

    return lstsq


def _solve_with_numpy(a: Any, b: Any) -> Any:
    if a.ndim == 2:
        return np.linalg.lstsq(a, b)[0]
    r = np.linalg.qr(np.concatenate([a, b], axis=-1), "r")[..., : a.shape[-1], :]
    return np.linalg.solve(r[..., :-1], r[..., -1:])


def _solve_with_torch(a: Any, b: Any) -> Any:
    return torch.linalg.lstsq(a, b, driver="gels").solution


def _solve_with_jax(a: Any, b: Any) -> Any:
    r = jnp.linalg.qr(jnp.concatenate([a, b], axis=-1), "r")[..., : a.shape[-1], :]
    return jsl.solve_triangular(r[..., :-1], r[..., -1:])


def _create_peers(xp: Any, solve: Callable[[Any, Any], Any]) -> dict[str, Callable[..., Any]]:
    return {
        "cholesky_update": lambda factor, v: xp.linalg.cholesky(factor @ factor.mT + v * v.mT),
        "det": xp.linalg.det,
        "lstsq": _make_lstsq(xp, solve),
        "qr": lambda x: tuple(xp.linalg.qr(x)),
    }


PEERS = {
    "numpy": _create_peers(np, _solve_with_numpy),
    "torch": _create_peers(torch, _solve_with_torch),
    "jax": _create_peers(jnp, _solve_with_jax),
}
