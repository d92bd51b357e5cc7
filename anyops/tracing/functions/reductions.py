"""Reductions, cumulative functions and order statistics."""

import builtins
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from anyops.tracing.capture import memoize
from anyops.tracing.functions.conversion import astype, broadcast_arrays, to_tracer
from anyops.tracing.functions.creation import arange, full
from anyops.tracing.functions.elementwise import FUNCTIONS, where
from anyops.tracing.functions.indexing import make_axis_key, record_take
from anyops.tracing.functions.manipulation import Axis, concat, moveaxis, normalize_axes, slice_axis
from anyops.tracing.loops import record_scan
from anyops.tracing.program import Loop
from anyops.tracing.scope import TracingError
from anyops.tracing.tracer import Tracer, record

__all__ = [
    "all",
    "amax",
    "amin",
    "any",
    "argmax",
    "argmin",
    "argsort",
    "average",
    "count_nonzero",
    "cumprod",
    "cumsum",
    "cumulative_prod",
    "cumulative_sum",
    "diff",
    "max",
    "mean",
    "median",
    "min",
    "nanmean",
    "nansum",
    "prod",
    "searchsorted",
    "sort",
    "std",
    "sum",
    "var",
]


def _restore_axes(result: Tracer, ndim: int, axis: Axis, keepdims: bool) -> Tracer:
    axes = normalize_axes(axis, ndim)
    key = tuple(None if own in axes else slice(None) for own in range(ndim))
    return result[key] if keepdims else result


def _reduce(function: str, x: Tracer, /, axis: Axis = None, *, keepdims: bool = False) -> Tracer:
    axes = tuple(sorted(normalize_axes(axis, x.ndim)))
    shape = [size for own, size in enumerate(x.shape) if own not in axes]
    if function in ("all", "any"):
        x = astype(x, bool)
    elif function in ("max", "min"):
        if x.dtype.kind == "c":
            raise TracingError(f"{function} is not defined for {x.dtype}. Apply it to abs(x)")
        if builtins.any(x.shape[own] == 0 for own in axes):
            raise ValueError(f"{function} has no value for an empty axis of shape {x.shape}")
        if x.dtype == bool:
            function = "any" if function == "max" else "all"
    result = record("reduce", [x], shape, x.dtype, function=function, axes=axes) if axes else x
    return _restore_axes(result, x.ndim, axis, keepdims)


def _widen(x: Tracer, dtype: DTypeLike | None) -> Any:
    """Return `x` in the dtype in which NumPy would add it."""
    default = {"b": "int64", "i": "int64", "u": "uint64"}.get(x.dtype.kind, x.dtype)
    return astype(x, default if dtype is None else dtype)


def _accumulate(
    function: str,
    x: Tracer,
    /,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
) -> Tracer:
    x = _widen(x, dtype)
    if x.dtype == bool:
        function = "any" if function == "sum" else "all"
    return _reduce(function, x, axis, keepdims=keepdims)


all = memoize(1)(partial(_reduce, "all"))
any = memoize(1)(partial(_reduce, "any"))
amax = max = memoize(1)(partial(_reduce, "max"))
amin = min = memoize(1)(partial(_reduce, "min"))
prod = memoize(1)(partial(_accumulate, "prod"))
sum = memoize(1)(partial(_accumulate, "sum"))


def count_nonzero(x: Tracer, /, axis: Axis = None, *, keepdims: bool = False) -> Any:
    return sum(astype(x, bool), axis, keepdims=keepdims)


def _count_entries(x: Tracer, axis: Axis) -> int:
    return math.prod(x.shape[own] for own in normalize_axes(axis, x.ndim))


