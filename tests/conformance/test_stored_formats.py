"""Reports and xfails files stay readable. Never edit `stored/`: version 0.1.0 wrote it."""

import json
from pathlib import Path

import pytest
from anyops_conformance.command import run_command
from anyops_conformance.support import format_support_table, read_reports
from anyops_conformance.xfails import Xfail, read_xfails

STORED = Path(__file__).parent / "stored"
NO_ARANGE = (
    "sparse has no arange, from which anyops builds every triangle mask, row order and index."
)
SCALAR_RESULT = (
    "Taking the one entry of a sparse array gives a NumPy scalar, "
    "so vector times vector is one too."
)
PATTERNS = ["cholesky*:*", "lu_*:*", "slogdet:*", "solve*:*", "inv:*", "tri?_indices:*"]
XFAILS = [
    *(Xfail(pattern, NO_ARANGE) for pattern in PATTERNS),
    Xfail("matmul:device", SCALAR_RESULT),
]


def test_a_stored_xfails_file_is_read_completely():
    assert read_xfails(STORED / "sparse.xfails") == XFAILS


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_an_xfails_file_with_a_byte_order_mark(tmp_path, encoding, newline):
    text = "\ufeffinv:values  # naïve\n" + (STORED / "sparse.xfails").read_text()
    (tmp_path / "xfails").write_text(text, encoding, newline=newline)
    assert read_xfails(tmp_path / "xfails") == [Xfail("inv:values", "naïve"), *XFAILS]


def test_an_undecodable_xfails_file_is_a_usage_error(tmp_path, capsys):
    path = tmp_path / "xfails"
    path.write_text("inv:values  # naïve", "cp1252")
    assert run_command(["numpy", "--xfails", str(path)]) == 2
    assert f"cannot decode {path}" in capsys.readouterr().err


def test_a_stored_report_is_read_completely():
    rows = format_support_table(read_reports([STORED / "cubed.json"])).splitlines()
    assert rows[2] == "| cubed | 0.27.0 | CubedBackend | 15 of 21 | 110 of 130 | 809 | none |"
    assert rows[6:] == [
        "| cubed | cholesky_jitter, lu_factor, lu_unpack, lu_unpack_grad, slogdet, "
        "fusion_squared_mat_sub | values, infer, gradient, structure, device, unchanged | "
        "Cubed mishandles empty arrays: slicing or rechunking one raises, and any and all ignore "
        "their axis. |"
    ]


def test_a_new_report_has_the_keys_of_a_stored_one(tmp_path):
    path = tmp_path / "report.json"
    run_command(["numpy", "-k", "^inv:values", "--recipe", "{}", "--json", str(path)])
    stored_report = json.loads((STORED / "cubed.json").read_text())
    assert json.loads(path.read_text()).keys() >= stored_report.keys()
