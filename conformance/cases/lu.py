"""Cases for the LU factorization, its unpacking and the determinant."""

import numpy as np

import anyops

from .. import reference, residuals
from ..case import (
    FLOATING_DTYPES,
    NON_SQUARE_INPUTS,
    Call,
    Case,
    InvalidInput,
    Options,
    get_real_dtype,
    make_ones,
    make_pivots,
)
from ..matrices import HostArray, MatrixGenerator

INVALID_PIVOTS = (
    InvalidInput(
        (make_ones(2, 2), make_pivots(0, 1)), expected_substrings=("pivots + 1",), needs_values=True
    ),
    InvalidInput(
        (make_ones(2, 2), make_pivots(1, 3)), expected_substrings=("pivots",), needs_values=True
    ),
    InvalidInput(
        (make_ones(2, 2), make_pivots(1, 1)), expected_substrings=("pivots",), needs_values=True
    ),
    InvalidInput((make_ones(2, 2), make_pivots(1, 2, 3)), expected_substrings=("pivots",)),
    InvalidInput((make_ones(3, 2, 2), make_pivots(1, 2)), expected_substrings=("pivots",)),
    InvalidInput((make_ones(2, 2), make_ones(2)), error=TypeError, expected_substrings=("pivots",)),
)


def generate_packed_factors(generator: MatrixGenerator, m: int, n: int) -> HostArray:
    """Return an `lu` whose multipliers are so small that all pivoting rules agree."""
    size = max(m, n)
    lower = np.tril(generator.generate_general(size, size), -1) / 2
    upper = (
        np.swapaxes(generator.generate_lower_triangular(size), -1, -2)
        * generator.generate_phases(size)[..., None]
    )
    return np.asarray(lower + generator.scale * upper)[..., :m, :n]


def generate_general_operand(generator: MatrixGenerator, m: int, n: int) -> HostArray:
    """Degenerate: some matrices have a column of zeros, and so an exactly zero pivot."""
    x = generator.scale * generator.generate_general(m, n)
    if generator.recipe.regime == "degenerate" and x.size:
        x[generator.sample_batch_mask(), :, generator.rng.integers(min(m, n))] = 0
    return generator.cast(x)


def build_factor(generator: MatrixGenerator, options: Options) -> Call:
    m, n = generator.recipe.m, generator.recipe.n
    if generator.recipe.regime != "plain":
        # Correct results may differ in their pivots, so only the residual is checked.
        return Call((generate_general_operand(generator, m, n),), error_gain=None)
    x = reference.multiply_lu_factors(
        generate_packed_factors(generator, m, n), generator.generate_pivots(m, n)
    )
    return Call((generator.cast(x),), error_gain=generator.condition * max(m, n))


def build_unpack(generator: MatrixGenerator, options: Options) -> Call:
    """Degenerate: NaN and infinity, which a multiplication by a mask would propagate."""
    m, n = generator.recipe.m, generator.recipe.n
    lu = generator.generate_operand((m, n))
    if generator.recipe.regime == "degenerate":
        lu[..., :1, -1:], lu[..., -1:, :1] = np.inf, np.nan
    return Call((lu, generator.generate_pivots(m, n)), options)


def build_unpack_grad(generator: MatrixGenerator, options: Options) -> Call:
    m, n = generator.recipe.m, generator.recipe.n
    return Call(
        (
            generator.generate_operand((m, min(m, n))),
            generator.generate_operand((min(m, n), n), second=True),
        )
    )


def build_slogdet(generator: MatrixGenerator, options: Options) -> Call:
    n = generator.recipe.n
    return Call(
        (generate_general_operand(generator, n, n),),
        error_gain=n,
        error_floor=generator.condition * n,
    )


def compute_factor_residual(result: tuple[HostArray, HostArray], x: HostArray) -> float:
    lu, pivots = result
    if not are_pivots_in_range(pivots, x).all():
        return np.inf
    return residuals.compute_factorization_error(reference.multiply_lu_factors(lu, pivots), x)


def are_pivots_in_range(pivots: HostArray, x: HostArray) -> HostArray:
    return np.asarray((np.arange(pivots.shape[-1]) < pivots) & (pivots <= x.shape[-2]))


def evaluate_factor_invariants(result: tuple[HostArray, HostArray], x: HostArray) -> Options:
    lu, pivots = result
    # LAPACK compares complex numbers by |re| + |im|, which lets a multiplier reach √2.
    bound = (2**0.5 if np.iscomplexobj(x) else 1) + 1e-6
    return {
        "pivot i, counted from 1, lies in i..m": are_pivots_in_range(pivots, x),
        "the factors are finite": np.isfinite(lu),
        "no multiplier is larger than partial pivoting allows": np.abs(np.tril(lu, -1)) <= bound,
    }


def evaluate_unpack_invariants(
    result: tuple[HostArray | None, ...], *args: HostArray, **options: bool
) -> Options:
    p, lower, upper = result
    invariants = {}
    if p is not None:
        invariants["P holds only zeros and ones"] = (p == 0) | (p == 1)
        invariants["P has one 1 in each row and column"] = (p.sum(-1) == 1) & (p.sum(-2) == 1)
    if lower is not None and upper is not None:
        invariants["L is zero above its diagonal"] = np.triu(lower, 1) == 0
        invariants["L has a unit diagonal"] = reference.get_diagonal(lower) == 1
        invariants["U is zero below its diagonal"] = np.tril(upper, -1) == 0
    return invariants


CASES = (
    Case(
        anyops.lu_factor,
        build_factor,
        reference.lu_factor,
        [InvalidInput((make_ones(3),))],
        result_dtypes=lambda dtype: (dtype, "int32"),
        compute_residual=compute_factor_residual,
        evaluate_invariants=evaluate_factor_invariants,
    ),
    Case(
        anyops.lu_unpack,
        build_unpack,
        reference.lu_unpack,
        INVALID_PIVOTS,
        variants=({}, {"unpack_pivots": False}, {"unpack_ludata": False}),
        dtypes=(*FLOATING_DTYPES, "int32"),
        regimes=("plain", "degenerate"),
        evaluate_invariants=evaluate_unpack_invariants,
    ),
    Case(
        anyops.lu_unpack_grad,
        build_unpack_grad,
        reference.lu_unpack_grad,
        [
            InvalidInput((make_ones(3, 2), make_ones(3, 3))),
            InvalidInput((make_ones(3), make_ones(3, 3))),
        ],
        regimes=("plain",),
    ),
    Case(
        anyops.slogdet,
        build_slogdet,
        reference.slogdet,
        NON_SQUARE_INPUTS,
        regimes=("plain", "tiny", "huge", "degenerate"),
        result_dtypes=lambda dtype: (dtype, get_real_dtype(dtype)),
    ),
)
