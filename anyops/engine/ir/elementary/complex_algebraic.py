"""Modulus, sign, division and square root of complex numbers, without spurious overflow."""

import math

from anyops.engine.ir import numbers
from anyops.engine.ir.elementary.floats import (
    FORMATS,
    compute_hypot,
    is_infinite,
    make_constant_like,
    multiply_by_sign,
)
from anyops.engine.ir.numbers import Complex, Number
from anyops.engine.ir.values import Value


def swap_parts(z: Complex) -> Complex:
    """Return `i * conj(z)`. Applied to its argument and result, it turns sinh into sin."""
    return Complex(z.imag, z.real)


def is_zero(z: Complex) -> Value:
    return (z.real == 0) & (z.imag == 0)


def has_infinite_part(z: Complex) -> Value:
    return is_infinite(z.real) | is_infinite(z.imag)


def _scale_into_range(z: Complex) -> tuple[Complex, Value]:
    """Return `z * scale` and `scale`, an even power of 2 that moves `z` off the range's ends."""
    layout, norm = FORMATS[z.real.kind], numbers.sum_abs_parts(z)
    scale = (norm > 2.0 ** (layout.bias - 2)).select(0.25, make_constant_like(norm, 1))
    scale = (norm < layout.min_normal / layout.epsilon).select(layout.epsilon**-2, scale)
    return Complex(z.real * scale, z.imag * scale), scale


def _get_direction(z: Complex) -> Complex:
    """Return the axis along which `z` is infinite, or NaN if both parts are infinite."""
    is_ambiguous = is_infinite(z.real) & is_infinite(z.imag)
    real, imag = (
        is_ambiguous.select(math.nan, multiply_by_sign(is_infinite(part).cast(part.kind), part))
        for part in z.parts
    )
    return Complex(real, imag)


def compute_modulus(z: Complex) -> Value:
    return compute_hypot(z.real, z.imag)


def compute_sign(z: Complex) -> Number:
    scaled, _ = _scale_into_range(z)
    modulus = is_zero(z).select(1, compute_modulus(scaled))
    unit = Complex(scaled.real / modulus, scaled.imag / modulus)
    return numbers.select(has_infinite_part(z), _get_direction(z), unit)


def divide(z: Complex, divisor: Complex) -> Number:
    scaled, scale = _scale_into_range(z)
    # A divisor with one infinite part and one finite part gives zero.
    is_unbounded = numbers.sum_abs_parts(divisor) == math.inf
    is_unbounded &= has_infinite_part(divisor)
    bounded = numbers.select(is_unbounded, _get_direction(divisor), divisor)
    quotient = numbers.prepare_division(bounded)(scaled)
    quotient = numbers.multiply(quotient, is_unbounded.select(0, 1 / scale))
    infinity = make_constant_like(z.real, math.inf)
    return numbers.select(is_zero(divisor), numbers.multiply(z, infinity), quotient)


def compute_reciprocal(z: Complex) -> Number:
    return divide(Complex(make_constant_like(z.real, 1), make_constant_like(z.real, 0)), z)


def sqrt(z: Complex) -> Complex:
    scaled, scale = _scale_into_range(z)
    larger = ((abs(scaled.real) + compute_modulus(scaled)) * 0.5).sqrt() / scale.sqrt()
    smaller = is_zero(z).select(0, abs(z.imag) / (larger * 2))
    larger, smaller = (is_infinite(z.imag).select(math.inf, x) for x in (larger, smaller))
    is_left = z.real < 0
    imag = multiply_by_sign(is_left.select(larger, smaller), z.imag)
    return Complex(is_left.select(smaller, larger), imag)