@memoize(1)
def mean(
    x: Tracer, /, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Any:
    if dtype is None:
        dtype = x.dtype if x.dtype.kind in "fc" else np.dtype(float)
    total = sum(x, axis, "float32" if dtype == "float16" else dtype, keepdims=keepdims)
    return astype(total / _count_entries(x, axis), dtype)


def average(x: Tracer, /, axis: int | None = None, weights: object = None) -> Any:
    if weights is None:
        return mean(x, axis)
    x, factors = to_tracer(x), to_tracer(weights)
    if factors.shape != x.shape:
        if axis is None or factors.shape != (x.shape[axis],):
            raise ValueError(f"weights must match x or its axis, got shape {factors.shape}")
        x, axis = moveaxis(x, axis, -1), -1
    return sum(x * factors, axis) / sum(factors, axis)


@memoize(1)
def nansum(x: Tracer, /, axis: Axis = None, *, keepdims: bool = False) -> Any:
    return sum(where(x != x, 0, x), axis, keepdims=keepdims)


@memoize(1)
def nanmean(x: Tracer, /, axis: Axis = None, *, keepdims: bool = False) -> Any:
    return nansum(x, axis, keepdims=keepdims) / sum(x == x, axis, x.dtype, keepdims=keepdims)


def compute_squared_modulus(x: Tracer) -> Any:
    return x.real**2 + x.imag**2 if x.dtype.kind == "c" else x**2


@memoize(1)
def var(
    x: Tracer,
    /,
    axis: Axis = None,
    *,
    correction: float = 0,
    ddof: float = 0,
    keepdims: bool = False,
) -> Any:
    squares = compute_squared_modulus(x - mean(x, axis, keepdims=True))
    divisor = builtins.max(_count_entries(x, axis) - correction - ddof, 0)
    return sum(squares, axis, keepdims=keepdims) / divisor


def std(x: Tracer, /, axis: Axis = None, **options: Any) -> Any:
    return FUNCTIONS["sqrt"](var(x, axis, **options))


def _find_extremum(
    function: str, x: Tracer, /, axis: int | None = None, *, keepdims: bool = False
) -> Tracer:
    lines = x.reshape(-1) if axis is None else moveaxis(x, axis, -1)
    is_extremum = (lines == _reduce(function, lines, -1, keepdims=True)) | (lines != lines)
    size = lines.shape[-1]
    return _restore_axes(min(where(is_extremum, arange(size), size), -1), x.ndim, axis, keepdims)


argmax = memoize(1)(partial(_find_extremum, "max"))
argmin = memoize(1)(partial(_find_extremum, "min"))


def _scan_axis(
    function: str,
    x: Tracer,
    /,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    *,
    include_initial: bool = False,
) -> Any:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    lines = moveaxis(_widen(x, dtype), axis, 0)
    initial = full(lines.shape[1:], int(function == "multiply"), lines.dtype)
    combine: Callable[..., Tracer] = FUNCTIONS[function]
    loop = Loop(1, 1, len(lines))
    totals = record_scan(lambda total, y: [combine(total, y)] * 2, [initial, lines], loop)[1]
    return moveaxis(concat([initial[None], totals]) if include_initial else totals, 0, axis)


cumsum = cumulative_sum = memoize(1)(partial(_scan_axis, "add"))
cumprod = cumulative_prod = memoize(1)(partial(_scan_axis, "multiply"))


def diff(
    x: Tracer, /, n: int = 1, axis: int = -1, prepend: object = None, append: object = None
) -> Tracer:
    x = to_tracer(x)
    shape = slice_axis(x, axis, slice(1)).shape
    parts = [to_tracer(y) for y in (prepend, x, append) if y is not None]
    x = concat(
        [y if y.ndim else full(shape, y, np.result_type(x.dtype, y.dtype)) for y in parts], axis
    )
    for _ in range(n):
        later, earlier = slice_axis(x, axis, slice(1, None)), slice_axis(x, axis, slice(-1))
        x = later != earlier if x.dtype == bool else later - earlier
    return x


@memoize(1)
def argsort(
    x: Tracer,
    /,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool | None = True,
) -> Any:
    if x.dtype.kind == "c":
        raise TracingError(f"sorting is not defined for {x.dtype}. Sort abs(x) or x.real")
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    keys = moveaxis(astype(x, "int32") if x.dtype == bool else x, axis, -1)
    order = record("argsort", [keys[..., ::-1] if descending else keys], keys.shape, "int64")
    return moveaxis(keys.shape[-1] - 1 - order[..., ::-1] if descending else order, -1, axis)


@memoize(1)
def sort(x: Tracer, /, axis: int | None = -1, kind: str | None = None, **options: Any) -> Tracer:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))
    return record_take(x, broadcast_arrays(*make_axis_key(x, argsort(x, axis, **options), axis)))


@memoize(1)
def median(x: Tracer, /, axis: Axis = None, *, keepdims: bool = False) -> Tracer:
    axes, size = normalize_axes(axis, x.ndim), _count_entries(x, axis)
    lines = moveaxis(x, axes, tuple(range(-len(axes), 0)))
    lines = sort(lines.reshape((*lines.shape[: x.ndim - len(axes)], size)))
    middle, last = mean(lines[..., (size - 1) // 2 : size // 2 + 1], -1), lines[..., -1]
    return _restore_axes(where(last != last, math.nan, middle), x.ndim, axis, keepdims)


@memoize(2)
def searchsorted(x: Tracer, values: Tracer, /, side: str = "left") -> Any:
    values = values[..., None]
    is_before = (x <= values) | (values != values) if side == "right" else (x < values)
    return sum(is_before | ((values != values) & (x == x)), -1)
