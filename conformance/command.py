"""The arguments and the steps of the `anyops-conformance` command."""

import argparse
import io
import json
import re
import sys
import time
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from hypothesis.configuration import set_hypothesis_home_dir

from . import report as reporting
from .cli import PROGRAM
from .escaping import escape_controls
from .exceptions import reraise_interrupt
from .execution import CaseExecution
from .libraries import SHORT_NAMES
from .runner import select_checks
from .session import Session
from .settings import Settings, UsageError, add_options


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=PROGRAM,
        description="Checks every anyops operator on an array library.",
        epilog="Exit status: 0 for a pass, 1 for a failure or a stale xfail, 2 for a usage error.",
    )
    add = parser.add_argument
    add("target", help=f"{', '.join(SHORT_NAMES)}, an Array API namespace, or module:object")
    add("-k", default="", metavar="REGEX", help="run only the matching operator:check names")
    add_options(add)
    add("--json", type=Path, metavar="FILE", help="also write the report to this file")
    return parser


def run_child() -> None:
    """Run the command for `cli.main`, and write the exit status to the file `sys.argv[1]`."""
    status_path = Path(sys.argv.pop(1))
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a library's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    status = run_command(sys.argv[1:])
    status_path.write_text(str(status))
    sys.exit(status)


def run_command(argv: Sequence[str]) -> int:
    """Run the command in this process, and return its exit status."""
    parser = _build_parser()
    try:
        args = parser.parse_args(argv)
    except SystemExit as request:  # For --help or a syntax error; no library code has run yet.
        return int(request.code or 0)
    try:
        return _check_target(args)
    except UsageError as error:
        parser.print_usage(sys.stderr)
        status, lines = 2, [f"{PROGRAM}: error: {error}"]
    except BaseException as error:
        reraise_interrupt(error)
        lines = "".join(traceback.format_exception(error)).splitlines()
        status, lines = 1, [*lines, f"{PROGRAM}: error: this exception aborted the run"]
    print("\n".join(map(escape_controls, lines)), file=sys.stderr)
    return status


def _select_names(session: Session, pattern: str) -> list[str]:
    """Return the names of the checks that match `pattern`, or raise `UsageError`."""
    try:
        checks = select_checks(session.target, pattern)
    except re.error as error:
        raise UsageError(f"-k {pattern!r} is not a regular expression: {error}") from None
    if not checks:
        raise UsageError(f"-k {pattern!r} matches no check; names look like cholesky:values")
    if recipe := session.settings.recipe:
        try:
            for case, _ in checks.values():
                CaseExecution(session.target, case, recipe)
        except (LookupError, TypeError, ValueError) as error:
            raise UsageError(f"--recipe builds no input for the selected checks: {error}") from None
    return list(checks)


def _check_target(args: argparse.Namespace) -> int:
    session = Session(Settings.from_arguments(args))
    report, names = session.report, _select_names(session, args.k)
    if args.json:
        try:
            args.json.touch()  # An unwritable path must fail before the run.
        except OSError as error:
            raise UsageError(error) from None
    _print_lines(reporting.format_header(report))
    # Hypothesis would otherwise create a cache directory in the working directory.
    with TemporaryDirectory() as home_directory:
        set_hypothesis_home_dir(home_directory)
        try:
            _run_checks(session, names)
        finally:
            set_hypothesis_home_dir(None)
    _print_lines(["", "", *reporting.format_failures(report), *reporting.format_table(report)])
    _print_lines(["", *reporting.format_summary(report)])
    if args.json:
        args.json.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    return 0 if report["passed"] else 1


def _run_checks(session: Session, names: Sequence[str]) -> None:
    """Run the checks in `names`, print progress, and complete the session's report."""
    report, start_time = session.report, time.perf_counter()
    for index, name in enumerate(names):
        operator = name.partition(":")[0]
        if operator not in report["results"]:
            print(f"\n[{index / len(names):4.0%}] {operator} ", end="", flush=True)
        print("F" if session.run_check(name).finding else ".", end="", flush=True)
    stale_xfails = session.find_stale_xfails(set(names) - set(report["failures"]))
    are_all_known = all(failure["cause"] is not None for failure in report["failures"].values())
    report.update(
        stale_xfails=stale_xfails,
        seconds=round(time.perf_counter() - start_time, 1),
        passed=are_all_known and not stale_xfails,
    )


def _print_lines(lines: Iterable[str]) -> None:
    print("\n".join(map(escape_controls, lines)), flush=True)
