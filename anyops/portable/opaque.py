"""A task as one operator of a framework that traces, batches and differentiates programs."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import compress
from typing import Any

from anyops.core.aliases import Array
from anyops.core.axes import Axes
from anyops.core.dtypes import real_part
from anyops.core.shapes import Shape
from anyops.core.task import Arrays, Task
from anyops.portable.kernel_bodies import KERNEL_BODIES

type MappedAxes = Sequence[int | None]
"""For each array, the axis that `vmap` maps, if there is one."""


@dataclass(frozen=True)
class OpaqueCall:
    """A task for operands of any batch shape. Equal calls compute the same function."""

    task: Task = field(compare=False)
    dtype: str
    needs_gradient: tuple[bool, ...]
    """Of a pullback: which of the original operands, which are its last ones, get a result."""
    identity: Hashable

    def __repr__(self) -> str:
        return self.task.name + "_pullback" * self.is_pullback

    @classmethod
    def describe(
        cls, task: Task, dtype: str, needs_gradient: tuple[bool, ...] = ()
    ) -> "OpaqueCall":
        functions = task.name, task.body, task.pullback, tuple(task.options.items())
        types = task.axes, task.operand_dtypes, task.dtypes
        return cls(
            task, dtype, needs_gradient, (functions, types, not task.failure, task.ignores_failures)
        )

    @property
    def is_pullback(self) -> bool:
        return bool(self.needs_gradient)

    @property
    def is_kernel(self) -> bool:
        return self.task.body in KERNEL_BODIES.values()

    def compute_result_shapes(self, shapes: Sequence[Shape]) -> list[Any]:
        if self.is_pullback:
            return list(compress(shapes[-len(self.needs_gradient) :], self.needs_gradient))
        return self.task.result_shapes(shapes)

    def derive_pullback(self, needs_gradient: Sequence[bool]) -> "OpaqueCall":
        return _derive_pullback(self, tuple(needs_gradient))

    def is_itemwise(self, shapes: Sequence[Shape]) -> bool:
        """Return whether each item of the results depends on one item of the operands alone."""
        if not self.is_pullback:
            return self.task.axes.shares_batch
        return self.has_uniform_batch(shapes)

    def has_uniform_batch(self, shapes: Sequence[Shape]) -> bool:
        """Return whether no operand is broadcast and no result is summed."""
        batch, *others = self.task.axes.batches(shapes)
        is_summed = not (self.is_pullback or self.task.axes.shares_batch)
        return not is_summed and all(other == batch for other in others)

    def is_single_call(self, shapes: Sequence[Shape]) -> bool:
        """Return false if the gradient of a broadcast operand takes a sequence of operators."""
        return self.task.axes.sums_items or self.is_itemwise(shapes)

    def align_mapped_axes(
        self, xp: Any, arrays: Arrays, axes: MappedAxes
    ) -> tuple[list[Array], int] | None:
        """Return views in which the mapped axis is the first batch axis, or `None` if none do.

        Also return how many axes of size 1 follow it in the first operand.
        """
        task = self.task
        moved = [
            xp.permute_dims(x, (axis, *(i for i in range(x.ndim) if i != axis))) if axis else x
            for x, axis in zip(arrays, axes, strict=True)
        ]
        is_mapped = [axis is not None for axis in axes]
        shapes = [tuple(x.shape[own:]) for x, own in zip(moved, is_mapped, strict=True)]
        if not self.is_itemwise(shapes) or (self.is_pullback and not all(is_mapped)):
            return None
        # Factors and pivots have one batch shape, as do the operands of a step of a pullback.
        tied = [] if task.pivots_index is None else [0, task.pivots_index]
        tied = tied if task.pullback or task.independent else list(range(len(arrays)))
        if sizes := [moved[index].shape[0] for index in tied if is_mapped[index]]:
            for index in tied:
                moved[index] = xp.broadcast_to(moved[index], (sizes[0], *shapes[index]))
                is_mapped[index] = True
        ranks = list(map(len, task.axes.batches(shapes)))
        aligned = [
            x[(slice(None), *[None] * (max(ranks) - rank))] if own and rank < max(ranks) else x
            for x, own, rank in zip(moved, is_mapped, ranks, strict=True)
        ]
        return aligned, max(ranks) - ranks[0] if is_mapped[0] else -1

    def locate_mapped_axes(
        self, outputs: Sequence[Array], padding: int
    ) -> tuple[list[Array], list[int | None]]:
        """Return the results and masks of a call on aligned operands, and their mapped axes.

        `padding` is from `align_mapped_axes`, where -1 means an unmapped first operand.
        """
        # An operator's masks span the batch of its first operand, and a program's the whole batch.
        count = len(outputs) if self.task.axes.sums_items else len(self.task.dtypes)
        key, mask_axis = (slice(None), *[0] * padding), None if padding < 0 else 0
        located = [
            x[key] if x is not None and i >= count and padding > 0 else x
            for i, x in enumerate(outputs)
        ]
        axes = [None if x is None else 0 if i < count else mask_axis for i, x in enumerate(outputs)]
        return located, axes


def replace_selected(
    values: Sequence[Any], is_selected: Sequence[bool], replacements: Sequence[Any]
) -> list[Any]:
    remaining = iter(replacements)
    return [next(remaining) if own else x for x, own in zip(values, is_selected, strict=True)]


@lru_cache(1024)
def _derive_pullback(call: OpaqueCall, needs_gradient: tuple[bool, ...]) -> OpaqueCall:
    task = call.task.derive_pullback(needs_gradient)
    task = replace(task, constants=())
    return OpaqueCall.describe(task, task.dtypes[0], needs_gradient)


def describe_kernel(name: str, signature: str, dtype: str, **options: object) -> OpaqueCall:
    """Return the call of the `Backend` kernel `name`, whose core axes are in `signature`."""
    axes = Axes.parse(signature)
    vector_dtype = "int32" if name == "lu_factor" else real_part(dtype)
    task = Task(
        name=f"{name}_kernel",
        routine=None,
        operands=axes.operands,
        operand_dtypes=(dtype,) * len(axes.operands),
        pivots_index=None,
        axes=axes,
        independent="r" * ("r" in signature),
        dtypes=tuple(vector_dtype if len(core) == 1 else dtype for core in axes.results),
        body=KERNEL_BODIES[name],
        options=options,
        failure=None,
        pullback=None,
        reads=(),
        constants=(),
    )
    return OpaqueCall.describe(task, dtype)
