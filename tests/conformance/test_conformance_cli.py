"""The command as its user sees it: output, reports and exit status."""

import json
import shlex
import sys

import numpy as np
import pytest
from anyops_conformance.command import run_command

import anyops

TWO_EXAMPLES = ["--max-examples", "2"]


class UpperFactor(anyops.Backend):
    def cholesky(self, x):
        return super().cholesky(x).mT.conj()


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.fixture
def faulty_numpy():
    anyops.register_backend("numpy", UpperFactor)
    yield
    anyops.register_backend("numpy", None)


def test_a_pass_names_the_backend_and_shows_the_table(capsys, tmp_path):
    assert (
        run_command(
            ["array_api_strict", "-k", "^(inv|logical_not):(values|failure)", *TWO_EXAMPLES]
        )
        == 0
    )
    lines = capsys.readouterr().out.splitlines()
    assert f"Backend: {anyops.Backend.__module__}.Backend" in lines
    assert "Unsupported dtypes: float16" in lines
    assert "Missing standard functions: none" in lines
    assert [line.split() for line in lines[-5:-2]] == [
        ["operator", "values", "failure"],
        ["inv", "ok", "ok"],
        ["logical_not", "ok", "-"],
    ]
    assert lines[-1].startswith("3 passed")
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("faulty_numpy")
def test_a_failure_is_shrunk_and_its_command_repeats_it(capsys, tmp_path):
    assert run_command(["numpy", "-k", "^cholesky:values", "--json", "first.json"]) == 1
    failure = json.loads((tmp_path / "first.json").read_text())["failures"]["cholesky:values"]
    assert "x0: float64, shape (2, 2)" in failure["input"]
    output = capsys.readouterr().out
    for key in ("problem", "input", "expected", "actual", "repeat"):
        assert all(line in output for line in failure[key].splitlines())

    program, *arguments = shlex.split(failure["repeat"])
    assert program == "anyops-conformance"
    assert run_command([*arguments, "--json", "again.json"]) == 1
    second_report = json.loads((tmp_path / "again.json").read_text())
    assert second_report["examples"] == 1
    assert second_report["failures"] == {"cholesky:values": failure}


@pytest.mark.usefixtures("faulty_numpy")
@pytest.mark.parametrize(
    "entries",
    ["# Other\ncholesky:val*  # Upper factor", "# Other\n\n# Upper\n# factor\nsolve:*\n*:values"],
)
def test_a_known_failure_passes_and_keeps_its_cause(tmp_path, entries):
    (tmp_path / "xfails").write_text(entries)
    assert (
        run_command(["numpy", "-k", "^cholesky:values", "--xfails", "xfails", "--json", "r.json"])
        == 0
    )
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["results"] == {"cholesky": {"values": "xfailed"}}
    assert report["failures"]["cholesky:values"]["cause"] == "Upper factor"


@pytest.mark.parametrize("entry", ["logical_not:values", "misspelt:*"])
def test_a_stale_xfail_is_reported_and_fails_the_run(capsys, tmp_path, entry):
    (tmp_path / "xfails").write_text(entry)
    assert (
        run_command(["numpy", "-k", "logical_not:values", "--xfails", "xfails", *TWO_EXAMPLES]) == 1
    )
    assert f"matches no failure: {entry}" in capsys.readouterr().out


def test_a_custom_target_is_found_in_the_working_directory(capsys, tmp_path):
    (tmp_path / "real_only.py").write_text(
        "import numpy as np\n"
        "from anyops_conformance import Target\n"
        "class RealOnly(Target):\n"
        "    def from_numpy(self, x):\n"
        "        return x.real\n"
        "target = RealOnly(np)\n"
    )
    assert run_command(["real_only:target", "-k", "^inv:values", *TWO_EXAMPLES]) == 0
    assert "Unsupported dtypes: complex64, complex128" in capsys.readouterr().out


def test_the_header_lists_missing_functions(capsys, monkeypatch):
    monkeypatch.delattr("array_api_strict.nextafter")
    run_command(["array_api_strict", "-k", "logical_not:values", *TWO_EXAMPLES])
    assert "Missing standard functions: nextafter" in capsys.readouterr().out


def test_the_device_reaches_the_inputs(capsys):
    assert (
        run_command(
            ["array_api_strict", "--device", "no_float64", "-k", "^inv:device", *TWO_EXAMPLES]
        )
        == 0
    )
    assert "float64" in capsys.readouterr().out.partition("Unsupported dtypes:")[2]


def test_the_seed_determines_the_inputs(monkeypatch):
    def record_inputs(seed):
        inputs = []
        monkeypatch.setattr(anyops.Backend, "matmul", lambda _, x, y: inputs.append(x) or x @ y)
        run_command(["array_api_strict", "-k", "^matmul:values", "--seed", seed, *TWO_EXAMPLES])
        return [np.asarray(x).tolist() for x in inputs]

    assert record_inputs("1") == record_inputs("1") != record_inputs("2")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no_such_library"], "No module named 'no_such_library'"),
        (["numpy:no_such_object"], "no_such_object"),
        (["json"], "cannot use the target 'json'"),
        (["array_api_strict", "--device", "nowhere"], "nowhere"),
        (["numpy", "-k", "no_such_operator"], "matches no check"),
        (["numpy", "-k", "("], "not a regular expression"),
        (["numpy", "--max-examples", "0"], "at least 1"),
        (["numpy", "--xfails", "absent.txt"], "absent.txt"),
        (["numpy", "--json", "absent/report.json"], "report.json"),
        (["numpy", "--recipe", '{"colour":1}'], "--recipe"),
        (["numpy", "--recipe", '{"n":-1}'], "--recipe"),
        (["numpy", "-k", "^inv:", "--recipe", '{"variant":3}'], "--recipe"),
    ],
)
def test_a_usage_error_exits_with_2(capsys, arguments, message):
    assert run_command(arguments) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
