"""Rendering of a library's names and messages as plain text."""

import re

# Python-Markdown ignores a backslash before some of these, so they become character references.
# An underscore inside a word is no markup; "://" and "www." start automatic links.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~${]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def escape_controls(line: str) -> str:
    """Replace each unprintable character, newlines included, with its Python escape sequence."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)


def escape_markdown(text: str) -> str:
    """Return `text` as one line that Markdown renders literally, also in a table cell."""
    line = escape_controls(" ".join(text.split()))
    return _MARKDOWN_SYNTAX.sub(lambda match: f"&#{ord(match[0])};", line)
