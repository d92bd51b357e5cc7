"""The exponential and the hyperbolic functions, from exp(x) = 2**k * exp(r) with |r| < 0.35."""

import math

from anyops.engine.ir.elementary.constants import LN2_HIGH, LN2_LOW
from anyops.engine.ir.elementary.floats import FORMATS, clamp, get_bits, multiply_by_sign
from anyops.engine.ir.elementary.polynomials import Series, evaluate_series
from anyops.engine.ir.values import Value

# (exp(r) - 1 - r) / r², in r
_EXP_SERIES = Series(lambda i: 1 / math.factorial(i + 2), -0.347, 0.347)
# (sinh(x) - x) / x³, in x²
_SINH_SERIES = Series(lambda i: 1 / math.factorial(2 * i + 3), 0, 1)


def _extract_exponent(x: Value, offset: int) -> tuple[Value, Value]:
    """Return `k = round(x / ln(2))`, and an integer whose low bits are `k + offset`."""
    shift = 1.5 / FORMATS[x.kind].epsilon + offset
    shifted = x.fma(1 / math.log(2), shift)
    return shifted - shift, get_bits(shifted)


def get_saturation_limit(x: Value) -> float:
    """Return the largest `|x|` for which exp(x) is a product of two normal floats."""
    return math.floor((2 * FORMATS[x.kind].bias - 4) * math.log(2))


def _clamp_argument(x: Value) -> Value:
    return clamp(x, -get_saturation_limit(x), get_saturation_limit(x))


def _scale_by_exponent(x: Value, biased_twice: Value) -> tuple[Value, Value]:
    """Return two factors of `x * 2**k`, where the low bits of `biased_twice` are `k + 2 * bias`.

    Two factors cover the exponents that one float cannot hold, and a subnormal is rounded once.
    """
    half, shift = biased_twice >> 1, FORMATS[x.kind].fraction_bits
    return x * (half << shift).bitcast(x.kind), ((biased_twice - half) << shift).bitcast(x.kind)


def _reduce_argument(x: Value, k: Value) -> Value:
    return k.fma(-LN2_LOW, k.fma(-LN2_HIGH, x))


def compute_exp_factors(
    x: Value, exponent_offset: int = 0, tolerance: float | None = None
) -> tuple[Value, Value]:
    """Return two finite factors of `exp(x) * 2**exponent_offset`."""
    layout, x = FORMATS[x.kind], _clamp_argument(x)
    k, exponent_bits = _extract_exponent(x, 2 * layout.bias + exponent_offset)
    r = _reduce_argument(x, k)
    series = evaluate_series(_EXP_SERIES, r, 4 * (tolerance or layout.epsilon / 4))
    return _scale_by_exponent(series.fma(r, 1).fma(r, 1), exponent_bits)


def exp(x: Value, exponent_offset: int = 0, tolerance: float | None = None) -> Value:
    """Return `exp(x) * 2**exponent_offset`, to full precision or to a relative `tolerance`."""
    first, second = compute_exp_factors(x, exponent_offset, tolerance)
    return first * second


def exp_extended(high: Value, low: Value) -> Value:
    """Return `exp(high + low)`, where `|low| < 2**-20 * |high|` unless the result saturates.

    The error before the last rounding is below half an ulp, so a representable result is exact.
    """
    layout, high = FORMATS[high.kind], _clamp_argument(high)
    k, exponent_bits = _extract_exponent(high, 2 * layout.bias)
    r_high, r_low = k.fma(-LN2_HIGH, high), k.fma(-LN2_LOW, clamp(low, -0.25, 0.25))
    r, linear = r_high + r_low, r_high + 1
    series = evaluate_series(_EXP_SERIES, r, layout.epsilon / 8)
    correction = (r * r).fma(series, ((1 - linear) + r_high) + r_low)
    first, second = _scale_by_exponent(linear + correction, exponent_bits)
    return first * second


def expm1(x: Value) -> Value:
    layout = FORMATS[x.kind]
    clamped = clamp(x, -layout.fraction_bits, (layout.bias + 1.25) * math.log(2))
    # Half of 2**k is finite for every k.
    k, exponent_bits = _extract_exponent(clamped, layout.bias - 1)
    half_scale = (exponent_bits << layout.fraction_bits).bitcast(x.kind)
    r = _reduce_argument(clamped, k)
    reduced = (r * r).fma(evaluate_series(_EXP_SERIES, r, layout.epsilon / 8), r)
    result = half_scale.fma(reduced, half_scale - 0.5) * 2
    return (abs(x) < layout.epsilon / 4).select(x, result)


def cosh(x: Value) -> Value:
    half_exp = exp(abs(x), -1)
    return half_exp + 0.25 / half_exp


def sinh(x: Value) -> Value:
    magnitude, square = abs(x), x * x
    half_exp = exp(magnitude, -1)
    series = evaluate_series(_SINH_SERIES, square, FORMATS[x.kind].epsilon / 4)
    near_zero = (magnitude * square).fma(series, magnitude)
    return multiply_by_sign((magnitude < 1).select(near_zero, half_exp - 0.25 / half_exp), x)


def tanh(x: Value) -> Value:
    growth = expm1(clamp(abs(x) * 2, 0, FORMATS[x.kind].fraction_bits))
    return multiply_by_sign(growth / (growth + 2), x)
