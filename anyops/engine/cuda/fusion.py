"""A traced body as one kernel, for arrays that are known by their strides and addresses."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from anyops.engine.cuda.driver import Strategy
from anyops.engine.cuda.launch import Device, Launch, prepare_launch
from anyops.engine.kernels.tiles import count_parts
from anyops.engine.planning.items import ItemView
from anyops.tracing.program_task import ItemAxes

type Layouts = tuple[tuple[int, ...], ...]
"""The strides of each array, in entries."""

_MAX_LAYOUTS = 16


def compute_dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class FusedBody:
    """A launch takes the addresses of the operands, the dense results, and the masks.

    Masks must start false. Unless `has_dense_masks`, each is one flag, or has the address 0.
    """

    def __init__(self, items: ItemView, strategy: Strategy, device: Device) -> None:
        self._items, self._strategy, self._device = items, strategy, device
        self._program, self.mask_names = items.body
        self.operand_dtypes = [x.dtype for x in self._program.inputs]
        self.results = [
            ((*items.problem.batch, *(items.sizes[letter] or 0 for letter in core)), x.dtype)
            for core, x in zip(items.axes.results, self._program.outputs, strict=False)
        ]
        masks = self._program.outputs[len(self.results) :]
        # The mask of an operator spans its first operand, and that of a program the whole batch.
        is_program = isinstance(items.axes, ItemAxes)
        batch = items.problem.batch if is_program else items.problem.batches[0]
        self.mask_shapes = [(*batch, *x.shape) for x in masks]
        self._launches: dict[tuple[Layouts, bool], Launch | None] = {}

    def get_launch(self, layouts: Layouts, *, has_dense_masks: bool) -> Launch | None:
        """Return the launch for operands with these strides; `None` if no kernel fits the GPU."""
        key = layouts, has_dense_masks
        try:
            return self._launches[key]
        except KeyError:
            if len(self._launches) >= _MAX_LAYOUTS:
                self._launches.clear()
        launch = self._launches[key] = self._prepare_launch(layouts, has_dense_masks)
        return launch

    def _prepare_launch(self, layouts: Layouts, has_dense_masks: bool) -> Launch | None:
        items, program = self._items, self._program
        variables = (*program.inputs, *program.outputs)
        shapes = [*items.problem.shapes, *(shape for shape, _ in self.results), *self.mask_shapes]
        layouts += tuple(map(compute_dense_strides, shapes[len(layouts) :]))
        cores = [*items.axes.operands, *items.axes.results]
        array_count, strides = len(cores), []
        cores += ["." * len(x.shape) for x in variables[array_count:]]
        for index, x in enumerate(variables):
            scale = count_parts(x.dtype) if index < array_count or has_dense_masks else 0
            # NumPy computes the strides of views, on an array whose entries are never accessed.
            view = as_strided(
                np.empty(1, np.int8), shapes[index], [scale * s for s in layouts[index]]
            )
            view = items.fold(view, cores[index]) if items.folded else view
            strides.append(np.broadcast_to(view, items.batch + x.shape).strides)
        mask_count = len(self.mask_names)
        return prepare_launch(
            program, mask_count, self._strategy, self._device, items.batch, strides
        )
