"""The report of a run as JSON-serializable data, and its text format."""

import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import anyops

from .checks import CHECKS
from .runner import Result
from .settings import Settings
from .standard import DTYPES
from .target import Target

Report = dict[str, Any]

STATUS_LABELS = {"passed": "ok", "failed": "FAIL", "xfailed": "xfail"}


def _get_anyops_version() -> str | None:
    try:
        return version("anyops")
    except PackageNotFoundError:  # anyops runs from source.
        return None


def _indent_lines(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" if line else "" for line in lines]


def create_report(settings: Settings, target: Target) -> Report:
    backend = type(anyops.backend_for(target.sample))
    library = sys.modules.get(target.xp.__name__.partition(".")[0])
    library_version = getattr(target.xp, "__version__", getattr(library, "__version__", None))
    return {
        "target": settings.target,
        "version": None if library_version is None else str(library_version),
        "anyops": _get_anyops_version(),
        "backend": f"{backend.__module__}.{backend.__qualname__}",
        "unsupported_dtypes": [dtype for dtype in DTYPES if dtype not in target.dtypes],
        "missing_functions": target.missing_functions(),
        "device": settings.device,
        "seed": settings.seed,
        "max_examples": settings.max_examples,
        "results": {},
        "failures": {},
        "examples": 0,
    }


def add_result(report: Report, result: Result, cause: str | None, command: Sequence[str]) -> None:
    """`cause` is from the xfails file, and `command` starts the line that reproduces a failure."""
    status = "passed"
    if result.finding:
        status = "failed" if cause is None else "xfailed"
        details = asdict(result.finding)
        repeat = [*command, "-k", f"^{result.name}$", "--recipe", details.pop("recipe")]
        if cause is not None:  # The repeat command prints the other details.
            details = {"problem": details["problem"]}
        report["failures"][result.name] = {"cause": cause, **details, "repeat": shlex.join(repeat)}
    report["results"].setdefault(result.operator, {})[result.check] = status
    report["examples"] += result.examples


def format_header(report: Report) -> Iterator[str]:
    yield f"Target: {report['target']} {report['version'] or ''}".rstrip()
    if report["device"]:
        yield f"Device: {report['device']}"
    yield f"Backend: {report['backend']}"
    yield f"Unsupported dtypes: {', '.join(report['unsupported_dtypes']) or 'none'}"
    yield f"Missing standard functions: {', '.join(report['missing_functions']) or 'none'}"
    yield f"Seed: {report['seed']}"


def format_failure(failure: Mapping[str, str]) -> Iterator[str]:
    yield from failure["problem"].split("\n")
    for key in ("input", "expected", "actual", "repeat"):
        yield f"{key}:"
        yield from _indent_lines(failure[key].split("\n"))


def format_failures(report: Report) -> Iterator[str]:
    """Yield the unexpected failures, once for all checks with the same problem and input."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, failure in report["failures"].items():
        if failure["cause"] is None:
            groups.setdefault((failure["problem"], failure["input"]), []).append(name)
    for names in groups.values():
        yield f"FAIL {', '.join(names)}"
        yield from _indent_lines(format_failure(report["failures"][names[0]]))
        yield ""


def format_table(report: Report) -> Iterator[str]:
    results = report["results"]
    columns = [check.name for check in CHECKS if any(check.name in row for row in results.values())]
    rows = [["operator", *columns]] + [
        [operator, *(STATUS_LABELS[row[column]] if column in row else "-" for column in columns)]
        for operator, row in results.items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for cells in rows:
        yield "  ".join(map(str.ljust, cells, widths)).rstrip()


def format_stale_xfails(patterns: Iterable[str]) -> Iterator[str]:
    for pattern in patterns:
        yield f"Stale entry in the xfails file, which matches no failure: {pattern}"


def format_summary(report: Report) -> Iterator[str]:
    yield from format_stale_xfails(report["stale_xfails"])
    counts = Counter(status for row in report["results"].values() for status in row.values())
    totals = ", ".join(f"{counts[status]} {status}" for status in STATUS_LABELS if counts[status])
    yield f"{totals} ({report['examples']} examples, {report['seconds']} s)"
