"""Steps that the factorizations and the solves are made of."""

from collections.abc import Callable, Sequence

from anyops.core.aliases import Array
from anyops.core.shapes import shape_of
from anyops.core.task import Arrays
from anyops.portable import matrices
from anyops.portable.backend import Backend


def get_leading_block(x: Array, rows: int, cols: int) -> Array:
    # PyTorch's vectorized Jacobian refuses a slice that takes everything.
    return x if tuple(x.shape[-2:]) == (rows, cols) else x[..., :rows, :cols]


def has_zero_pivot(backend: Backend, a: Array) -> Array:
    return backend.xp.any(backend.diagonal(a) == 0, axis=-1)


def zero_where(backend: Backend, mask: Array, x: Array) -> Array:
    return x if backend.try_evaluate_any(mask) is False else backend.xp.where(mask, 0, x)


def drop_failed(backend: Backend, result: Array, *arrays: Array) -> Arrays:
    """Return `result` and `arrays` with zeros wherever `result` is NaN.

    A failed item has a zero gradient. Its cotangent may be zero already, but the product of zero
    and NaN would reach the operands that it shares with other items. The mask does not depend on
    the cotangent, so a pullback stays linear.
    """
    is_failed = backend.xp.isnan(result)
    return tuple(zero_where(backend, is_failed, x) for x in (result, *arrays))


def drop_nonfinite(backend: Backend, x: Array) -> Array:
    """Return a factor with zeros for NaN and infinity, to multiply by a gradient that is zero."""
    return zero_where(backend, ~backend.xp.isfinite(x), x)


def screen_pivots(backend: Backend, lu: Array, pivots: Array) -> tuple[Array, Array]:
    """The pivots with a harmless value for each invalid one, and the mask of those."""
    steps = backend.positions(pivots, -1) + 1
    pivots = matrices.like(backend, pivots, steps)
    invalid = (pivots < steps) | (pivots > lu.shape[-2])
    return backend.xp.where(invalid, steps, pivots), invalid


def sum_to(backend: Backend, gradient: Array, x: Array) -> Array:
    """Sum a gradient over the batch axes along which `x` was broadcast."""
    xp, extra = backend.xp, gradient.ndim - x.ndim
    if extra:
        gradient = xp.sum(gradient, axis=tuple(range(extra)))
    sizes = zip(shape_of(x), shape_of(gradient), strict=True)
    axes = tuple(axis for axis, (size, full) in enumerate(sizes) if size == 1 and full != 1)
    return xp.sum(gradient, axis=axes, keepdims=True) if axes else gradient


def sum_outer(backend: Backend, u: Array, v: Array, x: Array) -> Array:
    """`u vᴴ` as a gradient for `x`."""
    return sum_to(backend, backend.sum_outer(u, v, shape_of(x)[:-2]), x)


def compute_needed(
    needs_gradient: Sequence[bool], *gradients: Callable[[], Array]
) -> tuple[Array, ...]:
    """Compute the gradients that are asked for, and give `None` for the others."""
    return tuple(
        gradient() if is_needed else None
        for is_needed, gradient in zip(needs_gradient, gradients, strict=True)
    )
