"""The share of a call's time that each native function takes.

`cProfile` does not see ufuncs, SciPy's wrappers or ctypes functions, whereas `sys.monitoring` does.
"""

import statistics
import sys
import threading
from collections import Counter
from collections.abc import Callable
from time import perf_counter
from types import CodeType
from typing import Any

from benchmarks import timing

_ROUND_COUNT = 7
_ROUND_SECONDS = 0.002
_CALLBACK_SECONDS = 1.5e-7
"""About what the callbacks add to a measured call."""
_MIN_SHARE = 0.04
_TOOL, _EVENTS = sys.monitoring.PROFILER_ID, sys.monitoring.events


class _NativeTimer:
    """Times this thread's innermost calls of native functions, and its calls of XLA programs."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self._thread, self._function, self._start = threading.get_ident(), None, 0.0
        self._program_start = 0.0

    def enter(self, code: CodeType, offset: int, function: Any, argument: Any) -> None:
        if threading.get_ident() == self._thread:
            if _is_program(function):
                self._program_start = perf_counter() - self.seconds.total()
            self._function, self._start = function, perf_counter()

    def leave(self, code: CodeType, offset: int, function: Any, argument: Any) -> None:
        now = perf_counter()
        if threading.get_ident() != self._thread:
            return
        if _is_program(function):  # Less the native calls that its callbacks have made.
            self.seconds["XLA program"] += now - self.seconds.total() - self._program_start
        elif function is self._function:
            self.seconds[_get_name(function)] += max(now - self._start - _CALLBACK_SECONDS, 0)
        self._function = None


def _is_program(function: Any) -> bool:
    return type(function).__name__ == "PjitFunction"


def _get_name(function: Any) -> str:
    name = getattr(function, "__name__", "") or "unnamed"  # XLA's `block_until_ready` is.
    return name.removeprefix("function ")  # SciPy's wrappers have this prefix.


def _time_native_calls(call: Callable[[], Any], repeat_count: int) -> Counter[str]:
    timer = _NativeTimer()
    sys.monitoring.use_tool_id(_TOOL, "benchmarks")
    sys.monitoring.register_callback(_TOOL, _EVENTS.CALL, timer.enter)
    sys.monitoring.register_callback(_TOOL, _EVENTS.C_RETURN, timer.leave)
    sys.monitoring.set_events(_TOOL, _EVENTS.CALL)
    try:
        timing.time_call(call, repeat_count)
    finally:
        sys.monitoring.free_tool_id(_TOOL)
    return timer.seconds


def measure_native_shares(call: Callable[[], Any]) -> dict[str, float]:
    """Return the largest shares, and that of the rest: Python code and short native calls."""
    timing.wait_until_idle()
    call()
    repeat_count = int(_ROUND_SECONDS / timing.time_call(call)) + 1
    rounds = []
    for _ in range(_ROUND_COUNT):
        # Monitoring slows Python code, so the total comes from calls without it.
        total = timing.time_call(call, repeat_count) * repeat_count
        rounds.append((_time_native_calls(call, repeat_count), total))
    medians = Counter(
        {name: statistics.median(x[name] / total for x, total in rounds) for name in rounds[0][0]}
    )
    shares = {name: share for name, share in medians.most_common() if share >= _MIN_SHARE}
    return shares | {"rest": max(1 - sum(shares.values()), 0)}
