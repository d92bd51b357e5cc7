"""Numbers as a fraction and a power of two, whose products neither overflow nor underflow."""

import math

from anyops.core.aliases import Array
from anyops.core.dtypes import get_float_limits
from anyops.portable.kernels import compute_magnitude
from anyops.portable.matrices import like
from anyops.portable.steps import Steps

_BLOCK_SIZE = 128
"""The product of this many fractions is in the range of single precision."""


def scale_by_power(backend: Steps, x: Array, exponent: Array) -> Array:
    """Return `x * 2**exponent`, for a real `exponent` with an integer value of any size."""
    xp, max_factor = backend.xp, get_float_limits(backend.dtype_name(x.dtype)).max_pivot
    limit = 2 * math.log2(max_factor)
    exponent = xp.where(exponent > limit, limit, xp.where(exponent < -limit, -limit, exponent))
    half = xp.floor(exponent / 2)
    return x * like(backend, 2.0**half, x) * like(backend, 2.0 ** (exponent - half), x)


def split_exponent(backend: Steps, x: Array) -> tuple[Array, Array]:
    """Return a fraction of modulus between 1/2 and 2, and its exponent. 0 and NaN are kept."""
    xp, magnitude = backend.xp, compute_magnitude(backend, backend.stop_gradient(x))
    magnitude = xp.where((magnitude > 0) & (magnitude < math.inf), magnitude, 1)
    exponent = xp.floor(xp.log2(magnitude) + 0.75)
    return scale_by_power(backend, x, -exponent), exponent


def multiply_in_range(backend: Steps, factors: Array) -> tuple[Array, Array]:
    """Return the product along the last axis, as `split_exponent` would split it."""
    xp, count = backend.xp, factors.shape[-1]
    fractions, exponents = split_exponent(backend, factors)
    product, exponent = 1, xp.sum(exponents, axis=-1)
    for start in range(0, count, _BLOCK_SIZE):
        stop = min(start + _BLOCK_SIZE, count)
        block = fractions if stop - start == count else fractions[..., start:stop]
        product, carry = split_exponent(backend, product * xp.prod(block, axis=-1))
        exponent = exponent + carry
    return product, exponent
