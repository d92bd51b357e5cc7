"""The parts of a matrix, relative to its diagonal."""

from __future__ import annotations

import operator
from enum import Flag

from anyops.core.aliases import Array


class Region(Flag):
    NONE = 0
    BELOW = 1
    DIAGONAL = 2
    ABOVE = 4
    LOWER = BELOW | DIAGONAL
    UPPER = DIAGONAL | ABOVE
    FULL = BELOW | DIAGONAL | ABOVE

    @staticmethod
    def get_triangle(*, upper: bool, strict: bool = False) -> Region:
        side = Region.ABOVE if upper else Region.BELOW
        return side if strict else side | Region.DIAGONAL

    def transpose(self) -> Region:
        is_symmetric = (Region.BELOW in self) == (Region.ABOVE in self)
        return self if is_symmetric else self ^ (Region.BELOW | Region.ABOVE)

    def compare(self, row: Array, col: Array) -> Array:
        """Return whether the entry at these indices lies in the region."""
        return _COMPARISONS[self](row, col)


_COMPARISONS = {
    Region.BELOW: operator.gt,
    Region.LOWER: operator.ge,
    Region.DIAGONAL: operator.eq,
    Region.UPPER: operator.le,
    Region.ABOVE: operator.lt,
}
