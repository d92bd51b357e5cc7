"""Floor division and remainder of floats, as Python and NumPy define them."""

from anyops.engine.ir.builder import Builder, Variable
from anyops.engine.ir.elementary.floats import (
    FORMATS,
    clamp_below,
    get_bits,
    is_finite,
    make_constant_like,
    multiply_by_sign,
    split_float,
)
from anyops.engine.ir.elementary.rounding import floor, round_to_even
from anyops.engine.ir.values import Value

_QUOTIENT_BITS = 24


def _subtract_multiple(x: Value, divisor: Value) -> Value:
    """Return `x % divisor` exactly, for non-negative float64 with a quotient below 2**25."""
    quotient, (high, low) = floor(x / divisor), split_float(divisor)
    remainder = (-quotient).fma(low, (-quotient).fma(high, x))
    # The division may have rounded up to an integer.
    remainder = (remainder < 0).select(remainder + divisor, remainder)
    return (x < divisor).select(x, remainder)


def _floor_to_power_of_two(x: Value) -> Value:
    scale = (x < 1).select(2.0**52, make_constant_like(x, 1))
    return (get_bits(x * scale) & -1 << 52).bitcast(x.kind) / scale


def _emit_magnitude_remainder(x: Value, y: Value) -> tuple[Value]:
    """Return `|x| % |y|` exactly, by long division where the quotient is large."""
    builder, layout, divisor = x.emitter, FORMATS[x.kind], abs(y).cast("float64")
    assert isinstance(builder, Builder)
    dividend = Variable(builder, abs(x).cast("float64"), varying=x.varying or y.varying)

    def has_large_quotient(value: Value) -> Value:
        return (value > divisor * 2.0**_QUOTIENT_BITS) & (divisor > 0) & is_finite(x)

    with builder.emit_if(has_large_quotient(dividend.read().real)):
        significand = divisor / _floor_to_power_of_two(divisor)
        # Each step lowers the dividend's exponent by at least `_QUOTIENT_BITS`.
        for _ in builder.emit_loop(0, 2 * layout.bias + layout.fraction_bits, _QUOTIENT_BITS):
            current = dividend.read().real
            is_active = has_large_quotient(current)
            with builder.emit_if(is_active):
                multiple = significand * (_floor_to_power_of_two(current) * 2.0**-_QUOTIENT_BITS)
                reduced = _subtract_multiple(current, clamp_below(multiple, divisor))
                dividend.write(is_active.select(reduced, current))
    return (_subtract_multiple(dividend.read().real, divisor).cast(x.kind),)


def _compute_truncated_remainder(x: Value, y: Value) -> tuple[Value, Value]:
    """Return C's `fmod(x, y)`, and whether it is nonzero with the opposite sign to `y`."""
    (magnitude,) = x.emitter.emit_once(_emit_magnitude_remainder, x, y)
    return multiply_by_sign(magnitude, x), (magnitude > 0) & ((x < 0) != (y < 0))


def compute_remainder(x: Value, y: Value) -> Value:
    remainder, has_opposite_sign = _compute_truncated_remainder(x, y)
    return multiply_by_sign(abs(has_opposite_sign.select(remainder + y, remainder)), y)


def floor_divide(x: Value, y: Value) -> Value:
    remainder, has_opposite_sign = _compute_truncated_remainder(x, y)
    quotient = (x - remainder) / y
    quotient = has_opposite_sign.select(quotient - 1, quotient)
    # The quotient is an integer but for rounding errors. NumPy resolves a tie downwards.
    nearest = round_to_even(quotient)
    nearest = (nearest - quotient == 0.5).select(nearest - 1, nearest)
    return (y == 0).select(x / y, multiply_by_sign(abs(nearest), x / y))
