"""Cases for eigenvalues, singular values and the functions of a matrix."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg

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

#: Fewer and smaller than for a direct method, since an iteration costs ten times as much.
#: An operator that only calls the kernel of `eigh` or `svd` uses one of them.
LARGE_STACKS = (
    Recipe("float32", batch=(1003,), m=4, n=3, regime="degenerate", layout=1),
    Recipe("complex128", batch=(67,), m=9, n=13),
    Recipe("float64", batch=(2,), m=70, n=67, regime="ill-conditioned", layout=2),
)
NON_MATRIX_INPUTS = (InvalidInput((make_ones(3),), expected_substrings=("2 axes",)),)
INVALID_RTOL = (
    *NON_MATRIX_INPUTS,
    InvalidInput((make_ones(1, 1),), {"rtol": -1.0}, expected_substrings=("rtol",)),
)
TRIANGLE_VARIANTS: tuple[Options, ...] = ({}, {"upper": True})
RTOL_VARIANTS: tuple[Options, ...] = ({}, {"rtol": 0.01})


def make_spectrum(generator: MatrixGenerator, count: int) -> HostArray:
    """Return descending values. In the degenerate regime they repeat and end in zeros."""
    if generator.recipe.regime == "degenerate":
        return np.asarray(np.ceil(np.linspace(2, -0.5, count)).clip(0) / 2)
    if generator.error_gain is None:
        return np.geomspace(1, 1 / generator.condition, count)
    return np.linspace(1, 1 / generator.condition, count)


def make_matrices(
    generator: MatrixGenerator, m: int, n: int, spectrum: HostArray, *, hermitian: bool
) -> HostArray:
    left = generator.generate_general(m, len(spectrum), condition=1)
    right = left if hermitian else generator.generate_general(n, len(spectrum), condition=1)
    return np.asarray(generator.scale * (left * spectrum @ conjugate_transpose(right)))


def get_vector_error_gain(generator: MatrixGenerator) -> float | None:
    """Return `None` where rounding may choose a basis, or move an entry across the sign rule."""
    is_unique = generator.recipe.regime == "plain" and generator.recipe.dtype not in (
        "float32",
        "complex64",
    )
    return 10.0 * max(generator.recipe.m, generator.recipe.n) ** 2 if is_unique else None


def build_eigvalsh(generator: MatrixGenerator, options: Options, *, shift: float = -0.4) -> Call:
    n = generator.recipe.n
    x = make_matrices(generator, n, n, make_spectrum(generator, n) + shift, hermitian=True)
    return Call((generator.fill_unread_triangle(x, upper=options.get("upper", False)),), options, n)


def build_eigh(generator: MatrixGenerator, options: Options) -> Call:
    return replace(build_eigvalsh(generator, options), error_gain=get_vector_error_gain(generator))


def build_hermitian_function(generator: MatrixGenerator, options: Options) -> Call:
    call = build_eigvalsh(generator, options, shift=0.1)
    return replace(
        call,
        error_gain=10.0 * generator.recipe.n,
        error_floor=0.0 if "exponent" in options else 10.0,
    )


def build_svdvals(generator: MatrixGenerator, options: Options) -> Call:
    m, n = generator.recipe.m, generator.recipe.n
    x = make_matrices(generator, m, n, make_spectrum(generator, min(m, n)), hermitian=False)
    return Call((generator.cast(x),), options, max(m, n))


def build_svd(generator: MatrixGenerator, options: Options) -> Call:
    if options.get("full_matrices", True) and generator.recipe.regime == "plain":
        # The gradient check needs unique vectors, which a complement does not have.
        generator.recipe = replace(generator.recipe, m=generator.recipe.n)
    return replace(build_svdvals(generator, options), error_gain=get_vector_error_gain(generator))


def build_polar(generator: MatrixGenerator, options: Options) -> Call:
    call = build_svdvals(generator, options)
    is_unique = generator.error_gain is not None and generator.recipe.regime != "degenerate"
    return replace(call, error_gain=10 * (call.error_gain or 0) if is_unique else None)


def build_truncated(generator: MatrixGenerator, options: Options) -> Call:
    """With an `rtol`, half of the singular values are well below it."""
    m, n = generator.recipe.m, generator.recipe.n
    spectrum = np.linspace(1, 0.1, min(m, n))
    if "rtol" in options:
        spectrum[(len(spectrum) + 1) // 2 :] /= 1000
    x = make_matrices(generator, m, n, spectrum, hermitian=False)
    if generator.recipe.regime == "degenerate":
        x[generator.sample_batch_mask(), : m // 2 + 1, :] = 0
        options = {"rtol": 1e-5} if options or generator.recipe.dtype != "float64" else options
    error_gain = 1e5 if generator.recipe.regime == "degenerate" else 10.0
    return Call((generator.cast(x),), options, error_gain * max(m, n))


def build_matrix_exp(generator: MatrixGenerator, options: Options) -> Call:
    """Draw a norm for each matrix. In the degenerate regime the matrices are nilpotent."""
    n = generator.recipe.n
    norms = np.exp(generator.rng.uniform(-4, 2, (*generator.batch, 1, 1)))
    x = generator.scale * norms * generator.generate_general(n, n)
    x = np.triu(x, 1) if generator.recipe.regime == "degenerate" else x
    return Call((generator.cast(x),), options, 10.0 * n)


def find_phases(vectors: HostArray) -> HostArray:
    if not vectors.size:
        return np.ones((*vectors.shape[:-2], 1, vectors.shape[-1]))
    moduli = np.abs(vectors)
    rows = (moduli >= 0.999 * moduli.max(axis=-2, keepdims=True)).argmax(axis=-2, keepdims=True)
    return np.asarray(np.sign(np.take_along_axis(vectors, rows, axis=-2)))


def compute_eigh(x: HostArray, *, upper: bool = False) -> tuple[HostArray, HostArray]:
    values, vectors = np.linalg.eigh(reference.mirror_triangle(x, upper=upper))
    return values, vectors / find_phases(vectors)


def compute_svd(
    x: HostArray, *, full_matrices: bool = True
) -> tuple[HostArray, HostArray, HostArray]:
    u, values, vh = np.linalg.svd(x, full_matrices=full_matrices)
    phases, count = find_phases(u), values.shape[-1]
    vh[..., :count, :] *= phases.mT[..., :count, :]
    return u / phases, values, vh


def compute_polar(x: HostArray) -> tuple[HostArray, HostArray]:
    u, _, vh = np.linalg.svd(x, full_matrices=False)
    return u @ vh, conjugate_transpose(u @ vh) @ x


def compute_rank(x: HostArray, *, rtol: float | None = None) -> HostArray:
    return np.asarray(np.linalg.matrix_rank(x, rtol=rtol) if x.size else np.zeros(x.shape[:-2]))


def apply_function(
    function: Callable[[HostArray], HostArray], x: HostArray, *, upper: bool = False
) -> HostArray:
    values, vectors = compute_eigh(x, upper=upper)
    return np.asarray(vectors * function(values)[..., None, :] @ conjugate_transpose(vectors))


def compute_power(x: HostArray, *, exponent: float, upper: bool = False) -> HostArray:
    return apply_function(lambda values: values**exponent, x, upper=upper)


def compute_orthogonality_error(vectors: HostArray) -> float:
    gram = conjugate_transpose(vectors) @ vectors
    identity = np.broadcast_to(np.eye(gram.shape[-1]), gram.shape)
    return residuals.compute_factorization_error(gram, identity)


def compute_eigh_residual(
    result: tuple[HostArray, HostArray], x: HostArray, *, upper: bool = False
) -> float:
    values, vectors = result
    product = vectors * values[..., None, :] @ conjugate_transpose(vectors)
    error = residuals.compute_factorization_error(
        product, reference.mirror_triangle(x, upper=upper)
    )
    return float(np.max([error, compute_orthogonality_error(vectors)]))


def compute_svd_residual(
    result: tuple[HostArray, HostArray, HostArray], x: HostArray, **options: bool
) -> float:
    (u, values, vh), count = result, min(x.shape[-2:])
    product = u[..., :count] * values[..., None, :] @ vh[..., :count, :]
    errors = compute_orthogonality_error(u), compute_orthogonality_error(conjugate_transpose(vh))
    return float(np.max([residuals.compute_factorization_error(product, x), *errors]))


def compute_polar_residual(result: tuple[HostArray, HostArray], x: HostArray) -> float:
    u, hermitian_factor = result
    orthogonality = compute_orthogonality_error(
        u if x.shape[-2] >= x.shape[-1] else conjugate_transpose(u)
    )
    return float(
        np.max([residuals.compute_factorization_error(u @ hermitian_factor, x), orthogonality])
    )


def evaluate_phase_invariants(vectors: HostArray) -> Options:
    largest = np.abs(vectors).max(axis=-2, keepdims=True, initial=0)
    is_phase_reference = (vectors.imag == 0) & (vectors.real >= 0.997 * largest)
    return {
        "an entry of nearly the largest modulus is real and positive": is_phase_reference.any(
            axis=-2
        )
    }


def evaluate_eigh_invariants(
    result: tuple[HostArray, HostArray], x: HostArray, **options: bool
) -> Options:
    return {
        "the eigenvalues ascend": np.diff(result[0]) >= 0,
        **evaluate_phase_invariants(result[1]),
    }


def evaluate_svd_invariants(
    result: tuple[HostArray, HostArray, HostArray], x: HostArray, **options: bool
) -> Options:
    is_sorted = np.diff(result[1], append=0) <= 0
    return {
        "the values descend, and are not negative": is_sorted,
        **evaluate_phase_invariants(result[0]),
    }


def evaluate_hermitian_invariants(result: HostArray, x: HostArray, **options: Any) -> Options:
    return {"the result is exactly Hermitian": result == conjugate_transpose(result)}


def make_indefinite(x: HostArray, options: Options, rng: np.random.Generator) -> None:
    i = rng.integers(len(x))
    x[i, i] = rng.choice([-1.0, np.inf, np.nan])


_create_case = partial(Case, large_recipes=LARGE_STACKS[1:2], needs_whole_matrices=True)
_create_hermitian_function_case = partial(
    _create_case,
    build_call=build_hermitian_function,
    evaluate_invariants=evaluate_hermitian_invariants,
    gradient="hermitian",
)

CASES = (
    _create_case(
        anyops.eigh,
        build_eigh,
        compute_eigh,
        NON_SQUARE_INPUTS,
        TRIANGLE_VARIANTS,
        result_dtypes=lambda dtype: (get_real_dtype(dtype), dtype),
        compute_residual=compute_eigh_residual,
        evaluate_invariants=evaluate_eigh_invariants,
        large_recipes=LARGE_STACKS,
        gradient="hermitian",
    ),
    _create_case(
        anyops.eigvalsh,
        build_eigvalsh,
        lambda x, **options: compute_eigh(x, **options)[0],
        NON_SQUARE_INPUTS,
        TRIANGLE_VARIANTS,
        result_dtypes=lambda dtype: (get_real_dtype(dtype),),
        gradient="hermitian",
    ),
    _create_case(
        anyops.svd,
        build_svd,
        compute_svd,
        NON_MATRIX_INPUTS,
        ({"full_matrices": False}, {}),
        result_dtypes=lambda dtype: (dtype, get_real_dtype(dtype), dtype),
        compute_residual=compute_svd_residual,
        evaluate_invariants=evaluate_svd_invariants,
        large_recipes=LARGE_STACKS,
    ),
    _create_case(
        anyops.svdvals,
        build_svdvals,
        np.linalg.svdvals,
        NON_MATRIX_INPUTS,
        result_dtypes=lambda dtype: (get_real_dtype(dtype),),
    ),
    _create_case(anyops.pinv, build_truncated, np.linalg.pinv, INVALID_RTOL, RTOL_VARIANTS),
    _create_case(
        anyops.matrix_rank,
        build_truncated,
        compute_rank,
        INVALID_RTOL,
        RTOL_VARIANTS,
        dtypes=("float64", "float32", "complex128", "complex64"),
        result_dtypes=lambda dtype: ("int32",),
        gradient=None,
    ),
    _create_case(
        anyops.polar,
        build_polar,
        compute_polar,
        NON_MATRIX_INPUTS,
        compute_residual=compute_polar_residual,
        evaluate_invariants=lambda result, x: evaluate_hermitian_invariants(result[1], x),
    ),
    _create_case(
        anyops.matrix_exp,
        build_matrix_exp,
        lambda x: scipy.linalg.expm(x) if x.size else x,
        NON_SQUARE_INPUTS,
        regimes=("plain", "ill-conditioned", "tiny", "degenerate"),
    ),
    _create_hermitian_function_case(
        anyops.hermitian_power,
        compute_reference=compute_power,
        invalid_inputs=(
            *(replace(invalid, options={"exponent": 0.5}) for invalid in NON_SQUARE_INPUTS),
            InvalidInput(
                (make_ones(1, 1),), {"exponent": np.inf}, expected_substrings=("exponent", "inf")
            ),
        ),
        variants=({"exponent": 0.5}, {"exponent": -0.5, "upper": True}, {"exponent": 0.3}),
        fault=FaultInjection(make_indefinite, anyops.NotPositiveDefiniteError),
    ),
    _create_hermitian_function_case(
        anyops.hermitian_log,
        compute_reference=partial(apply_function, np.log),
        invalid_inputs=NON_SQUARE_INPUTS,
        variants=TRIANGLE_VARIANTS,
        fault=FaultInjection(make_indefinite, anyops.NotPositiveDefiniteError),
    ),
)
