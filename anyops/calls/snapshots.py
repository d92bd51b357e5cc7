"""Everything that a function can read, for the functions of which that can be proved.

If two snapshots are equal, running the function again would record the same program and capture
the same values. Any other function has no snapshot, and is run in every call.
"""

import builtins
import dis
import math
from collections.abc import Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import array_api_compat
import numpy as np

from anyops.tracing import namespace
from anyops.tracing.capture import MAX_COMPARED_BYTES

_MAX_DEPTH = 8
_MAX_LENGTH = 2000
_PURE_MODULES = ("anyops", "math", "numpy")
_PURE_BUILTINS = (
    *(abs, all, any, bool, complex, dict, divmod, enumerate, float, int, len, list, map, max, min),
    *(pow, range, reversed, round, slice, sorted, sum, tuple, zip, TypeError, ValueError),
)
_PURE_IDS = {
    id(x) for x in (*_PURE_BUILTINS, *vars(math).values(), array_api_compat.array_namespace)
}
_IMPURE_OPCODES = (
    "IMPORT_",
    "LOAD_BUILD_CLASS",
    "LOAD_NAME",
    "STORE_ATTR",
    "STORE_GLOBAL",
    "DELETE_",
)
_IMPURE_ATTRIBUTES = ("base", "ctypes", "data", "dump", "flags", "strides", "tofile")
_PURE_NUMPY_NAMES = ("False_", "True_", "diag_indices", "dtype", "tril_indices", "triu_indices")


class _UnknownValueError(Exception):
    """The function reads something whose state a snapshot cannot hold."""


class _CodeSummary(NamedTuple):
    global_names: tuple[str, ...]
    is_pure: bool


def _walk_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_instructions(constant)


def _is_pure_attribute(name: str) -> bool:
    """Return false for names that reach hidden state, such as `random` in `np.random`."""
    if name.startswith("_"):
        return name == "__array_namespace__"
    is_unknown = name in dir(np) and name not in (*vars(namespace), *_PURE_NUMPY_NAMES)
    return not is_unknown and name not in _IMPURE_ATTRIBUTES


@lru_cache(1024)
def _summarize_code(code: CodeType) -> _CodeSummary:
    instructions = list(_walk_instructions(code))
    names = dict.fromkeys(x.argval for x in instructions if x.opname == "LOAD_GLOBAL")
    attributes = {x.argval for x in instructions if x.opname == "LOAD_ATTR"}
    is_pure = not any(x.opname.startswith(_IMPURE_OPCODES) for x in instructions)
    return _CodeSummary(tuple(names), is_pure and all(map(_is_pure_attribute, attributes)))


def _list_function_state(function: FunctionType) -> list[object]:
    fields = vars(function)
    if function.__globals__.get("__name__", "").startswith("anyops."):
        if "_vectorized" in fields:
            return [fields["_vectorized"].function]
        if not function.__closure__:
            return []
    names, is_pure = _summarize_code(function.__code__)
    if fields or not is_pure:
        raise _UnknownValueError
    try:
        state = [cell.cell_contents for cell in function.__closure__ or ()]
        scope = function.__globals__
        state += [scope[name] if name in scope else getattr(builtins, name) for name in names]
    except (AttributeError, ValueError):  # An unbound name.
        raise _UnknownValueError from None
    return [*state, function.__defaults__, function.__kwdefaults__]


def _is_constant(value: Any) -> bool:
    if type(value) is ModuleType:
        return value.__name__ in _PURE_MODULES
    if type(value) is np.ufunc:  # Not one from `np.frompyfunc`.
        return getattr(np, value.__name__, None) is value
    return value is None or type(value) in (int, bool, str) or id(value) in _PURE_IDS


def _add_value(snapshot: list[object], value: Any, depth: int) -> None:
    kind = type(value)
    if kind is np.ndarray or isinstance(value, np.generic):
        if value.nbytes > MAX_COMPARED_BYTES or value.dtype.kind not in "biufc":
            raise _UnknownValueError
        snapshot += (kind, value.shape, value.dtype.str, value.tobytes())
    elif kind is float or kind is complex:
        snapshot += (kind, repr(value))  # Since 0.0 == -0.0.
    elif _is_constant(value):
        snapshot += (kind, value)
    elif isinstance(value, np.dtype):
        snapshot += (kind, value.str)
    else:
        if kind is FunctionType:
            identity, children = value, _list_function_state(value)
        elif kind is dict:
            identity, children = len(value), [*value, *value.values()]
        elif kind is tuple or kind is list:
            identity, children = len(value), value
        elif kind is partial and not vars(value):
            identity, children = None, [value.func, value.args, value.keywords]
        else:
            raise _UnknownValueError
        if depth == _MAX_DEPTH or len(snapshot) + len(children) > _MAX_LENGTH:
            raise _UnknownValueError
        snapshot += (kind, identity, getattr(value, "__code__", None))
        for child in children:
            _add_value(snapshot, child, depth + 1)


def take_snapshot(*values: object) -> list[object] | None:
    """Return the state of functions and data, or `None` if some of it cannot be seen."""
    snapshot: list[object] = []
    try:
        for value in values:
            _add_value(snapshot, value, 0)
    except _UnknownValueError:
        return None
    return snapshot
