"""The way into an operator under `torch.compile`. It is imported only while Dynamo traces."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from anyops.core.declaration import calls_by_name
from anyops.core.shapes import Spec
from anyops.tracing import closures

_lifted_functions: list[Any] = []


def _call(name: str, *values: Any, **options: Any) -> Any:
    return calls_by_name[name](*values, **options)


def _call_on_tensors(name: str, *values: Any, **options: Any) -> Any:
    return calls_by_name[name](*values, **options)


def _call_for_tensor(name: str, row: int, **options: Any) -> Any:
    return calls_by_name[name](row, xp=torch, **options)


def _call_lifted(index: int, types: Sequence[Any], *values: Any) -> Any:
    operands = [
        # The batch may be symbolic, but a trace needs the core sizes as integers.
        x.expand((*x.shape[: x.ndim - len(own[0])], *own[0])) if isinstance(own, tuple) else x
        for x, own in zip(values, types, strict=True)
    ]
    return _lifted_functions[index](operands, {})


# Dynamo would guard on every cache and rule that a call touches. This way it records one node,
# which the next stage traces by running the operator on fake tensors.
torch.compiler.allow_in_graph([_call_on_tensors, _call_for_tensor, _call_lifted])
_call_outside_graph: Callable[..., Any] = torch.compiler.disable(
    _call,
    reason="anyops has a call of vjp or infer (for gradients, use backward()), a call without "
    "tensors, or a vectorized function that reads objects, other modules or the values of a "
    "captured array (pass such arrays and numbers by keyword)",
)


def _constant(value: Any) -> Any:
    """Dynamo makes numbers symbolic once they vary, but an option decides what is computed."""
    return guard_scalar(value) if isinstance(value, int | float) else value


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _list_global_names(function: Any) -> tuple[str, ...]:
    return closures.list_global_names(function)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _register_lifted(state: closures.State, types: Sequence[Any], count: int) -> int | None:
    """`types` has a number or `(shape, dtype)` for `count` arguments and the captured arrays."""
    specs = [
        Spec(x[0], str(x[1]).removeprefix("torch.")) if isinstance(x, tuple) else x for x in types
    ]
    lifted = calls_by_name["lift_captured_arrays"](state, specs[:count], specs[count:])
    if lifted is None:
        return None
    _lifted_functions.append(lifted)
    return len(_lifted_functions) - 1


def _call_vectorized(call: Any) -> Any:
    """Record one node whose inputs include the captured arrays, or else break the graph."""
    vectorized, (arguments, options) = call.func, call.args
    compiler = closures.Compiler((torch.Tensor, np.ndarray), _constant, _list_global_names)
    devices = [x.device for x in arguments if isinstance(x, torch.Tensor)]
    is_supported = all(isinstance(x, (*compiler.array_types, int, float)) for x in arguments)
    if not (
        vectorized.wrapper
        and devices
        and is_supported
        and len(arguments) == len(vectorized._operands)
    ):
        return _call_outside_graph("eager", call)
    captured: list[Any] = []
    state = closures.describe_state((vectorized.wrapper, options), captured, compiler)
    ranks = [*map(len, vectorized._operands), *[x.ndim for x in captured]]
    values, types = [], []
    for x, rank in zip((*arguments, *captured), ranks, strict=True):
        x = torch.from_numpy(x).to(devices[0]) if isinstance(x, np.ndarray) else _constant(x)
        values.append(x)
        if isinstance(x, torch.Tensor):
            x = tuple(map(_constant, x.shape[max(x.ndim - rank, 0) :])), x.dtype
        types.append(x)
    index = _register_lifted(state, tuple(types), len(arguments))
    if index is None:
        return _call_outside_graph("eager", call)
    return _call_lifted(index, tuple(types), *values)


def call_untraced(name: str, *values: Any, **options: Any) -> Any:
    if name == "vectorize":
        return _call_vectorized(*values)
    options = {option: _constant(value) for option, value in options.items()}
    if any(isinstance(x, torch.Tensor) for x in values):
        return _call_on_tensors(name, *values, **options)
    if getattr(options.get("xp"), "__name__", None) in ("torch", "array_api_compat.torch"):
        del options["xp"]  # A graph cannot hold a module.
        return _call_for_tensor(name, _constant(values[0]), **options)
    return _call_outside_graph(name, *values, **options)
