"""marray, which adds a mask to another library's arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from anyops.backends.patched import Patched
from anyops.core.aliases import Array
from anyops.core.task import Arrays, Task
from anyops.portable.backend import Backend


class MarrayBackend(Backend):
    def __init__(self, xp: Any) -> None:
        def remove_mask(reduce: Callable[..., Array]) -> Callable[..., Array]:
            return lambda x, **options: xp.asarray(reduce(x, **options).data)

        # marray masks a reduction over no entries. No operand is masked, so neither is a result.
        reductions = {
            name: remove_mask(getattr(xp, name)) for name in ("all", "any", "prod", "sum")
        }
        # It passes on NumPy's half-precision arrays, but has no name for their dtype.
        half = {"float16": np.float16} if xp.float32 is np.float32 else {}
        super().__init__(Patched(xp, **reductions, **half))

    def run(self, task: Task, *arrays: Array) -> Arrays:
        # marray's matmul takes a masked entry for zero, which would factor another matrix.
        for name, x in zip(task.operands, arrays, strict=True):
            if self.xp.any(self.xp.asarray(x.mask)):
                raise TypeError(
                    f"{task.name}: {name} has masked entries, which have no value to compute "
                    f"with. Fill them first, as in where({name}.mask, nan, {name}.data)"
                )
        return super().run(task, *arrays)
