"""Dtype rules, on dtype names, so that they are the same for every library."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

HALF = ("float16", "bfloat16")
REAL = (*HALF, "float32", "float64")
COMPLEX = ("complex64", "complex128")
FLOATING = (*REAL, *COMPLEX)
INTEGER = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
LONG_DOUBLE = ("float96", "float128", "complex192", "complex256")
SUPPORTED = ("bool", *INTEGER, *FLOATING)
_CONVERSION_BY_PREFIX = {
    ("float4", "float6", "float8"): "Convert it to float32",
    ("complex32", "bcomplex32"): "Convert it to complex64",
    ("qint", "quint"): "Call dequantize() on it",
}

Domain = Literal["floating", "numeric", "truth"]
"""What an operator computes on: floats alone, integers too, or whether a value is zero."""


class FloatLimits(NamedTuple):
    eps: float
    min_pivot: float
    max_pivot: float
    """The reciprocal of a real or complex number between these two is a normal number."""


_FLOAT_LIMITS = {
    name: FloatLimits(float(info.eps), 2 * float(info.tiny), 1 / (4 * float(info.tiny)))
    for name, info in {name: np.finfo(name) for name in ("float32", "float64")}.items()
}


def get_float_limits(dtype: str) -> FloatLimits:
    return _FLOAT_LIMITS[real_part(dtype)]


def real_part(dtype: str) -> str:
    return {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)


def working(dtype: str) -> str:
    """The dtype in which a result of `dtype` is computed."""
    return "float32" if dtype in HALF else dtype


def common(
    dtypes: Mapping[str, str],
    untyped: Sequence[str],
    domain: Domain,
    default_float: Callable[[], str],
) -> str:
    """The result's dtype for the named operands; those in `untyped` came as Python numbers."""
    for name, dtype in dtypes.items():
        if dtype in LONG_DOUBLE and domain != "truth":
            raise TypeError(
                f"{name} has the long double dtype {dtype}, which no kernel computes in. "
                "Convert it to float64 or complex128"
            )
        if dtype not in SUPPORTED and dtype not in LONG_DOUBLE:
            for prefixes, advice in _CONVERSION_BY_PREFIX.items():
                if dtype.startswith(prefixes):
                    raise TypeError(
                        f"{name} has dtype {dtype}, which no kernel computes in. {advice}"
                    )
            raise TypeError(f"{name} must hold bools, integers or floats, got dtype {dtype}")
    if domain == "truth":
        return "bool"
    kinds = set(dtypes.values())
    if domain == "numeric" and kinds.isdisjoint(FLOATING) and kinds != {"bool"}:
        return _common_integer(dtypes)
    floating = {dtypes[name] for name in dtypes if name not in untyped}.intersection(FLOATING)
    precisions = {real_part(dtype) for dtype in floating} or {default_float()}
    if not kinds.isdisjoint(COMPLEX):
        return "complex128" if "float64" in precisions else "complex64"
    if len(precisions) == 1:
        return precisions.pop()
    return "float64" if "float64" in precisions else "float32"


def _common_integer(dtypes: Mapping[str, str]) -> str:
    promoted = np.result_type(*dtypes.values()).name
    if promoted not in INTEGER:
        received = " and ".join(f"{name} ({dtype})" for name, dtype in dtypes.items())
        raise TypeError(f"no integer dtype holds both {received}. Convert one of them")
    return promoted
