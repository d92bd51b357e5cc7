"""The kernel cache, and signals and forks during a compile, in interpreters of their own."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import run_python

PRELUDE = """
import numpy as np, anyops
x = np.tile([[4.0, 2], [2, 5]], (20_000, 1, 1))
def check():
    assert (anyops.cholesky(x) == [[2, 0], [1, 2]]).all()
"""


def run_with_cache(directory, code="check()"):
    run_python(PRELUDE + code, env=os.environ | {"ANYOPS_CACHE_DIR": str(directory)})


def test_processes_that_share_an_empty_cache(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run_with_cache, [tmp_path] * 3))
    assert len(list(tmp_path.iterdir())) == 1
    run_with_cache(
        tmp_path, "from anyops.engine.cpu import jit\njit.emit_object_code = None\ncheck()"
    )


@pytest.mark.parametrize(
    "damage",
    [lambda code: b"", lambda code: code[: len(code) // 2], lambda code: code[:-99] + b"x" * 99],
    ids=["empty", "truncated", "overwritten"],
)
def test_a_damaged_entry_is_replaced(tmp_path, damage):
    run_with_cache(tmp_path)
    (entry,) = tmp_path.iterdir()
    code = entry.read_bytes()
    entry.write_bytes(damage(code))
    run_with_cache(tmp_path)
    assert entry.read_bytes() == code


def test_an_entry_that_can_be_neither_read_nor_replaced(tmp_path):
    # Permissions do not bind root, so a directory stands in the entry's way.
    run_with_cache(tmp_path)
    (entry,) = tmp_path.iterdir()
    entry.unlink()
    entry.mkdir()
    run_with_cache(tmp_path)
    assert list(tmp_path.iterdir()) == [entry]


def test_a_cache_directory_that_cannot_be_created(tmp_path):
    (tmp_path / "file").touch()
    run_with_cache(tmp_path / "file" / "cache")


@pytest.mark.parametrize("stage", ["_find_and_load", "lower_group", "parse_assembly", "link"])
def test_ctrl_c_during_the_first_call(tmp_path, stage):
    code = f"""
import signal, sys, threading, time, pytest
def interrupt(frame, event, argument):
    name = frame.f_locals.get("name", "llvmlite") if frame.f_code.co_name == {stage!r} else ""
    if event == "call" and "llvmlite" in str(name) and not interrupted:
        interrupted.append(True)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.05)
interrupted = []
threading.setprofile_all_threads(interrupt)
with pytest.raises(KeyboardInterrupt):
    check()
threading.setprofile_all_threads(None)
check()
from concurrent.futures import ThreadPoolExecutor
assert np.allclose(ThreadPoolExecutor().submit(anyops.inv, x).result() @ x, np.eye(2))
"""
    run_with_cache(tmp_path, code)


@pytest.mark.parametrize("stage", ["initialize_native_target", "emit_object"])
def test_fork_while_another_thread_compiles(tmp_path, stage):
    code = f"""
import os, signal, threading, time, warnings
warnings.filterwarnings("ignore", "This process .* is multi-threaded")
is_compiling = threading.Event()
def pause(frame, event, argument):
    if event == "call" and frame.f_code.co_name == {stage!r} and not is_compiling.is_set():
        from llvmlite.binding import ffi
        with ffi.lib._lock:
            is_compiling.set()
            time.sleep(0.3)
threading.setprofile(pause)
threading.Thread(target=check).start()
assert is_compiling.wait(60)
if (child := os.fork()) == 0:
    signal.alarm(60)
    check()
    os._exit(0 if np.allclose(anyops.inv(x) @ x, np.eye(2)) else 1)
assert os.waitpid(child, 0)[1] == 0
"""
    run_with_cache(tmp_path, code)


def test_a_first_call_at_exit(tmp_path):
    code = """
import atexit, os
atexit.register(os._exit, 1)
atexit.register(lambda: (check(), os._exit(0)))
"""
    run_with_cache(tmp_path, code)
