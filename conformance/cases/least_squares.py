"""Cases for `qr`, `lstsq`, `det` and `cholesky_update`, with their textbook references."""

from dataclasses import replace
from typing import Any

import numpy as np

import anyops

from .. import reference, residuals
from ..case import (
    NON_SQUARE_INPUTS,
    Call,
    Case,
    FaultInjection,
    InvalidInput,
    Options,
    get_real_dtype,
    make_ones,
)
from ..matrices import HostArray, MatrixGenerator, conjugate_transpose
from ..recipe import Recipe
from .lu import generate_general_operand

#: Fewer than the default, because each stack compiles separate kernels.
LARGE_STACKS = (
    Recipe("float64", batch=(1003,), broadcast="first", m=9, n=5, r=2),
    Recipe("float32", batch=(3, 23), m=13, n=11, r=None, layout=1),
    Recipe("complex128", m=133, n=131, r=1, layout=3),
)


def orthogonalize(basis: HostArray, x: HostArray) -> HostArray:
    """Project `basis` out of `x` by classical Gram-Schmidt with one reorthogonalization."""
    for _ in range(2):
        x = x - basis @ (conjugate_transpose(basis) @ x)
    return x


def compute_qr(x: HostArray, *, mode: str = "reduced") -> tuple[HostArray | None, HostArray]:
    """Requires independent leading columns. The non-unique columns of a complete `Q` are zero."""
    m, k = x.shape[-2], min(x.shape[-2:])
    q = np.zeros((*x.shape[:-1], m if mode == "complete" else k), x.dtype)
    for j in range(k):
        column = orthogonalize(q[..., :j], x[..., j : j + 1])
        column = column / np.abs(column).max(axis=-2, keepdims=True)
        q[..., j : j + 1] = column / np.linalg.norm(column, axis=-2, keepdims=True)
    return None if mode == "r" else q, np.triu(conjugate_transpose(q) @ x)


def build_qr(generator: MatrixGenerator, options: Options) -> Call:
    m, n, is_plain = generator.recipe.m, generator.recipe.n, generator.recipe.regime == "plain"
    if not is_plain:  # The factors are not unique, so only the residual is checked.
        return Call((generate_general_operand(generator, m, n),), options, error_gain=None)
    if options.get("mode") == "complete":
        m = min(m, n)
    k = min(m, n)
    x = np.concatenate(
        [generator.generate_general(m, k), generator.generate_general(m, n - k)], axis=-1
    )
    return Call((generator.cast(x),), options, error_gain=generator.condition * max(m, n))


def compute_qr_residual(
    result: tuple[HostArray | None, HostArray], x: HostArray, **options: str
) -> float:
    q, r = result
    if q is None:
        scale = np.abs(x).max(initial=0) or 1
        x, r = x / scale, r / scale
        return residuals.compute_factorization_error(
            conjugate_transpose(r) @ r, conjugate_transpose(x) @ x
        ) / max(len(x.T), 1)
    identity = np.broadcast_to(np.eye(q.shape[-1]), (*q.shape[:-2], q.shape[-1], q.shape[-1]))
    errors = (
        residuals.compute_factorization_error(q @ r, x),
        residuals.compute_factorization_error(conjugate_transpose(q) @ q, identity),
    )
    return float(np.max(errors))


def evaluate_qr_invariants(
    result: tuple[HostArray | None, HostArray], x: HostArray, **options: str
) -> Options:
    r = result[1]
    return {
        "R is zero below its diagonal": np.tril(r, -1) == 0,
        "the diagonal of R is real and not negative": reference.get_diagonal(r)
        == abs(reference.get_diagonal(r)),
    }


def compute_lstsq(
    a: HostArray, b: HostArray, weights: HostArray | None = None, *, vector: bool = False
) -> tuple[HostArray, HostArray, HostArray]:
    """Requires the nonzero columns of `a` to be well-conditioned and of full rank."""
    is_vector = vector or b.ndim == 1
    b = b[..., None] if is_vector else b
    if weights is not None:
        roots = np.sqrt(weights)[..., None]
        a, b = (np.where(roots == 0, 0, x * roots) for x in (a, b))
    scale = np.abs(a).max(initial=0) or 1
    scaled, (m, n) = a / scale, a.shape[-2:]
    if m < n:
        gram, rank = scaled @ conjugate_transpose(scaled), np.full(a.shape[:-2], m)
        solution = conjugate_transpose(scaled) @ reference.solve(gram, b / scale)
    else:
        is_zero = ~np.any(a != 0, axis=-2)
        gram, rank = (
            conjugate_transpose(scaled) @ scaled + is_zero[..., None] * np.eye(n),
            n - is_zero.sum(-1),
        )
        solution = reference.solve(gram, conjugate_transpose(scaled) @ (b / scale))
        for _ in range(2):  # Refinement undoes the squaring of the condition number.
            solution = solution + reference.solve(
                gram, conjugate_transpose(scaled) @ (b / scale - scaled @ solution)
            )
    squares = np.sum(np.abs(b - a @ solution) ** 2, axis=-2)
    rank = np.broadcast_to(rank, squares.shape[:-1])
    return (solution[..., 0], squares[..., 0], rank) if is_vector else (solution, squares, rank)


