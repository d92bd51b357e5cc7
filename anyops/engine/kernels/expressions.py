"""Lazy arrays, which emit the code for an entry when it is asked for.

Elementwise operations and views compose here without touching memory, which is what fuses them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from anyops.core.region import Region
from anyops.engine.ir.affine import Integer
from anyops.engine.ir.builder import Builder
from anyops.engine.ir.numbers import Number, select
from anyops.engine.ir.values import Value
from anyops.engine.kernels.positions import TRANSPOSED_AXES, Position, View, position_to_value


class Expression(ABC):
    shape: tuple[Integer, ...]
    dtype: str

    @abstractmethod
    def load(self, index: Sequence[Position]) -> Number: ...

    @abstractmethod
    def view(self, view: View) -> Expression: ...

    def restrict(self, region: Region) -> Expression:
        """Return an expression without region masks that equals this one in one basic region."""
        return self

    def get_children(self) -> Sequence[Expression]:
        return ()

    def walk(self) -> Iterator[Expression]:
        yield self
        for child in self.get_children():
            yield from child.walk()


@dataclass(frozen=True, eq=False)
class Scalar(Expression):
    """One number in every entry."""

    shape: tuple[Integer, ...]
    dtype: str
    value: Number

    def load(self, index: Sequence[Position]) -> Number:
        return self.value

    def view(self, view: View) -> Scalar:
        return replace(self, shape=view.shape)


@dataclass(frozen=True, eq=False)
class Indexed(Expression):
    """Any function of the index, which may read any entry of its `sources`."""

    shape: tuple[Integer, ...]
    dtype: str
    function: Callable[[Sequence[Position]], Number]
    sources: Sequence[Expression] = ()

    def load(self, index: Sequence[Position]) -> Number:
        return self.function(index)

    def view(self, view: View) -> Indexed:
        return replace(self, shape=view.shape, function=lambda index: self.load(view.apply(index)))

    def get_children(self) -> Sequence[Expression]:
        return self.sources


@dataclass(frozen=True, eq=False)
class RegionMask(Expression):
    shape: tuple[Integer, ...]
    builder: Builder
    region: Region
    dtype: str = "bool"

    def load(self, index: Sequence[Position]) -> Number:
        row, col = (position_to_value(self.builder, position, "int32") for position in index)
        is_inside: Value = self.region.compare(row, col)
        return is_inside

    def view(self, view: View) -> Expression:
        if view.axes == TRANSPOSED_AXES and len(view.shape) == 2:
            return replace(self, shape=view.shape, region=self.region.transpose())
        return Indexed(self.shape, self.dtype, self.load).view(view)

    def restrict(self, region: Region) -> Scalar:
        value = self.builder.make_constant(region in self.region, "bool")
        return Scalar(self.shape, self.dtype, value)


@dataclass(frozen=True, eq=False)
class Elementwise(Expression):
    shape: tuple[Integer, ...]
    dtype: str
    function: Callable[..., Number]
    operands: Sequence[Expression]

    def load(self, index: Sequence[Position]) -> Number:
        return self.function(*(x.load(index) for x in self.operands))

    def view(self, view: View) -> Elementwise:
        return replace(self, shape=view.shape, operands=[x.view(view) for x in self.operands])

    def restrict(self, region: Region) -> Expression:
        operands = [x.restrict(region) for x in self.operands]
        condition = self.operands[0]
        if self.function is select and isinstance(condition, RegionMask):
            return operands[1 if region in condition.region else 2]
        return replace(self, operands=operands)

    def get_children(self) -> Sequence[Expression]:
        return self.operands
