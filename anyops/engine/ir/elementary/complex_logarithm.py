"""Complex logarithms, powers and inverse functions, with C99's branch cuts and special values."""

import math

from anyops.engine.ir import numbers
from anyops.engine.ir.elementary import logarithm
from anyops.engine.ir.elementary.complex_algebraic import (
    compute_reciprocal,
    has_infinite_part,
    is_zero,
    sqrt,
    swap_parts,
)
from anyops.engine.ir.elementary.complex_exponential import exp
from anyops.engine.ir.elementary.floats import (
    FORMATS,
    compute_hypot,
    is_infinite,
    make_constant_like,
    multiply_by_sign,
)
from anyops.engine.ir.elementary.trigonometric import atan2
from anyops.engine.ir.numbers import Complex, Number
from anyops.engine.ir.values import Value


def log(z: Complex) -> Complex:
    is_steep = abs(z.imag) > abs(z.real)
    larger = abs(is_steep.select(z.imag, z.real))
    # |z|² = 4**exponent * ((1 + f)² + scaled_smaller²)
    exponent, f = logarithm.split_argument(larger)
    scaled_smaller = is_steep.select(z.real, z.imag) / larger * (f + 1)
    excess = scaled_smaller.fma(scaled_smaller, f.fma(f, f * 2))
    real = is_zero(z).select(-math.inf, logarithm.log1p(excess, exponent * 2) * 0.5)
    return Complex(has_infinite_part(z).select(math.inf, real), atan2(z.imag, z.real))


def log1p(z: Complex) -> Complex:
    total = z.real + 1
    result = log(Complex(total, z.imag))
    # The derivative times the rounding error of `total`
    correction = (z.real - (total - 1)) * total / total.fma(total, z.imag * z.imag)
    is_small = numbers.sum_abs_parts(z) < 0.75
    return Complex(is_small.select(result.real + correction, result.real), result.imag)


def log2(z: Complex) -> Number:
    return numbers.multiply(log(z), make_constant_like(z.real, math.log2(math.e)))


def log10(z: Complex) -> Number:
    return numbers.multiply(log(z), make_constant_like(z.real, math.log10(math.e)))


def _expand_constant_power(z: Complex, exponent: Complex) -> Number | None:
    """Return the power for the literal exponents that need no logarithm, and otherwise None."""
    match exponent.real.literal, exponent.imag.literal:
        case 0.5, 0:
            return sqrt(z)
        case 1, 0:
            return z
        case 2, 0:
            return numbers.multiply(z, z)
        case 3, 0:
            return numbers.multiply(numbers.multiply(z, z), z)
        case -1, 0:
            return compute_reciprocal(z)
    return None


def compute_power(z: Complex, exponent: Complex) -> Number:
    """Return `exp(exponent * log(z))` in complex128, with an error that grows with that product."""
    if (expanded := _expand_constant_power(z, exponent)) is not None:
        return expanded
    base, factor = (Complex(w.real.cast("float64"), w.imag.cast("float64")) for w in (z, exponent))
    power = exp(Complex(*numbers.multiply(factor, log(base)).parts))
    power_of_zero = (exponent.real > 0).select(0, make_constant_like(z.real, math.nan))
    real, imag = (is_zero(z).select(power_of_zero, x.cast(z.real.kind)) for x in power.parts)
    return Complex(is_zero(exponent).select(1, real), is_zero(exponent).select(0, imag))


def _compute_arcsine_terms(z: Complex) -> tuple[Value, Value]:
    """Return `Re sqrt(1 - z²)` and `|Im asin(z)|`, by Kahan's product of two square roots."""
    x, y = abs(z.real), abs(z.imag)
    left, right = sqrt(Complex(1 - x, y)), sqrt(Complex(1 + x, y))
    complement = left.real.fma(right.real, left.imag * right.imag)
    hyperbolic_sine = left.real.fma(right.imag, left.imag * right.real)
    # For a large z these are |y| and |z|, which is halved to stay finite.
    threshold = 1 / FORMATS[x.kind].epsilon
    is_large = (x > threshold) | (y > threshold)
    area = logarithm.asinh(is_large.select(compute_hypot(x * 0.5, y * 0.5), hyperbolic_sine))
    complement = (x == 0).select(1, is_large.select(y, complement))
    return complement, is_large.select(area + math.log(2), area)


def asin(z: Complex) -> Complex:
    complement, area = _compute_arcsine_terms(z)
    return Complex(atan2(z.real, complement), multiply_by_sign(area, z.imag))


def acos(z: Complex) -> Complex:
    complement, area = _compute_arcsine_terms(z)
    return Complex(atan2(complement, z.real), multiply_by_sign(-area, z.imag))


def asinh(z: Complex) -> Complex:
    return swap_parts(asin(swap_parts(z)))


def acosh(z: Complex) -> Complex:
    result = acos(z)
    return Complex(abs(result.imag), multiply_by_sign(result.real, z.imag))


def atanh(z: Complex) -> Complex:
    """Return `log1p(4 x / |1 - z|²) / 4 + i atan2(2 y, 1 - |z|²) / 2`."""
    x, y = abs(z.real), abs(z.imag)
    distance = compute_hypot(1 - x, y)
    # At the pole the real part is log(2 / distance) / 2, and the quotient needs scaling.
    shift = FORMATS[x.kind].fraction_bits + 7
    is_near_pole = distance < 2.0 ** (-2 * shift)
    argument = is_near_pole.select(2.0 ** (1 - shift) / distance, x / distance / distance * 4)
    real = logarithm.log1p(argument, is_near_pole.cast(x.kind) * shift) * 0.25
    real = (has_infinite_part(z) | (x == 0)).select(0, is_near_pole.select(real * 2, real))
    angle = is_infinite(y).select(math.pi, atan2(y, ((1 - x) * (1 + x) - y * y) * 0.5))
    return Complex(multiply_by_sign(real, z.real), multiply_by_sign(angle * 0.5, z.imag))


def atan(z: Complex) -> Complex:
    return swap_parts(atanh(swap_parts(z)))