def build_lstsq(generator: MatrixGenerator, options: Options) -> Call:
    """Degenerate: a tall matrix has a zero column, and a row of weight 0 holds NaN."""
    m, n, r = generator.recipe.m, generator.recipe.n, generator.recipe.r
    is_degenerate = generator.recipe.regime == "degenerate" and m >= n
    a = (
        generate_general_operand(generator, m, n)
        if is_degenerate
        else generator.cast(generator.generate_general(m, n))
    )
    b = generator.generate_operand((m,) if r is None else (m, r), second=True)
    args: tuple[HostArray, ...] = (a, b)
    if options.get("weights"):
        weights = generator.rng.uniform(0.5, 2, (*generator.second_batch, m)).astype(
            get_real_dtype(a.dtype)
        )
        if is_degenerate:
            a = np.concatenate([a, np.full((*generator.batch, 1, n), np.nan, a.dtype)], axis=-2)
            b = np.insert(b, m, np.nan, axis=len(generator.second_batch))
            weights = np.insert(weights, m, 0, axis=-1)
        args = (a, b, weights)
    error_gain = generator.condition**2 * max(m, n)
    return Call(args, {"vector": r is None}, error_gain=error_gain, error_floor=error_gain)


def compute_det(a: HostArray) -> HostArray:
    lu, pivots = reference.lu_factor(a)
    signs = np.where(pivots == np.arange(1, a.shape[-1] + 1), 1, -1)
    return np.asarray(np.prod(signs * reference.get_diagonal(lu), axis=-1))


def build_det(generator: MatrixGenerator, options: Options) -> Call:
    n = generator.recipe.n  # The scale makes the determinant of a regular matrix about 1.
    a = generate_general_operand(generator, n, n)
    return Call((generator.cast(a * generator.condition**0.5),), error_gain=generator.condition * n)


def compute_update(
    factor: HostArray, v: HostArray, *, upper: bool, downdate: bool, vector: bool, **options: Any
) -> HostArray:
    stored = reference.extract_triangle(factor, upper=upper)
    lower, v = conjugate_transpose(stored) if upper else stored, v[..., None] if vector else v
    outer_product = v @ conjugate_transpose(v)
    return reference.cholesky(
        lower @ conjugate_transpose(lower) + (-outer_product if downdate else outer_product),
        upper=upper,
    )


def build_update(generator: MatrixGenerator, options: Options) -> Call:
    n, r = generator.recipe.n, generator.recipe.r
    factor = generator.fill_unread_triangle(
        generator.generate_lower_triangular(n, condition=3), upper=options["upper"]
    )
    scale = 0.07 / max(n * (r or 1), 1) ** 0.5  # Keeps a downdate positive definite.
    v = generator.generate_operand((n,) if r is None else (n, r), second=True, scale=scale)
    return Call((factor, v), {**options, "vector": r is None}, error_gain=generator.error_gain)


def insert_nan(factor: HostArray, options: Options, rng: np.random.Generator) -> None:
    index = rng.integers(len(factor))
    factor[(0, index) if options["upper"] else (index, 0)] = np.nan


_CASES = (
    Case(
        anyops.qr,
        build_qr,
        compute_qr,
        [
            InvalidInput((make_ones(3),)),
            InvalidInput((make_ones(2, 2),), {"mode": "raw"}, expected_substrings=("mode", "raw")),
        ],
        variants=({}, {"mode": "r"}, {"mode": "complete"}),
        compute_residual=compute_qr_residual,
        evaluate_invariants=evaluate_qr_invariants,
    ),
    Case(
        anyops.lstsq,
        build_lstsq,
        compute_lstsq,
        [
            InvalidInput((make_ones(3), make_ones(3))),
            InvalidInput((make_ones(3, 2), make_ones(2)), expected_substrings=("3", "2")),
            InvalidInput(
                (make_ones(5, 3, 2), make_ones(5, 3)), expected_substrings=("vector=True",)
            ),
            InvalidInput(
                (make_ones(3, 2), make_ones(3), make_ones(2)), expected_substrings=("weights",)
            ),
            InvalidInput(
                (make_ones(2, 3, 2), make_ones(3), make_ones(4, 3)),
                expected_substrings=("weights", "broadcast"),
            ),
        ],
        variants=({}, {"weights": True}),
        regimes=("plain", "degenerate"),
        result_dtypes=lambda dtype: (dtype, get_real_dtype(dtype), "int32"),
    ),
    Case(anyops.det, build_det, compute_det, NON_SQUARE_INPUTS, regimes=("plain", "degenerate")),
    Case(
        anyops.cholesky_update,
        build_update,
        compute_update,
        [
            InvalidInput((make_ones(2, 3), make_ones(2)), expected_substrings=("square",)),
            InvalidInput((make_ones(2, 2), make_ones(3)), expected_substrings=("v must",)),
        ],
        variants=[{"upper": x, "downdate": y} for x in (False, True) for y in (False, True)],
        regimes=("plain", "degenerate"),
        fault=FaultInjection(insert_nan, anyops.NotPositiveDefiniteError),
    ),
)

CASES = tuple(
    replace(case, large_recipes=LARGE_STACKS, needs_whole_matrices=case.name != "det")
    for case in _CASES
)
