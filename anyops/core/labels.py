"""Validation of the pandas and xarray labels on the axes that an operator pairs by position."""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from anyops.core.aliases import Array
from anyops.core.axes import Axes, Label, labels

_DEFAULT_DIM_NAME = re.compile(r"dim_\d+")


class LabeledAxis(NamedTuple):
    operand: str
    position: int
    size: int
    dim: Hashable | None
    """The xarray dimension name; `None` if it is absent or a default one."""
    coordinates: Array | None
    """The pandas index; `None` if it is absent or the default `RangeIndex`."""

    def __str__(self) -> str:
        dim = "" if self.dim is None else f" ({self.dim!r})"
        return f"axis {self.position}{dim} of {self.operand}"


type AxisMap = dict[Label, LabeledAxis]
"""An operand's axes by pairing key: a core letter, or a negative batch position."""


def get_labeled_axes(name: str, value: Array) -> list[LabeledAxis]:
    """Return every axis of a pandas or xarray object, and no axes for other values."""
    if isinstance(value, list | tuple):
        return _get_stacked_axes(name, value)
    if hasattr(type(value), "iloc"):
        dims, indexes = [None] * value.ndim, value.axes
    elif hasattr(type(value), "get_axis_num"):
        dims = [None if _DEFAULT_DIM_NAME.fullmatch(str(dim)) else dim for dim in value.dims]
        indexes = map(getattr(value, "indexes", {}).get, value.dims)
    else:
        return []
    return [
        LabeledAxis(name, position, size, dim, None if _is_default_index(index) else index)
        for position, (size, dim, index) in enumerate(zip(value.shape, dims, indexes, strict=True))
    ]


def validate_operand_labels(
    operands: Mapping[str, Sequence[LabeledAxis]],
    axes: Axes,
    options: Mapping[str, object],
    pivots: tuple[int, Array] | None,
) -> None:
    """Raise `ValueError` if two operands label a shared batch axis or core letter differently.

    `pivots` is the index and the value of the operand that holds row swaps.
    """
    cores = [
        _select_paired_letters(*pair, options) for pair in zip(operands, axes.operands, strict=True)
    ]
    if pivots is not None:  # Its core axis counts elimination steps.
        cores[pivots[0]] = "_"
    axis_maps = list(map(_map_axes, operands.values(), cores))
    if pivots is not None and not options.get("adjoint"):
        _drop_pivoted_rows(axis_maps, pivots[1])
    for first, second in combinations(axis_maps, 2):
        _validate_axis_maps(first, second)


def validate_cotangent_labels(
    cotangent: Sequence[LabeledAxis],
    result_core: str,
    operands: Iterable[Sequence[LabeledAxis]],
    axes: Axes,
    independent: str,
) -> None:
    """Check the axes that a result inherits unchanged: batch axes and `independent` letters."""
    core = axes.operands[int(result_core)] if result_core.isdigit() else result_core
    inherited = "".join(letter if letter in independent else "_" for letter in core)
    for labeled_axes, operand_core in zip(operands, axes.operands, strict=True):
        _validate_axis_maps(_map_axes(labeled_axes, operand_core), _map_axes(cotangent, inherited))


def _is_default_index(index: Array | None) -> bool:
    return type(index).__name__ == "RangeIndex" and (index.start, index.step) == (0, 1)  # type: ignore[union-attr]


def _get_stacked_axes(name: str, items: Sequence[Array]) -> list[LabeledAxis]:
    """Return the axes of a list of labeled items, which NumPy stacks by position."""
    first_leaf: object = items
    while isinstance(first_leaf, list | tuple) and first_leaf:
        first_leaf = first_leaf[0]
    if not hasattr(first_leaf, "ndim") or isinstance(first_leaf, np.ndarray | np.generic):
        return []
    merged: dict[int, LabeledAxis] = {}
    for index, item in enumerate(items):
        for axis in get_labeled_axes(f"{name}[{index}]", item):
            previous = merged.setdefault(axis.position, axis)
            _validate_dims(previous, axis)
            _validate_coordinates(previous, axis)
            if previous.coordinates is None and axis.coordinates is not None:
                merged[axis.position] = axis
    inner = [axis._replace(operand=name, position=axis.position + 1) for axis in merged.values()]
    return [LabeledAxis(name, 0, len(items), None, None), *inner] if inner else []


