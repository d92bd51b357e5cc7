"""Reduction of an angle modulo pi/2, accurate for every finite float."""

import math
from functools import cache

from anyops.engine.ir.affine import to_value
from anyops.engine.ir.builder import Builder, Variable
from anyops.engine.ir.elementary.constants import PI, split_constant
from anyops.engine.ir.elementary.floats import (
    FORMATS,
    add_exactly,
    clamp,
    get_bits,
    is_finite,
    multiply_by_constant,
    split_float,
)
from anyops.engine.ir.instructions import Buffer
from anyops.engine.ir.values import Value

_LARGE_EXPONENT = 20
# A multiple below 2**20 of each term but the last is exact. A float32 needs fewer terms.
_HALF_PI_TERMS = {
    "float32": split_constant(PI / 2, 33),
    "float64": split_constant(PI / 2, 33, 20, 33),
}

_DIGIT_BITS, _DIGIT_COUNT = 31, 6
_DIGIT_MASK = (1 << _DIGIT_BITS) - 1
_TABLE_PADDING_BITS = 32


@cache
def _get_table_word(index: int) -> int:
    """Return, as an int64, 64 bits of the zero-padded fraction 1 / (2 pi) from bit 32 * index."""
    word = (1 << 32 * index + 64 - _TABLE_PADDING_BITS) // (2 * PI)
    return (word + 2**63) % 2**64 - 2**63


def _compute_turn_digits(builder: Builder, x: Value, max_exponent: int) -> Buffer:
    """Return the leading digits of the fractional part of `x / (2 pi)`, by Payne and Hanek.

    With x = significand * 2**e, the first e bits of 1 / (2 pi) contribute only whole turns, so
    the significand is multiplied by the bits that follow them.
    """
    layout, bits = FORMATS["float64"], get_bits(x)
    offset = _TABLE_PADDING_BITS - layout.fraction_bits
    word_count = (max_exponent + offset + _DIGIT_BITS * (_DIGIT_COUNT - 1)) // 32 + 1
    table = builder.allocate("int64", word_count, "private", False)
    for word_index in range(word_count):
        builder.store(table, word_index, _get_table_word(word_index))
    # The clamp keeps the lanes that are small or not finite inside the table.
    exponent = clamp((bits >> layout.fraction_bits) - layout.bias, _LARGE_EXPONENT, max_exponent)
    significand = (bits & (1 << layout.fraction_bits) - 1) | 1 << layout.fraction_bits
    digits = builder.allocate("int32", _DIGIT_COUNT, "private", x.varying)
    carry = Variable(builder, builder.make_constant(0, "int64"), varying=x.varying)
    for step in builder.emit_loop(0, _DIGIT_COUNT):
        index = _DIGIT_COUNT - 1 - to_value(builder, step)
        position = exponent + (index * _DIGIT_BITS + offset)
        factor = (builder.load(table, position >> 5) << (position & 31)) >> 64 - _DIGIT_BITS
        total = (significand & _DIGIT_MASK) * factor + carry.read().real
        builder.store(digits, index, (total & _DIGIT_MASK).cast("int32"))
        carry.write((total >> _DIGIT_BITS) + (significand >> _DIGIT_BITS) * factor)
    return digits


def _reduce_large_angle(builder: Builder, x: Value, max_exponent: int) -> tuple[Value, Value]:
    digits = _compute_turn_digits(builder, x, max_exponent)
    # The top two bits of the first digit count quadrants. Without them, it is signed.
    leading = builder.load(digits, 0)
    quadrant = ((leading >> _DIGIT_BITS - 3) + 1) >> 1
    total = (leading << 3).cast("float64") * 2.0**-32
    second, third, fourth = (
        builder.load(digits, i).cast("float64") * 2.0 ** (2 - _DIGIT_BITS * (i + 1))
        for i in (1, 2, 3)
    )
    total, first_error = add_exactly(total, second)
    total, second_error = add_exactly(total, third)
    high, low = split_float(total)
    return multiply_by_constant(high, low + (first_error + second_error + fourth), PI / 2), quadrant


def _emit_reduction(x: Value) -> tuple[Value, Value]:
    builder, layout, wide = x.emitter, FORMATS[x.kind], x.cast("float64")
    assert isinstance(builder, Builder)
    shift = 1.5 * 2.0**52
    shifted, reduced = wide.fma(2 / math.pi, shift), wide
    for term in _HALF_PI_TERMS[x.kind]:
        reduced = (shifted - shift).fma(-term, reduced)
    angle = Variable(builder, reduced.cast(x.kind), varying=x.varying)
    quadrant = Variable(builder, get_bits(shifted).cast(layout.integer_kind), varying=x.varying)
    is_large = (x >= 2.0**_LARGE_EXPONENT) & is_finite(x)
    with builder.emit_if(is_large):
        results = _reduce_large_angle(builder, wide, layout.bias)
        for variable, result in zip((angle, quadrant), results, strict=True):
            previous = variable.read().real
            variable.write(is_large.select(result.cast(previous.kind), previous))
    return angle.read().real, quadrant.read().real


def reduce_angle(x: Value) -> tuple[Value, ...]:
    """Return `x - n * pi/2` in [-pi/4, pi/4], and an integer equal to n modulo 4, for `x >= 0`."""
    return x.emitter.emit_once(_emit_reduction, x)
