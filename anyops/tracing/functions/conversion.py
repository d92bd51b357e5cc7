"""Casts, broadcasts and type promotion."""

import builtins
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from anyops.tracing.capture import NUMBER_DTYPES, capture, memoize
from anyops.tracing.program import Variable
from anyops.tracing.scope import TracingError, get_scope
from anyops.tracing.tracer import Operand, Tracer, record, record_many

__all__ = [
    "array",
    "asarray",
    "astype",
    "broadcast_arrays",
    "broadcast_to",
    "copy",
    "create_constant",
    "result_type",
]

type ShapeLike = int | Sequence[int]

_PYTHON_TYPES = {name: python_type for python_type, name in NUMBER_DTYPES.items()}


def normalize_shape(shape: ShapeLike) -> tuple[int, ...]:
    return tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))


def create_constant(value: Any, dtype: DTypeLike | None = None) -> Tracer:
    with np.errstate(over="ignore"):
        number = np.array(value, dtype)
    if number.ndim:
        raise TracingError("an array cannot be this argument. Pass it by position, or a number")
    result = Variable((), number.dtype.name, dtype is None and type(value) in NUMBER_DTYPES)
    return record_many("constant", [], [result], value=number.item())[0]


def to_tracer(x: object) -> Tracer:
    return capture(x, get_scope())


@memoize(1)
def astype(x: Operand, dtype: DTypeLike, /, *, copy: bool = True, device: None = None) -> Tracer:
    if not isinstance(x, Tracer):
        return create_constant(x, dtype)
    if x.dtype == dtype and not x.variable.is_weak:
        return x
    return record("astype", [x], x.shape, dtype)


def copy(x: Tracer, /) -> Tracer:
    return Tracer(to_tracer(x).validate())


def asarray(
    x: object, /, dtype: DTypeLike | None = None, *, device: None = None, copy: bool | None = None
) -> Tracer:
    source = to_tracer(x)
    dtype = source.dtype if dtype is None else dtype
    if source is x and not copy and source.dtype == dtype and not source.variable.is_weak:
        return source
    converted: Tracer = astype(source, dtype)
    return converted


def array(x: object, /, dtype: DTypeLike | None = None) -> Tracer:
    return asarray(x, dtype, copy=True)


@memoize(1, is_view=True)
def broadcast_to(x: Operand, /, shape: ShapeLike) -> Tracer:
    x, shape = to_tracer(x), normalize_shape(shape)
    if np.broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"cannot broadcast an array of shape {x.shape} to shape {shape}")
    return x if x.shape == shape else record("broadcast", [x], shape, x.dtype)


@memoize(None)
def broadcast_arrays(*arrays: Tracer) -> list[Tracer]:
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return [broadcast_to(x, shape) for x in arrays]


def get_promotion_type(x: Operand) -> Any:
    """Return the dtype, or the Python type of a number, which has no precision of its own."""
    if not isinstance(x, Tracer):
        return type(x) if type(x) in (int, float, complex) else np.asarray(x).dtype
    is_weak = x.variable.is_weak and x.dtype != builtins.bool
    return _PYTHON_TYPES[x.variable.dtype] if is_weak else x.dtype


def result_type(*operands: Any) -> np.dtype[Any]:
    kinds = [get_promotion_type(x) if isinstance(x, Tracer) else x for x in operands]
    pairs = zip(operands, kinds, strict=True)
    return np.result_type(*(x() if x is not own and type(x) is type else x for own, x in pairs))


def promote_operands(*operands: Operand) -> list[Tracer]:
    dtype = result_type(*operands)
    return [astype(x, dtype) for x in operands]
