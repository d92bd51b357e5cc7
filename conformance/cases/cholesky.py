"""Cases for the Cholesky factorization and its log-determinant."""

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
from ..matrices import HostArray, MatrixGenerator

VARIANTS: tuple[Options, ...] = ({}, {"upper": True}, {"rtol": 0.01}, {"upper": True, "rtol": 0.01})
INVALID_INPUTS = (
    *NON_SQUARE_INPUTS,
    InvalidInput(
        (make_ones(1, 1),), {"on_error": "ignore"}, expected_substrings=("on_error", "ignore")
    ),
    InvalidInput((make_ones(1, 1),), {"rtol": -1.0}, expected_substrings=("rtol",)),
)


def build_cholesky(generator: MatrixGenerator, options: Options) -> Call:
    if generator.error_gain is None:  # A positive rtol may reject an ill-conditioned matrix.
        options = {**options, "rtol": 0.0}
    x = generator.scale * generator.generate_positive_definite(generator.recipe.n)
    return Call(
        (generator.fill_unread_triangle(x, upper=options.get("upper", False)),),
        options,
        generator.error_gain,
    )


def build_jitter(generator: MatrixGenerator, options: Options) -> Call:
    """Degenerate: some matrices are indefinite, by an amount well between two steps of jitter."""
    call, n = build_cholesky(generator, options), generator.recipe.n
    if generator.recipe.regime != "degenerate" or n < 2:
        return call
    indefinite = np.eye(n)
    indefinite[0, 1] = indefinite[1, 0] = 1 + generator.rng.choice([3e-6, 3e-5])
    call.args[0][generator.sample_batch_mask()] = 4 * indefinite
    return replace(call, options={**options, "rtol": 0.0}, error_gain=1000.0)


def build_logdet(generator: MatrixGenerator, options: Options) -> Call:
    n = generator.recipe.n
    factor = generator.scale * generator.generate_lower_triangular(n)
    return Call(
        (generator.fill_unread_triangle(factor, upper=bool(generator.rng.integers(2))),),
        error_gain=n,
        error_floor=n,
    )


def make_indefinite(x: HostArray, options: Options, rng: np.random.Generator) -> None:
    n = len(x)
    i, j = sorted(rng.choice(n, 2, replace=n < 2), reverse=not options.get("upper", False))
    faults: list[tuple[Any, Any]] = [
        ((i, i), -1.0),
        ((i, i), np.inf),
        ((i, j), np.nan),
        (..., 0.0),
    ]
    if n > 1:
        faults.append(((i, j), 8.0))  # The diagonal stays positive.
    if n > 1 and options.get("rtol"):
        faults.append((..., 1 + np.eye(n) / 1024))  # Positive definite, but below rtol.
    where, value = faults[rng.integers(len(faults))]
    x[where] = value


def compute_factor_residual(
    factor: HostArray, x: HostArray, *, upper: bool = False, rtol: float = 0.0
) -> float:
    product = reference.multiply_cholesky_factors(factor, upper=upper)
    return residuals.compute_factorization_error(product, reference.mirror_triangle(x, upper=upper))


def compute_jitter_residual(
    result: tuple[HostArray, HostArray], x: HostArray, **options: Any
) -> float:
    factor, jitter = result
    jittered = x * (1 + jitter[..., None, None] * np.eye(x.shape[-1]))
    return compute_factor_residual(factor, jittered, **options)


def evaluate_factor_invariants(
    factor: HostArray, x: HostArray, *, upper: bool = False, rtol: float = 0.0
) -> Options:
    diagonal = reference.get_diagonal(factor)
    return {
        "the other triangle is exactly zero": factor
        == reference.extract_triangle(factor, upper=upper),
        "the diagonal is real and positive": (diagonal.real > 0) & (diagonal.imag == 0),
    }


CHOLESKY = Case(
    anyops.cholesky,
    build_cholesky,
    reference.cholesky,
    INVALID_INPUTS,
    VARIANTS,
    compute_residual=compute_factor_residual,
    evaluate_invariants=evaluate_factor_invariants,
    fault=FaultInjection(make_indefinite, anyops.NotPositiveDefiniteError),
    gradient="hermitian",
)

CASES = (
    CHOLESKY,
    replace(
        CHOLESKY,
        operator=anyops.cholesky_jitter,
        build_call=build_jitter,
        compute_reference=reference.cholesky_jitter,
        result_dtypes=lambda dtype: (dtype, get_real_dtype(dtype)),
        compute_residual=compute_jitter_residual,
        evaluate_invariants=lambda result, x, **options: evaluate_factor_invariants(
            result[0], x, **options
        ),
    ),
    Case(
        anyops.cholesky_logdet,
        build_logdet,
        lambda factor: 2 * np.log(reference.get_diagonal(factor).real).sum(axis=-1),
        NON_SQUARE_INPUTS,
        result_dtypes=lambda dtype: (get_real_dtype(dtype),),
    ),
)
