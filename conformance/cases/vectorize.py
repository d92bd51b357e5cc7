"""The case for `vectorize`: one function with operators, loops, a derivative and indexing."""

import numpy as np
from array_api_compat import array_namespace

import anyops

from ..case import Call, Case, InvalidInput, Options, make_ones
from ..matrices import HostArray, MatrixGenerator
from ..recipe import Recipe

# Powers of two, and in single precision so that they do not widen a result.
WEIGHTS = np.array([0.5, 0.25], np.float32)
HALVING_COUNT = 3


@anyops.vectorize("(n,n),(n)->(n),(n,n),()")
def vectorize(
    a: HostArray, x: HostArray, *, scale: float = 1.0
) -> tuple[HostArray, HostArray, HostArray]:
    xp = array_namespace(a)
    factor = anyops.cholesky(a @ a.mT + xp.eye(a.shape[0], dtype=a.dtype))
    solution = anyops.cholesky_solve(factor, x) * scale
    total, totals = anyops.scan(lambda total, y: (total + y, total + y), 0.0, solution)
    derivative = anyops.jacobian(lambda y: xp.sin(a @ y))(x)
    _, halved = anyops.while_loop(
        lambda state: state[0] < HALVING_COUNT,
        lambda state: (state[0] + 1, state[1] / 2),
        (0, total),
        max_iterations=2 * HALVING_COUNT,
    )
    totals[::2] += x[::2]
    return totals, derivative, xp.sum(halved * WEIGHTS)


def compute_reference(
    a: HostArray, x: HostArray, *, scale: float = 1.0
) -> tuple[HostArray, HostArray, HostArray]:
    gram = a @ a.mT + np.eye(a.shape[-1])
    solution = np.linalg.solve(gram, x[..., None])[..., 0] * scale
    totals = np.cumsum(solution, axis=-1)
    totals[..., ::2] += x[..., ::2]
    total = solution.sum(axis=-1) / 2**HALVING_COUNT * WEIGHTS.sum()
    return totals, np.cos(a @ x[..., None]) * a, total


def build_call(generator: MatrixGenerator, options: Options) -> Call:
    n = generator.recipe.n
    a = generator.generate_operand((n, n), scale=max(n, 1) ** -0.5)
    return Call(
        (a, generator.generate_operand((n,), second=True).astype(a.dtype)), options, n + 1, n + 1
    )


CASES = (
    Case(
        vectorize,
        build_call,
        compute_reference,
        (
            InvalidInput((make_ones(2, 3), make_ones(3)), expected_substrings=("2", "3")),
            InvalidInput((make_ones(2, 2), make_ones(3)), expected_substrings=("2", "3")),
            InvalidInput((make_ones(4, 2, 2), make_ones(5, 2)), expected_substrings=("4", "5")),
        ),
        variants=({}, {"scale": -1.5}),
        dtypes=("float64", "float32"),
        regimes=("plain",),
        max_size=3,  # Each size compiles a kernel and a pullback, even for one item.
        large_recipes=(Recipe("float32", batch=(1003,), n=3), Recipe("float64", batch=(19,), n=13)),
    ),
)
