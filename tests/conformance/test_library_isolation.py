"""The library under test controls neither the exit status nor the terminal."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import array_api_strict
import pytest
from anyops_conformance.cli import main
from anyops_conformance.command import run_command
from anyops_conformance.libraries import NumPyTarget

import anyops

ONE_CHECK = ["-k", "^matmul:values", "--recipe", "{}"]
BASE_EXCEPTIONS = [
    SystemExit(0),
    SystemExit(),
    GeneratorExit(),
    asyncio.CancelledError(),
    BaseExceptionGroup("tasks", [SystemExit(0)]),
]
CONTROL_TEXT = "a\x1b[2J\x1b]0;title\x07\x9b1m\b\u202e\ud800z"
ESCAPED_TEXT = r"a\x1b[2J\x1b]0;title\x07\x9b1m\x08\u202e\ud800z"


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def make_raiser(error):
    def raise_error(*args):
        raise error

    return raise_error


def write_target(kernel_statement, import_statement=""):
    Path("faulty_target.py").write_text(
        "import atexit, os, signal, sys, anyops, array_api_strict as target\n"
        "class Faulty(anyops.Backend):\n"
        f"    def matmul(self, x, y): {kernel_statement}\n"
        "anyops.register_backend('array_api_strict', Faulty)\n"
        f"{import_statement}\n"
    )
    return "faulty_target:target"


@pytest.mark.parametrize("error", BASE_EXCEPTIONS, ids=repr)
def test_a_base_exception_in_a_kernel_fails_its_check_only(monkeypatch, capsys, error):
    monkeypatch.setattr(anyops.Backend, "matmul", make_raiser(error))
    checks = "^(matmul|logical_not):values"
    assert run_command(["array_api_strict", "-k", checks, "--max-examples", "2"]) == 1
    output = capsys.readouterr().out
    assert f"FAIL matmul:values\n  {type(error).__name__}" in output
    assert "1 passed, 1 failed" in output


@pytest.mark.parametrize("error", BASE_EXCEPTIONS, ids=repr)
@pytest.mark.parametrize("method", ["from_numpy", "to_numpy"])
def test_a_base_exception_in_a_conversion_is_reported(monkeypatch, capsys, method, error):
    monkeypatch.setattr(NumPyTarget, method, make_raiser(error))
    assert run_command(["numpy", *ONE_CHECK]) == 2
    assert f"cannot use the target 'numpy': {type(error).__name__}" in capsys.readouterr().err


def test_an_exit_while_a_failure_is_described_fails_the_run(monkeypatch, capsys):
    monkeypatch.setattr(anyops.Backend, "matmul", lambda _, x, y: -x @ y)
    monkeypatch.setattr(
        "anyops_conformance.target.Target.describe_storage", make_raiser(SystemExit(CONTROL_TEXT))
    )
    assert run_command(["array_api_strict", *ONE_CHECK]) == 1
    assert f"SystemExit: {ESCAPED_TEXT}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), BaseExceptionGroup("tasks", [KeyboardInterrupt()])], ids=repr
)
@pytest.mark.parametrize("function", ["anyops.Backend.matmul", "array_api_strict.asarray"])
def test_keyboard_interrupt_stops_the_run(monkeypatch, function, error):
    monkeypatch.setattr(function, make_raiser(error))
    with pytest.raises(KeyboardInterrupt):
        run_command(["array_api_strict", "-k", "^matmul:values"])


@pytest.mark.parametrize(
    ("kernel_statement", "import_statement", "expected_status", "message"),
    [
        ("pass", "sys.exit(0)", 2, "SystemExit: 0"),
        ("pass", "os._exit(0)", 1, "abnormally with status 0"),
        ("os._exit(0)", "", 1, "abnormally with status 0"),
        ("return -x @ y", "atexit.register(os._exit, 0)", 1, "abnormally with status 0"),
        (f"signal.raise_signal({signal.SIGINT})", "", 1, "KeyboardInterrupt"),
    ],
)
def test_a_process_exit_is_no_pass(
    capfd, kernel_statement, import_statement, expected_status, message
):
    assert main([write_target(kernel_statement, import_statement), *ONE_CHECK]) == expected_status
    assert message in capfd.readouterr().err


def test_help_exits_with_0(capsys):
    assert run_command(["--help"]) == 0
    assert "cupy" in capsys.readouterr().out


def test_control_characters_are_escaped_in_the_terminal(monkeypatch, capsys):
    monkeypatch.setattr(array_api_strict, "__version__", f"{CONTROL_TEXT}\r\n130 passed")
    monkeypatch.setattr(anyops.Backend, "__module__", CONTROL_TEXT)
    monkeypatch.setattr(anyops.Backend, "matmul", make_raiser(ValueError(CONTROL_TEXT)))
    Path("xfails").write_text("stale\x1b[2J")
    assert run_command(["array_api_strict", *ONE_CHECK[:2], "--xfails", "xfails"]) == 1
    lines = capsys.readouterr().out.split("\n")
    assert all(map(str.isprintable, lines))
    assert lines[0] == rf"Target: array_api_strict {ESCAPED_TEXT}\r\n130 passed"
    assert f"  ValueError: {ESCAPED_TEXT}" in lines


def test_control_characters_are_escaped_in_a_usage_error(monkeypatch, capsys):
    monkeypatch.setattr(NumPyTarget, "to_numpy", make_raiser(ValueError(CONTROL_TEXT)))
    assert run_command(["numpy"]) == 2
    assert capsys.readouterr().err.endswith(f"ValueError: {ESCAPED_TEXT}\n")


def test_an_ascii_terminal_gets_the_report(monkeypatch, capfd):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert main([write_target(r"raise ValueError('\u03b5')"), *ONE_CHECK]) == 1
    assert r"  ValueError: \u03b5" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("version", "expected"), [((1, 2), "(1, 2)"), (0, "0"), (Path("1.2"), "1.2"), (None, None)]
)
def test_a_version_that_is_no_string(monkeypatch, version, expected):
    monkeypatch.setattr(array_api_strict, "__version__", version)
    assert run_command(["array_api_strict", *ONE_CHECK, "--json", "report.json"]) == 0
    assert json.loads(Path("report.json").read_text())["version"] == expected


def test_the_command_runs_from_source_without_package_metadata(tmp_path):
    venv.create("bare", symlinks=True)
    source_directory = tmp_path / "source"
    source_directory.mkdir()
    installed = Path(sysconfig.get_path("purelib")).iterdir()
    packages = [Path(__file__).parents[2] / name for name in ("anyops", "conformance")]
    for path in [*packages, *(path for path in installed if "anyops" not in path.name)]:
        (source_directory / path.name).symlink_to(path)
    command = ["bare/bin/python", "-m", "conformance", "numpy", *ONE_CHECK, "--json", "report.json"]
    environment = os.environ | {"PYTHONPATH": str(source_directory)}
    subprocess.run(command, env=environment, check=True, timeout=120)
    report = json.loads(Path("report.json").read_text())
    assert report["anyops"] is None
    assert report["results"] == {"matmul": {"values": "passed"}}
