"""Checks of the operators' options. An option's name means the same in every operator."""

import cmath
import math
import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

OnError = Literal["raise", "nan"]


def integer(name: str, value: Any) -> int:
    if isinstance(value, bool | np.bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return operator.index(value)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, numbers.Number | np.bool) or value not in (True, False):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def _number(name: str, value: Any) -> complex:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Complex):
        raise TypeError(f"{name} must be a Python or NumPy number, got {value!r}")
    number = complex(value)
    return number if number.imag else number.real


def _real_below(limit: float) -> Callable[[str, Any], float]:
    def check(name: str, value: Any) -> float:
        number = _number(name, value)
        if number.imag or cmath.isnan(number) or not 0 <= number.real < limit:
            raise ValueError(f"{name} must be at least 0 and below {limit}, got {value!r}")
        return number.real

    return check


def _on_error(name: str, value: Any) -> str:
    if not isinstance(value, str) or value not in ("raise", "nan"):
        raise ValueError(f'{name} must be "raise" or "nan", got {value!r}')
    return value


def _validate_mode(name: str, value: Any) -> str:
    if not isinstance(value, str) or value not in ("reduced", "complete", "r"):
        raise ValueError(f'{name} must be "reduced", "complete" or "r", got {value!r}')
    return value


def _validate_finite_real(name: str, value: Any) -> float:
    number = _number(name, value)
    if number.imag or not cmath.isfinite(number):
        raise ValueError(f"{name} must be a finite real number, got {value!r}")
    return number.real


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "exponent": _validate_finite_real,
    "max_jitter": _real_below(math.inf),
    "mode": _validate_mode,
    "on_error": _on_error,
    "rtol": lambda name, value: None if value is None else _real_below(1)(name, value),
    "scalar": _number,
}


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options as plain Python values. One without a check of its own is a flag."""
    checks = dict.fromkeys(options, _flag) | _CHECKS
    return {name: checks[name](name, value) for name, value in options.items()}
