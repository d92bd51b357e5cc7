"""From the strides of a call's arrays to a kernel's batch axes."""

from collections.abc import Sequence
from typing import NamedTuple

_MAX_INTERLEAVED_COUNT = 64
_MIN_INNER_SIZE = 16

type Strides = tuple[int | None, ...]
"""In scalars, along the outer axes, the inner axis and the item's axes; `None` if dynamic."""


class BatchAxis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """Of each array, and 0 for one that is broadcast."""


def order_axes(
    axes: Sequence[BatchAxis], item_sizes: Sequence[int], summed: Sequence[int] = ()
) -> list[BatchAxis]:
    """Merge the axes that can be, and move the best inner axis to the end.

    The arrays whose indices are in `summed` must be broadcast along the inner axis.
    """
    merged: list[BatchAxis] = []
    for axis in axes:
        if merged and merged[-1].strides == tuple(axis.size * x for x in axis.strides):
            merged[-1] = BatchAxis(merged[-1].size * axis.size, axis.strides)
        elif axis.size > 1:
            merged.append(axis)
    if not merged:
        return [BatchAxis(1, tuple(item_sizes))]

    def rank_axis(index: int) -> tuple[int, ...]:
        size, strides = merged[index]
        shared_size = sum(
            own for own, stride in zip(item_sizes, strides, strict=True) if not stride
        )
        return not any(strides[i] for i in summed), min(size, _MIN_INNER_SIZE), shared_size, index

    merged.append(merged.pop(max(range(len(merged)), key=rank_axis)))
    return merged


def specialize_strides(
    strides: Sequence[int], outer_rank: int, shape: Sequence[int], item_size: int
) -> Strides:
    """Keep short strides static. Others vary too much to compile a kernel for each."""
    inner, *core = strides[outer_rank:]
    return (
        *[None] * outer_rank,
        inner if abs(inner) <= _MAX_INTERLEAVED_COUNT * item_size else None,
        *(
            0 if size == 1 else stride if abs(stride) <= item_size else None
            for size, stride in zip(shape, core, strict=True)
        ),
    )
