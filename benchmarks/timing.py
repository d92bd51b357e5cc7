"""Interleaved timing, so that system noise affects all calls equally."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

_MIN_ROUND_COUNT, _MAX_ROUND_COUNT = 3, 9
_BUDGET_SECONDS = 1.5
"""Further rounds run until then, since a slow phase of the machine can outlast a few."""
_SAMPLE_COUNT = 3
_MIN_SAMPLE_SECONDS = 0.003
_POLL_SECONDS = 0.01
_MAX_POLL_COUNT = 50


def wait_until_idle() -> None:
    """BLAS and OpenMP threads spin-wait after a call, which would slow the next library."""
    for _ in range(_MAX_POLL_COUNT):
        start = time.process_time()
        time.sleep(_POLL_SECONDS)
        if time.process_time() - start < _POLL_SECONDS / 10:
            return


def time_call(call: Callable[[], Any], repeat_count: int = 1) -> float:
    """Return the mean duration of `repeat_count` calls, in seconds."""
    start = time.perf_counter()
    for _ in range(repeat_count):
        call()
    return (time.perf_counter() - start) / repeat_count


def measure_medians(calls: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """Return the median duration of each call, in seconds."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + _BUDGET_SECONDS
    for round_index in range(_MAX_ROUND_COUNT):
        if round_index >= _MIN_ROUND_COUNT and time.perf_counter() > deadline:
            break
        for name, call in calls.items():
            wait_until_idle()
            first_seconds = time_call(call)
            if first_seconds > 0.03:
                samples[name].append(first_seconds)
            else:
                repeat_count = (
                    int(_MIN_SAMPLE_SECONDS / time_call(call)) + 1
                    if first_seconds < _MIN_SAMPLE_SECONDS
                    else 1
                )
                samples[name] += [time_call(call, repeat_count) for _ in range(_SAMPLE_COUNT)]
    return {name: statistics.median(times) for name, times in samples.items()}
