"""The fastest idiomatic form of each operator in each peer library, with input checks off."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import scipy.linalg as sl
import torch
from jax import lax

from benchmarks import least_squares, spectra

PeerTable = dict[str, Callable[..., Any]]


def _create_common_peers(xp: Any) -> PeerTable:
    """Return the functions whose source is identical for NumPy, PyTorch and JAX."""
    return {
        "cholesky": xp.linalg.cholesky,
        "cholesky_jitter": xp.linalg.cholesky,  # No matrix fails, so there is no retry.
        "cholesky_logdet": lambda x: 2 * xp.log(xp.abs(xp.diagonal(x, 0, -2, -1))).sum(-1),
        "fusion_squared_mat_sub": lambda x, y: (x @ y) ** 2 - (x * x) @ (y * y),
        "inv": xp.linalg.inv,
        "lu_unpack_grad": lambda lower, upper: xp.tril(lower, -1) + xp.triu(upper),
        "matmul": xp.matmul,
        "slogdet": lambda a: tuple(xp.linalg.slogdet(a)),
        "solve": xp.linalg.solve,
        **{
            f"logical_{name}": getattr(xp, f"logical_{name}")
            for name in ("and", "or", "xor", "not")
        },
    }


def _unpack_lu_with_jax(lu: Any, pivots: Any) -> Any:
    n = lu.shape[-1]
    order = lax.linalg.lu_pivots_to_permutation(pivots, n)
    permutation = (jnp.arange(n)[:, None] == order[..., None, :]).astype(lu.dtype)
    return permutation, jnp.tril(lu, -1) + jnp.eye(n, dtype=lu.dtype), jnp.triu(lu)


def _broadcast_jax_batch(x: Any, b: Any) -> Any:
    return jnp.broadcast_to(x, (*b.shape[:-2], *x.shape[-2:]))


def _invert_cholesky_with_scipy(factor: Any) -> Any:
    return sl.cho_solve(
        (factor, True), np.eye(factor.shape[-1], dtype=factor.dtype), check_finite=False
    )


PEERS: dict[str, PeerTable] = {
    "numpy": _create_common_peers(np)
    | {"triu_indices": np.triu_indices, "tril_indices": np.tril_indices},
    "scipy": {
        "cholesky": lambda x: sl.cholesky(x, lower=True, check_finite=False),
        "cholesky_inverse": _invert_cholesky_with_scipy,
        "cholesky_solve": lambda factor, b: sl.cho_solve((factor, True), b, check_finite=False),
        "inv": lambda a: sl.inv(a, check_finite=False, assume_a="general"),
        "lu_factor": lambda x: sl.lu_factor(x, check_finite=False),
        # SciPy changes the pivots during a call, so threads that share them corrupt memory.
        "lu_solve": lambda lu, pivots, b: sl.lu_solve((lu, pivots.copy()), b, check_finite=False),
        "solve": lambda a, b: sl.solve(a, b, check_finite=False, assume_a="general"),
        "solve_triangular": lambda a, b: sl.solve_triangular(a, b, lower=True, check_finite=False),
    },
    "torch": _create_common_peers(torch)
    | {
        "cholesky_inverse": torch.cholesky_inverse,
        "cholesky_solve": lambda factor, b: torch.cholesky_solve(b, factor),
        "lu_factor": torch.linalg.lu_factor,
        "lu_solve": torch.linalg.lu_solve,
        "lu_unpack": torch.lu_unpack,
        "solve_triangular": lambda a, b: torch.linalg.solve_triangular(a, b, upper=False),
        "triu_indices": lambda n: torch.triu_indices(n, n),
        "tril_indices": lambda n: torch.tril_indices(n, n),
    },
    "jax": _create_common_peers(jnp)
    | {
        "cholesky_inverse": lambda factor: jsl.cho_solve(
            (factor, True),
            _broadcast_jax_batch(jnp.eye(factor.shape[-1], dtype=factor.dtype), factor),
        ),
        "cholesky_solve": lambda factor, b: jsl.cho_solve(
            (_broadcast_jax_batch(factor, b), True), b
        ),
        "lu_factor": jsl.lu_factor,
        "lu_solve": lambda lu, pivots, b: jsl.lu_solve((lu, pivots), b),
        "lu_unpack": _unpack_lu_with_jax,
        "solve_triangular": lambda a, b: jsl.solve_triangular(
            _broadcast_jax_batch(a, b), b, lower=True
        ),
        "triu_indices": jnp.triu_indices,
        "tril_indices": jnp.tril_indices,
    },
}

PEERS["numpy"] |= spectra.create_peers(np, sl.expm)
PEERS["torch"] |= spectra.create_peers(torch, torch.linalg.matrix_exp)
PEERS["jax"] |= spectra.create_peers(jnp, jsl.expm)
for _name, _table in least_squares.PEERS.items():
    PEERS[_name] |= _table

ZERO_BASED_PIVOTS = ("scipy", "jax")
