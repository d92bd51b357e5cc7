"""Elementwise functions, with NumPy's rules for dtypes."""

import builtins
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from anyops.core.dtypes import real_part
from anyops.tracing.capture import memoize
from anyops.tracing.functions.conversion import (
    astype,
    broadcast_arrays,
    broadcast_to,
    get_promotion_type,
    promote_operands,
    to_tracer,
)
from anyops.tracing.program import Variable
from anyops.tracing.scope import TracingError
from anyops.tracing.tracer import Operand, Tracer, record, record_many

_UFUNC_NAMES = (
    "abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_invert bitwise_left_shift "
    "bitwise_or bitwise_right_shift bitwise_xor ceil conj copysign cos cosh divide equal exp expm1 "
    "floor floor_divide greater greater_equal hypot isfinite isinf isnan less less_equal log log10 "
    "log1p log2 logaddexp maximum minimum multiply negative nextafter not_equal positive pow "
    "reciprocal remainder sign signbit sin sinh sqrt square subtract tan tanh trunc"
)
_UFUNCS: dict[str, np.ufunc] = {name: getattr(np, name) for name in _UFUNC_NAMES.split()}
_UFUNCS["round"] = np.rint

_ON_BOOLS = {
    "add": "bitwise_or",
    "maximum": "bitwise_or",
    "minimum": "bitwise_and",
    "multiply": "bitwise_and",
}
_ORDERINGS = ("greater", "greater_equal", "less", "less_equal")
_IDENTITY_KINDS = {
    "abs": "bu",
    "conj": "iuf",
    "positive": "iufc",
    **dict.fromkeys(("ceil", "floor", "trunc"), "biu"),
}
"""The kinds of dtype on which a function changes nothing."""
_ON_INTEGERS = {"isfinite": True, "isinf": False, "isnan": False}


def _is_narrow_integer(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "iu" and dtype.itemsize < 8


def _apply_ufunc(name: str, *operands: Operand) -> Tracer:
    kinds = list(map(get_promotion_type, operands))
    is_weak = all(type(kind) is type for kind in kinds)
    if is_weak:
        kinds = list(map(np.dtype, kinds))
    elif name in (*_ORDERINGS, "equal", "not_equal") and any(map(_is_narrow_integer, kinds)):
        # NumPy compares an integer array with any Python integer, whatever its range.
        pairs = zip(operands, kinds, strict=True)
        kinds = [x.dtype if isinstance(x, Tracer) and own is int else own for x, own in pairs]
    try:
        *dtypes, dtype = _UFUNCS[name].resolve_dtypes((*kinds, None))
    except TypeError:
        received = " and ".join(getattr(x, "__name__", str(x)) for x in kinds)
        raise TracingError(f"{name} is not defined for {received}. Convert with astype") from None
    arrays = broadcast_arrays(*map(astype, operands, dtypes))
    first: Tracer = arrays[0]
    kind = first.dtype.kind
    if kind in _IDENTITY_KINDS.get(name, ""):
        return first
    if kind in "biu" and name in _ON_INTEGERS:
        constant: Tracer = broadcast_to(astype(_ON_INTEGERS[name], dtype), first.shape)
        return constant
    if kind == "b":
        name = _ON_BOOLS.get(name, name)
        arrays = [astype(x, "int32") for x in arrays] if name in _ORDERINGS else arrays
    result = Variable(first.shape, dtype.name, is_weak and dtype.itemsize >= 8 and not first.shape)
    return record_many("elementwise", arrays, [result], function=name)[0]


def _apply_logical(name: str, *operands: Operand) -> Tracer:
    return _apply_ufunc(name, *(astype(x, builtins.bool) for x in operands))


def _get_part(name: str, x: Operand, /) -> Tracer:
    x = to_tracer(x)
    if x.dtype.kind == "c":
        return record("elementwise", [x], x.shape, real_part(x.dtype.name), function=name)
    part: Tracer = x if name == "real" else broadcast_to(astype(0, x.dtype), x.shape)
    return part


@memoize(3)
def _select(condition: Operand, x: Operand, y: Operand) -> Tracer:
    operands = broadcast_arrays(astype(condition, builtins.bool), *promote_operands(x, y))
    return record("where", operands, operands[1].shape, operands[1].dtype)


def where(condition: Operand, x: Operand | None = None, y: Operand | None = None, /) -> Tracer:
    if x is None or y is None:
        raise TracingError(
            "where(condition) has a shape that depends on values. Use where(condition, x, y)"
        )
    selected: Tracer = _select(condition, x, y)
    return selected


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: memoize(None)(partial(_apply_ufunc, name)) for name in _UFUNCS},
    **{
        f"logical_{name}": memoize(None)(partial(_apply_logical, f"bitwise_{bitwise}"))
        for name, bitwise in {"and": "and", "or": "or", "xor": "xor", "not": "invert"}.items()
    },
    **{name: memoize(1, is_view=True)(partial(_get_part, name)) for name in ("real", "imag")},
}
_power, _rint = FUNCTIONS["pow"], FUNCTIONS["round"]


