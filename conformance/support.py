"""Turns JSON reports into a Markdown support table.

python -m anyops_conformance.support docs/support/*.json
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from .escaping import escape_markdown
from .report import Report


def _format_row(*cells: object) -> str:
    """Escape the cells, since error messages and causes must not be rendered as markup."""
    escaped = (escape_markdown(str(cell)) for cell in cells)
    return f"| {' | '.join(escaped)} |"


def _format_table(headers: list[str], rows: Iterable[Iterable[object]]) -> list[str]:
    return [
        _format_row(*headers),
        _format_row(*["---"] * len(headers)),
        *(_format_row(*row) for row in rows),
    ]


def _summarize_report(label: str, report: Report) -> list[object]:
    rows = report["results"].values()
    passed = sum(set(row.values()) == {"passed"} for row in rows)
    statuses = [status for row in rows for status in row.values()]
    return [
        label,
        report["version"] or "",
        report["backend"].rpartition(".")[2],
        f"{passed} of {len(rows)}",
        f"{statuses.count('passed')} of {len(statuses)}",
        report["examples"],
        ", ".join(report["unsupported_dtypes"]) or "none",
    ]


def _group_failures(label: str, report: Report) -> Iterator[list[object]]:
    """Yield a row for each cause: the comment in the xfails file, or else the problem."""
    checks_by_cause: dict[str, dict[str, list[str]]] = {}
    for name, failure in report["failures"].items():
        operator, check = name.split(":")
        cause = failure["cause"] or failure["problem"]
        checks_by_cause.setdefault(cause, {}).setdefault(operator, []).append(check)
    for cause, checks in checks_by_cause.items():
        names = dict.fromkeys(check for failed in checks.values() for check in failed)
        yield [label, ", ".join(checks), ", ".join(names), cause]


def format_support_table(reports: Mapping[str, Report]) -> str:
    """Return a table with a row for each report, and one with a row for each cause of failure."""
    headers = [
        "Target",
        "Version",
        "Backend",
        "Operators",
        "Checks",
        "Examples",
        "Unsupported dtypes",
    ]
    lines = _format_table(headers, (_summarize_report(*item) for item in reports.items()))
    if failure_rows := [row for item in reports.items() for row in _group_failures(*item)]:
        lines += ["", *_format_table(["Target", "Operators", "Checks", "Cause"], failure_rows)]
    return "\n".join(lines)


def read_reports(paths: Iterable[Path]) -> dict[str, Report]:
    """Return each report, labelled with its file's stem, or its path if two share a stem."""
    paths = sorted(set(paths), key=lambda path: (path.stem, path))
    stem_counts = Counter(path.stem for path in paths)
    labels = [path.stem if stem_counts[path.stem] == 1 else path.as_posix() for path in paths]
    return {label: json.loads(path.read_bytes()) for label, path in zip(labels, paths, strict=True)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Prints a support table from JSON reports.")
    parser.add_argument("reports", nargs="+", type=Path, help="files written by --json")
    print(format_support_table(read_reports(parser.parse_args().reports)))
