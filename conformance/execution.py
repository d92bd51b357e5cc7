"""The execution of one input on the target, whose result the checks share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .case import Call, Case, Options
from .matrices import HostArray, MatrixGenerator, cast_to_double
from .recipe import Recipe
from .target import Target


class MismatchError(Exception):
    """The target's behavior differs from the expected behavior."""

    def __init__(self, problem: str, expected: Any, actual: Any) -> None:
        super().__init__(problem)
        self.problem, self.expected, self.actual = problem, expected, actual


def unpack_outputs(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple) else (result,)


@dataclass(frozen=True)
class TargetCall:
    """A call whose arguments are the target's arrays."""

    call: Call
    args: tuple[Any, ...]
    options: Options


@dataclass(frozen=True)
class CallResult:
    target_call: TargetCall
    result: Any
    #: Each output as a NumPy array; None for a disabled output.
    outputs: tuple[HostArray | None, ...]
    has_computed: bool

    def cast_to_double(self) -> Any:
        """Return the result with double-precision NumPy arrays."""
        outputs = tuple(None if value is None else cast_to_double(value) for value in self.outputs)
        return outputs if isinstance(self.result, tuple) else outputs[0]

    def describe_output(self, position: int) -> str:
        fields = getattr(self.result, "_fields", None)
        return f"result.{fields[position]}" if fields else "the result"


def _cast_args_to_double(call: Call) -> list[Any]:
    return [cast_to_double(arg) if isinstance(arg, np.ndarray) else arg for arg in call.args]


class CaseExecution:
    def __init__(self, target: Target, case: Case, recipe: Recipe) -> None:
        self.target, self.case, self.recipe = target, case, recipe
        self.call = self.build_call({})
        #: The most recent call, which a failure report describes.
        self.last_call = TargetCall(self.call, (), {})

    def build_call(self, overrides: Options) -> Call:
        """Build the recipe's input, with `overrides` added to the options of its variant."""
        options = {**self.case.variants[self.recipe.variant], **overrides}
        return self.case.build_call(MatrixGenerator(self.recipe), options)

    def create_rng(self) -> np.random.Generator:
        """Return a random generator that is independent of the one that built the input."""
        return np.random.default_rng([self.recipe.seed, 1])

    @contextmanager
    def convert_call(self, call: Call) -> Iterator[TargetCall]:
        """Copy the arrays of `call` to the target, with the recipe's storage and configuration."""
        target, recipe = self.target, self.recipe
        rng = np.random.default_rng([recipe.seed, 2, recipe.layout]) if recipe.layout else None

        def convert_argument(arg: Any) -> Any:
            if not isinstance(arg, np.ndarray):
                return arg
            return target.from_numpy(arg.copy()) if rng is None else target.store(arg.copy(), rng)

        options = {
            name: target.dtypes[value.name] if isinstance(value, np.dtype) else value
            for name, value in call.options.items()
        }
        if self.case.is_creation_function:
            options.update(target.index_options(call.args[0], rng))
        self.last_call = TargetCall(
            call, tuple(convert_argument(arg) for arg in call.args), options
        )
        operands = [arg for arg in call.args if isinstance(arg, np.ndarray)]
        with target.settings(operands, None if self.case.needs_whole_matrices else rng):
            yield self.last_call

    def execute(self, call: Call) -> CallResult:
        with self.convert_call(call) as target_call:
            computation_count = self.target.computations()
            result = self.case.operator(*target_call.args, **target_call.options)
            has_computed = self.target.computations() > computation_count
            return CallResult(target_call, result, self.fetch_outputs(result), has_computed)

    def fetch_outputs(self, result: Any) -> tuple[HostArray | None, ...]:
        return tuple(None if x is None else self.target.to_numpy(x) for x in unpack_outputs(result))

    @cached_property
    def _result(self) -> CallResult:
        return self.execute(self.call)

    def get_result(self) -> CallResult:
        """Return the result of `self.call`, which is computed once."""
        self.last_call = self._result.target_call
        return self._result

    def get_double_args(self) -> list[Any]:
        return _cast_args_to_double(self.call)

    def compute_reference(self, call: Call) -> tuple[HostArray | None, ...]:
        """Return the outputs of the reference implementation for `call`."""
        with np.errstate(all="ignore"):
            result = self.case.compute_reference(*_cast_args_to_double(call), **call.options)
        return tuple(None if x is None else np.asarray(x) for x in unpack_outputs(result))

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The expected promoted dtype of the operands."""
        if self.case.is_creation_function:
            index_dtype = "int64" if "int64" in self.target.dtypes else "int32"
            return np.dtype(self.call.options.get("dtype", index_dtype))
        dtypes = [arg.dtype for arg in self.call.args if isinstance(arg, np.ndarray)]
        return np.result_type(*([dtype for dtype in dtypes if dtype.kind in "fc"] or dtypes))

    @property
    def eps(self) -> float:
        """The precision of the arithmetic; half precision is computed in single."""
        if self.dtype.kind not in "fc":
            return 0.0
        return float(np.finfo(np.result_type(self.dtype, np.float32)).eps)
