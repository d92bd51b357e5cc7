"""The description of a call from which a kernel is selected."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, cast

import numpy as np

from anyops.core.axes import Axes
from anyops.core.shapes import Shape, broadcast

REGISTER_BYTES = 32
MAX_LANES = REGISTER_BYTES // 4
"""The most matrices that one register holds."""

ignore_fp_errors = np.errstate(all="ignore")


@dataclass(frozen=True)
class ProblemSpec:
    """The inputs of kernel selection. Array values are excluded, so results are reproducible."""

    shapes: tuple[tuple[int, ...], ...]
    batches: tuple[tuple[int, ...], ...]
    dtype: str
    options: dict[str, Any]

    @classmethod
    def describe(
        cls, axes: Axes, shapes: Sequence[Shape], dtype: str, options: Mapping[str, object]
    ) -> Self:
        known = cast(tuple[tuple[int, ...], ...], tuple(shapes))
        batches = cast(tuple[tuple[int, ...], ...], tuple(axes.batches(shapes)))
        return cls(known, batches, dtype, dict(options))

    @cached_property
    def batch(self) -> tuple[int, ...]:
        # np.broadcast_shapes is limited to 32 axes, whereas arrays can have 64.
        batch = broadcast({str(index): batch for index, batch in enumerate(self.batches)})
        return cast("tuple[int, ...]", batch)

    @property
    def broadcasts(self) -> bool:
        return len(set(self.batches)) > 1

    @cached_property
    def count(self) -> int:
        return math.prod(self.batch)

    @cached_property
    def n(self) -> int:
        """The larger side of the first matrix operand; 1 if there is none."""
        cores = (
            shape[len(batch) :] for shape, batch in zip(self.shapes, self.batches, strict=True)
        )
        return next((max(core) for core in cores if len(core) == 2), 1)

    @property
    def is_complex(self) -> bool:
        return self.dtype.startswith("complex")

    @property
    def spans_batch(self) -> bool:
        """Whether the first operand has one matrix for each result, rather than being broadcast."""
        return math.prod(self.batches[0]) == self.count
