"""Functions that rearrange entries."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from anyops.tracing.capture import memoize
from anyops.tracing.functions.conversion import (
    ShapeLike,
    broadcast_to,
    normalize_shape,
    promote_operands,
    to_tracer,
)
from anyops.tracing.tracer import Tracer, record

__all__ = [
    "append",
    "atleast_1d",
    "atleast_2d",
    "block",
    "column_stack",
    "concat",
    "concatenate",
    "diagonal",
    "expand_dims",
    "flip",
    "hstack",
    "matrix_transpose",
    "meshgrid",
    "moveaxis",
    "permute_dims",
    "ravel",
    "repeat",
    "reshape",
    "roll",
    "split",
    "squeeze",
    "stack",
    "swapaxes",
    "tile",
    "transpose",
    "unstack",
    "vstack",
]

type Axis = int | Sequence[int] | None


def normalize_axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)


def slice_axis(x: Tracer, axis: int, item: int | slice) -> Tracer:
    return x[(*[slice(None)] * normalize_axis_index(axis, x.ndim), item)]


@memoize(1, is_view=True)
def permute_dims(x: Tracer, /, axes: Sequence[int] | None = None) -> Tracer:
    order = tuple(reversed(range(x.ndim))) if axes is None else normalize_axes(axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"axes must have one entry for each axis of shape {x.shape}, got {axes}")
    if order == tuple(range(x.ndim)):
        return x
    return record("permute", [x], [x.shape[axis] for axis in order], x.dtype, axes=order)


transpose = permute_dims


@memoize(1, is_view=True)
def moveaxis(x: Tracer, source: Axis, destination: Axis, /) -> Tracer:
    sources, destinations = normalize_axes(source, x.ndim), normalize_axes(destination, x.ndim)
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for position, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(position, axis)
    return x.transpose(order)


@memoize(1, is_view=True)
def swapaxes(x: Tracer, first: int, second: int, /) -> Tracer:
    order = list(range(x.ndim))
    first, second = normalize_axis_index(first, x.ndim), normalize_axis_index(second, x.ndim)
    order[first], order[second] = second, first
    return x.transpose(order)


def matrix_transpose(x: Tracer, /) -> Any:
    return swapaxes(x, -1, -2)


@memoize(1, is_view=True)
def reshape(x: Tracer, /, shape: ShapeLike, *, copy: bool | None = None) -> Tracer:
    shape = np.broadcast_to(0, x.shape).reshape(normalize_shape(shape)).shape
    if [size for size in shape if size != 1] != [size for size in x.shape if size != 1]:
        return record("reshape", [x], shape, x.dtype)
    if shape == x.shape:
        return x
    squeezed = x[tuple(0 if size == 1 else slice(None) for size in x.shape)]
    return squeezed[tuple(None if size == 1 else slice(None) for size in shape)]


def ravel(x: Tracer, /) -> Any:
    return reshape(x, -1)


@memoize(1, is_view=True)
def expand_dims(x: Tracer, /, axis: int | tuple[int, ...] = 0) -> Tracer:
    return x.reshape(np.expand_dims(np.broadcast_to(0, x.shape), axis).shape)


@memoize(1, is_view=True)
def squeeze(x: Tracer, /, axis: int | tuple[int, ...] | None = None) -> Tracer:
    return x.reshape(np.squeeze(np.broadcast_to(0, x.shape), axis).shape)


def _pad_rank(x: object, ndim: int) -> Tracer:
    array = to_tracer(x)
    return array[(None,) * (ndim - array.ndim)] if array.ndim < ndim else array


def atleast_1d(x: object, /) -> Tracer:
    return _pad_rank(x, 1)


def atleast_2d(x: object, /) -> Tracer:
    return _pad_rank(x, 2)


@memoize(1, is_view=True)
def flip(x: Tracer, /, axis: Axis = None) -> Tracer:
    axes = normalize_axes(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if own in axes else 1) for own in range(x.ndim))]


@memoize(1, is_view=True)
def diagonal(x: Tracer, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    x = moveaxis(x, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    size = min(x.shape[-2:])
    return record("diagonal", [x[..., :size, :size]], (*x.shape[:-2], size), x.dtype)


@memoize(None)
def _concatenate(*arrays: Tracer, axis: int | None) -> Tracer:
    if not arrays:
        raise ValueError("at least one array is needed to concatenate or stack")
    operands = promote_operands(*arrays)
    if axis is None:
        operands, axis = list(map(ravel, operands)), 0
    axis, shapes = normalize_axis_index(axis, operands[0].ndim), [x.shape for x in operands]
    if len({(len(shape), *shape[:axis], *shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"shapes must match except along axis {axis}, got {shapes}")
    operands = [x for x in operands if x.shape[axis]] or operands[:1]
    shape = (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])
    if len(operands) == 1:
        return operands[0]
    return record("concat", operands, shape, operands[0].dtype, axis=axis)


def concat(arrays: Sequence[object], /, axis: int | None = 0) -> Any:
    return _concatenate(*arrays, axis=axis)


concatenate = concat


@memoize(None)
def _stack(*arrays: Tracer, axis: int) -> Any:
    return concat([expand_dims(x, axis) for x in promote_operands(*arrays)], axis)


def stack(arrays: Sequence[object], /, axis: int = 0) -> Any:
    return _stack(*arrays, axis=axis)


def hstack(arrays: Sequence[object], /) -> Any:
    operands = list(map(atleast_1d, arrays))
    return concat(operands, 0 if operands[0].ndim == 1 else 1)


def vstack(arrays: Sequence[object], /) -> Any:
    return concat(list(map(atleast_2d, arrays)))


def column_stack(arrays: Sequence[object], /) -> Any:
    return concat([x if x.ndim > 1 else x.reshape(-1, 1) for x in map(to_tracer, arrays)], 1)


def append(x: object, values: object, /, axis: int | None = None) -> Any:
    return concat([x, values], axis)


def block(arrays: Any, /) -> Tracer:
    def count_levels(x: object) -> int:
        return 1 + count_levels(x[0]) if isinstance(x, list) else 0

    def join_level(x: object, level: int) -> Tracer:
        if not isinstance(x, list):
            return _pad_rank(x, count_levels(arrays))
        joined: Tracer = concat([join_level(own, level - 1) for own in x], -level)
        return joined

    return join_level(arrays, count_levels(arrays))


def unstack(x: Tracer, /, *, axis: int = 0) -> tuple[Tracer, ...]:
    return tuple(moveaxis(x, axis, 0))


def split(x: Tracer, sections: int | Sequence[int], /, axis: int = 0) -> list[Tracer]:
    runs = np.split(np.arange(x.shape[axis]), sections)
    return [slice_axis(x, axis, slice(i[0], i[-1] + 1) if i.size else slice(0)) for i in runs]


@memoize(1)
def roll(x: Tracer, /, shift: int | Sequence[int], axis: Axis = None) -> Any:
    if axis is None:
        return roll(ravel(x), sum(normalize_shape(shift)), 0).reshape(x.shape)
    for distance, own in np.broadcast(normalize_shape(shift), normalize_shape(axis)):
        start = int(-distance % max(x.shape[own], 1))
        x = concat([slice_axis(x, own, slice(start, None)), slice_axis(x, own, slice(start))], own)
    return x


@memoize(1)
def tile(x: Tracer, repetitions: ShapeLike, /) -> Any:
    counts = normalize_shape(repetitions)
    x = _pad_rank(x, len(counts))
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, x.shape, strict=True))
    copies = broadcast_to(x[(None, slice(None)) * x.ndim], [n for pair in pairs for n in pair])
    return copies.reshape(list(map(math.prod, pairs)))


def repeat(x: Tracer, repeats: Any, /, axis: int | None = None) -> Tracer:
    x, axis = (ravel(x), 0) if axis is None else (to_tracer(x), axis)
    return x.take(np.repeat(np.arange(x.shape[axis]), repeats), axis)


@memoize(None)
def meshgrid(*arrays: Tracer, indexing: str = "xy") -> list[Tracer]:
    probes = np.meshgrid(*(np.empty(x.size) for x in arrays), indexing=indexing, sparse=True)  # type: ignore[call-overload]
    shape = np.broadcast_shapes(*(probe.shape for probe in probes))
    return [broadcast_to(x.reshape(y.shape), shape) for x, y in zip(arrays, probes, strict=True)]
