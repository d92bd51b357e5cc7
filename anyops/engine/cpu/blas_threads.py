"""Prevention of BLAS oversubscription, without changing the thread count that the user set."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, wraps
from typing import Any

type Controller = Any
"""A `threadpoolctl.LibController`, which has no type annotations."""

_NO_LOCK = nullcontext()


class _ProcessState:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.reference_count = 0
        """The number of active `single_threaded_blas` contexts."""
        self.user_counts: dict[str, int] = {}
        """While there is one, the thread count to restore for each library's file path."""
        self.call_lock = threading.Lock()

    def reset_in_child(self) -> None:
        _restore_process_counts()
        self.reference_count, self.call_lock = 0, threading.Lock()
        self.lock.release()


_state = _ProcessState()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_state.lock.acquire,
        after_in_parent=_state.lock.release,
        after_in_child=_state.reset_in_child,
    )


@cache
def _find_libraries() -> tuple[dict[str, Controller], list[Controller]]:
    """The libraries with a process-wide thread count (by file path), and the thread-local ones."""
    import scipy.linalg  # noqa: F401  # It bundles a BLAS, which must be loaded to be found.
    from threadpoolctl import ThreadpoolController

    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    thread_local = [
        library
        for library in libraries
        if library.internal_api == "mkl"
        or (library.internal_api == "openblas" and library.threading_layer == "openmp")
    ]
    process_wide = [library for library in libraries if library not in thread_local]
    for controller_type in set(map(type, process_wide)):
        _redirect_to_user_counts(controller_type)
    return {library.filepath: library for library in process_wide}, thread_local


def _redirect_to_user_counts(controller_type: Controller) -> None:
    """Make threadpoolctl read and write `user_counts` while a library is limited.

    Otherwise `threadpool_limits` in another thread would save our temporary count of 1 and restore
    it permanently, and we would overwrite its limit. OpenBLAS has no thread-local alternative.
    """
    get_count, set_count = controller_type.get_num_threads, controller_type.set_num_threads

    @wraps(get_count)
    def get_num_threads(self: Controller) -> int | None:
        with _state.lock:
            return _state.user_counts.get(self.filepath) or get_count(self)

    @wraps(set_count)
    def set_num_threads(self: Controller, num_threads: int) -> None:
        with _state.lock:
            if self.filepath in _state.user_counts:
                _state.user_counts[self.filepath] = num_threads
            else:
                set_count(self, num_threads)

    controller_type.get_num_threads = get_num_threads
    controller_type.set_num_threads = set_num_threads


def _set_thread_count(library: Controller, count: int) -> None:
    if library.internal_api != "openblas":
        library.set_num_threads(count)
        return
    # threadpoolctl ignores every thread but the first that set a limit, whereas here the last
    # thread to exit restores it.
    library.clear_controlling_thread(force=True)
    library.set_num_threads(count)
    library.clear_controlling_thread()


def _limit_process_counts() -> None:
    for path, library in _find_libraries()[0].items():
        count = library.get_num_threads() or 1
        try:
            if count > 1:
                _set_thread_count(library, 1)
        finally:  # Also after KeyboardInterrupt.
            _state.user_counts[path] = count


def _restore_process_counts() -> None:
    while _state.user_counts:
        path, count = _state.user_counts.popitem()
        if count != 1:
            _set_thread_count(_find_libraries()[0][path], count)


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Limit BLAS to one thread. Contexts in different threads may overlap."""
    thread_local, is_counted = _find_libraries()[1], False
    local_counts: list[tuple[Controller, int]] = []
    try:
        with _state.lock:
            _state.reference_count += 1
            is_counted = True
            if _state.reference_count == 1:
                _limit_process_counts()
        for library in thread_local:
            if (count := library.get_num_threads() or 1) > 1:
                local_counts.append((library, count))
                _set_thread_count(library, 1)
        yield
    finally:
        for library, count in local_counts:
            _set_thread_count(library, count)
        with _state.lock:
            _state.reference_count -= is_counted
            if _state.reference_count == 0:
                _restore_process_counts()


def get_blas_lock() -> AbstractContextManager[object]:
    """The lock to hold during one BLAS or LAPACK call that may use several threads. Not reentrant.

    Concurrent multithreaded calls spin-wait for the same workers, which is up to 30 times slower
    than running them in sequence. While BLAS has one thread, calls run concurrently.
    """
    if _state.user_counts:
        return _NO_LOCK
    if not _state.call_lock.locked():  # Avoids the query below in single-threaded programs.
        return _state.call_lock
    is_threaded = any(
        (library.get_num_threads() or 1) > 1 for library in _find_libraries()[0].values()
    )
    return _state.call_lock if is_threaded else _NO_LOCK
