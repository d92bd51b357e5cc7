"""The state of one run of a traced function: what it has captured, and where it can fail."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

from anyops.core.aliases import Array
from anyops.core.failure_sites import FailureSite, SourceLine
from anyops.tracing.program import Variable
from anyops.tracing.trace import Trace

MAX_OPERATION_COUNT = 5000
_LIBRARY_PREFIXES = ("anyops.", "array_api_compat", "numpy")


class TracingError(TypeError):
    """Code that cannot be traced. The message starts with the user's line."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{find_user_line()}: {problem}")

    def __reduce__(self) -> tuple[type[TypeError], tuple[str, ...]]:
        return TypeError, self.args


def find_user_line() -> SourceLine:
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_LIBRARY_PREFIXES):
        frame = frame.f_back
    return SourceLine(frame.f_code.co_filename, frame.f_lineno)


class UserCall:
    """One call of a vectorized function. `describe` validates an array, and names its dtype."""

    def __init__(self, describe: Callable[[object], tuple[Array, str]]) -> None:
        self.describe = describe
        self.captured: dict[Variable, Array] = {}
        self.variables_by_identity: dict[object, tuple[Variable, Array]] = {}
        self.sites: list[FailureSite] = []
        self.operation_count = 0
        self.is_in_user_code = True
        """False inside a memoized function, whose own numbers are constants."""


class FailureFlag(NamedTuple):
    variable: Variable
    code: int | None
    """1 + the index of the site of a bool variable; `None` if the variable holds such a code."""


class Scope:
    """A context in which tracers are valid: a whole function, or a loop's body inside one."""

    def __init__(self, trace: Trace, call: UserCall | None = None, depth: int = 0) -> None:
        self.trace, self.call, self.depth = trace, call, depth
        self.failures: list[FailureFlag] = []
        self.is_open = False

    def __enter__(self) -> Scope:
        self._token, self.is_open = current_scope.set(self), True
        return self

    def __exit__(self, *exception: object) -> None:
        current_scope.reset(self._token)
        self.is_open = False

    def create_child(self) -> Scope:
        return Scope(self.trace, self.call, self.depth + 1)

    def add_failure(self, failed: Variable, site: FailureSite) -> None:
        if self.call:
            self.call.sites.append(site)
            self.failures.append(FailureFlag(failed, len(self.call.sites)))


current_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)


def make_escape_error() -> TracingError:
    return TracingError(
        "a traced array has escaped from the function or the loop body that made it, and has no "
        "value. Return it as a result, or pass it through the loop's carry"
    )


def get_scope() -> Scope:
    scope = current_scope.get()
    if scope is None:
        raise make_escape_error()
    return scope
