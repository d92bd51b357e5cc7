"""NumPy's backend for the CPU arrays of libraries that can share their memory."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from anyops.core.dtypes import FLOATING
from anyops.core.shapes import Shape
from anyops.core.task import Runner, Task
from anyops.engine.cpu.backend import NumPyBackend
from anyops.engine.cpu.ufuncs import UFUNCS

host = NumPyBackend(np)


def get_cpu_runner(task: Task, shapes: Sequence[Shape], dtype: str) -> Callable[[], Runner | None]:
    """Return a function that gives NumPy's runner, or `None` if the library's own code is faster.

    The choice waits until arrays with values arrive, since a framework's shapes may be symbolic.
    """

    def select() -> Runner | None:
        if any(0 in shape for shape in shapes) or (
            task.routine in UFUNCS and dtype not in FLOATING
        ):
            return None
        return host.prepare(task, shapes, dtype)

    return cache(select)
