"""Merging batch axes, for stacks with more axes than some array functions accept."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile, groupby
from typing import cast

from anyops.core.axes import Axes
from anyops.core.errors import Index
from anyops.core.shapes import Shape
from anyops.core.task import Task

# `numpy.broadcast_shapes` stops at 32 axes and PyTorch's CUDA kernels at 25; bodies add a few.
_MAX_RANK = 18


def merge_batch_axes(axes: Axes, shapes: Sequence[Shape]) -> list[Shape] | None:
    """Return shapes of lower rank that broadcast equivalently, or `None` to keep `shapes`.

    Axes of size 1 in every operand are dropped, and adjacent axes that broadcast alike are merged.
    """
    if max(map(len, shapes)) <= _MAX_RANK or any(None in shape for shape in shapes):
        return None
    batches = axes.batches(shapes)
    rank = max(map(len, batches))
    padded = [cast(Index, (1,) * (rank - len(batch)) + batch) for batch in batches]
    columns = [sizes for sizes in zip(*padded, strict=True) if any(size != 1 for size in sizes)]
    groups = [list(group) for _, group in groupby(columns, lambda sizes: [n == 1 for n in sizes])]
    merged: list[Shape] = []
    for index, (shape, batch) in enumerate(zip(shapes, batches, strict=True)):
        sizes = (math.prod(column[index] for column in group) for group in groups)
        merged.append((*dropwhile(lambda size: size == 1, sizes), *shape[len(batch) :]))
    return merged


@dataclass(frozen=True)
class MergedBatchTask(Task):
    """A task on merged batch axes, which reports indices in the first operand's original batch."""

    merged_batch: Shape = ()
    original_batch: Shape = ()

    def locate(self, index: Index) -> Index | None:
        merged_index = super().locate(index)
        if merged_index is None:
            return None
        flat_index = 0
        for position, size in zip(merged_index, cast(Index, self.merged_batch), strict=True):
            flat_index = flat_index * size + position
        original_index = []
        for size in reversed(cast(Index, self.original_batch)):
            flat_index, position = divmod(flat_index, size)
            original_index.append(position)
        return tuple(reversed(original_index))
