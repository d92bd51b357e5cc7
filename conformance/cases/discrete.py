"""Cases for the operators with discrete results: triangle indices and logical operators."""

from collections.abc import Callable
from typing import Any

import numpy as np

import anyops

from .. import reference
from ..case import FLOATING_DTYPES, Call, Case, InvalidInput, Options, make_ones
from ..matrices import HostArray, MatrixGenerator
from ..recipe import Recipe, Shape

#: Each is true, and becomes zero when converted to some narrower dtype.
NARROWING_SCALARS = (256, 2**40, 1e-60, 0.5, 1j, float("nan"))


def create_indices_case(operator: Callable[..., Any], *, upper: bool) -> Case:
    def build_call(generator: MatrixGenerator, options: Options) -> Call:
        """Degenerate: far more columns than a mask could hold, and few pairs."""
        row, col = generator.recipe.m, generator.recipe.n
        if generator.recipe.regime == "degenerate":
            col, options = 2 * 10**9, {"offset": 2 * 10**9 - 3 if upper else 1}
            return Call((row,), {**options, "col": col})
        if generator.recipe.dtype in ("int32", "int16"):
            options = {**options, "dtype": np.dtype(generator.recipe.dtype)}
        return Call((row,), options if col == row else {**options, "col": col})

    def compute_reference(
        row: int, *, col: int | None = None, offset: int = 0, dtype: Any = None
    ) -> HostArray:
        return reference.list_triangle_indices(
            row, row if col is None else col, offset, upper=upper
        )

    return Case(
        operator,
        build_call,
        compute_reference,
        [
            InvalidInput((-1,), expected_substrings=("row", "-1")),
            InvalidInput((2,), {"col": -1}, expected_substrings=("col", "-1")),
            InvalidInput((2.5,), error=TypeError, expected_substrings=("row",)),
            InvalidInput((2,), {"offset": 0.5}, error=TypeError, expected_substrings=("offset",)),
            InvalidInput((300,), {"dtype": np.dtype("int8")}, expected_substrings=("int8",)),
        ],
        variants=[{"offset": offset} for offset in (0, 1, -1, 3, -4, 10**20, -(10**20))],
        dtypes=("int64", "int32", "int16"),
        regimes=("plain", "degenerate"),
        large_recipes=(
            Recipe("int64", m=601, n=601),
            Recipe("int32", m=701, n=577, variant=2, layout=1),
        ),
        gradient=None,
        is_creation_function=True,
    )


def generate_truth_values(rng: np.random.Generator, shape: Shape, dtype: str) -> HostArray:
    """Return about 50% zeros. The other values become zero under a lossy cast, or are special."""
    kind = np.dtype(dtype).kind
    values: list[Any] = [1]
    if kind in "iu":
        values += [2, np.iinfo(dtype).max, np.iinfo(dtype).min]
    if kind in "fc":
        values += [-0.0, -0.5, np.nan, np.inf, np.finfo(dtype).tiny]
    if kind == "c":
        values += [1j, 1j * np.finfo(dtype).tiny]
    return np.asarray(rng.choice(np.array(values + [0] * len(values), dtype), shape), dtype)


def create_logical_case(
    operator: Callable[..., Any], apply_to_bools: Callable[..., Any], arity: int
) -> Case:
    def build_call(generator: MatrixGenerator, options: Options) -> Call:
        """Degenerate: one of two operands is a Python scalar."""
        recipe, rng = generator.recipe, generator.rng
        core = () if recipe.r is None else (recipe.n,)
        x = generate_truth_values(rng, (*generator.batch, *core), recipe.dtype)
        if arity == 1:
            return Call((x,))
        if recipe.regime == "degenerate":
            scalars = (*NARROWING_SCALARS, 0, False)
            scalar = scalars[rng.integers(len(scalars))]
            return Call((x, scalar) if rng.integers(2) else (scalar, x))
        second_dtype = recipe.second_dtype or recipe.dtype
        return Call((x, generate_truth_values(rng, (*generator.second_batch, *core), second_dtype)))

    invalid_inputs = [InvalidInput((*[make_ones(2)] * (arity - 1), "text"), error=TypeError)]
    if arity == 2:
        invalid_inputs.append(
            InvalidInput((make_ones(2), make_ones(3)), expected_substrings=("2", "3"))
        )
    return Case(
        operator,
        build_call,
        lambda *operands: apply_to_bools(*(np.asarray(operand) != 0 for operand in operands)),
        invalid_inputs,
        dtypes=("bool", "int8", "uint8", "int64", *FLOATING_DTYPES),
        regimes=("plain", "degenerate"),
        large_recipes=(Recipe("float32", "int8", batch=(5003,), broadcast="second", n=301),),
        result_dtypes=lambda dtype: ("bool",),
        gradient=None,
    )


CASES = (
    create_indices_case(anyops.triu_indices, upper=True),
    create_indices_case(anyops.tril_indices, upper=False),
    create_logical_case(anyops.logical_and, lambda x, y: x & y, 2),
    create_logical_case(anyops.logical_or, lambda x, y: x | y, 2),
    create_logical_case(anyops.logical_xor, lambda x, y: x != y, 2),
    create_logical_case(anyops.logical_not, lambda x: ~x, 1),
)
