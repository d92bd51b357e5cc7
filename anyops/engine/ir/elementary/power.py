"""Powers of floats."""

import math

from anyops.engine.ir.elementary import exponential, logarithm
from anyops.engine.ir.elementary.floats import (
    clamp,
    is_finite,
    make_constant_like,
    multiply_by_sign,
    split_float,
)
from anyops.engine.ir.elementary.rounding import is_integral
from anyops.engine.ir.values import Value

# Beyond this exponent every power is 0, 1 or infinite, and the exponent is an even integer.
_MAX_EXPONENT = 2.0**70


def _expand_constant_power(x: Value, exponent: float | None) -> Value | None:
    """Return the power for the literal exponents that need no logarithm, and otherwise None."""
    match exponent:
        case 0:
            return make_constant_like(x, 1)
        case 0.5:  # As in NumPy, this differs from the general case at -0 and -inf.
            return x.sqrt()
        case 1:
            return x
        case 2:
            return x * x
        case 3:
            return x * x * x
        case 4:
            return (x * x) * (x * x)
        case -1:
            return 1 / x
        case -2:
            return 1 / x / x
    return None


def _compute_magnitude(base: Value, exponent: Value) -> Value:
    """Return `exp(exponent * log(base))`. The product's absolute error becomes a relative one."""
    if base.kind == "float32":
        product = exponent.cast("float64") * logarithm.log(base.cast("float64"), 2.0**-34)
        return exponential.exp(product, tolerance=2.0**-27).cast("float32")
    log_high, log_low = logarithm.log_extended(base)
    exponent_high, exponent_low = split_float(exponent)
    high = logarithm.is_positive_finite(base).select(
        exponent_high * log_high, exponent * logarithm.get_special_log(base)
    )
    return exponential.exp_extended(high, exponent.fma(log_low, exponent_low * log_high))


def compute_power(x: Value, y: Value) -> Value:
    if (expanded := _expand_constant_power(x, y.literal)) is not None:
        return expanded
    result = _compute_magnitude(abs(x), clamp(y, -_MAX_EXPONENT, _MAX_EXPONENT))
    is_integer = is_integral(y)
    result = (is_integer & ~is_integral(y * 0.5)).select(multiply_by_sign(result, x), result)
    result = ((x < 0) & is_finite(x) & ~is_integer).select(math.nan, result)
    return ((x == 1) | (y == 0)).select(1, result)
