"""Complex values, and the functions that serve real and complex values alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from anyops.engine.ir.values import Value


@dataclass(frozen=True, eq=False)
class Complex:
    real: Value
    imag: Value

    @property
    def parts(self) -> tuple[Value, ...]:
        return self.real, self.imag

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)


type Number = Value | Complex


def join_parts(parts: Sequence[Value]) -> Number:
    return parts[0] if len(parts) == 1 else Complex(*parts)


def map_parts(function: Callable[..., Value], *numbers: Number) -> Number:
    """Apply `function` to the real parts, and to the imaginary parts if there are any."""
    return join_parts([function(*own) for own in zip(*(x.parts for x in numbers), strict=True)])


def select(condition: Value, x: Number, y: Number) -> Number:
    return map_parts(condition.select, x, y)


def multiply(x: Number, y: Number) -> Number:
    """Return `x * y`, where `y` may be real although `x` is complex."""
    if isinstance(y, Value):
        return map_parts(lambda part: part * y, x)
    assert isinstance(x, Complex)
    return Complex(x.real.fma(y.real, -(x.imag * y.imag)), x.real.fma(y.imag, x.imag * y.real))


def fma(x: Number, y: Number, addend: Number) -> Number:
    """Return `x * y + addend`."""
    if isinstance(y, Value):
        return map_parts(lambda part, total: part.fma(y, total), x, addend)
    assert isinstance(x, Complex)
    assert isinstance(addend, Complex)
    return Complex(
        (-x.imag).fma(y.imag, x.real.fma(y.real, addend.real)),
        x.imag.fma(y.real, x.real.fma(y.imag, addend.imag)),
    )


def fnma(x: Number, y: Number, addend: Number) -> Number:
    """Return `addend - x * y`."""
    # A sign change folds into the instruction only if no broadcast follows it.
    return fma(-x, y, addend) if x.real.varying else fma(x, -y, addend)


def sum_abs_parts(x: Number) -> Value:
    """Return `|re| + |im|`, by which LAPACK chooses pivots."""
    return abs(x) if isinstance(x, Value) else abs(x.real) + abs(x.imag)


def _normalize(x: Complex) -> tuple[Value, Complex, Value]:
    """Return the modulus of the larger part, `x` over it, and the squared modulus of that.

    Unlike the squared modulus of `x`, this one neither overflows nor underflows.
    """
    real, imag = abs(x.real), abs(x.imag)
    scale = (real > imag).select(real, imag)
    unit = Complex(x.real / scale, x.imag / scale)
    return scale, unit, unit.real.fma(unit.real, unit.imag * unit.imag)


def prepare_division(divisor: Number) -> Callable[[Number], Number]:
    """Return a function that divides by `divisor`, sharing the work that the divisor alone needs.

    It never forms `1 / divisor`, which overflows for a subnormal divisor.
    """
    if isinstance(divisor, Value):
        return lambda x: map_parts(lambda part: part / divisor, x)
    scale, unit, squared_modulus = _normalize(divisor)
    inverse = Complex(unit.real / squared_modulus, -unit.imag / squared_modulus)
    return lambda x: prepare_division(scale)(multiply(x, inverse))
