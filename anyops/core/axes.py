"""The core axes of a call, in the manner of a generalized ufunc's signature."""

from collections.abc import Sequence
from dataclasses import dataclass

from anyops.core.shapes import Shape, Size, broadcast, smaller

Label = int | str


def labels(core: str, ndim: int) -> tuple[Label, ...]:
    """A name for each axis of an array: its letter, or its index counted back from the core."""
    return (*range(len(core) - ndim, 0), *core)


@dataclass(frozen=True)
class Axes:
    """One letter for each trailing axis of each operand and result; the rest are batch axes.

    The letter `k` stands for `min(m, n)` where no operand has it. A result written as a digit
    has the shape of the operand at that position.
    """

    operands: tuple[str, ...]
    results: tuple[str, ...]

    @classmethod
    def parse(cls, signature: str) -> "Axes":
        """Read a signature such as `"mp,pn->mn"`."""
        operands, results = signature.split("->")
        return cls(tuple(operands.split(",")), tuple(results.split(",")))

    @property
    def shares_batch(self) -> bool:
        """Whether every result spans the whole batch, so that the work can be sliced along it."""
        return not any(core.isdigit() for core in self.results)

    @property
    def sums_items(self) -> bool:
        """Whether a backend's `prepare` sums a result over the batch axes that it lacks."""
        return False

    def batches(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [
            shape[: len(shape) - len(core)]
            for shape, core in zip(shapes, self.operands, strict=True)
        ]

    def sizes(self, shapes: Sequence[Shape]) -> dict[str, Size]:
        sizes: dict[str, Size] = {}
        for shape, core in zip(shapes, self.operands, strict=True):
            for letter, size in zip(reversed(core), reversed(shape), strict=False):
                if sizes.get(letter) is None:
                    sizes[letter] = size
        sizes.setdefault("k", smaller(sizes.get("m"), sizes.get("n")))
        return sizes

    def result_shapes(self, names: Sequence[str], shapes: Sequence[Shape]) -> list[Shape]:
        batches = dict(zip(names, self.batches(shapes), strict=True))
        batch = broadcast(batches, "batch shapes" if any(self.operands) else "shapes")
        sizes = self.sizes(shapes)
        return [
            shapes[int(core)] if core.isdigit() else (*batch, *(sizes[letter] for letter in core))
            for core in self.results
        ]
