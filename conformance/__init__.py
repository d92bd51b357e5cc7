"""A conformance suite that checks every anyops operator on an array library."""

# The command's parent process and the pytest plugin need none of these.
__lazy_modules__ = [f"{__name__}.{name}" for name in ("libraries", "runner", "target")]

from .libraries import load_target
from .runner import run
from .target import Target

__all__ = ["Target", "load_target", "run"]
