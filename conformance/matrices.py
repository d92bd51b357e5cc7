"""Dense random matrices of chosen condition and scale, after LAPACK's test generators."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .recipe import Recipe, Shape

HostArray = NDArray[Any]

DEFAULT_CONDITION = 10.0


def conjugate_transpose(x: HostArray) -> HostArray:
    return np.conj(np.swapaxes(x, -1, -2))


def cast_to_double(x: HostArray) -> HostArray:
    """Return a floating array in double precision, and any other array unchanged."""
    return x.astype(np.result_type(x, np.float64)) if x.dtype.kind in "fc" else x


def sample_gaussian(
    rng: np.random.Generator, shape: Shape, dtype: str | np.dtype[Any]
) -> HostArray:
    """Return double-precision entries of unit variance, complex if `dtype` is."""
    real = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        return np.asarray((real + 1j * rng.standard_normal(shape)) / np.sqrt(2))
    return real


class MatrixGenerator:
    """Builds a recipe's matrices in double precision; `cast` rounds them to its dtype."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.rng = np.random.default_rng(recipe.seed)
        self.batch, self.second_batch = recipe.get_operand_batches()
        self.condition, self.scale = DEFAULT_CONDITION, 1.0
        if recipe.regime == "ill-conditioned":
            self.condition = 0.1 / float(np.finfo(recipe.dtype).eps)
        elif recipe.regime in ("tiny", "huge"):
            # The smallest scale at which a matrix's rounding errors are still normal numbers.
            info = np.finfo(recipe.dtype)
            min_scale = 16 * float(info.tiny) / float(info.eps)
            self.scale = min_scale if recipe.regime == "tiny" else 1 / min_scale

    @property
    def error_gain(self) -> float | None:
        """The factor by which a factorization may amplify rounding errors; None if unbounded."""
        return (
            None if self.condition > DEFAULT_CONDITION else self.condition * max(self.recipe.n, 1)
        )

    def cast(self, x: HostArray) -> HostArray:
        return x.astype(self.recipe.dtype)

    def generate_operand(
        self, shape: Shape, *, second: bool = False, scale: float = 1.0
    ) -> HostArray:
        """Return independent entries of shape `(*batch, *shape)`, in the operand's dtype."""
        dtype = (second and self.recipe.second_dtype) or self.recipe.dtype
        shape = (*(self.second_batch if second else self.batch), *shape)
        if np.dtype(dtype).kind == "i":
            return self.rng.integers(-9, 10, shape).astype(dtype)
        return np.asarray(scale * sample_gaussian(self.rng, shape, dtype), dtype=dtype)

    def generate_general(self, m: int, n: int, *, condition: float | None = None) -> HostArray:
        """Return matrices whose singular values decrease geometrically from 1 to 1 / condition."""
        k = min(m, n)
        spectrum = np.geomspace(1, 1 / (condition or self.condition), k)
        return np.asarray(
            self._generate_orthonormal(m, k)
            * spectrum
            @ conjugate_transpose(self._generate_orthonormal(n, k))
        )

    def generate_positive_definite(self, n: int) -> HostArray:
        root = self.generate_general(n, n, condition=self.condition**0.5)
        product = root @ conjugate_transpose(root)
        return np.asarray((product + conjugate_transpose(product)) / 2)

    def generate_lower_triangular(self, n: int, *, condition: float | None = None) -> HostArray:
        """The diagonal is positive. Unlike `tril`, QR preserves the singular values."""
        upper = np.linalg.qr(self.generate_general(n, n, condition=condition), mode="r")
        return conjugate_transpose(
            upper * np.sign(np.diagonal(upper, axis1=-2, axis2=-1).real)[..., None]
        )

    def generate_phases(self, n: int) -> HostArray:
        """Return numbers of modulus 1, which are signs for a real dtype."""
        values = self._sample_gaussian(n)
        return np.asarray(values / np.abs(values))

    def generate_pivots(self, m: int, n: int) -> HostArray:
        k = min(m, n)
        return self.rng.integers(np.arange(1, k + 1), m + 1, (*self.batch, k)).astype(np.int32)

    def fill_unread_triangle(
        self, lower: HostArray, *, upper: bool, diagonal: bool = False
    ) -> HostArray:
        """Return `lower` or its adjoint, with noise or NaN in the entries that must not be read."""
        n = lower.shape[-1]
        unread_values = (
            np.nan if self.recipe.regime == "degenerate" else self._sample_gaussian(n, n)
        )
        filled = np.where(np.tri(n, k=-1 if diagonal else 0, dtype=bool), lower, unread_values)
        return self.cast(np.ascontiguousarray(conjugate_transpose(filled)) if upper else filled)

    def sample_batch_mask(self) -> HostArray:
        """Return a batch mask that is true for the last matrix and about a third of the others."""
        mask = np.asarray(self.rng.random(self.batch) < 1 / 3)
        mask.reshape(-1)[-1:] = True
        return mask

    def _sample_gaussian(self, *shape: int) -> HostArray:
        return sample_gaussian(self.rng, (*self.batch, *shape), self.recipe.dtype)

    def _generate_orthonormal(self, rows: int, columns: int) -> HostArray:
        return np.asarray(
            np.linalg.qr(self._sample_gaussian(rows, columns)).Q
            * self.generate_phases(1)[..., None]
        )
