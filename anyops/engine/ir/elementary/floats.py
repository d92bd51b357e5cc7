"""The binary formats of floats, and operations on their sign, exponent and fraction fields."""

import math
from fractions import Fraction
from typing import NamedTuple

from anyops.engine.ir.elementary.constants import split_constant
from anyops.engine.ir.values import Value


class FloatFormat(NamedTuple):
    integer_kind: str
    fraction_bits: int
    bias: int
    sign_mask: int

    @property
    def epsilon(self) -> float:
        return 2.0**-self.fraction_bits

    @property
    def min_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def half_precision(self) -> int:
        """The largest count of significant bits at which every product is exact."""
        return (self.fraction_bits + 1) // 2


FORMATS = {
    "float32": FloatFormat("int32", 23, 127, -(2**31)),
    "float64": FloatFormat("int64", 52, 1023, -(2**63)),
}


def make_constant_like(x: Value, literal: float) -> Value:
    return x.emitter.make_constant(literal, x.kind)


def get_bits(x: Value) -> Value:
    return x.bitcast(FORMATS[x.kind].integer_kind)


def has_sign_bit(x: Value) -> Value:
    return get_bits(x) < 0


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def is_infinite(x: Value) -> Value:
    return abs(x) == math.inf


def multiply_by_sign(x: Value, sign_source: Value) -> Value:
    """Return `-x` where `sign_source` has its sign bit set, and `x` elsewhere."""
    return (get_bits(x) ^ (get_bits(sign_source) & FORMATS[x.kind].sign_mask)).bitcast(x.kind)


def copy_sign(x: Value, sign_source: Value) -> Value:
    return multiply_by_sign(abs(x), sign_source)


def clamp_above(x: Value, high: Value | float) -> Value:
    """Return the smaller of `x` and `high`, or `x` if either is NaN."""
    return (x > high).select(high, x)


def clamp_below(x: Value, low: Value | float) -> Value:
    return (x < low).select(low, x)


def clamp(x: Value, low: float, high: float) -> Value:
    return clamp_above(clamp_below(x, low), high)


def truncate_precision(x: Value, bit_count: int) -> Value:
    """Return `x` with only its `bit_count` most significant bits."""
    return (get_bits(x) & -1 << FORMATS[x.kind].fraction_bits + 1 - bit_count).bitcast(x.kind)


def split_float(x: Value) -> tuple[Value, Value]:
    """Return a high term of half precision and a low term, whose sum is exactly `x`."""
    high = truncate_precision(x, FORMATS[x.kind].half_precision)
    return high, x - high


def add_exactly(x: Value, y: Value) -> tuple[Value, Value]:
    """Return the rounded sum and its rounding error."""
    total = x + y
    rounded_y = total - x
    return total, (x - (total - rounded_y)) + (y - rounded_y)


def multiply_by_constant(high: Value, low: Value, constant: Fraction) -> Value:
    """Return `(high + low) * constant` with one significant rounding, if `low` is much smaller.

    `high` must have half precision.
    """
    constant_high, constant_low = split_constant(constant, FORMATS[high.kind].half_precision)
    return high.fma(constant_high, high.fma(constant_low, low * float(constant)))


def get_next_float(x: Value, target: Value) -> Value:
    """Return the float that is adjacent to `x` in the direction of `target`."""
    bits, layout = get_bits(x), FORMATS[x.kind]
    adjacent = ((x < target) == (x > 0)).select(bits + 1, bits - 1).bitcast(x.kind)
    min_subnormal = make_constant_like(x, layout.min_normal * layout.epsilon)
    adjacent = (x == 0).select(multiply_by_sign(min_subnormal, target), adjacent)
    return ((x < target) | (x > target)).select(adjacent, (x != x).select(x, target))


def compute_hypot(x: Value, y: Value) -> Value:
    """Return `sqrt(x² + y²)`, scaled by a power of 2 so that the squares stay in range."""
    exponent_range = FORMATS[x.kind].bias + 1
    threshold, factor = 2.0 ** (exponent_range * 5 // 16), 2.0 ** (exponent_range * 45 // 64)
    norm, one = abs(x) + abs(y), make_constant_like(x, 1)
    is_large, is_small = norm > threshold, norm < 1 / threshold
    scale = is_large.select(1 / factor, is_small.select(factor, one))
    inverse_scale = is_large.select(factor, is_small.select(1 / factor, one))
    scaled_x, scaled_y = x * scale, y * scale
    result = scaled_x.fma(scaled_x, scaled_y * scaled_y).sqrt() * inverse_scale
    return (is_infinite(x) | is_infinite(y)).select(math.inf, result)
