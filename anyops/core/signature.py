"""The signature of a vectorized function, in the syntax of a generalized ufunc's."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from anyops.core.shapes import Shape

type Core = tuple[str | int, ...]

_SIZE = r"(?:[^\W\d]\w*|[0-9]+)"
_CORE = rf"\((?:{_SIZE}(?:,{_SIZE})*,?)?\)"
_SIGNATURE = re.compile(rf"{_CORE}(?:,{_CORE})*->{_CORE}(?:,{_CORE})*")


def format_core(core: Core) -> str:
    return f"({','.join(map(str, core))})"


@dataclass(frozen=True)
class Signature:
    operands: tuple[Core, ...]
    results: tuple[Core, ...]

    @classmethod
    def parse(cls, text: object) -> "Signature":
        example = 'such as "(m,n),(n)->(m)"'
        if not isinstance(text, str):
            raise TypeError(f"signature must be a string {example}, got {text!r}")
        compact = re.sub(r"\s*([(),]|->)\s*", r"\1", text)
        if not _SIGNATURE.fullmatch(compact):
            raise ValueError(f"signature must list each core shape, {example}, got {text!r}")
        operands, results = (
            tuple(
                tuple(int(size) if size.isdigit() else size for size in core.split(",") if size)
                for core in re.findall(r"\((.*?)\)", side)
            )
            for side in compact.split("->")
        )
        return cls(operands, results)


def bind_sizes(sizes: dict[str, int], name: str, core: Core, shape: Shape) -> tuple[int, ...]:
    """Match the last axes of `shape` with `core`, add new sizes to `sizes`, and return them."""
    if len(shape) < len(core):
        raise ValueError(f"{name} must end in the axes {format_core(core)}, got shape {shape}")
    matched = []
    for label, size in zip(core, shape[len(shape) - len(core) :], strict=True):
        if size is None:
            raise ValueError(
                f"the axes {format_core(core)} of {name} must have known sizes, got shape {shape}. "
                "On Dask, call compute_chunk_sizes() first"
            )
        expected = label if isinstance(label, int) else sizes.setdefault(label, size)
        if size != expected:
            known = "" if isinstance(label, int) else f" with {label} = {expected}"
            raise ValueError(
                f"{name} must end in the axes {format_core(core)}{known}, got shape {shape}. "
                "Change the array or the signature"
            )
        matched.append(int(size))
    return tuple(matched)


def assign_letters(
    cores: Sequence[Core], shapes: Sequence[Sequence[int]]
) -> tuple[list[str], dict[str, int]]:
    """Return a string with one letter for each axis of each core, and the size of each letter."""
    letters: dict[object, str] = {}
    sizes, words = dict[str, int](), []
    for core, shape in zip(cores, shapes, strict=True):
        keys = [label if isinstance(label, str) else object() for label in core]
        word = "".join(letters.setdefault(key, chr(0xAC00 + len(letters))) for key in keys)
        sizes.update(zip(word, shape, strict=True))
        words.append(word)
    return words, sizes