def _select_paired_letters(name: str, core: str, options: Mapping[str, object]) -> str:
    """Return `core` with `_` for each axis that pairs with no axis of another operand."""
    if len(core) == 2 and core[0] == core[1]:
        # The rows of `b` pair with the columns in `aᴴ x = b`, and in `Uᴴ U x = b`.
        pairs_columns = options.get("adjoint") or (name == "factor" and options.get("upper"))
        return f"_{core[0]}" if pairs_columns else f"{core[0]}_"
    return core.replace("k", "_")  # `k` is the size min(m, n), not an axis of the matrix.


def _map_axes(labeled_axes: Sequence[LabeledAxis], core: str) -> AxisMap:
    keys = labels(core, len(labeled_axes))
    return {key: axis for key, axis in zip(keys, labeled_axes, strict=False) if key != "_"}


def _drop_pivoted_rows(axis_maps: Sequence[AxisMap], pivots: Array) -> None:
    """Accept an `lu` whose row labels are those of `b` after the row swaps."""
    rows, rhs_rows = axis_maps[0].get("n"), axis_maps[-1].get("n")
    if not (rows and rhs_rows) or rows.coordinates is None or rhs_rows.coordinates is None:
        return
    if not isinstance(pivots, np.ndarray) or all(  # Other libraries' values may be unavailable.
        rows.coordinates.equals(rhs_rows.coordinates[order]) for order in _iter_row_orders(pivots)
    ):
        del axis_maps[0]["n"]


def _iter_row_orders(pivots: Array) -> Iterator[list[int]]:
    size = pivots.shape[-1]
    for swaps in np.unique(pivots.reshape(-1, size), axis=0).tolist() if size else ():
        order = list(range(size))
        for row, pivot in enumerate(swaps):
            if row < pivot <= size:  # The operator itself reports an invalid pivot.
                order[row], order[pivot - 1] = order[pivot - 1], order[row]
        yield order


def _validate_axis_maps(first: AxisMap, second: AxisMap) -> None:
    for key, axis in first.items():
        other = second.get(key)
        if other is None or axis.size != other.size:  # A broadcast axis pairs no entries.
            continue
        if isinstance(key, int):
            _validate_dims(axis, other)
        else:
            # xarray needs two names for the axes of a square matrix, so core names may differ.
            for core_axis, axis_map in (axis, second), (other, first):
                _reject_batch_dim(core_axis, axis_map, axis_map[key])
        _validate_coordinates(axis, other)


def _reject_batch_dim(core_axis: LabeledAxis, others: AxisMap, paired: LabeledAxis) -> None:
    batch_dims = [axis.dim for key, axis in others.items() if isinstance(key, int)]
    if core_axis.dim is not None and core_axis.dim in batch_dims:
        raise ValueError(
            f"the labels disagree: {core_axis} is paired with {paired}, but {core_axis.dim!r} is "
            f"a batch axis of {paired.operand}. Move it to the same batch position in both"
        )


def _validate_dims(first: LabeledAxis, second: LabeledAxis) -> None:
    if first.size > 1 and None not in (first.dim, second.dim) and first.dim != second.dim:
        raise ValueError(
            f"the labels disagree: {first} is paired with {second}. Align them with "
            "transpose() or rename(), or pass to_numpy() to pair them by position"
        )


def _validate_coordinates(first: LabeledAxis, second: LabeledAxis) -> None:
    if first.coordinates is None or second.coordinates is None:
        return
    if not first.coordinates.equals(second.coordinates):
        raise ValueError(
            f"the labels disagree: {first} has {_format_coordinates(first.coordinates)} and is "
            f"paired with {second}, which has {_format_coordinates(second.coordinates)}. "
            "Align them with reindex(), or pass to_numpy() to pair them by position"
        )


def _format_coordinates(index: Array) -> str:
    return f"[{', '.join([*map(repr, index[:5]), *['...'] * (len(index) > 5)])}]"
