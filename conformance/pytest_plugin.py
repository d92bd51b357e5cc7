"""The options and hooks behind `pytest --pyargs anyops_conformance --anyops-target TARGET`.

pytest loads this module in every project that has anyops installed. Without `--anyops-target` it
must therefore import neither anyops nor Hypothesis, which is optional.
"""

import pytest

from .escaping import escape_controls
from .settings import Settings, UsageError, add_options


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("anyops", "the anyops conformance suite (--pyargs anyops_conformance)")
    group.addoption(
        "--anyops-target",
        metavar="TARGET",
        help="a short name such as numpy, an Array API namespace, or module:object",
    )
    add_options(group.addoption, "anyops-")


def pytest_configure(config: pytest.Config) -> None:
    if config.option.anyops_target is None:
        return
    from .pytest_session import SessionPlugin

    try:
        settings = Settings.from_arguments(config.option, "anyops_")
        config.pluginmanager.register(SessionPlugin(settings), "anyops-session")
    except UsageError as error:
        raise pytest.UsageError(escape_controls(str(error))) from None
