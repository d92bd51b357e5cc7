import json
import shlex
import tomllib
from pathlib import Path

import pytest
from anyops_conformance.support import format_support_table, read_reports
from anyops_conformance.xfails import read_xfails
from support import ROOT

REPORT = json.loads((Path(__file__).parent / "stored/cubed.json").read_text()) | {"failures": {}}
RUNS = tomllib.loads((ROOT / "docs/support/runs.toml").read_text())


@pytest.mark.parametrize("label", RUNS)
def test_the_docs_show_each_run_and_the_causes_of_its_failures(label):
    page = (ROOT / "docs/conformance.md").read_text(encoding="utf-8")
    assert f"\n| {label} | " in page
    arguments = shlex.split(RUNS[label]["arguments"])
    if "--xfails" in arguments:
        for xfail in read_xfails(ROOT / arguments[arguments.index("--xfails") + 1]):
            assert xfail.cause
            assert f" | {xfail.cause} |" in page


def test_a_cause_cannot_break_out_of_its_cell():
    failures = {"inv:values": {"cause": None, "problem": "a | b\n<i>[c](d)"}}
    table = format_support_table({"lib": {**REPORT, "failures": failures}})
    assert table.splitlines()[-1] == (
        "| lib | inv | values | a &#124; b &#60;i&#62;&#91;c&#93;(d) |"
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("lu_factor 2.1+cpu", "lu_factor 2.1+cpu"),
        ("_a_ __b__", "&#95;a&#95; &#95;&#95;b&#95;&#95;"),
        ("~a~ $b$ `c` *d*", "&#126;a&#126; &#36;b&#36; &#96;c&#96; &#42;d&#42;"),
        ("&amp; {: #id}", "&#38;amp; &#123;: #id}"),
        ("https://www.example.org", "https&#58;//www&#46;example.org"),
        ("\x1b\x9b\u202e\ud800", "&#92;x1b&#92;x9b&#92;u202e&#92;ud800"),
    ],
)
def test_markup_and_control_characters_are_escaped_in_every_column(text, expected):
    failures = {"inv:values": {"cause": text}}
    table = format_support_table({text: {**REPORT, "version": text, "failures": failures}})
    assert table.count(f"| {expected} ") == 4


def test_reports_with_one_file_name_both_appear(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [Path("cpu/report.json"), Path("gpu/report.json"), Path("gpu/other.json")]
    for version, path in enumerate(paths, 1):
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({**REPORT, "version": version}))
    rows = format_support_table(read_reports(paths)).splitlines()[2:]
    assert [row.split(" | ")[:2] for row in rows] == [
        ["| other", "3"],
        ["| cpu/report.json", "1"],
        ["| gpu/report.json", "2"],
    ]
