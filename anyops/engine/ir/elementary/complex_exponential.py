"""The complex exponential, hyperbolic and trigonometric functions, with C99's special values."""

import math

from anyops.engine.ir.elementary import exponential, trigonometric
from anyops.engine.ir.elementary.complex_algebraic import swap_parts
from anyops.engine.ir.elementary.floats import (
    copy_sign,
    is_finite,
    is_infinite,
    make_constant_like,
    multiply_by_sign,
)
from anyops.engine.ir.numbers import Complex
from anyops.engine.ir.values import Value

# Beyond this, cosh(x) and |sinh(x)| both equal exp(|x|) / 2 in float64.
_ASYMPTOTIC_THRESHOLD = 20


def _compute_phase(z: Complex) -> tuple[Value, Value]:
    """Return the cosine and sine of the imaginary part. An infinite real part keeps its modulus."""
    is_undefined = is_infinite(z.real) & ~is_finite(z.imag)
    return is_undefined.select(1, trigonometric.cos(z.imag)), trigonometric.sin(z.imag)


def _compute_growth(x: Value, exponent_offset: int) -> tuple[Value, Value]:
    """Return two factors of `exp(x) * 2**exponent_offset`, so that a phase can go between them."""
    first, second = exponential.compute_exp_factors(x, exponent_offset)
    return first, (x > exponential.get_saturation_limit(x)).select(math.inf, second)


def _multiply_factors(magnitude: Value, phase: Value, scale: Value | float) -> Value:
    """Return the product, which is zero if `magnitude` or `phase` is, whatever the others are."""
    zero = multiply_by_sign(copy_sign(make_constant_like(phase, 0), phase), magnitude)
    return ((magnitude == 0) | (phase == 0)).select(zero, magnitude * phase * scale)


def exp(z: Complex) -> Complex:
    first, second = _compute_growth(z.real, 0)
    first = (z.real == -math.inf).select(0, first)
    return Complex(*(_multiply_factors(first, phase, second) for phase in _compute_phase(z)))


def expm1(z: Complex) -> Complex:
    power, (cosine, sine) = exp(z), _compute_phase(z)
    versine = (cosine > 0).select(sine * sine / (cosine + 1), 1 - cosine)
    near_zero = exponential.expm1(z.real).fma(cosine, -versine)
    return Complex((abs(z.real) < 1).select(near_zero, power.real - 1), power.imag)


def _compute_hyperbolic_factors(x: Value) -> tuple[Value, Value, Value]:
    """Return `cosh(x) / scale`, `sinh(x) / scale` and `scale`."""
    is_large, (first, second) = abs(x) > _ASYMPTOTIC_THRESHOLD, _compute_growth(abs(x), -1)
    return (
        is_large.select(first, exponential.cosh(x)),
        is_large.select(multiply_by_sign(first, x), exponential.sinh(x)),
        is_large.select(second, 1),
    )


def cosh(z: Complex) -> Complex:
    (even, odd, scale), (cosine, sine) = _compute_hyperbolic_factors(z.real), _compute_phase(z)
    return Complex(_multiply_factors(even, cosine, scale), _multiply_factors(odd, sine, scale))


def sinh(z: Complex) -> Complex:
    (even, odd, scale), (cosine, sine) = _compute_hyperbolic_factors(z.real), _compute_phase(z)
    return Complex(_multiply_factors(odd, cosine, scale), _multiply_factors(even, sine, scale))


def tanh(z: Complex) -> Complex:
    """Return `(sinh(x) cosh(x) + i sin(y) cos(y)) / (sinh(x)² + cos(y)²)`."""
    x, (cosine, sine) = z.real, _compute_phase(z)
    even, odd = exponential.cosh(x), exponential.sinh(x)
    is_large, denominator = abs(x) > _ASYMPTOTIC_THRESHOLD, odd.fma(odd, cosine * cosine)
    limit = is_finite(cosine).select(copy_sign(make_constant_like(x, 1), x), math.nan)
    real = is_large.select(limit, (x == 0).select(x, odd * even / denominator))
    inverse = is_large.select(1 / even / even, 1 / denominator)
    inverse = (is_infinite(x) | is_finite(z.imag)).select(inverse, math.nan)
    return Complex(real, _multiply_factors(inverse, sine * cosine, 1))


def cos(z: Complex) -> Complex:
    return cosh(swap_parts(z)).conjugate()


def sin(z: Complex) -> Complex:
    return swap_parts(sinh(swap_parts(z)))


def tan(z: Complex) -> Complex:
    return swap_parts(tanh(swap_parts(z)))
