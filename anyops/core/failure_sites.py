"""The lines of a vectorized function at which an item can fail, and their errors."""

from dataclasses import dataclass
from typing import NamedTuple

from anyops.core.errors import Failure, Index, NotPositiveDefiniteError


class SourceLine(NamedTuple):
    filename: str
    number: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.number}"


class FailureSite(NamedTuple):
    line: SourceLine
    operator: str = ""
    """Empty for indexing."""
    operand: str = ""
    failure: Failure | None = None
    """`None` for an index or a pivot that is out of range."""

    def create_error(self, function: str, index: Index | None) -> Exception:
        item = "an item" if index is None else f"item {list(index)}" if index else "the item"
        context = f"{self.line}: in {item} of {function}"
        error: Exception
        if self.failure:
            error = self.failure.at(f"{context}, {self.operator}", self.operand, ())
        elif self.operator:
            error = ValueError(
                f"{context}, {self.operator}: a pivot is out of range. Pivot i must lie between "
                "i and the number of rows, counting from 1"
            )
        else:
            error = IndexError(f"{context}, an index is out of range. Limit it with clip")
        vars(error)["index"] = index
        return error


@dataclass(frozen=True)
class SiteFailures(Failure):
    """The failure of a vectorized function, whose mask has a last axis over `sites`.

    The site decides the error and its message, so the inherited fields are not read.
    """

    error: type[NotPositiveDefiniteError] = NotPositiveDefiniteError
    problem: str = ""
    sites: tuple[FailureSite, ...] = ()
