"""Separate the arrays that a function reads from the rest of its state, and join them again.

`describe_state` is written for Dynamo to trace. Dynamo then guards each value that it reads, and
makes each array an input of its graph.
"""

import copy
import dis
from collections.abc import Callable, Sequence
from functools import partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

type State = tuple[Any, ...]
"""A kind, a constant, and the states of the children."""

_MAX_DEPTH = 8
_CONSTANT_TYPES = (str, ModuleType, BuiltinFunctionType, type, np.ufunc, np.dtype)


class Compiler(NamedTuple):
    """What `describe_state` needs from the compiler that traces it."""

    array_types: tuple[type, ...]
    specialize_number: Callable[[Any], Any]
    list_global_names: Callable[[Any], tuple[str, ...]]


def list_global_names(function: Any) -> tuple[str, ...]:
    """Return the names that `function` reads from its module, also in its nested functions."""
    codes, names = [function.__code__], set()
    for code in codes:
        codes += [x for x in code.co_consts if isinstance(x, CodeType)]
        names |= {x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"}
    return tuple(sorted(names & function.__globals__.keys()))


def _split_function(function: Any, compiler: Compiler) -> tuple[str, Any, Sequence[Any]]:
    if hasattr(function, "_vectorized"):
        vectorized = function._vectorized
        if vectorized.wrapper is not function:  # A decorator copied the attribute.
            return "unknown", None, ()
        # All wrappers have the same code, so the signature needs guards of its own.
        signature = vectorized._operands, vectorized._results, vectorized._is_summed
        return "vectorized", (function, signature), [vectorized.function]
    if function.__module__.startswith("anyops."):
        return "constant", function, ()
    names = compiler.list_global_names(function)
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    scope = {name: function.__globals__[name] for name in names}
    return "function", function, [scope, cells, function.__defaults__, function.__kwdefaults__]


def _split_value(value: Any, compiler: Compiler) -> tuple[str, Any, Sequence[Any]]:
    if value is None or isinstance(value, _CONSTANT_TYPES):
        return "constant", value, ()
    if isinstance(value, (int, float, complex)):
        return "constant", compiler.specialize_number(value), ()
    if isinstance(value, FunctionType):
        return _split_function(value, compiler)
    if type(value) is dict:
        return "dict", tuple(value), list(value.values())
    if type(value) is tuple or type(value) is list:
        return "sequence", type(value), value
    if isinstance(value, partial):
        return "partial", None, [value.func, value.args, value.keywords]
    return "unknown", None, ()


def describe_state(value: Any, arrays: list[Any], compiler: Compiler, depth: int = 0) -> State:
    """Return what `value` holds or reads, except for the arrays, which are added to `arrays`."""
    if isinstance(value, compiler.array_types):
        arrays.append(value)
        return "array", len(arrays) - 1, ()
    if depth == _MAX_DEPTH:
        return "unknown", None, ()
    kind, constant, children = _split_value(value, compiler)
    return kind, constant, tuple([describe_state(x, arrays, compiler, depth + 1) for x in children])


def _copy_function(
    function: Any, scope: dict[str, Any], cells: list[Any], defaults: Any, keyword_defaults: Any
) -> Any:
    closure = tuple(map(CellType, cells))
    result = FunctionType(function.__code__, function.__globals__ | scope, None, defaults, closure)
    result.__kwdefaults__ = keyword_defaults
    return result


def _copy_vectorized(wrapper: Any, function: Any) -> Any:
    vectorized = copy.copy(wrapper._vectorized)
    vectorized.function = function

    def call(*args: Any, **kwargs: Any) -> Any:
        return vectorized(args, kwargs)

    vars(call)["_vectorized"] = vectorized
    return call


def rebuild_state(state: State, arrays: Sequence[Any]) -> Any:
    """Return a copy of the described value that holds `arrays`; `object()` where it is unknown."""
    kind, constant, children = state
    values = [rebuild_state(x, arrays) for x in children]
    match kind:
        case "array":
            return arrays[constant]
        case "constant":
            return constant
        case "dict":
            return dict(zip(constant, values, strict=True))
        case "sequence":
            return constant(values)
        case "partial":
            return partial(values[0], *values[1], **values[2])
        case "function":
            return _copy_function(constant, *values)
        case "vectorized":
            return _copy_vectorized(constant[0], *values)
    return object()
