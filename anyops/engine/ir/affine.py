"""Uniform integers in affine form, so that `(i + 4) - i` is the Python integer 4.

Sizes and offsets stay static wherever they can, which lets an algorithm slice its matrix at a
loop index and still unroll over the slice.
"""

from __future__ import annotations

from anyops.engine.ir.values import Emitter, Value


class Affine:
    """`constant` plus a multiple of each of one or more uniform int64 values."""

    __slots__ = ("constant", "terms")

    def __init__(self, terms: dict[Value, int], constant: int = 0) -> None:
        self.terms, self.constant = terms, constant

    @property
    def value(self) -> Value:
        first, *others = (x if factor == 1 else x * factor for x, factor in self.terms.items())
        total = sum(others, first)
        return total + self.constant if self.constant else total

    def __add__(self, other: Integer) -> Integer:
        if isinstance(other, int):
            return Affine(self.terms, self.constant + other)
        terms = self.terms.copy()
        for x, factor in other.terms.items():
            terms[x] = terms.get(x, 0) + factor
            if not terms[x]:
                del terms[x]
        constant = self.constant + other.constant
        return Affine(terms, constant) if terms else constant

    def __mul__(self, other: Integer) -> Integer:
        if isinstance(other, Affine):
            return to_affine(self.value * other.value)
        terms = {x: factor * other for x, factor in self.terms.items()}
        return Affine(terms, self.constant * other) if other else 0

    def __neg__(self) -> Integer:
        return self * -1

    def __sub__(self, other: Integer) -> Integer:
        return self + -other

    def __rsub__(self, other: int) -> Integer:
        return -self + other

    def __divmod__(self, other: Integer) -> tuple[Integer, Integer]:
        """Unlike Python's, this division truncates."""
        quotient = to_affine(self.value / (other if isinstance(other, int) else other.value))
        return quotient, self - quotient * other

    def __rdivmod__(self, other: int) -> tuple[Integer, Integer]:
        quotient = to_affine(other / self.value)
        return quotient, other - quotient * self

    __radd__, __rmul__ = __add__, __mul__


type Integer = int | Affine


def to_affine(x: Value) -> Integer:
    return Affine({x.cast("int64"): 1}) if x.literal is None else int(x.literal)


def to_value(emitter: Emitter, x: Integer) -> Value:
    return emitter.make_constant(x, "int64") if isinstance(x, int) else x.value


def is_same(x: Integer, y: Integer) -> bool:
    """Return whether two integers are known to be equal."""
    return x - y == 0


def is_less(x: Integer, y: Integer) -> Value | bool:
    difference = x - y
    return difference < 0 if isinstance(difference, int) else difference.value < 0


def are_both(x: Value | bool, y: Value | bool) -> Value | bool:
    if isinstance(x, bool):
        return x and y
    return (y and x) if isinstance(y, bool) else x & y


def get_upper_bound(x: Integer) -> int | None:
    """Return a static bound on `x`, if `minimum` has given it one."""
    if isinstance(x, int):
        return x
    (value, factor), *others = x.terms.items()
    if others or factor != 1 or value.upper_bound is None:
        return None
    return value.upper_bound + x.constant


def _apply(opcode: str, x: Integer, y: Integer) -> Value:
    operands = [z if isinstance(z, int) else z.value for z in (x, y)]
    return next(z for z in operands if isinstance(z, Value)).emitter.apply(opcode, *operands)


def minimum(x: Integer, y: Integer) -> Integer:
    if isinstance(difference := x - y, int):
        return x if difference < 0 else y
    result = _apply("minimum", x, y)
    bounds = [bound for z in (x, y) if (bound := get_upper_bound(z)) is not None]
    result.upper_bound = min(bounds, default=None)
    return to_affine(result)


def maximum(x: Integer, y: Integer) -> Integer:
    if isinstance(difference := x - y, int):
        return y if difference < 0 else x
    return to_affine(_apply("maximum", x, y))
