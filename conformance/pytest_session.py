"""Maps a `Session` to pytest's tests, outcomes and exit status."""

import pytest

from . import report as reporting
from .escaping import escape_controls
from .session import Session
from .settings import Settings

_NAME_PROPERTY = "anyops_check"


class SessionPlugin:
    """Under xdist, each worker runs checks, and the controller receives the reports of all."""

    def __init__(self, settings: Settings) -> None:
        self._session = Session(settings)
        self.check_names = list(self._session.checks)
        self._passed_names: set[str] = set()
        self._has_run_checks = False

    def run_check(self, name: str, item: pytest.Item) -> None:
        item.user_properties.append((_NAME_PROPERTY, name))
        if self._session.run_check(name).finding is None:
            return
        failure = self._session.report["failures"][name]
        if failure["cause"] is not None:
            pytest.xfail(escape_controls(failure["cause"] or failure["problem"]))
        lines = map(escape_controls, reporting.format_failure(failure))
        pytest.fail("\n".join(lines), pytrace=False)

    def pytest_report_header(self) -> list[str]:
        return list(map(escape_controls, reporting.format_header(self._session.report)))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and (name := dict(report.user_properties).get(_NAME_PROPERTY)):
            self._has_run_checks = True
            if report.passed:
                self._passed_names.add(str(name))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.OK and self._find_stale_xfails():
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for line in reporting.format_stale_xfails(self._find_stale_xfails()):
            terminalreporter.write_line(escape_controls(line), red=True)

    def _find_stale_xfails(self) -> list[str]:
        return self._session.find_stale_xfails(self._passed_names) if self._has_run_checks else []
