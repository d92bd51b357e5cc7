"""Overriding functions of a namespace, without modifying the library itself."""

from typing import Any


class Patched:
    """A namespace in which the given names replace or add to those of `xp`."""

    def __init__(self, xp: Any, **replacements: Any) -> None:
        self._xp = xp
        vars(self).update(replacements)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._xp, name)
