"""Run rows of runs.toml, and rewrite the support table once every row has a report."""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

from anyops_conformance.support import format_support_table

ROOT = Path(__file__).resolve().parents[2]
RUNS = tomllib.loads((ROOT / "docs/support/runs.toml").read_text())
REPORT_PATHS = {label: ROOT / "build/support" / f"{label}.json" for label in RUNS}
TABLE = re.compile(r"(?<=<!-- support table -->\n\n).*(?=\n\n<!-- end -->)", re.DOTALL)


def run_row(label: str) -> None:
    """Write the report of the row `label`. A run that does not pass raises, and leaves none."""
    path, run = REPORT_PATHS[label], RUNS[label]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    temporary_path = path.with_suffix(".partial")
    command = [sys.executable, "-m", "anyops_conformance", *shlex.split(run["arguments"])]
    environment = os.environ | run.get("environment", {})
    subprocess.run([*command, "--json", temporary_path], cwd=ROOT, env=environment, check=True)
    temporary_path.replace(path)


def list_missing_rows() -> list[str]:
    return [label for label, path in REPORT_PATHS.items() if not path.exists()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", choices=RUNS, help="default: those without a report")
    for label in parser.parse_args().rows or list_missing_rows():
        run_row(label)
    if missing_rows := list_missing_rows():
        print(f"The table is unchanged. Rows without a report: {', '.join(missing_rows)}")
        return
    table = format_support_table({x: json.loads(REPORT_PATHS[x].read_bytes()) for x in RUNS})
    page = ROOT / "docs/conformance.md"
    page.write_text(TABLE.sub(lambda _: table, page.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main()
