"""The thread pool that all kernels share, and the division of a batch among its threads."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import overload

from anyops.engine.cpu.blas_threads import single_threaded_blas

# Costs are approximate nanoseconds on one core, estimated from shapes alone.
_MIN_SLICE_COST = 150_000
_MAX_SLICE_COST = 4_000_000  # KeyboardInterrupt is handled between slices.
_FAN_OUT = 3

_local = threading.local()


@cache
def get_thread_count() -> int:
    """The CPU count, capped by `ANYOPS_NUM_THREADS` or, if that is unset, `OMP_NUM_THREADS`."""
    cpu_count = getattr(os, "process_cpu_count", os.cpu_count)() or 1  # New in Python 3.13.
    if limit := os.environ.get("ANYOPS_NUM_THREADS", "").strip():
        if not _is_positive_integer(limit):
            raise ValueError(f"ANYOPS_NUM_THREADS must be a positive integer, got {limit!r}")
        return min(cpu_count, int(limit))
    # OpenMP takes one count for each nesting level. Reporting an invalid value is its job.
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cpu_count, int(limit)) if _is_positive_integer(limit) else cpu_count


def _is_positive_integer(text: str) -> bool:
    return text.isdecimal() and int(text) > 0


def is_single_threaded() -> bool:
    return getattr(_local, "is_single_threaded", False)


@contextmanager
def single_threaded() -> Iterator[None]:
    """Disable the pool for the current thread, which is already one of several workers."""
    previous = is_single_threaded()
    _local.is_single_threaded = True
    try:
        yield
    finally:
        _local.is_single_threaded = previous


class BatchSlices(Sequence[slice]):
    """Consecutive slices that begin at `starts` and end at `stop`, stored in O(1) memory."""

    def __init__(self, starts: range, stop: int) -> None:
        self._starts, self._stop = starts, stop

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: int) -> slice: ...
    @overload
    def __getitem__(self, index: slice) -> list[slice]: ...
    def __getitem__(self, index: int | slice) -> slice | list[slice]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        start, starts = self._starts[index], self._starts
        return slice(start, self._stop if start == starts[-1] else start + starts.step)


def split_batch(
    count: int, cost: float, *, multiple: int = 1, max_length: int | None = None
) -> Sequence[slice]:
    """Split `count` items of `cost` each into slices that start at multiples of `multiple`.

    No slice is shorter than `multiple`, unless `count` is. The slices depend on the arguments
    alone, so the thread count never changes a result.
    """
    total_cost = count * cost
    slice_count = min(total_cost / _MIN_SLICE_COST, max(8, total_cost / _MAX_SLICE_COST))
    length = count / 2 ** (max(int(slice_count), 1).bit_length() - 1)
    length = min(length, max_length or count)
    length = max(-(-length // multiple), 1) * multiple
    return BatchSlices(range(0, max(count - multiple + 1, 1), int(length)), count)


def map_slices[T](
    function: Callable[[slice], T], slices: Sequence[slice], *, uses_blas: bool = False
) -> list[T]:
    """Apply `function` to each slice, and return the results in any order.

    The calling thread is one of the workers, so a busy pool does not block it.
    """
    blas_limit = single_threaded_blas if uses_blas else nullcontext
    if len(slices) == 1 or is_single_threaded():
        with blas_limit():
            return list(map(function, slices))
    results: list[T] = []
    indices, lock = reversed(range(len(slices))), threading.Lock()  # The last is the longest.
    is_cancelled = False

    def take_index() -> int | None:
        with lock:
            return None if is_cancelled else next(indices, None)

    def run_worker() -> None:
        nonlocal is_cancelled
        with single_threaded(), blas_limit():
            try:
                while (index := take_index()) is not None:
                    results.append(function(slices[index]))
            finally:
                is_cancelled = True  # After an exception, the other workers stop too.

    team = Team(run_worker, len(slices))
    try:
        team.start()
        run_worker()
    finally:
        is_cancelled = True
        team.join()
    return results


class Team:
    """Threads of the pool that run `work` beside the calling thread, which must run it too."""

    def __init__(self, work: Callable[[], None], max_thread_count: int) -> None:
        self._work, self._lock = work, threading.Lock()
        self._vacancy_count = min(get_thread_count(), max_thread_count) - 1
        self._futures: list[futures.Future[None]] = []

    def start(self) -> None:
        """Start a few helpers, each of which starts more, so that the caller soon gets to work."""
        with self._lock, suppress(RuntimeError):  # No thread starts during interpreter shutdown.
            for _ in range(min(self._vacancy_count, _FAN_OUT)):
                self._vacancy_count -= 1
                self._futures.append(_get_pool().submit(self._run_helper))

    def join(self) -> None:
        """Wait for the helpers that have started, and raise the first of their exceptions."""
        with self._lock:
            self._vacancy_count = 0
        started = [future for future in self._futures if not future.cancel()]
        futures.wait(started)
        for future in started:
            future.result()

    def _run_helper(self) -> None:
        if self._vacancy_count:
            self.start()
        self._work()


@cache
def _get_pool() -> futures.Executor:
    # This attribute imports a module, which fails during interpreter shutdown.
    return futures.ThreadPoolExecutor(get_thread_count() - 1, thread_name_prefix="anyops")


if hasattr(os, "register_at_fork"):  # A forked child has none of the pool's threads.
    os.register_at_fork(after_in_child=_get_pool.cache_clear)
    os.register_at_fork(after_in_child=get_thread_count.cache_clear)
