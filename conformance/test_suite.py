"""One pytest test for each operator and check.

In an editable install pytest imports this file under another package name than the plugin's, so
a relative import would load a second copy of the suite.
"""

from typing import Any

import pytest


def _get_plugin(config: pytest.Config) -> Any:
    plugin = config.pluginmanager.get_plugin("anyops-session")
    if plugin is None:
        pytest.fail("--anyops-target is required, as in --anyops-target numpy", pytrace=False)
    return plugin


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    metafunc.parametrize("name", _get_plugin(metafunc.config).check_names)


def test_check(name: str, request: pytest.FixtureRequest) -> None:
    _get_plugin(request.config).run_check(name, request.node)
