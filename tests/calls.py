"""A valid call of every array operator, on NumPy arrays."""

import numpy as np
import scipy.linalg

SPECTRAL = (
    *("eigh", "eigvalsh", "hermitian_log", "hermitian_power", "matrix_exp"),
    *("matrix_rank", "pinv", "polar", "svdvals"),
)
"""They share the plumbing of `svd`, which stands for them in the costly generic tests."""
FLOATING = (
    "cholesky",
    "cholesky_inverse",
    "cholesky_jitter",
    "cholesky_logdet",
    "cholesky_solve",
    "cholesky_update",
    "det",
    "fusion_squared_mat_sub",
    "inv",
    "lstsq",
    "lu_factor",
    "lu_solve",
    "lu_unpack",
    "lu_unpack_grad",
    "matmul",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
)
UNTILED = ("cholesky_update", "lstsq", "qr", "svd")
"""On Dask these need a square matrix to fit `array.chunk-size`."""
LOGICAL = ("logical_and", "logical_not", "logical_or", "logical_xor")


def parts(result):
    return result if isinstance(result, tuple) else (result,)


def dense(rng, shape, dtype="float64"):
    x = rng.standard_normal(shape)
    return np.array(x + 1j * rng.standard_normal(shape) if dtype.startswith("c") else x, dtype)


def call(name, batch=(2,), n=3, dtype="float64", *, r=2, seed=0):
    """`(arrays, options)` with well-conditioned matrices that still need pivoting."""
    rng = np.random.default_rng(seed)
    noise, b = dense(rng, (*batch, n, n), dtype), dense(rng, (*batch, n, r), dtype)
    identity = np.eye(n, dtype=dtype)
    definite = noise @ noise.conj().mT / max(n, 1) + identity
    general = rng.permutation(definite + noise / (4 * max(n, 1)), axis=-2)
    if name in ("lu_solve", "lu_unpack"):
        lu, pivots = general.copy(), np.zeros((*batch, n), "int32")
        for place in np.ndindex(batch):
            lu[place], pivots[place] = scipy.linalg.lu_factor(general[place])
        return (lu, pivots + 1, b)[: 3 if name == "lu_solve" else 2], {}
    if name in ("eigh", "eigvalsh", "hermitian_log", "hermitian_power"):
        return (definite,), {"exponent": 0.3} if name == "hermitian_power" else {}
    if name == "svd":  # Its vectors are well-conditioned only if the values are far apart.
        return (noise / 8 + np.diag(np.arange(n, dtype=dtype) + 1)[::-1],), {}
    if name in SPECTRAL:
        return (general,), {}
    if name in ("cholesky", "cholesky_jitter"):
        return (definite,), {}
    if name == "cholesky_update":  # Small enough for a downdate.
        return (np.linalg.cholesky(definite), b / (4 * max(n * r, 1) ** 0.5)), {}
    if name == "det":  # In range at any size.
        logs = np.linalg.slogdet(general).logabsdet
        return (general / np.exp(logs / max(n, 1))[..., None, None],), {}
    if name in ("lstsq", "qr"):
        return (general, b)[: 1 + (name == "lstsq")], {}
    if name.startswith("cholesky"):
        return (np.linalg.cholesky(definite), b)[: 2 if name == "cholesky_solve" else 1], {}
    if name == "solve_triangular":
        return (definite, b), {"upper": True}
    if name in ("solve", "matmul", "fusion_squared_mat_sub"):
        return (general, b), {}
    if name in ("inv", "slogdet", "lu_factor"):
        return (general,), {}
    if name == "lu_unpack_grad":
        return (general, noise), {}
    sparse = [x * rng.integers(2, size=x.shape).astype(dtype) for x in (general, noise)]
    return tuple(sparse[: 1 if name == "logical_not" else 2]), {}
