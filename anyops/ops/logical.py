"""Logical operators on any dtypes. Each operand is tested against zero on its own."""

from functools import partial
from typing import Any

from anyops.calls.declaration import Operator, public
from anyops.core.aliases import Array, ArrayT, Operand
from anyops.core.task import KernelResult
from anyops.portable.backend import Backend


def _apply_logical(name: str, backend: Backend, *arrays: Array) -> KernelResult:
    return KernelResult((backend.logical(name, *arrays),))


def _declare_operator(name: str, *operands: str) -> Operator:
    axes = "," * (len(operands) - 1) + "->"
    return Operator(
        name,
        operands,
        axes,
        lambda *shapes: None,
        partial(_apply_logical, name),
        domain="truth",
        routine=name,
    )


def _normalize_integer(x: Any) -> Any:
    """Convert a Python integer to bool, since it may be too large for any dtype."""
    return x != 0 if type(x) is int else x


_AND = _declare_operator("logical_and", "x", "y")
_OR = _declare_operator("logical_or", "x", "y")
_XOR = _declare_operator("logical_xor", "x", "y")
_NOT = _declare_operator("logical_not", "x")


@public(_AND)
def logical_and(x: Operand[ArrayT], y: Operand[ArrayT], /) -> ArrayT:
    """Where both are nonzero. Dtypes may be mixed, shapes broadcast, and NaN is true.

    Examples:
        >>> import anyops, numpy
        >>> anyops.logical_and(numpy.array([0, 1], "int8"), 256)
        array([False,  True])
    """
    result: ArrayT = _AND(_normalize_integer(x), _normalize_integer(y))
    return result


@public(_OR)
def logical_or(x: Operand[ArrayT], y: Operand[ArrayT], /) -> ArrayT:
    """Where either is nonzero. Dtypes may be mixed, shapes broadcast, and NaN is true.

    Examples:
        >>> import anyops
        >>> anyops.logical_or([0.0, float("nan")], False)
        array([False,  True])
    """
    result: ArrayT = _OR(_normalize_integer(x), _normalize_integer(y))
    return result


@public(_XOR)
def logical_xor(x: Operand[ArrayT], y: Operand[ArrayT], /) -> ArrayT:
    """Where exactly one is nonzero. Dtypes may be mixed, shapes broadcast, and NaN is true.

    Examples:
        >>> import anyops
        >>> anyops.logical_xor([0, 2], 1j)
        array([ True, False])
    """
    result: ArrayT = _XOR(_normalize_integer(x), _normalize_integer(y))
    return result


@public(_NOT)
def logical_not(x: Operand[ArrayT], /) -> ArrayT:
    """Where `x` is zero, for any dtype.

    Examples:
        >>> import anyops
        >>> anyops.logical_not([0.0, 1e-300])
        array([ True, False])
    """
    result: ArrayT = _NOT(_normalize_integer(x))
    return result
