"""The trigonometric functions and their inverses."""

import math

from anyops.engine.ir.elementary.angle_reduction import reduce_angle
from anyops.engine.ir.elementary.constants import PI, split_constant
from anyops.engine.ir.elementary.floats import (
    FORMATS,
    has_sign_bit,
    make_constant_like,
    multiply_by_sign,
)
from anyops.engine.ir.elementary.polynomials import Series, evaluate_series
from anyops.engine.ir.instructions import KIND_BYTES
from anyops.engine.ir.values import Value

# (sin(r) - r) / r³, (cos(r) - 1 + r²/2) / r⁴ and (atan(r) - r) / r³, in r²
_SIN_SERIES = Series(lambda i: -((-1) ** i) / math.factorial(2 * i + 3), 0, 0.617)
_COS_SERIES = Series(lambda i: (-1) ** i / math.factorial(2 * i + 4), 0, 0.617)
_ATAN_SERIES = Series(lambda i: -((-1) ** i) / (2 * i + 3), 0, 0.25)


def _compute_shifted_sine(x: Value, quadrant_offset: int) -> Value:
    """Return `sin(|x| + quadrant_offset * pi/2)`."""
    r, quadrant = reduce_angle(abs(x))
    square, tolerance = r * r, FORMATS[x.kind].epsilon / 4
    sine = (r * square).fma(evaluate_series(_SIN_SERIES, square, tolerance), r)
    cosine = evaluate_series(_COS_SERIES, square, tolerance).fma(square, -0.5).fma(square, 1)
    quadrant = quadrant + quadrant_offset
    sign_source = (quadrant << 8 * KIND_BYTES[x.kind] - 2).bitcast(x.kind)
    return multiply_by_sign(((quadrant & 1) == 0).select(sine, cosine), sign_source)


def sin(x: Value) -> Value:
    return multiply_by_sign(_compute_shifted_sine(x, 0), x)


def cos(x: Value) -> Value:
    return _compute_shifted_sine(x, 1)


def tan(x: Value) -> Value:
    return sin(x) / cos(x)


def atan2(y: Value, x: Value) -> Value:
    """Return the angle of the point (x, y), as `octant * pi/4 + atan(r)` with `|r| <= 1/2`."""
    layout, is_steep = FORMATS[x.kind], abs(y) > abs(x)
    smaller, larger = is_steep.select(abs(x), abs(y)), is_steep.select(abs(y), abs(x))
    # atan(a / b) = pi/4 + atan((a - b) / (a + b)), where the difference is exact.
    is_diagonal = (smaller > larger - smaller) | (smaller == math.inf)
    scale = (larger > 1).select(0.5, make_constant_like(x, 1))
    numerator = is_diagonal.select((smaller - larger) * scale, smaller)
    denominator = is_diagonal.select(smaller.fma(scale, larger * scale), larger)
    r = (smaller == larger).select(0, numerator / denominator)
    square = r * r
    angle = (r * square).fma(evaluate_series(_ATAN_SERIES, square, layout.epsilon / 2), r)
    octant = is_diagonal.select(1, make_constant_like(x, 0))
    for is_reflected, axis in ((is_steep, 2), (has_sign_bit(x), 4)):
        octant = is_reflected.select(axis - octant, octant)
        angle = is_reflected.select(-angle, angle)
    high, low = split_constant(PI / 4, layout.fraction_bits - 1)
    return multiply_by_sign(abs(octant.fma(high, octant.fma(low, angle))), y)


def atan(x: Value) -> Value:
    return atan2(x, make_constant_like(x, 1))


def _compute_complement(x: Value) -> Value:
    return ((1 - x) * (1 + x)).sqrt()


def asin(x: Value) -> Value:
    return atan2(x, _compute_complement(x))


def acos(x: Value) -> Value:
    return atan2(_compute_complement(x), x)
