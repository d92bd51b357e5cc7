"""Indices into an item's arrays, and the index maps of views."""

from collections.abc import Sequence
from typing import NamedTuple

from anyops.engine.ir.affine import Integer, to_value
from anyops.engine.ir.builder import Builder
from anyops.engine.ir.numbers import Number, select
from anyops.engine.ir.values import Value


class LaneRange(NamedTuple):
    """The index `start + i * step` in lane `i`. Lanes outside `mask` access no entry."""

    start: Integer
    step: int = 1
    mask: Value | None = None


type Position = Integer | LaneRange | Value
"""An index along one axis: uniform, evenly spaced over the lanes, or any varying int64."""


def position_to_value(builder: Builder, position: Position, kind: str = "int64") -> Value:
    if isinstance(position, LaneRange):
        start = to_value(builder, position.start).cast(kind)
        return builder.get_lane_index(kind) * position.step + start
    return (position if isinstance(position, Value) else to_value(builder, position)).cast(kind)


def select_active(position: Position, new: Number, old: Number) -> Number:
    """Return `new` in the lanes that `position` does not mask, and `old` in the others."""
    mask = position.mask if isinstance(position, LaneRange) else None
    return new if mask is None else select(mask, new, old)


def replace_position(index: Sequence[Position], axis: int, position: Position) -> list[Position]:
    return [*index[:axis], position, *index[axis + 1 :]]


class AxisMap(NamedTuple):
    """A source axis is indexed by `start + step * index[axis]`, or by `start` without an axis."""

    axis: int | None
    start: Integer = 0
    step: int = 1

    def apply(self, index: Sequence[Position]) -> Position:
        position = 0 if self.axis is None else index[self.axis]
        if isinstance(position, LaneRange):
            start = position.start * self.step + self.start
            return LaneRange(start, position.step * self.step, position.mask)
        if isinstance(position, Value):
            return position * self.step + to_value(position.emitter, self.start)
        return position * self.step + self.start


class View(NamedTuple):
    """A slice, transposition, broadcast or diagonal: a shape, and a map for each source axis."""

    shape: tuple[Integer, ...]
    axes: tuple[AxisMap, ...]

    def apply(self, index: Sequence[Position]) -> list[Position]:
        return [axis.apply(index) for axis in self.axes]


TRANSPOSED_AXES = (AxisMap(1), AxisMap(0))
