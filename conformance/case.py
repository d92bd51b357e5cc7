"""The record that registers an operator for every check."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .matrices import HostArray, MatrixGenerator
from .recipe import REGIMES, SIZES, Recipe

Options = Mapping[str, Any]

FLOATING_DTYPES = ("float64", "float32", "complex128", "complex64", "float16")

#: Libraries select algorithms by size, so each of these covers different code: small matrices in
#: counts that are no multiple of the SIMD width, a stack larger than the cache, several large
#: matrices, and a single one.
LARGE_STACKS = (
    Recipe("float64", batch=(1003,), m=4, n=3, r=None),
    Recipe("float32", batch=(1003,), m=5, n=5, r=2, layout=1),
    Recipe("float32", batch=(3, 23), m=11, n=13, r=3, regime="degenerate"),
    Recipe("float64", batch=(19,), m=37, n=37, r=9, regime="ill-conditioned"),
    Recipe("float64", batch=(67,), m=13, n=13, r=3, regime="huge", layout=2),
    Recipe("complex128", batch=(1003,), m=13, n=13, r=3),
    Recipe("float64", batch=(31, 33), broadcast="both", m=5, n=5, r=2),
    Recipe("float64", batch=(1003,), broadcast="first", m=5, n=5, r=2),
    Recipe("float32", batch=(6,), m=170, n=163, r=5),
    Recipe("complex128", m=131, n=133, r=5, layout=3),
)


@dataclass(frozen=True)
class Call:
    """An operator's arguments as NumPy arrays, and the tolerance of its result.

    The absolute tolerance is `30 · eps · (error_gain · max|expected| + error_floor)`. If
    `error_gain` is None, only the residual is checked.
    """

    args: tuple[Any, ...]
    options: Options = field(default_factory=dict)
    error_gain: float | None = 0.0
    error_floor: float = 0.0


@dataclass(frozen=True)
class InvalidInput:
    """A call that must raise `error`, whose message has the operator's name and each substring."""

    args: tuple[Any, ...]
    options: Options = field(default_factory=dict)
    error: type[Exception] = ValueError
    expected_substrings: tuple[str, ...] = ()
    #: Only the values are invalid, so a lazy library raises when it computes.
    needs_values: bool = False


@dataclass(frozen=True)
class FaultInjection:
    """An in-place change that makes one matrix of the first operand fail with `error`."""

    corrupt: Callable[[HostArray, Options, np.random.Generator], None]
    error: type[Exception]
    #: Options under which a corrupted matrix always fails.
    options: Options = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    operator: Callable[..., Any]
    build_call: Callable[[MatrixGenerator, Options], Call]
    #: Takes the operator's arguments, in double precision.
    compute_reference: Callable[..., Any]
    invalid_inputs: Sequence[InvalidInput]
    variants: Sequence[Options] = ({},)
    dtypes: Sequence[str] = FLOATING_DTYPES
    regimes: Sequence[str] = REGIMES
    #: Caps `m` and `n` in all recipes except `large_recipes`.
    max_size: int = max(SIZES)
    large_recipes: Sequence[Recipe] = LARGE_STACKS
    #: Maps the operands' promoted dtype to the dtype of each output; by default the identity.
    result_dtypes: Callable[[np.dtype[Any]], Sequence[Any]] | None = None
    #: Maps the result and the arguments to the backward error over n·‖A‖, normally a few eps.
    compute_residual: Callable[..., float] | None = None
    #: Maps the result and the arguments to a mask for each exact invariant, by description.
    evaluate_invariants: Callable[..., Mapping[str, Any]] | None = None
    fault: FaultInjection | None = None
    #: "general", "hermitian" if defined along Hermitian directions only, or None.
    gradient: str | None = "general"
    #: Takes `xp` and `device` instead of arrays.
    is_creation_function: bool = False
    #: The operator has no tiled algorithm, so the chunk size must be at least one matrix.
    needs_whole_matrices: bool = False

    @property
    def name(self) -> str:
        return self.operator.__name__


def get_real_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.zeros((), dtype).real.dtype


def make_ones(*shape: int) -> HostArray:
    """Return a placeholder operand in float32, the floating dtype that every library has."""
    return np.ones(shape, np.float32)


def make_pivots(*pivots: int) -> HostArray:
    return np.array(pivots, np.int32)


NON_SQUARE_INPUTS = (
    InvalidInput((make_ones(2, 3),), expected_substrings=("2", "3")),
    InvalidInput((make_ones(3, 0),)),
    InvalidInput((make_ones(3),)),
)
