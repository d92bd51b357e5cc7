"""One run of the suite on one target, which the command or the pytest plugin drives."""

import sys
from collections.abc import Container

from . import report as reporting
from .cli import PROGRAM
from .exceptions import format_error, reraise_interrupt
from .libraries import load_target
from .runner import Result, Runner, select_checks
from .settings import Settings, UsageError
from .xfails import find_stale_patterns, read_xfails


class Session:
    """Raises `UsageError` if the target or the xfails file cannot be loaded."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        if "" not in sys.path:  # As under `python -m`, a target may be in the working directory.
            sys.path.append("")
        try:
            self.target = load_target(settings.target, settings.device)
            self.report = reporting.create_report(settings, self.target)
        except BaseException as error:
            reraise_interrupt(error)
            message = f"cannot use the target {settings.target!r}: {format_error(error)}"
            raise UsageError(message) from None
        try:
            self._xfails = read_xfails(settings.xfails) if settings.xfails else []
        except (OSError, ValueError) as error:
            raise UsageError(error) from None
        self.checks = select_checks(self.target)
        self._runner = Runner(self.target, settings.max_examples, settings.seed, settings.recipe)

    def run_check(self, name: str) -> Result:
        """Run the check `name`, such as `"cholesky:values"`, and add its result to the report."""
        cause = next((xfail.cause for xfail in self._xfails if xfail.matches(name)), None)
        result = self._runner.run_check(*self.checks[name], shrink=cause is None)
        device_option = ["--device", self.settings.device] if self.settings.device else []
        command = [PROGRAM, self.settings.target, *device_option]
        reporting.add_result(self.report, result, cause, command)
        return result

    def find_stale_xfails(self, passed_names: Container[str]) -> list[str]:
        # A pass on one input does not show that a known failure is fixed.
        if self.settings.recipe:
            return []
        return find_stale_patterns(self._xfails, self.checks, passed_names)
