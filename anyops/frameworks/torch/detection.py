"""Detecting `torch.compile` without importing PyTorch."""

import sys
from collections.abc import Callable
from typing import Any


def get_dynamo_entry() -> Callable[..., Any] | None:
    """Return the function to call with an operator's name instead, while Dynamo traces."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.compiler.is_dynamo_compiling():
        return None
    from anyops.frameworks.torch.dynamo import call_untraced

    return call_untraced
