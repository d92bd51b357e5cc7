"""`pytest --pyargs anyops_conformance`, from a directory outside the checkout."""

import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest
from anyops_conformance import load_target
from anyops_conformance.runner import select_checks
from support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
(PLUGIN,) = PROJECT["entry-points"]["pytest11"].values()
SUITE = ["--pyargs", "anyops_conformance", "--anyops-max-examples", "2"]
FAULTY_TARGET = """
import sys, anyops, numpy as target

class Faulty(anyops.Backend):
    def cholesky(self, x):
        return super().cholesky(x).mT.conj()

    def lu_factor(self, x):
        sys.exit("\\x1b[2J")

anyops.register_backend("numpy", Faulty)
"""


@pytest.fixture(autouse=True)
def isolate_pytest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # Other plugins take seconds to load.


def run_pytest(*arguments):
    # With -P, as under the pytest script, the working directory is not on sys.path.
    command = [sys.executable, "-P", "-m", "pytest", "-p", PLUGIN, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    return process.returncode, process.stdout + process.stderr


def test_there_is_one_test_for_each_check_of_the_command():
    status, output = run_pytest(*SUITE, "--anyops-target", "numpy", "--collect-only", "--quiet")
    names = [line.partition("[")[2][:-1] for line in output.splitlines() if "::" in line]
    assert (status, names) == (0, list(select_checks(load_target("numpy"))))


def test_xdist_workers_report_each_outcome_to_junit():
    Path("faulty_target.py").write_text(FAULTY_TARGET)
    Path("xfails").write_text("cholesky_jitter:*  # Upper factor\nmatmul:values\nsvd:*")
    status, output = run_pytest(
        *SUITE,
        *("--anyops-target", "faulty_target:target", "--anyops-xfails", "xfails"),
        *("-k", "values and ([cholesky: or jitter or matmul or lu_factor)"),
        *("-p", "xdist.plugin", "-n", "2", "--junitxml", "report.xml"),
    )
    assert status == pytest.ExitCode.TESTS_FAILED, output
    test_cases = {x.get("name"): x for x in ElementTree.parse("report.xml").iter("testcase")}
    assert "2 failed, 1 passed, 1 xfailed" in output
    failure = test_cases["test_check[cholesky:values]"].find("failure").text
    assert "anyops-conformance faulty_target:target -k '^cholesky:values$' --recipe" in failure
    assert r"SystemExit: \x1b[2J" in test_cases["test_check[lu_factor:values]"].find("failure").text
    xfail = test_cases["test_check[cholesky_jitter:values]"].find("skipped")
    assert (xfail.get("type"), xfail.get("message")) == ("pytest.xfail", "Upper factor")
    assert "Backend: faulty_target.Faulty" in output
    assert "matches no failure: matmul:values" in output
    assert "svd:*" not in output  # Its checks did not run.


@pytest.mark.parametrize(("pattern", "expected_status"), [("inv:*", 0), ("inv:values", 1)])
def test_a_stale_xfail_determines_the_exit_status(pattern, expected_status):
    Path("xfails").write_text(pattern)
    options = ["--anyops-target", "numpy", "--anyops-xfails", "xfails", "-k", "[inv:values]"]
    status, output = run_pytest(*SUITE, *options)
    assert status == expected_status
    assert "1 passed" in output


@pytest.mark.parametrize(
    ("options", "expected_status", "message"),
    [
        ([], pytest.ExitCode.INTERRUPTED, "--anyops-target is required"),
        (["--anyops-target", "absent"], pytest.ExitCode.USAGE_ERROR, "No module named 'absent'"),
    ],
)
def test_a_missing_or_invalid_target_is_an_error(options, expected_status, message):
    status, output = run_pytest(*SUITE, *options)
    assert status == expected_status
    assert message in output


def test_the_plugin_imports_no_library_in_other_projects():
    Path("test_modules.py").write_text(
        "import sys\n"
        "def test_modules():\n"
        "    assert not {'anyops', 'hypothesis', 'numpy'} & sys.modules.keys()\n"
    )
    status, output = run_pytest()
    assert status == 0, output
