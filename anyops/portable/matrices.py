"""Small matrix expressions that operators and kernels share."""

import math
from collections.abc import Callable

from anyops.core import dtypes
from anyops.core.aliases import Array
from anyops.core.region import Region
from anyops.core.shapes import shape_of
from anyops.portable.steps import Steps


def is_empty(*arrays: Array) -> bool:
    return any([0 in x.shape for x in arrays])  # noqa: C419 (a generator is slower)


def is_complex(backend: Steps, x: Array) -> bool:
    return backend.dtype_name(x.dtype) in dtypes.COMPLEX


def real(backend: Steps, x: Array) -> Array:
    return backend.xp.real(x) if is_complex(backend, x) else x


def conj(backend: Steps, x: Array) -> Array:
    return backend.xp.conj(x) if is_complex(backend, x) else x


def like(backend: Steps, x: Array, model: Array) -> Array:
    """`x` in the dtype of `model`."""
    return backend.cast(x, backend.dtype_name(model.dtype))


def adjoint(backend: Steps, x: Array) -> Array:
    return conj(backend, backend.xp.matrix_transpose(x))


def per_matrix(x: Array, core_rank: int = 2) -> Array:
    """One value for each matrix, shaped to broadcast against `core_rank` core axes."""
    return x[(..., *[None] * core_rank)] if core_rank else x


def triangle(backend: Steps, x: Array, *, upper: bool, strict: bool = False) -> Array:
    """One triangle of `x`, and zeros for the other whatever it held."""
    region = Region.get_triangle(upper=upper, strict=strict)
    return backend.xp.where(backend.make_region_mask(x, region), x, 0)


def mirror_lower(backend: Steps, x: Array) -> Array:
    """The Hermitian matrix that has the lower triangle of `x`."""
    mirrored = backend.xp.where(backend.make_region_mask(x, Region.LOWER), x, adjoint(backend, x))
    if not is_complex(backend, x):
        return mirrored
    on_diagonal = backend.make_region_mask(x, Region.DIAGONAL)
    return backend.xp.where(on_diagonal, like(backend, real(backend, mirrored), x), mirrored)


def identity_like(backend: Steps, x: Array) -> Array:
    """One identity matrix of the size and dtype of those in `x`."""
    return like(backend, backend.make_region_mask(x, Region.DIAGONAL), x)


def multiply(backend: Steps, x: Array, y: Array) -> Array:
    """`x @ y` for any operands, of which the kernel sees only those promised to it."""
    if is_empty(x, y):
        products = x[..., :, :, None] * y[..., None, :, :]
        return backend.xp.sum(products, axis=-2, dtype=x.dtype)
    if backend.dtype_name(x.dtype) in dtypes.INTEGER:
        return backend.integer_matmul(x, y)
    return backend.matmul(x, y)


def solve_in_turn(backend: Steps, a: Array, b: Array, solve: Callable[[Array], Array]) -> Array:
    """`solve(b)`, with `b` laid out so that each matrix of `a` meets all its columns at once."""
    if is_empty(a, b):
        return multiply(backend, a, b)  # Empty too, and of the right shape.
    folded, unfold = backend.fold(shape_of(a)[:-2], b)
    return unfold(solve(folded))


def fill_failed(backend: Steps, x: Array, failed: Array, core_rank: int = 2) -> Array:
    """`x` with NaN for the failed matrices, or zeros if it holds integers."""
    if backend.try_evaluate_any(failed) is False:
        return x
    fill = math.nan if backend.dtype_name(x.dtype) in dtypes.FLOATING else 0
    return backend.xp.where(per_matrix(failed, core_rank), fill, x)
