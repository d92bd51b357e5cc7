"""The entries of a triangle in row-major order, in closed form on Python's exact integers."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Triangle:
    """The entries on and above (or below) diagonal `offset` of a `rows` by `cols` matrix."""

    rows: int
    cols: int
    offset: int
    upper: bool

    @cached_property
    def size(self) -> int:
        return self.entries_before(self.rows)

    def columns(self, row: int) -> range:
        """The columns of the entries in `row`."""
        if self.upper:
            return range(self._clip(row + self.offset), self.cols)
        return range(self._clip(row + self.offset + 1))

    def entries_before(self, row: int) -> int:
        # Row i has clip(i + shift) entries to the left of the boundary.
        shift = self.offset if self.upper else self.offset + 1
        left = self._clipped_sum(row + shift) - self._clipped_sum(shift)
        return row * self.cols - left if self.upper else left

    def entry(self, position: int) -> tuple[int, int]:
        """The row and column of the entry at `position`."""
        row = bisect_right(range(self.rows), position, key=self.entries_before) - 1
        return row, self.columns(row).start + position - self.entries_before(row)

    def largest_index(self) -> int:
        if self.size == 0:
            return 0
        last_row, last_col = self.entry(self.size - 1)
        return max(last_row, last_col)

    def _clip(self, col: int) -> int:
        return min(max(col, 0), self.cols)

    def _clipped_sum(self, stop: int) -> int:
        """The sum of `clip(j)` over all `j < stop`."""
        rising = self._clip(stop)
        return rising * (rising - 1) // 2 + max(stop - self.cols, 0) * self.cols
