"""A backend to copy. array-api-strict stands for your library, and LAPACK for its native code."""

import numpy as np
from scipy.linalg import get_lapack_funcs

import anyops


class SampleBackend(anyops.Backend):
    """Two native kernels. The LU factorization and the triangular solve stay portable."""

    def cholesky(self, x):
        matrices = np.from_dlpack(x)
        factors = np.empty_like(matrices)
        potrf = get_lapack_funcs("potrf", dtype=matrices.dtype)
        for index in np.ndindex(matrices.shape[:-2]):
            factor, failed = potrf(matrices[index], lower=True)
            # A kernel never raises for its values: it shows failure on the diagonal.
            factors[index] = np.nan if failed else factor
        return self.xp.asarray(factors, device=x.device)

    def matmul(self, x, y):
        return self.xp.asarray(np.from_dlpack(x) @ np.from_dlpack(y), device=x.device)
