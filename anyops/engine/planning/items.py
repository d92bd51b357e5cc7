"""A call as a batch of items."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.axes import Axes
from anyops.engine.planning.problem import ProblemSpec
from anyops.tracing.program import TracedBody

type Tracing = Callable[[Sequence[tuple[int, ...]]], TracedBody]
"""Traces a body on one item whose operands have the given shapes."""


class ItemView:
    """A call as a batch of items, with the `folded` core axis as one more batch axis.

    Folding turns a tall product, or a solve with many columns, into a stack of small ones.
    """

    def __init__(self, axes: Axes, problem: ProblemSpec, folded: str, trace: Tracing) -> None:
        self.axes, self.problem, self.folded, self._trace = axes, problem, folded, trace
        self.sizes = axes.sizes(problem.shapes)
        extra = (self.sizes[folded] or 0,) if folded else ()
        self.batch = (*problem.batch, *extra)
        self.operand_batches = [
            (*batch, *(size if folded in core else 1 for size in extra))
            for batch, core in zip(problem.batches, axes.operands, strict=True)
        ]

    @cached_property
    def body(self) -> TracedBody:
        operands = zip(self.problem.shapes, self.axes.operands, strict=True)
        return self._trace(
            [
                tuple(
                    1 if letter == self.folded else shape[axis - len(core)]
                    for axis, letter in enumerate(core)
                )
                for shape, core in operands
            ]
        )

    def fold(self, x: HostArray, core: str) -> HostArray:
        position = x.ndim - len(core)
        x = np.expand_dims(x, position)
        return (
            x.swapaxes(position, position + 1 + core.index(self.folded))
            if self.folded in core
            else x
        )
