"""The matrix exponential, by scaling, a Taylor polynomial and squaring."""

import math
from collections.abc import Sequence
from functools import partial

from anyops.calls.declaration import Operator, public
from anyops.core.aliases import Array, ArrayT, Operand
from anyops.core.dtypes import real_part
from anyops.core.shapes import square_rule
from anyops.core.task import Arrays, KernelResult
from anyops.ops.spectral_steps import declare_operator, find_failed, multiply_by_real
from anyops.ops.steps import zero_where
from anyops.portable.backend import Backend
from anyops.portable.matrices import (
    adjoint,
    fill_failed,
    is_empty,
    like,
    per_matrix,
    real,
)

_MAX_SCALED_NORM = 0.7
_BLOCK_LENGTHS = {"float32": 3, "float64": 4}
"""Their squares are the degrees at which the truncation error at that norm is below rounding."""
_NORM_EXPONENT = 32
"""A norm is divided by this power of 2, so that it cannot overflow."""

type _Jet = tuple[Array, ...]
"""A matrix, and optionally its derivative in one direction."""


def _multiply_jets(backend: Backend, x: _Jet, y: _Jet) -> _Jet:
    product = backend.matmul(x[0], y[0])
    if len(x) == 1:
        return (product,)
    return product, backend.matmul(x[0], y[1]) + backend.matmul(x[1], y[0])


def _evaluate_expm1(backend: Backend, x: _Jet) -> _Jet:
    """Return the Taylor polynomial of `exp(x) - I`, by Paterson and Stockmeyer's scheme."""
    length, powers = _BLOCK_LENGTHS[real_part(backend.dtype_name(x[0].dtype))], [x]
    while len(powers) < length:
        powers.append(_multiply_jets(backend, powers[-1], x))
    total: _Jet = ()
    for offset in reversed(range(0, length**2, length)):
        total = total and _multiply_jets(backend, powers[-1], total)
        for degree, power in reversed(list(enumerate(powers, offset + 1))):
            term = tuple(part * (1 / math.factorial(degree)) for part in power)
            total = tuple(map(backend.xp.add, total, term)) if total else term
    return total


def _square(backend: Backend, offsets: Array, remainder: Array, *derivative: Array) -> Arrays:
    """Square `diag(offsets) + remainder`, whose offsets are 1 or 0.

    A diagonal entry near 1 keeps its offset, so a matrix with a large norm loses no small entry
    to rounding. One that has decayed drops its offset, and so keeps its own relative accuracy.
    """
    xp = backend.xp
    dropped = xp.where(real(backend, backend.diagonal(remainder)) < -0.5, offsets, 0)
    remainder = remainder + backend.diagonal_like(remainder, like(backend, dropped, remainder))
    offsets, jet = offsets - dropped, (remainder, *derivative)
    weights = offsets[..., :, None] + offsets[..., None, :]
    pairs = zip(jet, _multiply_jets(backend, jet, jet), strict=True)
    return offsets, *(multiply_by_real(backend, part, weights) + square for part, square in pairs)


def _exponentiate(backend: Backend, x: Array, *direction: Array) -> _Jet:
    xp = backend.xp
    moduli = xp.abs(x * 2.0**-_NORM_EXPONENT)
    norm = xp.max(xp.sum(moduli, axis=-2), axis=-1) / _MAX_SCALED_NORM
    is_invalid = ~(norm < math.inf)
    is_scaled = (norm > 2.0**-_NORM_EXPONENT) & ~is_invalid
    counts = xp.where(is_scaled, xp.ceil(xp.log2(xp.where(is_scaled, norm, 1))) + _NORM_EXPONENT, 0)
    # In two factors, since 2 ** -counts can be subnormal.
    half_counts = xp.ceil(counts / 2)
    root = per_matrix(2.0**-half_counts)
    factors = root, root * per_matrix(1 + 2 * half_counts - counts)
    jet = (zero_where(backend, per_matrix(is_invalid), x), *direction)
    for factor in factors:
        jet = tuple(multiply_by_real(backend, part, factor) for part in jet)
    state = (xp.ones_like(moduli[..., 0]), *_evaluate_expm1(backend, jet))
    (offsets, remainder, *derivative), is_unfinished = backend.iterate_per_item(
        partial(_square, backend), counts, state, is_linearized=bool(direction)
    )
    result = remainder + backend.diagonal_like(remainder, like(backend, offsets, remainder))
    # A product keeps the derivative linear in the direction.
    fill = per_matrix(xp.where(is_unfinished, math.nan, xp.ones_like(norm)))
    return (
        fill_failed(backend, result, is_invalid | is_unfinished),
        *(multiply_by_real(backend, part, fill) for part in derivative),
    )


def _matrix_exp(backend: Backend, x: Array) -> KernelResult:
    return KernelResult((x * 1,) if is_empty(x) else _exponentiate(backend, x))


def _differentiate(backend: Backend, x: Array, direction: Array) -> KernelResult:
    return KernelResult(
        (direction * 1,) if is_empty(x) else _exponentiate(backend, x, direction)[1:]
    )


_MATRIX_EXP_DERIVATIVE = Operator(
    "matrix_exp_derivative", ("x", "direction"), "nn,nn->nn", lambda *_: None, _differentiate
)
"""An operator of its own, so that backends slice and fuse it like any other."""


def _pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
) -> Arrays:
    # The adjoint of the derivative at x is the derivative at xᴴ.
    is_failed = find_failed(backend, results[0], 2)
    x, cotangent = (zero_where(backend, is_failed, own) for own in (arrays[0], cotangents[0]))
    return (_MATRIX_EXP_DERIVATIVE(adjoint(backend, x), cotangent),)


_MATRIX_EXP = declare_operator(
    "matrix_exp",
    ("x",),
    "nn->nn",
    square_rule("x"),
    _matrix_exp,
    _pullback,
    reads=("x", 0),
    routine="expm",
)


@public(_MATRIX_EXP)
def matrix_exp(x: Operand[ArrayT], /) -> ArrayT:
    """The exponential `I + x + x²/2 + ...` of square matrices, each with its own scaling.

    Examples:
        >>> import anyops
        >>> anyops.matrix_exp([[0, 3], [0, 0]])
        array([[1., 3.],
               [0., 1.]])

    Args:
        x: Shape `(*, n, n)`.

    Returns:
        The exponentials, shape `(*, n, n)`, with NaN for a matrix with NaN or infinity.
    """
    result: ArrayT = _MATRIX_EXP(x)
    return result
