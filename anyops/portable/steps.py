"""Array steps that the standard has no function for, which a backend may know faster forms of."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from anyops.core.aliases import Array
from anyops.core.dtypes import COMPLEX
from anyops.core.region import Region
from anyops.core.shapes import Shape
from anyops.core.triangle import Triangle
from anyops.portable import folding
from anyops.portable.library import Library

_MAX_COMPARED_LENGTH = 256
_MAX_EXPANDED_LENGTH = 16
"""Bounds the memory for the terms of a product at this multiple of its result."""


class Steps(Library, ABC):
    @abstractmethod
    def matmul(self, x: Array, y: Array) -> Array: ...

    def logical(self, name: str, *arrays: Array) -> Array:
        """The standard's function `name`, on the truth of arrays of any dtypes."""
        truths = (x if self.dtype_name(x.dtype) == "bool" else x != 0 for x in arrays)
        return getattr(self.xp, name)(*truths)

    def integer_matmul(self, x: Array, y: Array) -> Array:
        return self.xp.matmul(x, y)

    def sum_pairwise_products(self, x: Array, y: Array) -> Array:
        """The sums of `t[p] * t[q]` over `p < q`, for each `t = x[i, :] * y[:, j]`.

        Nothing is subtracted, so nothing cancels; but only part of the work is in `matmul`. A term
        that is not finite gives NaN, as it does in the square of the sum.
        """
        xp, half = self.xp, x.shape[-1] // 2
        if x.shape[-1] <= _MAX_EXPANDED_LENGTH:
            terms = x[..., :, :, None] * y[..., None, :, :]
            partial_sums = xp.cumulative_sum(terms, axis=terms.ndim - 2)
            pairs = xp.sum(terms[..., 1:, :] * partial_sums[..., :-1, :], axis=-2)
            return pairs + 0 * partial_sums[..., -1, :]
        first, second = (x[..., :half], y[..., :half, :]), (x[..., half:], y[..., half:, :])
        within = self.sum_pairwise_products(*first) + self.sum_pairwise_products(*second)
        return within + self.matmul(*first) * self.matmul(*second)

    def iterate(
        self, update: Callable[..., tuple[Array, ...]], step_count: int, *state: Array
    ) -> tuple[Array, ...]:
        """Replace `state` by `update(step, *state)` for each step. Its shapes must not change."""
        for step in range(step_count):
            state = update(step, *state)
        return state

    def make_region_mask(self, x: Array, region: Region) -> Array:
        """A mask of one matrix of `x` that is true in a triangle, or on the diagonal."""
        return region.compare(self.positions(x, -2)[:, None], self.positions(x, -1))

    def stop_gradient(self, x: Array) -> Array:
        """Return `x` as a constant for a framework that differentiates the body."""
        return x

    def has_derivative(self, x: Array) -> bool:
        """Return whether a framework may be differentiating the body with respect to `x`."""
        return False

    def make_identities(self, x: Array) -> Array:
        """Return a new stack of identity matrices with the shape and the dtype of `x`."""
        return self.xp.where(self.make_region_mask(x, Region.DIAGONAL), 1, self.xp.zeros_like(x))

    def invert_order(self, order: Array) -> Array:
        """Return the inverse of each permutation of the last axis."""
        if order.shape[-1] > _MAX_COMPARED_LENGTH:
            return self.cast(self.xp.argsort(order, axis=-1), self.dtype_name(order.dtype))
        # Not argsort, which some libraries lack on devices without 64-bit integers.
        indices = self.cast(self.positions(order, -1), self.dtype_name(order.dtype))
        return self.xp.max(
            self.xp.where(order[..., None, :] == indices[:, None], indices, 0), axis=-1
        )

    def sum_squares(self, x: Array) -> Array:
        """Return the squared Frobenius norm of each matrix."""
        is_complex = self.dtype_name(x.dtype) in COMPLEX
        return self.xp.sum(
            self.xp.real(x * self.xp.conj(x)) if is_complex else x * x, axis=(-2, -1)
        )

    def make_zeros_like(self, x: Array) -> Array:
        """Zeros that are only read, and so may be a broadcast view."""
        return self.xp.zeros_like(x)

    def diagonal(self, x: Array) -> Array:
        """The diagonals of square matrices."""
        return self.xp.sum(self.xp.where(self.make_region_mask(x, Region.DIAGONAL), x, 0), axis=-1)

    def diagonal_like(self, x: Array, values: Array) -> Array:
        """Matrices like those of `x`, with `values` on their diagonals and zeros elsewhere."""
        return self.xp.where(self.make_region_mask(x, Region.DIAGONAL), values[..., None], 0)

    def row_order(self, rows: Array, pivots: Array, *, inverse: bool) -> Array:
        """Which of the `rows` of `A` each row of `L U` is, or the inverse of that order."""
        # Following each row through the swaps needs no gather. Forwards it gives the index
        # where each row ends, and backwards the index that it came from.
        xp, steps = self.xp, range(pivots.shape[-1])
        for step in steps if inverse else reversed(steps):
            other = pivots[..., step : step + 1] - 1
            rows = xp.where(rows == other, step, xp.where(rows == step, other, rows))
        return rows

    def take_rows(self, x: Array, order: Array) -> Array:
        """`x[..., order, :]` for each matrix. The batch shapes are equal."""
        if not hasattr(self.xp, "take_along_axis"):  # New in the standard of 2024.
            return _select_rows(self.xp, x, order)
        order = self.xp.broadcast_arrays(order[..., None], x[..., :1, :])[0]
        return self.xp.take_along_axis(x, order, axis=-2)

    def swap_rows(self, x: Array, pivots: Array, *, reverse: bool) -> Array:
        """`Pᵀ x` for the `P` of valid `pivots`, or `P x` if `reverse`."""
        return self.take_rows(x, self.row_order(self.positions(x, -2), pivots, inverse=reverse))

    def run_loop(
        self,
        step: Callable[..., Sequence[Array]],
        carry: Sequence[Array],
        xs: Sequence[Array],
        steps: range,
        guard: int | None,
    ) -> Sequence[Array]:
        """Return `(*carry, *ys)` from `step(*carry, *x) -> (*carry, *y)`, for at least one step.

        With `guard` there are no `xs` or `ys`, and the loop may end once `carry[guard]` is false.
        """
        ys = []
        for index in steps:
            if guard is not None and self.try_evaluate_any(carry[guard]) is False:
                break
            results = step(*carry, *(x[index, ...] for x in xs))
            carry = results[: len(carry)]
            ys.append(results[len(carry) :])
        return [*carry, *map(self.xp.stack, zip(*ys[:: steps.step], strict=True))]

    def fold(self, batch: Shape, b: Array) -> tuple[Array, Callable[[Array], Array]]:
        """`b` with the given batch shape, its other batch axes now columns; and the way back."""
        return folding.fold(self.xp, batch, b)

    def triangle_indices(
        self, triangle: Triangle, dtype: str, device: Any, chunks: int | None
    ) -> Array:
        return self.triangle_range(triangle, range(triangle.size), dtype, device)

    def triangle_range(
        self, triangle: Triangle, entry_range: range, dtype: str, device: Any
    ) -> Array:
        """The rows and columns of the entries at the positions in `entry_range`."""
        xp, total = self.xp, len(entry_range)
        if total == 0:
            return xp.zeros((2, 0), dtype=self.dtype(dtype), device=device)
        (first_row, first_col), (last_row, _) = (
            triangle.entry(entry_range[0]),
            triangle.entry(entry_range[-1]),
        )
        steps = self.arange(last_row - first_row + 1, device)
        # Rows that hold entries have their boundary at or after column 0 in a lower triangle, and
        # before the last column in an upper one. Clipping the other side keeps all sums small.
        boundary = first_row + triangle.offset
        if triangle.upper:
            starts = steps + max(boundary, first_row - last_row)
            starts = xp.where(starts < 0, 0, starts)
            stops = xp.full_like(steps, triangle.cols)
        else:
            room = min(triangle.cols - boundary - 1, last_row - first_row)
            stops = _at_most(xp, steps, max(room, 0)) + min(boundary + 1, triangle.cols)
            starts = xp.zeros_like(steps)
        lengths = stops - xp.where(steps == 0, first_col, starts)
        ends = xp.cumulative_sum(lengths, axis=0, dtype=steps.dtype)
        run = self.repeat_positions(ends, total)
        cols = self.arange(total, device) + xp.take(stops - ends, run, axis=0)
        return self.cast(xp.stack([run + first_row, cols]), dtype)

    def repeat_positions(self, ends: Array, total: int) -> Array:
        """For each of `total` positions, the run that holds it, given where the runs end."""
        # A bisection, because `repeat` has a data-dependent shape and `searchsorted` needs int64.
        xp, last = self.xp, ends.shape[0] - 1
        positions = self.arange(total, self.device(ends))
        run = xp.zeros_like(positions)
        for bit in reversed(range(last.bit_length())):
            further = _at_most(xp, run + 2**bit, last)
            run = xp.where(xp.take(ends, further - 1, axis=0) <= positions, further, run)
        return run


def _select_rows(xp: Any, x: Array, order: Array) -> Array:
    # Selecting, where multiplying by a permutation matrix would spread NaN to other rows.
    taken = x
    for row in range(x.shape[-2]):
        taken = xp.where(order[..., None] == row, x[..., row : row + 1, :], taken)
    return taken


def _at_most(xp: Any, x: Array, limit: int) -> Array:
    # Not clip, whose one-sided form several libraries get wrong.
    return xp.where(x > limit, limit, x)
