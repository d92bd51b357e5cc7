"""Run a traced body as one compiled kernel: allocate its results, and gather its failures."""

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.task import Arrays, KernelResult
from anyops.engine.cpu.launch import BatchedProgram
from anyops.engine.cpu.memory import allocate
from anyops.engine.kernels.schedule import Tuning
from anyops.engine.planning.items import ItemView
from anyops.engine.planning.optimistic import remove_retries


class FusedBody:
    def __init__(self, items: ItemView, tuning: Tuning) -> None:
        program, self._mask_names = items.body
        self._items = items
        mask_count, optimistic = len(self._mask_names), remove_retries(program)
        self._program = BatchedProgram(program, mask_count, tuning, items.batch)
        self._retry_count = len(optimistic.outputs) - len(program.outputs)
        self._optimistic: BatchedProgram | None = None
        """Runs first, until a call needs a retry. Both kernels give the same bits."""
        if self._retry_count:
            mask_count += self._retry_count
            self._optimistic = BatchedProgram(optimistic, mask_count, tuning, items.batch)
        self._dtypes = [np.dtype(x.dtype) for x in program.inputs]
        self._has_integers = any(dtype.kind == "i" for dtype in self._dtypes)
        self._results = [
            (
                (*items.problem.batch, *(items.sizes[letter] or 0 for letter in core)),
                np.dtype(x.dtype),
            )
            for core, x in zip(items.axes.results, program.outputs, strict=False)
        ]
        self._masks = program.outputs[len(self._results) :]

    def __call__(self, *arrays: HostArray, outputs: Arrays = ()) -> KernelResult:
        items = self._items
        outputs = outputs or tuple([allocate(*result) for result in self._results])
        # Untouched pages of zeros cost neither time nor memory.
        masks = [np.zeros(items.batch + x.shape, bool) for x in self._masks]
        operands = [
            *(map(_narrow_integers, arrays, self._dtypes) if self._has_integers else arrays),
            *outputs,
        ]
        if items.folded:
            operands = list(map(items.fold, operands, items.axes.operands + items.axes.results))
        if not self._run_kernel(operands, masks):
            return KernelResult(outputs)
        return KernelResult(
            outputs, **dict(zip(self._mask_names, map(self._unbroadcast, masks), strict=True))
        )

    def _run_kernel(self, operands: list[HostArray], masks: list[HostArray]) -> bool:
        """Return whether an entry of `masks` may be true."""
        if optimistic := self._optimistic:
            needs_retry = [np.zeros(self._items.batch, bool) for _ in range(self._retry_count)]
            is_flagged = optimistic.run(*operands, *masks, *needs_retry)
            if not (is_flagged and any(mask.any() for mask in needs_retry)):
                return is_flagged
            self._optimistic = None
            for mask in masks:
                mask.fill(False)
        return self._program.run(*operands, *masks)

    def _unbroadcast(self, mask: HostArray) -> HostArray:
        """Return a mask over the batch of the first operand."""
        batch, own = self._items.batch, self._items.problem.batches[0]
        padded = (1,) * (len(self._items.problem.batch) - len(own)) + own
        axes = [axis for axis in range(len(batch)) if padded[axis : axis + 1] in ((), (1,))]
        return np.reshape(mask.any(tuple(axes)), own + mask.shape[len(batch) :])


def _narrow_integers(x: HostArray, dtype: np.dtype[np.generic]) -> HostArray:
    """Convert pivots to the kernel's dtype. One that does not fit becomes 0, which is invalid."""
    if x.dtype == dtype:
        return x
    narrow = x.astype(dtype)
    return np.where(narrow == x, narrow, 0)
