"""Benchmark cases and their NumPy operands."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import anyops
from benchmarks import spectra
from benchmarks.least_squares import make_lstsq_arguments


@dataclass(frozen=True)
class Case:
    op: str
    n: int
    count: int | None = None
    """The number of matrices; `None` is one matrix with no batch axis."""
    dtype: str = "float64"
    layout: str = "contiguous"
    """Or `transposed`, or `broadcast`: one matrix (for `matmul`, one `y`) against a stack."""
    columns: int = 1
    """Of `b`, or of `y` in the squared product, whose `x` has `count` rows and `n` columns."""
    gradient: bool = False
    rows: int | None = None
    """Of a tall matrix in an SVD or in `lstsq`, whose `layout` may also contain `weighted`."""

    def __str__(self) -> str:
        size = f"{self.count}×{self.n}" if self.count else str(self.n)
        notes = [
            f"m={self.rows}" * bool(self.rows),
            f"r={self.columns}" * (self.columns > 1),
            self.layout * (self.layout != "contiguous"),
            "gradient" * self.gradient,
        ]
        return " ".join(filter(None, [self.op, size, self.dtype, *notes]))


def make_stack_case(op: str, n: int, dtype: str, megabytes: float = 30, **options: Any) -> Case:
    count = max(int(megabytes * 1e6 / (n * n * np.dtype(dtype).itemsize)), 2)
    return Case(op, n, count, dtype, **options)


def draw_uniform(rng: np.random.Generator, shape: tuple[int, ...], dtype: str) -> Any:
    """Return entries whose real and imaginary parts are uniform in [-0.5, 0.5)."""
    real = np.finfo(dtype).dtype
    parts = rng.random((*shape, 2 if dtype.startswith("complex") else 1), real) - real.type(0.5)
    return parts.view(dtype)[..., 0]


def make_arguments(case: Case, rng: np.random.Generator) -> list[Any]:
    op, n, dtype = case.op, case.n, case.dtype
    batch = (case.count,) if case.count else ()
    if op.endswith("indices"):
        return [n]
    if op.startswith("logical"):
        arrays = [(rng.random((*batch, n, n), "float32") < 0.5).astype(dtype) for _ in range(2)]
        return arrays[: 1 if op == "logical_not" else 2]
    if op == "fusion_squared_mat_sub":
        return [
            draw_uniform(rng, (case.count or n, n), dtype),
            draw_uniform(rng, (n, case.columns), dtype),
        ]
    if op in spectra.OPERATORS:
        return [spectra.make_matrices(op, draw_uniform(rng, (*batch, case.rows or n, n), dtype))]
    if op == "lstsq":
        draw = partial(draw_uniform, rng, dtype=dtype)
        return make_lstsq_arguments(draw, batch, case.rows or n, n, case.layout)
    operand_batch = () if case.layout == "broadcast" else batch
    if op in ("matmul", "lu_unpack_grad"):
        arrays = [
            draw_uniform(rng, (*batch, n, n), dtype),
            draw_uniform(rng, (*operand_batch, n, n), dtype),
        ]
    else:
        arrays = _make_operands(op, draw_uniform(rng, (*operand_batch, n, n), dtype), rng)
        if "solve" in op or op == "cholesky_update":
            arrays.append(draw_uniform(rng, (*batch, n, case.columns), dtype))
    # anyops may have made the factors, so their memory order is set here for all libraries.
    arrays = [x.copy() for x in arrays]
    if case.layout == "transposed":
        arrays[0] = arrays[0].mT.copy().mT
    return arrays


def _make_operands(op: str, x: Any, rng: np.random.Generator) -> list[Any]:
    """Return well-conditioned operands for `op`. General matrices require pivoting."""
    n = x.shape[-1]
    x = x + x.conj().mT
    x += np.eye(n, dtype=x.dtype) * (1 + 2 * n**0.5)
    if op in ("cholesky", "cholesky_jitter"):
        return [x]
    if op.startswith("cholesky") or op == "solve_triangular":
        return [anyops.cholesky(x)]
    if op == "det":  # Keeps the determinant in range.
        x /= 1 + 2 * n**0.5
    x = np.take_along_axis(x, rng.random((*x.shape[:-1], 1)).argsort(axis=-2), axis=-2)
    return list(anyops.lu_factor(x)) if op in ("lu_solve", "lu_unpack") else [x]