@memoize(1)
def _raise_to_constant(x: Tracer, exponent: float, exponent_type: type) -> Any:
    x = astype(x, np.result_type(x.dtype, exponent))
    if exponent == 0.5:
        return _apply_ufunc("sqrt", x)
    if exponent < 0:
        return 1 / _raise_to_constant(x, -exponent, exponent_type)
    square = x if exponent == 1 else _apply_ufunc("square", x)
    return square * x if exponent == 3 else square * square if exponent == 4 else square


def _raise_to_power(x: Operand, exponent: Operand, /) -> Any:
    """Small exponents are part of the program, since a product is many times faster than pow."""
    if isinstance(x, Tracer) and type(exponent) in (int, float):
        is_inexact = x.dtype.kind in "fc"
        if exponent in (1, 2, 3, 4) or (is_inexact and exponent in (0.5, -1, -2)):
            return _raise_to_constant(x, exponent, type(exponent))
        if not is_inexact and type(exponent) is int and exponent < 0:
            raise ValueError("integers cannot be raised to a negative integer power")
    return _power(x, exponent)


def _round(x: Tracer, /, decimals: int = 0) -> Tracer:
    x = to_tracer(x)
    if x.dtype.kind in "biu" and decimals >= 0:
        return x.copy()
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return (_rint(x / scale) * scale).astype(x.dtype)  # type: ignore[no-any-return]
    return _rint(x * scale) / scale if decimals else _rint(x)  # type: ignore[no-any-return]


def _clip(x: Tracer, /, min: Any = None, max: Any = None, **bounds: Any) -> Tracer:
    low, high = bounds.pop("a_min", min), bounds.pop("a_max", max)
    if bounds:
        raise TracingError(f"clip does not support {', '.join(bounds)}. Use its result instead")
    x = to_tracer(x).copy() if low is None else FUNCTIONS["maximum"](x, low)
    return x if high is None else FUNCTIONS["minimum"](x, high)


def _choose_ignoring_nan(name: str, x: Tracer, y: Tracer) -> Tracer:
    return where(x != x, y, where(y != y, x, _apply_ufunc(name, x, y)))


def _replace_nonfinite(
    x: Tracer, /, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None
) -> Tracer:
    if x.dtype.kind == "c" or not copy:
        raise TracingError("nan_to_num needs real input and copy=True. Use where and isfinite")
    if x.dtype.kind != "f":
        return x.copy()
    largest = float(np.finfo(x.dtype).max)
    finite = where(x == math.inf, largest if posinf is None else posinf, x)
    return where(x != x, nan, where(x == -math.inf, -largest if neginf is None else neginf, finite))


def _compute_isclose(x: Any, y: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Tracer:
    x, y = to_tracer(x), to_tracer(y)
    is_close: Tracer = (abs(x - y) <= atol + rtol * abs(y)) & FUNCTIONS["isfinite"](y) | (x == y)
    return is_close


FUNCTIONS |= {
    "angle": lambda z: FUNCTIONS["atan2"](z.imag, z.real),
    "clip": _clip,
    "deg2rad": lambda x: x * (math.pi / 180),
    "divmod": lambda x, y: (FUNCTIONS["floor_divide"](x, y), FUNCTIONS["remainder"](x, y)),
    "exp2": lambda x: _power(2.0, x),
    "fabs": lambda x: abs(x * 1.0),
    "fmax": memoize(2)(partial(_choose_ignoring_nan, "maximum")),
    "fmin": memoize(2)(partial(_choose_ignoring_nan, "minimum")),
    "isclose": _compute_isclose,
    "nan_to_num": _replace_nonfinite,
    "pow": _raise_to_power,
    "rad2deg": lambda x: x * (180 / math.pi),
    "rint": _rint,
    "round": _round,
    "where": where,
}
_NUMPY_NAMES = {
    **{ufunc.__name__: name for name, ufunc in _UFUNCS.items() if name != "round"},
    "around": "round",
    "degrees": "rad2deg",
    "mod": "remainder",
    "radians": "deg2rad",
}
FUNCTIONS |= {alias: FUNCTIONS[name] for alias, name in _NUMPY_NAMES.items()}
