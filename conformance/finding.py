"""The text description of a failed check."""

import traceback
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .exceptions import format_error
from .execution import CaseExecution, MismatchError

MAX_FRAME_COUNT = 4


@dataclass(frozen=True)
class Finding:
    problem: str
    input: str
    expected: str
    actual: str
    #: The argument of `--recipe` that reproduces the input.
    recipe: str

    @classmethod
    def from_error(cls, execution: CaseExecution, error: BaseException) -> Self:
        if not isinstance(error, MismatchError):
            summary = format_error(error).splitlines()[0]
            error = MismatchError(summary, "no exception", _format_traceback(error))
        formatted = (_format_value(error.expected), _format_value(error.actual))
        return cls(error.problem, _describe_call(execution), *formatted, execution.recipe.to_json())


def _format_traceback(error: BaseException) -> str:
    """Format the last frames with module names, which unlike paths are the same everywhere."""
    frames = [
        f"{frame.f_globals.get('__name__')}, line {line}, in {frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return "\n".join([f"{type(error).__name__}, raised through", *frames[-MAX_FRAME_COUNT:]])


def _describe_call(execution: CaseExecution) -> str:
    call, target_args = execution.last_call.call, execution.last_call.args
    arguments, arrays = [], []
    for position, arg in enumerate(call.args):
        if not isinstance(arg, np.ndarray):
            arguments.append(repr(arg))
            continue
        arguments.append(f"x{position}")
        storage = execution.target.describe_storage(target_args[position]) if target_args else ""
        description = ", ".join(filter(None, [arg.dtype.name, f"shape {arg.shape}", storage]))
        arrays += [f"x{position}: {description}", _format_value(arg)]
    arguments += [f"{name}={value!r}" for name, value in call.options.items()]
    return "\n".join([f"{execution.case.name}({', '.join(arguments)})", *arrays])


def _format_value(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return np.array2string(value, separator=", ", threshold=100, edgeitems=2, max_line_width=88)
    if isinstance(value, tuple) and any(isinstance(output, np.ndarray) for output in value):
        return "\n".join(_format_value(output) for output in value)
    return str(value)
