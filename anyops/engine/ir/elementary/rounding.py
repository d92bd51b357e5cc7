"""Rounding of floats to integral values."""

from anyops.engine.ir.elementary.floats import FORMATS, copy_sign, multiply_by_sign
from anyops.engine.ir.values import Value


def _round_magnitude(x: Value) -> Value:
    # Floats from `threshold` up are integers, so adding it rounds the fraction away.
    magnitude, threshold = abs(x), 1 / FORMATS[x.kind].epsilon
    return (magnitude < threshold).select((magnitude + threshold) - threshold, magnitude)


def is_integral(x: Value) -> Value:
    return _round_magnitude(x) == abs(x)


def round_to_even(x: Value) -> Value:
    return multiply_by_sign(_round_magnitude(x), x)


def floor(x: Value) -> Value:
    nearest = round_to_even(x)
    return (nearest > x).select(nearest - 1, nearest)


def ceil(x: Value) -> Value:
    return -floor(-x)


def trunc(x: Value) -> Value:
    return copy_sign(floor(abs(x)), x)
