"""The options that the command and the pytest plugin share."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

from .recipe import Recipe

DEFAULT_EXAMPLE_COUNT = 25


class UsageError(Exception):
    """An argument is invalid, so no check runs."""


@dataclass(frozen=True)
class Settings:
    target: str
    device: str | None
    max_examples: int
    seed: int
    xfails: Path | None
    recipe: Recipe | None

    def __post_init__(self) -> None:
        if self.max_examples < 1:
            raise UsageError(f"max-examples must be at least 1, got {self.max_examples}")
        if self.seed < 0:
            raise UsageError(f"seed must be at least 0, got {self.seed}")

    @classmethod
    def from_arguments(cls, arguments: object, prefix: str = "") -> Self:
        """Read each field from the attribute of `arguments` that has its name after `prefix`."""
        return cls(*(getattr(arguments, prefix + field.name) for field in fields(cls)))


def add_options(add_option: Callable[..., object], prefix: str = "") -> None:
    """Declare an option `--{prefix}{field}` for each field of `Settings` except `target`."""
    add_option(f"--{prefix}device", metavar="NAME", help="the device of the inputs")
    add_option(
        f"--{prefix}max-examples",
        type=int,
        default=DEFAULT_EXAMPLE_COUNT,
        metavar="N",
        help="random inputs for each check; below the default (%(default)s), no large inputs",
    )
    add_option(
        f"--{prefix}seed",
        type=int,
        default=0,
        metavar="N",
        help="the random seed of the inputs (default: %(default)s)",
    )
    add_option(
        f"--{prefix}xfails", type=Path, metavar="FILE", help="known failures, one pattern a line"
    )
    add_option(
        f"--{prefix}recipe",
        type=Recipe.from_json,
        metavar="JSON",
        help="run on this input only, as printed with a failure",
    )
