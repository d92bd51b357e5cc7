"""Everything that an operator declares about itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from anyops.core import dtypes
from anyops.core.axes import Axes
from anyops.core.errors import Failure
from anyops.core.task import Arrays, KernelResult

calls_by_name: dict[str, Callable[..., Any]] = {"eager": lambda call: call()}
"""The operators, for a tracer that can record a name in its graph but not a function."""

functions_by_name: dict[str, Callable[..., Any]] = {}
"""The operators' public functions, for the `linalg` extension of the tracing namespace."""


@dataclass(frozen=True, eq=False)
class OperatorSpec:
    name: str
    operands: tuple[str, ...]
    """The names of the array arguments."""
    axes: str
    """The core axes as the body sees them, such as `"nn,nr->nr"`."""
    rule: Callable[..., str | None]
    """Validates `(*shapes, **options)`. Returns the call's axes if they are not `axes`: without
    the letter that a vector lacks, and with `-` for a result that is switched off."""
    body: Callable[..., KernelResult]
    """`(backend, *arrays, **options)`, on the Array API and the backend's kernels."""
    pullback: Callable[..., Arrays] | None = None
    """`(backend, cotangents, results, arrays, needs_gradient, **options)`: the gradients."""
    reads: tuple[str | int, ...] = ()
    """The operands (by name) and results (by index) whose values the pullback needs."""
    pivots_index: int | None = None
    """The operand that holds row swaps. It keeps its integer dtype, and has no gradient."""
    independent: str = ""
    domain: dtypes.Domain = "floating"
    result_dtypes: tuple[str, ...] = ()
    """For each result `"same"` (the default), `"real"` or a dtype's name."""
    constants: tuple[int, ...] = ()
    """The indices of floating results that have no gradient."""
    named_results: Callable[..., Any] | None = None
    failure: Failure | None = None
    stages: "tuple[OperatorSpec, OperatorSpec] | None" = None
    """Two operators that give the same result in turn, for backends that share the first."""
    routine: str | None = None
    """The LAPACK routine or NumPy ufunc that equals `body` on regular input, such as `"potrf"`."""
    without_last_operand: "OperatorSpec | None" = None
    """The declaration that serves a call whose optional last operand is `None`."""

    @property
    def body_axes(self) -> Axes:
        return Axes.parse(self.axes)
