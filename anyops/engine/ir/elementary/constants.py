"""Mathematical constants as fractions, with more precision than a float has."""

import math
from decimal import Context
from fractions import Fraction


def _compute_pi(bit_count: int) -> Fraction:
    """Sum Machin's formula, pi = 16 atan(1/5) - 4 atan(1/239), in fixed point."""
    total = 0
    for factor, base in ((16, 5), (-4, 239)):
        power, index = (abs(factor) << bit_count) // base, 0
        while power:
            total += (-1) ** (index + (factor < 0)) * (power // (2 * index + 1))
            power, index = power // base**2, index + 1
    return Fraction(total, 1 << bit_count)


# Reducing the largest float64 modulo pi needs about 1,200 bits.
PI = _compute_pi(1280)
LN2 = Fraction(Context(prec=40).ln(2))
LN10 = Fraction(Context(prec=40).ln(10))


def split_constant(constant: Fraction, *bit_counts: int) -> list[float]:
    """Return terms that sum to `constant`: one with each count of bits, and then the remainder."""
    terms = []
    for bit_count in bit_counts:
        unit = Fraction(2) ** (math.frexp(constant)[1] - bit_count)
        term = round(constant / unit) * unit
        terms.append(float(term))
        constant -= term
    return [*terms, float(constant)]


# The product of the high term with any exponent of a float32 or a float64 is exact.
LN2_HIGH, LN2_LOW = split_constant(LN2, 15)
