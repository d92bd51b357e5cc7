"""Functions that make arrays of static shapes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from anyops.core.region import Region
from anyops.tracing.capture import memoize
from anyops.tracing.functions.conversion import (
    ShapeLike,
    asarray,
    astype,
    broadcast_to,
    to_tracer,
)
from anyops.tracing.functions.elementwise import where
from anyops.tracing.functions.manipulation import diagonal
from anyops.tracing.tracer import Operand, Tracer, record

__all__ = [
    "arange",
    "diag",
    "empty",
    "empty_like",
    "eye",
    "full",
    "full_like",
    "identity",
    "linspace",
    "ones",
    "ones_like",
    "tril",
    "triu",
    "zeros",
    "zeros_like",
]


@memoize(1)
def _fill(value: Operand, shape: ShapeLike, dtype: DTypeLike | None) -> Any:
    return broadcast_to(asarray(value) if dtype is None else astype(value, dtype), shape)


def full(
    shape: ShapeLike, fill_value: Operand, dtype: DTypeLike | None = None, *, device: None = None
) -> Any:
    return _fill(fill_value, shape, dtype)


def full_like(
    x: Tracer, /, fill_value: Operand, dtype: DTypeLike | None = None, **options: Any
) -> Any:
    return _fill(fill_value, *_describe_like(x, dtype, **options))


def _describe_like(
    x: Any, dtype: DTypeLike | None, *, shape: ShapeLike | None = None, device: None = None
) -> tuple[ShapeLike, DTypeLike]:
    x = to_tracer(x)
    return x.shape if shape is None else shape, x.dtype if dtype is None else dtype


@memoize(0)
def _fill_with_constant(
    value: int, shape: ShapeLike, dtype: DTypeLike | None = None, *, device: None = None
) -> Any:
    return _fill(value, shape, float if dtype is None else dtype)


def _fill_like(value: int, x: Tracer, /, dtype: DTypeLike | None = None, **options: Any) -> Any:
    return _fill_with_constant(value, *_describe_like(x, dtype, **options))


empty = zeros = partial(_fill_with_constant, 0)
ones = partial(_fill_with_constant, 1)
empty_like = zeros_like = partial(_fill_like, 0)
ones_like = partial(_fill_like, 1)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    *,
    device: None = None,
) -> Tracer:
    if type(start) is int and (stop, step) == (None, 1):
        return record("arange", [], (max(start, 0),), "int64" if dtype is None else dtype)
    start, stop = (0, start) if stop is None else (start, stop)
    return asarray(np.arange(start, stop, step, dtype=dtype))


def linspace(
    start: Operand,
    stop: Operand,
    /,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike | None = None,
    device: None = None,
) -> Tracer:
    first, last = to_tracer(start), to_tracer(stop)
    step = (last - first) / max(num - endpoint, 1)
    positions = arange(num, dtype=step.dtype)[(..., *[None] * step.ndim)]
    values = positions * step + first
    return asarray(
        where(positions == num - 1, last, values) if endpoint and num > 1 else values, dtype
    )


def _create_mask(shape: tuple[int, ...], region: Region, offset: int) -> Tracer:
    if not offset:
        return record("region_mask", [], shape, bool, region=region)
    mask: Tracer = region.compare(arange(shape[0])[:, None] + offset, arange(shape[1]))
    return mask


@memoize(0)
def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: DTypeLike | None = None,
    *,
    device: None = None,
) -> Any:
    mask = _create_mask((n_rows, n_rows if n_cols is None else n_cols), Region.DIAGONAL, k)
    return astype(mask, float if dtype is None else dtype)


def identity(n: int, /, dtype: DTypeLike | None = None) -> Any:
    return eye(n, dtype=dtype)


def _keep_region(region: Region, x: Tracer, /, k: int = 0) -> Tracer:
    if x.ndim < 2:
        raise ValueError(f"tril and triu need at least 2 axes, got shape {x.shape}")
    return where(_create_mask(x.shape[-2:], region, k), x, astype(0, x.dtype))


tril: Callable[..., Tracer] = memoize(1)(partial(_keep_region, Region.LOWER))
triu: Callable[..., Tracer] = memoize(1)(partial(_keep_region, Region.UPPER))


@memoize(1)
def _embed_diagonal(x: Tracer, k: int) -> Tracer:
    size = len(x) + abs(k)
    if k:
        key = slice(None, len(x)) if k > 0 else slice(-k, None)
        x = record("update", [zeros(size, x.dtype), x], (size,), x.dtype, key=(range(size)[key],))
    return where(_create_mask((size, size), Region.DIAGONAL, k), x[:, None], astype(0, x.dtype))


def diag(x: Tracer, /, k: int = 0) -> Any:
    x = to_tracer(x)
    if x.ndim not in (1, 2):
        raise ValueError(f"diag needs a vector or a matrix, got shape {x.shape}")
    return diagonal(x, k) if x.ndim == 2 else _embed_diagonal(x, k)
