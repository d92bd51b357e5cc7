"""Logarithms and the inverse hyperbolic functions.

With x = 2**exponent * (1 + f), where 1 + f is between sqrt(1/2) and sqrt(2), and s = f / (2 + f),
log(1 + f) = 2 atanh(s) = 2 s + 2 s³/3 + 2 s⁵/5 + ...
"""

import math
from fractions import Fraction

import numpy as np

from anyops.engine.ir.elementary.constants import LN2, LN2_HIGH, LN2_LOW, LN10
from anyops.engine.ir.elementary.exponential import exp
from anyops.engine.ir.elementary.floats import (
    FORMATS,
    add_exactly,
    clamp_below,
    get_bits,
    is_finite,
    multiply_by_constant,
    multiply_by_sign,
    split_float,
    truncate_precision,
)
from anyops.engine.ir.elementary.polynomials import Series, evaluate_series
from anyops.engine.ir.values import Value

# The terms from s³ on over s³, and those from s⁵ on over s⁵, in s²
_CUBIC_SERIES = Series(lambda i: 2 / (2 * i + 3), 0, 0.0295)
_QUINTIC_SERIES = Series(lambda i: 2 / (2 * i + 5), 0, 0.0295)


def _split_normal(x: Value, exponent_offset: Value | float = 0) -> tuple[Value, Value]:
    """Return `exponent + exponent_offset` and `f`. Both are finite for any `x`."""
    layout = FORMATS[x.kind]
    constants = np.array([1, math.sqrt(0.5), 1 / layout.epsilon], x.kind)
    one, root_half, integer_threshold = constants.view(layout.integer_kind).tolist()
    bits = get_bits(x) + (one - root_half)
    # This converts the exponent field without the int64 conversion that AVX2 lacks.
    shifted = ((bits >> layout.fraction_bits) | integer_threshold).bitcast(x.kind)
    f = ((bits & (1 << layout.fraction_bits) - 1) + root_half).bitcast(x.kind) - 1
    return shifted - (1 / layout.epsilon + layout.bias - exponent_offset), f


def split_argument(x: Value) -> tuple[Value, Value]:
    """Return `exponent` and `f` for a positive `x`, which may be subnormal."""
    layout = FORMATS[x.kind]
    is_subnormal = x < layout.min_normal
    exponent, f = _split_normal(is_subnormal.select(x * (1 / layout.epsilon), x))
    return is_subnormal.select(exponent - layout.fraction_bits, exponent), f


def _sum_terms(exponent: Value, f: Value, low: Value, tolerance: float) -> Value:
    """Return `exponent * LN2_HIGH + log(1 + f) + low`, using 2 s = f - s f."""
    s = f / (f + 2)
    series = evaluate_series(_CUBIC_SERIES, s * s, 64 * tolerance)
    return exponent.fma(LN2_HIGH, f + s.fma((s * s).fma(series, -f), low))


def is_positive_finite(x: Value) -> Value:
    return (x > 0) & (x < math.inf)


def get_special_log(x: Value) -> Value:
    """Return the logarithm of an `x` that is not positive and finite."""
    return (x == 0).select(-math.inf, (x < 0).select(math.nan, x))


def log(x: Value, tolerance: float | None = None) -> Value:
    """Return the natural logarithm, to full precision or to a relative `tolerance`."""
    exponent, f = split_argument(x)
    result = _sum_terms(exponent, f, exponent * LN2_LOW, tolerance or FORMATS[x.kind].epsilon / 8)
    return is_positive_finite(x).select(result, get_special_log(x))


def log1p(x: Value, exponent_offset: Value | float = 0) -> Value:
    """Return `log((1 + x) * 2**exponent_offset)`."""
    total, epsilon = x + 1, FORMATS[x.kind].epsilon
    exponent, f = _split_normal(total, exponent_offset)
    low = exponent.fma(LN2_LOW, (x - (total - 1)) / total)
    result = _sum_terms(exponent, f, low, epsilon / 8)
    result = is_positive_finite(total).select(result, get_special_log(total))
    return ((x == 0) & (result == 0)).select(x, result)


def log_extended(x: Value) -> tuple[Value, Value]:
    """Return a term of half precision and a low term, whose sum is the log of a positive `x`.

    The sum has about 11 more bits than a float64, or 6 more than a float32.
    """
    layout = FORMATS[x.kind]
    exponent, f = split_argument(x)
    inverse = 1 / (f + 2)
    # With a third of the precision, the cube of s_high is exact.
    s_high = truncate_precision(f * inverse, (layout.fraction_bits + 1) // 3)
    f_high, f_low = split_float(f)
    s_low = (-s_high).fma(f_low, (-s_high).fma(f_high, s_high.fma(-2, f))) * inverse
    s, square_high = s_high + s_low, s_high * s_high
    square, cube_high = s * s, square_high * s_high
    # s³ - s_high³ = s_low * (s² + s * s_high + s_high²)
    low = s_low.fma(s.fma(s + s_high, square_high).fma(2 / 3, 2), exponent * LN2_LOW)
    series = evaluate_series(_QUINTIC_SERIES, square, layout.epsilon / 2)
    low = (square * square * s).fma(series, low)
    estimate = exponent.fma(LN2_HIGH, s_high.fma(2, cube_high.fma(2 / 3, low)))
    high = truncate_precision(estimate, layout.half_precision)
    # The terms of the residual are exact, and they cancel before the inexact 2/3 is applied.
    residual = s_high.fma(2, exponent.fma(LN2_HIGH, -high)).fma(1.5, cube_high)
    return high, residual.fma(2 / 3, low)


def _compute_scaled_log(x: Value, scale: Fraction) -> Value:
    """Return `log(x) * scale`, accurately enough to be exact at the powers of the base."""
    result = multiply_by_constant(*log_extended(x), scale)
    return is_positive_finite(x).select(result, get_special_log(x))


def log2(x: Value) -> Value:
    return _compute_scaled_log(x, 1 / LN2)


def log10(x: Value) -> Value:
    return _compute_scaled_log(x, 1 / LN10)


def logaddexp(x: Value, y: Value) -> Value:
    difference, rounding_error = add_exactly(x, -y)
    # Equal infinities have a NaN difference.
    ratio = exp((x == y).select(0, -abs(difference)))
    corrected = ratio.fma(multiply_by_sign(rounding_error, -difference), ratio)
    return clamp_below(x, y) + log1p(is_finite(rounding_error).select(corrected, ratio))


def _compute_area_log(x: Value, magnitude: Value) -> Value:
    """Return `log1p(x)`, or `log(2 * magnitude)` where `magnitude` exceeds `1 / epsilon`.

    That is the limit of asinh and acosh, where the square of their argument may overflow.
    """
    is_large = magnitude > 1 / FORMATS[x.kind].epsilon
    return log1p(is_large.select(magnitude, x), is_large.cast(x.kind))


def asinh(x: Value) -> Value:
    magnitude = abs(x)
    excess = magnitude + x * x / (x.fma(x, 1).sqrt() + 1)
    return multiply_by_sign(_compute_area_log(excess, magnitude), x)


def acosh(x: Value) -> Value:
    offset = x - 1
    excess = offset + offset.fma(offset, offset * 2).sqrt()
    return (x < 1).select(math.nan, _compute_area_log(excess, x))


def atanh(x: Value) -> Value:
    magnitude = abs(x)
    return multiply_by_sign(log1p(magnitude / (1 - magnitude) * 2) * 0.5, x)
