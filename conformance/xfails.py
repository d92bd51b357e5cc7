"""The file of known failures: one `operator:check` pattern a line.

Its cause is the comment after it, or else the comment at the head of its paragraph.
"""

import codecs
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_ENCODINGS_BY_BOM = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}


@dataclass(frozen=True)
class Xfail:
    pattern: str
    cause: str

    def matches(self, name: str) -> bool:
        return fnmatchcase(name, self.pattern)


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    encoding = next(
        (name for marks, name in _ENCODINGS_BY_BOM.items() if data.startswith(marks)), "utf-8"
    )
    try:
        return data.decode(encoding).replace("\ufeff", "")  # Concatenated files have several.
    except UnicodeDecodeError as error:
        raise ValueError(f"cannot decode {path}: {error}. Save it as UTF-8") from None


def read_xfails(path: Path) -> list[Xfail]:
    xfails, heading = [], ""
    for line in _read_text(path).splitlines():
        pattern, _, comment = map(str.strip, line.partition("#"))
        if pattern:
            xfails.append(Xfail(pattern, comment or heading))
        else:
            heading = f"{heading} {comment}".strip() if comment else ""
    return xfails


def find_stale_patterns(
    xfails: Iterable[Xfail], check_names: Collection[str], passed_names: Container[str]
) -> list[str]:
    """Return the patterns for which every match in `check_names`, if any, ran and passed."""
    return [
        xfail.pattern
        for xfail in xfails
        if all(name in passed_names for name in check_names if xfail.matches(name))
    ]
