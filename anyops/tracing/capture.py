"""How a user's function can run again in every call, so that nothing it captures is ever stale.

Each array or number that meets a tracer becomes an input of the program. Each function of the
namespace is memoized on its variables, so a repeated run costs one lookup for each operation.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from anyops.tracing.program import Variable
from anyops.tracing.scope import (
    MAX_OPERATION_COUNT,
    Scope,
    TracingError,
    UserCall,
    current_scope,
    get_scope,
)
from anyops.tracing.tracer import Storage, Tracer, ViewOrigin, get_dtype_name, get_namespace

NUMBER_DTYPES = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}
MAX_COMPARED_BYTES = 1 << 14


def capture(value: object, scope: Scope, *, copies: bool = True) -> Tracer:
    """Return `value` as a tracer. Without `copies`, a large array is read only after tracing."""
    if type(value) is Tracer:
        value.validate()
        return value
    call = scope.call
    if isinstance(value, list | tuple) and _contains_tracer(value):
        stacked: Tracer = get_namespace().stack(value)
        return stacked
    if call is None or not call.is_in_user_code:
        constant: Tracer = get_namespace().create_constant(value)
        return constant
    return Tracer(_capture_variable(value, scope, call, copies), scope)


def _contains_tracer(values: list[object] | tuple[object, ...]) -> bool:
    return any(
        _contains_tracer(x) if isinstance(x, list | tuple) else type(x) is Tracer for x in values
    )


def _capture_variable(value: Any, scope: Scope, call: UserCall, copies: bool) -> Variable:
    position = len(call.captured)
    if dtype := NUMBER_DTYPES.get(type(value)):
        if dtype == "int64" and not -(2**63) <= value < 2**63:
            dtype = "float64"
        variable = scope.trace.get_input(position, (), dtype, True)
        call.captured[variable] = value
        return variable
    if type(value) is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative:
        array, dtype = value, get_dtype_name(value.dtype)
    else:
        array, dtype = call.describe(value)
    identity: object = id(array)
    if type(array) is np.ndarray:
        # The function may write to the array between two uses, so each use takes a snapshot.
        if array.nbytes <= MAX_COMPARED_BYTES:
            identity = (identity, array.shape, dtype, array.tobytes())
        elif copies:
            identity = object()
    if identity not in call.variables_by_identity:
        variable = scope.trace.get_input(position, tuple(array.shape), dtype)
        is_snapshot = type(identity) is not int
        # Keeping the array also keeps its id from being reused.
        call.variables_by_identity[identity] = variable, array
        call.captured[variable] = array.copy() if is_snapshot else array
    return call.variables_by_identity[identity][0]


def memoize(array_count: int | None, *, is_view: bool = False) -> Callable[..., Callable[..., Any]]:
    """Decorate a function that records nodes, and has no other effect.

    Its first `array_count` arguments, or all positional ones for `None`, are arrays or numbers.
    With `is_view`, NumPy's result would share the memory of the first.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            scope = current_scope.get() or get_scope()
            call = scope.call
            if call is None or not call.is_in_user_code:
                return function(*args, **kwargs)
            call.operation_count += 1
            if call.operation_count > MAX_OPERATION_COUNT:
                raise TracingError(
                    f"the function has more than {MAX_OPERATION_COUNT} operations, since a Python "
                    "loop is unrolled. Write the loop with anyops.scan or anyops.while_loop"
                )
            arrays = [
                x if type(x) is Tracer and x.scope.is_open else capture(x, scope)
                for x in args[:array_count]
            ]
            options = args[len(arrays) :]
            key = (function, *[x.variable for x in arrays], options, *kwargs.items())
            try:
                found = scope.trace.memo.get(key)
            except TypeError:  # A list, such as a shape or axes.
                key = (*key[: len(arrays) + 1], repr((options, kwargs)))
                found = scope.trace.memo.get(key)
            if found is None:
                call.is_in_user_code = False
                try:
                    result = function(*arrays, *options, **kwargs)
                except TypeError as error:
                    if error.__traceback__ and error.__traceback__.tb_next:
                        raise
                    problem = str(error).partition("() ")[2]  # The arguments did not bind.
                    raise TracingError(
                        f"the function {problem}. Use the arguments of the Array API standard"
                    ) from None
                finally:
                    call.is_in_user_code = True
                is_single = type(result) is Tracer
                found = result.variable if is_single else tuple([x.variable for x in result])
                scope.trace.memo[key] = found
            if isinstance(found, tuple):
                return tuple([Tracer(x, scope) for x in found])
            result = Tracer(found, scope)
            if is_view:
                link_view(result, ViewOrigin(arrays[0], lambda x: run(x, *options, **kwargs)))
            return result

        return run

    return decorate


def link_view(view: Tracer, origin: ViewOrigin) -> None:
    """Note that NumPy's `view` would share memory with its base. A scalar would be a copy."""
    base = origin.base
    if view.variable.shape:
        base.storage = base.storage or Storage([base], base.scope)
        base.storage.aliases.append(view)
        view.storage, view.origin = base.storage, origin
