"""The standard's elementwise functions and reductions, on one entry."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from anyops.core.dtypes import COMPLEX, real_part
from anyops.engine.ir import numbers
from anyops.engine.ir.elementary import (
    complex_algebraic,
    complex_exponential,
    complex_logarithm,
    exponential,
    floats,
    integers,
    logarithm,
    modulo,
    power,
    rounding,
    trigonometric,
)
from anyops.engine.ir.instructions import FLOATS, INTEGERS
from anyops.engine.ir.numbers import Complex, Number, map_parts
from anyops.engine.ir.values import Emitter, Value


def make_number(emitter: Emitter, literal: complex, dtype: str) -> Number:
    parts = (literal.real, literal.imag) if dtype in COMPLEX else (literal.real,)
    return numbers.join_parts([emitter.make_constant(x, real_part(dtype)) for x in parts])


def convert_number(dtype: str, x: Number) -> Number:
    if dtype == "bool":
        return _combine_parts(operator.or_, lambda part: part.cast("bool"), x)
    real = x.real.cast(real_part(dtype))
    if dtype not in COMPLEX:
        return real
    imag = x.imag if isinstance(x, Complex) else real.emitter.make_constant(0, real.kind)
    return Complex(real, imag.cast(real.kind))


def add(x: Number, y: Number) -> Number:
    return map_parts(operator.or_ if x.real.kind == "bool" else operator.add, x, y)


def select_larger(x: Value, y: Value) -> Value:
    """Return `x` if it is larger, and otherwise `y`, even if one is NaN."""
    return (x > y).select(x, y)


def select_smaller(x: Value, y: Value) -> Value:
    return (x < y).select(x, y)


def _propagate_nan(choose: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    return (x != x).select(x, choose(x, y))


def _combine_parts(
    combine: Callable[[Value, Value], Value], test: Callable[..., Value], *xs: Number
) -> Value:
    return reduce(combine, map(test, *(x.parts for x in xs)))


def _get_imag(x: Number) -> Value:
    return x.imag if isinstance(x, Complex) else x.emitter.make_constant(0, x.kind)


def _return_operand(x: Number) -> Number:
    return x


def _get_sign(x: Value) -> Value:
    return (x > 0).select(1, (x < 0).select(-1, abs(x)))


def _make_predicate(result: bool) -> Callable[[Value], Value]:
    return lambda x: x.emitter.make_constant(result, "bool")


type _Table = dict[str, Callable[..., Number]]

_COMMON_FUNCTIONS: _Table = {
    "add": add,
    "conj": lambda x: x.conjugate(),
    "equal": partial(_combine_parts, operator.and_, operator.eq),
    "imag": _get_imag,
    "multiply": numbers.multiply,
    "negative": operator.neg,
    "not_equal": partial(_combine_parts, operator.or_, operator.ne),
    "positive": _return_operand,
    "real": lambda x: x.real,
    "square": lambda x: numbers.multiply(x, x),
    "subtract": partial(map_parts, operator.sub),
}

_ORDERED_FUNCTIONS: _Table = {
    **_COMMON_FUNCTIONS,
    "abs": abs,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "less": operator.lt,
    "less_equal": operator.le,
    "sign": _get_sign,
}

_INTEGER_FUNCTIONS: _Table = {
    **_ORDERED_FUNCTIONS,
    **dict.fromkeys(("ceil", "floor", "round", "trunc"), _return_operand),
    "bitwise_and": operator.and_,
    "bitwise_invert": operator.invert,
    "bitwise_left_shift": integers.shift_left,
    "bitwise_or": operator.or_,
    "bitwise_right_shift": integers.shift_right,
    "bitwise_xor": operator.xor,
    "floor_divide": integers.floor_divide,
    "isfinite": _make_predicate(True),
    "isinf": _make_predicate(False),
    "isnan": _make_predicate(False),
    "maximum": select_larger,
    "minimum": select_smaller,
    "pow": integers.compute_power,
    "remainder": integers.compute_remainder,
}

_BOOL_FUNCTIONS: _Table = {
    **_INTEGER_FUNCTIONS,
    "abs": _return_operand,
    "greater": lambda x, y: x & ~y,
    "greater_equal": lambda x, y: x | ~y,
    "less": lambda x, y: ~x & y,
    "less_equal": lambda x, y: ~x | y,
    "maximum": operator.or_,
    "minimum": operator.and_,
    "multiply": operator.and_,
}

_FLOATING_FUNCTIONS: _Table = {
    **_COMMON_FUNCTIONS,
    "isfinite": partial(_combine_parts, operator.and_, floats.is_finite),
    "isinf": partial(_combine_parts, operator.or_, floats.is_infinite),
    "isnan": partial(_combine_parts, operator.or_, lambda x: x != x),
    "round": partial(map_parts, rounding.round_to_even),
}

_REAL_FUNCTIONS: _Table = {
    **_ORDERED_FUNCTIONS,
    **_FLOATING_FUNCTIONS,
    "acos": trigonometric.acos,
    "acosh": logarithm.acosh,
    "asin": trigonometric.asin,
    "asinh": logarithm.asinh,
    "atan": trigonometric.atan,
    "atan2": trigonometric.atan2,
    "atanh": logarithm.atanh,
    "ceil": rounding.ceil,
    "copysign": floats.copy_sign,
    "cos": trigonometric.cos,
    "cosh": exponential.cosh,
    "divide": operator.truediv,
    "exp": exponential.exp,
    "expm1": exponential.expm1,
    "floor": rounding.floor,
    "floor_divide": modulo.floor_divide,
    "hypot": floats.compute_hypot,
    "log": logarithm.log,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "log2": logarithm.log2,
    "logaddexp": logarithm.logaddexp,
    "maximum": partial(_propagate_nan, select_larger),
    "minimum": partial(_propagate_nan, select_smaller),
    "nextafter": floats.get_next_float,
    "pow": power.compute_power,
    "reciprocal": lambda x: 1 / x,
    "remainder": modulo.compute_remainder,
    "signbit": floats.has_sign_bit,
    "sin": trigonometric.sin,
    "sinh": exponential.sinh,
    "sqrt": Value.sqrt,
    "tan": trigonometric.tan,
    "tanh": exponential.tanh,
    "trunc": rounding.trunc,
}

_COMPLEX_FUNCTIONS: _Table = _FLOATING_FUNCTIONS | {
    "abs": complex_algebraic.compute_modulus,
    "acos": complex_logarithm.acos,
    "acosh": complex_logarithm.acosh,
    "asin": complex_logarithm.asin,
    "asinh": complex_logarithm.asinh,
    "atan": complex_logarithm.atan,
    "atanh": complex_logarithm.atanh,
    "cos": complex_exponential.cos,
    "cosh": complex_exponential.cosh,
    "divide": complex_algebraic.divide,
    "exp": complex_exponential.exp,
    "expm1": complex_exponential.expm1,
    "log": complex_logarithm.log,
    "log10": complex_logarithm.log10,
    "log1p": complex_logarithm.log1p,
    "log2": complex_logarithm.log2,
    "pow": complex_logarithm.compute_power,
    "reciprocal": complex_algebraic.compute_reciprocal,
    "sign": complex_algebraic.compute_sign,
    "sin": complex_exponential.sin,
    "sinh": complex_exponential.sinh,
    "sqrt": complex_algebraic.sqrt,
    "tan": complex_exponential.tan,
    "tanh": complex_exponential.tanh,
}

_TABLES_BY_KIND = {
    "bool": _BOOL_FUNCTIONS,
    **dict.fromkeys(INTEGERS, _INTEGER_FUNCTIONS),
    **dict.fromkeys(FLOATS, _REAL_FUNCTIONS),
}


def _apply_function(name: str, x: Number, *others: Number) -> Number:
    table = _COMPLEX_FUNCTIONS if isinstance(x, Complex) else _TABLES_BY_KIND[x.kind]
    return table[name](x, *others)


FUNCTIONS: _Table = {
    name: partial(_apply_function, name) for name in _INTEGER_FUNCTIONS | _REAL_FUNCTIONS
}
"""Each function takes operands of one dtype, for which the standard must define it."""

REDUCTIONS = {
    "all": "bitwise_and",
    "any": "bitwise_or",
    "max": "maximum",
    "min": "minimum",
    "prod": "multiply",
    "sum": "add",
}
"""The function that combines two entries."""


def get_reduction_identity(reduction: str, dtype: str) -> float:
    if reduction not in ("max", "min"):
        return int(reduction in ("all", "prod"))
    if dtype == "bool":
        return reduction == "min"
    low, high = (
        (-math.inf, math.inf) if dtype in FLOATS else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return low if reduction == "max" else high
