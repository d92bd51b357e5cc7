"""Cases for the matrix products."""

import numpy as np

import anyops

from .. import reference
from ..case import FLOATING_DTYPES, LARGE_STACKS, Call, Case, InvalidInput, Options, make_ones
from ..matrices import HostArray, MatrixGenerator, cast_to_double
from ..recipe import Recipe

MISMATCHED_INPUTS = (
    InvalidInput((make_ones(1, 2), make_ones(5, 1)), expected_substrings=("2", "5")),
    InvalidInput((make_ones(3, 2, 2), make_ones(4, 2, 2)), expected_substrings=("3", "4")),
    InvalidInput((make_ones(), make_ones(2, 2))),
)

#: The shape of a factorization machine: many samples, and few factors.
TALL_RECIPES = (
    Recipe("float32", m=2503, n=37, r=6),
    Recipe("float64", m=4001, n=64, r=16, variant=1),
)


def compute_max_term_sum(x: HostArray, y: HostArray) -> float:
    """Return the largest entry of `|x| @ |y|`, which bounds the rounding error of `x @ y`."""
    return float(np.max(np.abs(cast_to_double(x)) @ np.abs(cast_to_double(y)), initial=0))


def build_matmul(generator: MatrixGenerator, options: Options) -> Call:
    """Degenerate: the first operand is a vector."""
    m, n, r = generator.recipe.m, generator.recipe.n, generator.recipe.r
    x = generator.generate_operand((m, n), scale=generator.scale)
    y = generator.generate_operand((n, 1 if r is None else r), second=True)
    if r is None:
        y = np.resize(y, n)
    if generator.recipe.regime == "degenerate":
        x = np.resize(x, n)
    return Call((x, y), error_floor=compute_max_term_sum(x, y))


def build_fusion(generator: MatrixGenerator, options: Options) -> Call:
    m, n, r = generator.recipe.m, generator.recipe.n, generator.recipe.r
    x, y = (
        generator.generate_operand((m, n)),
        generator.generate_operand((n, 1 if r is None else r), second=True),
    )
    error_floor = compute_max_term_sum(x, y) ** 2 * abs(options.get("scalar", 1))
    return Call((x, y), options, error_gain=1, error_floor=error_floor)


CASES = (
    Case(
        anyops.matmul,
        build_matmul,
        np.matmul,
        MISMATCHED_INPUTS,
        dtypes=(*FLOATING_DTYPES, "int32"),
        regimes=("plain", "tiny", "huge", "degenerate"),
    ),
    Case(
        anyops.fusion_squared_mat_sub,
        build_fusion,
        reference.fusion_squared_mat_sub,
        MISMATCHED_INPUTS,
        # 0.3 is inexact in binary, which detects a scalar rounded to single precision.
        variants=({}, {"scalar": 0.3}, {"scalar": -2.0, "return_intermediates": True}),
        regimes=("plain",),
        large_recipes=(*TALL_RECIPES, *LARGE_STACKS[1::2]),
    ),
)
