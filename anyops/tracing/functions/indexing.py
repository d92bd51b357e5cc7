"""Reading and writing by index, with NumPy's rules."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from anyops.core.failure_sites import FailureSite
from anyops.tracing.capture import capture, link_view, memoize
from anyops.tracing.functions.conversion import astype, broadcast_arrays, broadcast_to, to_tracer
from anyops.tracing.functions.elementwise import where
from anyops.tracing.scope import TracingError, find_user_line, get_scope
from anyops.tracing.tracer import STALE, Tracer, ViewOrigin, get_namespace, record

__all__ = ["assign_in_place", "get_item", "set_item", "take", "take_along_axis"]

type StaticKey = tuple[int | range | None, ...]

_ARRAY = "array"
"""Stands for an index array in a key."""


def _expand_ellipsis(key: Sequence[Any], shape: tuple[int, ...]) -> list[Any]:
    missing = len(shape) - sum(x is not None and x is not ... for x in key)
    if missing < 0 or key.count(...) > 1:
        raise IndexError(f"too many indices or ellipses for an item of shape {shape}")
    position = key.index(...) if ... in key else len(key)
    return [*key[:position], *[slice(None)] * missing, *key[position + 1 :]]


def _resolve_key(key: Sequence[Any], shape: tuple[int, ...]) -> tuple[StaticKey, list[int]]:
    """Return a basic index in the form of the `index` primitive, and the shape that it gives."""
    sizes, resolved = iter(shape), list[int | range | None]()
    for item in _expand_ellipsis(key, shape):
        size = 1 if item is None else next(sizes)
        if isinstance(item, int) and not -size <= item < size:
            raise IndexError(f"index {item} is out of range for an axis of size {size}")
        resolved.append(None if item is None else range(size)[item])
    lengths = [1 if x is None else len(x) for x in resolved if not isinstance(x, int)]
    return tuple(resolved), lengths


@memoize(1)
def _get_basic(x: Tracer, key: tuple[Any, ...]) -> Tracer:
    resolved, shape = _resolve_key(key, x.shape)
    if resolved == tuple(map(range, x.shape)):
        return x
    return record("index", [x], shape, x.dtype, key=resolved)


def _convert_values(values: Tracer, x: Tracer, shape: Sequence[int]) -> Tracer:
    if values.dtype.kind == "c" and x.dtype.kind != "c":
        raise TracingError(f"complex values cannot be assigned to {x.dtype}. Assign their .real")
    while values.ndim > len(shape) and values.shape[0] == 1:
        values = values[0]
    converted: Tracer = broadcast_to(astype(values, x.dtype), tuple(shape))
    return converted


@memoize(2)
def _set_basic(x: Tracer, values: Tracer, key: tuple[Any, ...]) -> Tracer:
    resolved, shape = _resolve_key(key, x.shape)
    values = _convert_values(to_tracer(values), x, shape)
    if resolved == tuple(map(range, x.shape)):
        return values
    return record("update", [x, values], x.shape, x.dtype, key=resolved) if values.size else x


def _parse_key(key: object) -> tuple[tuple[Any, ...], list[Tracer]]:
    """Return a key with `_ARRAY` for each index array, and those arrays."""
    items, arrays = list[Any](), list[Tracer]()
    for item in key if isinstance(key, tuple) else (key,):
        if type(item) is int or item is None or item is ...:
            items.append(item)
        elif isinstance(item, slice):
            bounds = (item.start, item.stop, item.step)
            items.append(slice(*[x if x is None else operator.index(x) for x in bounds]))
        elif isinstance(item, np.integer):
            items.append(int(item))
        else:
            is_mask = isinstance(item, list | np.ndarray) and _is_host_mask(item)
            indices = list(map(to_tracer, np.nonzero(item) if is_mask else [item]))
            if indices[0].dtype.kind == "b":
                raise TracingError(
                    "indexing with a traced mask gives a shape that depends on values. "
                    "Use where(mask, x, y)"
                )
            if indices[0].dtype.kind not in "iu":
                raise TracingError(f"an index must be an integer, got {indices[0].dtype}")
            items += [_ARRAY] * len(indices)
            arrays += indices
    return tuple(items), arrays


def _is_host_mask(item: Any) -> bool:
    while isinstance(item, list) and item:
        item = item[0]
    return not isinstance(item, Tracer) and np.asarray(item).dtype.kind == "b"


class _AdvancedIndex:
    """An index with arrays, as a basic index, a permutation and then a `take`."""

    def __init__(self, shape: tuple[int, ...], key: Sequence[Any], arrays: Sequence[Tracer]):
        is_advanced = [x == _ARRAY or isinstance(x, int) for x in key]
        first, count = is_advanced.index(True), sum(is_advanced)
        items, remaining = _expand_ellipsis(key, shape), iter(arrays)
        self.axes = [axis for axis, x in enumerate(items) if x == _ARRAY or isinstance(x, int)]
        self.basic = tuple(slice(None) if i in self.axes else x for i, x in enumerate(items))
        view_shape = _resolve_key(self.basic, shape)[1]
        self.order = (*self.axes, *(i for i in range(len(items)) if i not in self.axes))
        # NumPy puts the axes of the indices first, unless the indices are adjacent.
        self.position = self.axes[0] if all(is_advanced[first : first + count]) else 0
        self.is_invalid, indices = astype(False, bool), []
        for axis in self.axes:
            index = astype(next(remaining) if items[axis] == _ARRAY else items[axis], "int64")
            size = view_shape[axis]
            self.is_invalid = self.is_invalid | ((index < -size) | (index >= size)).any()
            indices.append(where(index < 0, index + size, index))
        self.indices = broadcast_arrays(*indices)

    def move_index_axes(self, x: Tracer, source: int, destination: int) -> Tracer:
        rank = self.indices[0].ndim
        moved: Tracer = get_namespace().moveaxis(
            x, tuple(range(source, source + rank)), tuple(range(destination, destination + rank))
        )
        return moved


def record_take(x: Tracer, indices: Sequence[Tracer]) -> Tracer:
    shape = (*indices[0].shape, *x.shape[len(indices) :])
    if not x.size:
        zeros: Tracer = broadcast_to(astype(0, x.dtype), shape)
        return zeros
    return record("take", [x, *indices], shape, x.dtype)


def match_indices(sizes: Sequence[int], indices: Sequence[Tracer]) -> Tracer:
    """Return a mask of shape `(*sizes, count)`: whether an entry is each of those indexed."""
    mask: Tracer = astype(True, bool)
    for axis, (size, index) in enumerate(zip(sizes, indices, strict=True)):
        positions = record("arange", [], (size,), index.dtype)
        mask = mask & (positions[(..., *[None] * (len(sizes) - axis))] == index.reshape(-1))
    return mask


@memoize(None)
def _get_advanced(x: Tracer, *arrays: Tracer, key: tuple[Any, ...]) -> tuple[Tracer, Tracer]:
    index = _AdvancedIndex(x.shape, key, arrays)
    taken = record_take(x[index.basic].transpose(index.order), index.indices)
    return index.move_index_axes(taken, 0, index.position), index.is_invalid


@memoize(None)
def _set_advanced(
    x: Tracer, values: Tracer, *arrays: Tracer, key: tuple[Any, ...]
) -> tuple[Tracer, Tracer]:
    index = _AdvancedIndex(x.shape, key, arrays)
    values = _convert_values(values, x, _get_advanced(x, *arrays, key=key)[0].shape)
    old, count = x[index.basic].transpose(index.order), index.indices[0].size
    if not values.size:
        return x, index.is_invalid
    sizes, trailing = old.shape[: len(index.axes)], old.shape[len(index.axes) :]
    values = index.move_index_axes(values, index.position, 0).reshape((count, *trailing))
    matches = match_indices(sizes, index.indices)
    if count == 1:
        is_written, new = matches[..., 0], values[0]
    else:  # Of repeated indices, the last wins.
        source = where(matches, record("arange", [], (count,), "int64"), -1).max(axis=-1)
        is_written, new = source >= 0, record_take(values, [source])
    new = where(is_written[(..., *[None] * len(trailing))], new, old)
    restored = new.transpose(tuple(map(index.order.index, range(old.ndim))))
    return _set_basic(x, restored, index.basic), index.is_invalid


def _check_range(result: Tracer, is_invalid: Tracer) -> Tracer:
    get_scope().add_failure(is_invalid.variable, FailureSite(find_user_line()))
    return result


def get_item(x: Tracer, key: object) -> Tracer:
    items, arrays = _parse_key(key)
    result = _check_range(*_get_advanced(x, *arrays, key=items)) if arrays else _get_basic(x, items)
    if result.scope.call and result is not x and not (arrays and any(i.ndim for i in arrays)):
        own = key if isinstance(key, tuple) else (key,)
        link_view(result, ViewOrigin(x, operator.itemgetter(own), own))
    return result


def _compute_assignment(x: Tracer, key: object, values: object) -> Tracer:
    if isinstance(key, Tracer) and key.dtype == bool and to_tracer(values).size == 1:
        if key.shape != x.shape[: key.ndim]:
            raise IndexError(f"a mask of shape {key.shape} cannot index an item of {x.shape}")
        return where(key[(..., *[None] * (x.ndim - key.ndim))], astype(values, x.dtype), x)
    items, arrays = _parse_key(key)
    if arrays:
        return _check_range(*_set_advanced(x, values, *arrays, key=items))
    updated: Tracer = _set_basic(x, values, items)
    return updated


def _overwrite(x: Tracer, new: Tracer) -> None:
    """Give `x` the value of `new`, and pass the write on to the arrays that it is a slice of."""
    owner = x.storage.owner if x.storage else x.scope
    if owner is None:
        raise TracingError(
            "an argument cannot be modified in place, since the caller's array would not change. "
            "Write x = x + y, or assign to x.copy()"
        )
    if owner is not get_scope():
        raise TracingError(
            "an array from outside a loop's body cannot be modified in it. Pass it in the carry"
        )
    x.variable, current = new.variable, [x]
    while (origin := current[-1].origin) and origin.key is not None:
        origin.base.variable = _compute_assignment(origin.base, origin.key, current[-1]).variable
        current.append(origin.base)
    if x.storage:
        for alias in x.storage.aliases:
            alias.scope = alias.scope if any(alias is y for y in current) else STALE
        x.storage.aliases[:] = current


def set_item(x: Tracer, key: object, values: object) -> None:
    _overwrite(x, _compute_assignment(x, key, values))


def assign_in_place(x: Tracer, result: Tracer) -> Tracer:
    """Complete `x += y` and the like. Scalars are immutable, as NumPy's are."""
    if not x.shape or get_scope().call is None:
        return result
    if result.shape != x.shape or not np.can_cast(result.dtype, x.dtype, "same_kind"):
        raise TracingError(
            f"a result of shape {result.shape} and dtype {result.dtype} cannot be stored in place "
            f"in an array of shape {x.shape} and dtype {x.dtype}. Write x = x + y"
        )
    _overwrite(x, astype(result, x.dtype))
    return x


def take(x: object, indices: object, /, axis: int | None = None) -> Tracer:
    table = capture(x, get_scope(), copies=False)
    if axis is None:
        table, axis = table.reshape(math.prod(table.shape)), 0
    key = (*[slice(None)] * normalize_axis_index(axis, table.ndim), to_tracer(indices))
    return get_item(table, key).copy()


def take_along_axis(x: object, indices: object, /, axis: int = -1) -> Tracer:
    table, order = capture(x, get_scope(), copies=False), to_tracer(indices)
    if table.ndim != order.ndim:
        raise ValueError(f"indices must have {table.ndim} axes like x, got shape {order.shape}")
    return get_item(table, make_axis_key(table, order, normalize_axis_index(axis, table.ndim)))


def make_axis_key(x: Tracer, indices: Tracer, axis: int) -> tuple[Tracer, ...]:
    """Return index arrays that apply `indices` along `axis`, and keep the other axes."""
    return tuple(
        indices
        if own == axis
        else record("arange", [], (size,), "int64")[(..., *[None] * (x.ndim - 1 - own))]
        for own, size in enumerate(x.shape)
    )
