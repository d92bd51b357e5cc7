"""A recipe holds the parameters from which one input is built deterministically.

Hypothesis draws and shrinks recipes, not array entries: entries drawn one by one give matrices
that are mostly zeros or badly scaled, and cannot be written on a command line.
"""

import json
from dataclasses import asdict, dataclass
from typing import Self

Shape = tuple[int, ...]

REGIMES = ("plain", "ill-conditioned", "tiny", "huge", "degenerate")
SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 17, 0)
BROADCASTS = ("neither", "first", "second", "both")


@dataclass(frozen=True)
class Recipe:
    dtype: str = "float64"
    #: The dtype of the second operand, where it differs from the first.
    second_dtype: str | None = None
    batch: Shape = ()
    #: Which operand lacks some of the batch axes: one of `BROADCASTS`.
    broadcast: str = "neither"
    #: A rectangular matrix is m×n, and a square one n×n.
    m: int = 1
    n: int = 1
    #: The columns of the second operand; None makes it a vector.
    r: int | None = 1
    #: One of `REGIMES`. Each case defines "degenerate" for its operator.
    regime: str = "plain"
    #: An index into `Case.variants`.
    variant: int = 0
    #: Seeds the strides or chunks; 0 is the default storage.
    layout: int = 0
    seed: int = 0

    def get_operand_batches(self) -> tuple[Shape, Shape]:
        """Return the batch shapes of two operands, which broadcast to `batch`."""
        if self.broadcast == "both":
            return (
                tuple(size if axis % 2 else 1 for axis, size in enumerate(self.batch)),
                tuple(1 if axis % 2 else size for axis, size in enumerate(self.batch)),
            )
        return (
            () if self.broadcast == "first" else self.batch,
            () if self.broadcast == "second" else self.batch,
        )

    def to_json(self) -> str:
        defaults = asdict(Recipe())
        changed = {name: value for name, value in asdict(self).items() if value != defaults[name]}
        return json.dumps(changed, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = dict(json.loads(text))
        return cls(**{**fields, "batch": tuple(fields.get("batch", ()))})
