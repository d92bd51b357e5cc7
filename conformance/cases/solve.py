"""Cases for the solves and inverses, which differ in how operands define the system matrix."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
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
    make_ones,
    make_pivots,
)
from ..matrices import HostArray, MatrixGenerator, conjugate_transpose
from .lu import INVALID_PIVOTS, generate_packed_factors

#: Builds the operands that come before `b`.
OperandGenerator = Callable[[MatrixGenerator, Options], tuple[HostArray, ...]]


def generate_general_operands(
    generator: MatrixGenerator, options: Options
) -> tuple[HostArray, ...]:
    n = generator.recipe.n
    return (generator.cast(generator.scale * generator.generate_general(n, n)),)


def generate_triangular_operands(
    generator: MatrixGenerator, options: Options
) -> tuple[HostArray, ...]:
    n, is_unit = generator.recipe.n, options["unit_diagonal"]
    lower = generator.generate_lower_triangular(n) * generator.generate_phases(n)[..., None]
    if is_unit:
        lower = lower / reference.get_diagonal(lower)[..., None, :]
    else:
        lower = generator.scale * lower
    return (generator.fill_unread_triangle(lower, upper=options["upper"], diagonal=is_unit),)


def generate_cholesky_operands(
    generator: MatrixGenerator, options: Options
) -> tuple[HostArray, ...]:
    n, upper = generator.recipe.n, options.get("upper", False)
    lower = generator.generate_lower_triangular(n, condition=generator.condition**0.5)
    return (generator.fill_unread_triangle(generator.scale**0.5 * lower, upper=upper),)


def generate_lu_operands(generator: MatrixGenerator, options: Options) -> tuple[HostArray, ...]:
    n = generator.recipe.n
    return generator.cast(generate_packed_factors(generator, n, n)), generator.generate_pivots(n, n)


def zero_random_column(a: HostArray, options: Options, rng: np.random.Generator) -> None:
    a[:, rng.integers(len(a))] = 0


SINGULAR = FaultInjection(zero_random_column, anyops.SingularMatrixError)


def list_invalid_systems(*pivots: HostArray, **options: Any) -> list[InvalidInput]:
    identity = np.eye(2, dtype=np.float32)
    stack = [np.stack([operand] * 3) for operand in (identity, *pivots)]
    return [
        InvalidInput((make_ones(2, 3), *pivots, make_ones(2, 1)), options),
        InvalidInput((identity, *pivots, make_ones(5, 1)), options, expected_substrings=("2", "5")),
        InvalidInput((*stack, make_ones(4, 2, 1)), options, expected_substrings=("3", "4")),
        InvalidInput((*stack, make_ones(3, 2)), options, expected_substrings=("vector=True",)),
        InvalidInput((identity, *pivots, make_ones(2)), {**options, "on_error": "ignore"}),
    ]


def adapt_rtol(
    operator: Callable[..., Any], generator: MatrixGenerator, options: Options
) -> Options:
    """Set `rtol=0` for ill-conditioned inputs, which the default may reject."""
    has_rtol = "rtol" in (operator.__kwdefaults__ or {})
    return {**options, "rtol": 0.0} if has_rtol and generator.error_gain is None else options


def create_solve_case(
    operator: Callable[..., Any],
    generate_operands: OperandGenerator,
    assemble_matrix: Callable[..., HostArray],
    invalid_inputs: Sequence[InvalidInput],
    **fields: Any,
) -> Case:
    """Return the case of an operator that solves `assemble_matrix(*operands) @ x = b`."""

    def build_call(generator: MatrixGenerator, options: Options) -> Call:
        n, r = generator.recipe.n, generator.recipe.r
        b = generator.generate_operand(
            (n,) if r is None else (n, r), second=True, scale=generator.scale
        )
        if r is None and b.ndim > 1:
            options = {**options, "vector": True}
        return Call(
            (*generate_operands(generator, options), b),
            adapt_rtol(operator, generator, options),
            generator.error_gain,
        )

    def compute_reference(
        *args: HostArray, vector: bool = False, rtol: float = 0.0, **options: Any
    ) -> HostArray:
        a, b = assemble_matrix(*args[:-1], **options), args[-1]
        if vector or b.ndim == 1:
            return reference.solve(a, b[..., None])[..., 0]
        return reference.solve(a, b)

    def compute_residual(
        x: HostArray, *args: HostArray, vector: bool = False, rtol: float = 0.0, **options: Any
    ) -> float:
        a, b = assemble_matrix(*args[:-1], **options), args[-1]
        if vector or b.ndim == 1:
            x, b = x[..., None], b[..., None]
        return residuals.compute_solution_error(a, x, b)

    fields.setdefault("fault", SINGULAR)
    return Case(
        operator,
        build_call,
        compute_reference,
        invalid_inputs,
        compute_residual=compute_residual,
        **fields,
    )


def create_inverse_case(
    operator: Callable[..., Any],
    generate_operands: OperandGenerator,
    assemble_matrix: Callable[..., HostArray],
    **fields: Any,
) -> Case:
    def build_call(generator: MatrixGenerator, options: Options) -> Call:
        args = generate_operands(generator, options)
        return Call(args, adapt_rtol(operator, generator, options), generator.error_gain)

    def compute_reference(a: HostArray, rtol: float = 0.0, **options: Any) -> HostArray:
        return reference.solve(assemble_matrix(a, **options), np.eye(a.shape[-1]))

    def compute_residual(x: HostArray, a: HostArray, rtol: float = 0.0, **options: Any) -> float:
        return residuals.compute_inverse_error(assemble_matrix(a, **options), x)

    fields |= {"compute_residual": compute_residual, "fault": SINGULAR}
    return Case(operator, build_call, compute_reference, NON_SQUARE_INPUTS, **fields)


def add_adjoint_option(assemble_matrix: Callable[..., HostArray]) -> Callable[..., HostArray]:
    """Return `assemble_matrix` with an additional `adjoint` option."""

    def assemble_system(*operands: HostArray, **options: bool) -> HostArray:
        is_adjoint = options.pop("adjoint", False)
        a = assemble_matrix(*operands, **options)
        return conjugate_transpose(a) if is_adjoint else a

    return assemble_system


TRIANGLE_VARIANTS: tuple[Options, ...] = ({}, {"upper": True})
NONDEGENERATE_REGIMES = ("plain", "ill-conditioned", "tiny", "huge")

CASES = (
    create_solve_case(
        anyops.solve_triangular,
        generate_triangular_operands,
        add_adjoint_option(reference.extract_triangle),
        list_invalid_systems(upper=False),
        variants=[
            {"upper": upper, "adjoint": is_adjoint, "unit_diagonal": is_unit}
            for is_unit, is_adjoint, upper in product((False, True), repeat=3)
        ],
        fault=replace(SINGULAR, options={"unit_diagonal": False}),
    ),
    create_solve_case(
        anyops.cholesky_solve,
        generate_cholesky_operands,
        reference.multiply_cholesky_factors,
        list_invalid_systems(),
        variants=TRIANGLE_VARIANTS,
    ),
    create_inverse_case(
        anyops.cholesky_inverse,
        generate_cholesky_operands,
        reference.multiply_cholesky_factors,
        variants=TRIANGLE_VARIANTS,
    ),
    create_solve_case(
        anyops.lu_solve,
        generate_lu_operands,
        add_adjoint_option(reference.multiply_lu_factors),
        list_invalid_systems(make_pivots(1, 2))
        + [replace(invalid, args=(*invalid.args, make_ones(2))) for invalid in INVALID_PIVOTS],
        variants=({}, {"adjoint": True}),
        regimes=NONDEGENERATE_REGIMES,
    ),
    create_solve_case(
        anyops.solve,
        generate_general_operands,
        np.asarray,
        list_invalid_systems(),
        regimes=NONDEGENERATE_REGIMES,
    ),
    create_inverse_case(
        anyops.inv, generate_general_operands, np.asarray, regimes=NONDEGENERATE_REGIMES
    ),
)
