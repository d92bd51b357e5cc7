"""What the backends of libraries with mutable CUDA arrays have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from copy import copy
from functools import cache, partial
from typing import cast

from anyops.core.aliases import Array
from anyops.core.shapes import Shape
from anyops.core.task import Arrays, Runner, Task
from anyops.engine.cuda.runners import (
    DeviceMemory,
    narrow_pivots,
    run_fused_body,
    select_fused_body,
)
from anyops.portable.backend import Backend


class CudaBackend(Backend):
    """Runs tasks on the engine's kernels, and on the library's where there is none."""

    plans_by_type = True
    fuses_pullbacks = True
    memory: DeviceMemory
    _may_synchronize = True

    @abstractmethod
    def get_ordinal(self, x: Array) -> int: ...

    def prepare(self, task: Task, shapes: Sequence[Shape], dtype: str) -> Runner:
        known = cast(Sequence[tuple[int, ...]], shapes)
        select = cache(partial(select_fused_body, task, known, dtype))

        def run(*arrays: Array) -> Arrays:
            result = None
            if fused := select(self.get_ordinal(arrays[0])):
                operands, reports = narrow_pivots(self, task, arrays), not task.ignores_failures
                result = run_fused_body(self.memory, fused, operands, reports_failures=reports)
            return (
                self.raise_on_failure(task, result, arrays) if result else self.run(task, *arrays)
            )

        return run

    def run(self, task: Task, *arrays: Array) -> Arrays:
        if not (task.ignores_failures and self._may_synchronize):
            return super().run(task, *arrays)
        asynchronous = copy(self)
        asynchronous._may_synchronize = False
        return asynchronous.run(task, *arrays)

    def try_evaluate_any(self, mask: Array) -> bool | None:
        if not self._may_synchronize or self.memory.is_capturing(mask):
            return None
        return super().try_evaluate_any(mask)
