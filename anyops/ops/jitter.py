"""The Cholesky factorization of matrices that may need a slightly larger diagonal."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, takewhile
from typing import NamedTuple

from anyops.calls.declaration import Operator, public
from anyops.core.aliases import Array, ArrayT, Operand
from anyops.core.dtypes import real_part
from anyops.core.errors import Failure, NotPositiveDefiniteError
from anyops.core.options import OnError
from anyops.core.shapes import square_rule
from anyops.core.task import Arrays, KernelResult
from anyops.ops.cholesky import cholesky_gradient, factorize
from anyops.ops.steps import zero_where
from anyops.portable.backend import Backend
from anyops.portable.matrices import conj, like, per_matrix, real

_BEYOND_JITTER = Failure(
    NotPositiveDefiniteError,
    "is not positive definite with any jitter up to max_jitter, or has NaN or infinity in the "
    "triangle read. Raise max_jitter",
)


class JitterResult[T](NamedTuple):
    factor: T
    jitter: T


def _add_to_diagonal(backend: Backend, x: Array, amounts: Array) -> Array:
    return x + backend.diagonal_like(x, like(backend, amounts, x))


def _get_diagonal_and_mean(backend: Backend, x: Array) -> tuple[Array, Array]:
    diagonal = real(backend, backend.diagonal(x))
    return diagonal, backend.xp.sum(diagonal / max(x.shape[-1], 1), axis=-1, keepdims=True)


def _attempt(
    backend: Backend, x: Array, jitter: Array, *, upper: bool, rtol: float | None
) -> Arrays:
    """The factors of `x` and the jitter that it holds, both NaN where it fails, and that mask."""
    (factor,), failed, _ = factorize(backend, x, upper=upper, rtol=rtol)
    used = backend.cast(backend.xp.zeros_like(failed), real_part(backend.dtype_name(x.dtype)))
    return factor, backend.xp.where(failed, math.nan, used + jitter), failed


def _get_entries(table: Sequence[float], indices: Array) -> Array:
    return sum((indices == index) * value for index, value in enumerate(table))


def _retry_by_bisection(
    backend: Backend,
    attempt: Callable[..., Arrays],
    parameters: Sequence[float],
    x: Array,
    outputs: Arrays,
) -> Sequence[Array]:
    """`backend.retry` in few attempts, since a Dask graph has tasks for each that may be needed.

    `parameters` are two sequences of equal length. In each, all that follow a success succeed too.
    """
    xp, length = backend.xp, len(parameters) // 2

    def step(is_searching: Array, low: Array, high: Array, x: Array, *best: Array) -> Arrays:
        # The first success has an index in low..high, where 2 * length means none. Index 0 is the
        # most likely, and the end of the first sequence shows which sequence to bisect.
        index = xp.where((low < length) & (high > length), length - 1, (low + high) // 2)
        index = xp.where(low == 0, 0, index)
        parameter = index.map_blocks(partial(_get_entries, parameters), dtype="float64")
        outputs = attempt(per_matrix(like(backend, parameter, best[1]), 1), x)
        has_succeeded = is_searching & ~outputs[-1]
        low = xp.where(is_searching & outputs[-1], index + 1, low)
        high = xp.where(has_succeeded, index, high)
        return low < high, low, high, x, *backend.select_items(has_succeeded, outputs, best)

    failed = outputs[-1]
    zeros = backend.cast(failed, "int32") * 0
    state = failed, zeros, xp.where(failed, 2 * length, zeros), x, *outputs
    return backend.run_loop(step, state, (), range(2 + length.bit_length()), 0)[4:]


def _factorize(
    backend: Backend, x: Array, *, upper: bool, rtol: float | None, max_jitter: float
) -> KernelResult:
    xp, attempt = backend.xp, partial(_attempt, backend, upper=upper, rtol=rtol)

    def attempt_with_jitter(signed_jitter: Array, x: Array) -> Arrays:
        diagonal, mean = _get_diagonal_and_mean(backend, x)
        # A negative parameter selects the second sequence, whose cutoff is `jitter * mean`.
        jitter = xp.abs(xp.zeros_like(mean) + signed_jitter)
        uses_mean = diagonal <= (jitter - signed_jitter) / 2 * mean
        amounts = jitter * xp.where(uses_mean, mean, diagonal)
        return attempt(_add_to_diagonal(backend, x, amounts), jitter[..., 0])

    is_double = backend.dtype_name(x.dtype) in ("float64", "complex128")
    powers = (float(f"1e{power}") for power in count(-10 if is_double else -6))
    # The margin admits a max_jitter that was a power of ten before it was rounded.
    jitters = list(takewhile(lambda power: power / (1 + 1e-6) <= max_jitter, powers))
    parameters = [*jitters, *(-jitter for jitter in jitters)]
    bisects = backend.has_chunks and jitters and max_jitter <= 1  # More can fail by overflow.
    retry = partial(_retry_by_bisection, backend) if bisects else backend.retry
    *outputs, failed = retry(attempt_with_jitter, parameters, x, attempt(x, 0.0))
    return KernelResult(tuple(outputs), failed)


def _pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
    *,
    upper: bool,
    rtol: float | None,
    max_jitter: float,
) -> Arrays:
    # The fraction is a constant, but the diagonal that it is a fraction of is not.
    xp, (x,), (factor, jitter) = backend.xp, arrays, results
    gradient = cholesky_gradient(factor, cotangents[0], upper=upper)
    jitter = per_matrix(xp.where(xp.isnan(jitter), 0, jitter), 1)
    raised = jitter * real(backend, backend.diagonal(gradient))
    # The factor shows whether a small positive entry was raised by a fraction of the mean.
    diagonal, mean = _get_diagonal_and_mean(backend, x)
    factored = xp.sum(real(backend, factor * conj(backend, factor)), axis=-2 if upper else -1)
    cutoff = jitter * mean
    uses_mean = (diagonal <= 0) | ((diagonal <= cutoff) & (factored - diagonal > cutoff / 2))
    shared = xp.sum(xp.where(uses_mean, raised, 0), axis=-1, keepdims=True) / max(x.shape[-1], 1)
    return (_add_to_diagonal(backend, gradient, zero_where(backend, uses_mean, raised) + shared),)


_CHOLESKY_JITTER = Operator(
    "cholesky_jitter",
    ("x",),
    "nn->nn,",
    square_rule("x"),
    _factorize,
    _pullback,
    reads=("x", 0, 1),
    result_dtypes=("same", "real"),
    constants=(1,),
    named_results=JitterResult,
    failure=_BEYOND_JITTER,
    routine="potrf_info",
)


@public(_CHOLESKY_JITTER)
def cholesky_jitter(
    x: Operand[ArrayT],
    /,
    *,
    upper: bool = False,
    rtol: float | None = None,
    max_jitter: float = 1e-4,
    on_error: OnError = "raise",
) -> JitterResult[ArrayT]:
    """`cholesky`, trying each failed matrix again with its diagonal raised.

    Each diagonal entry is raised by the fraction `jitter` of itself, or of the mean diagonal if
    it is not positive. `jitter` increases in powers of ten from 1e-10, or 1e-6 in single
    precision. If none suffices, the sequence is repeated with the mean also for each entry below
    `jitter` times the mean, which repairs an entry that is positive rounding noise. Gradients
    treat `jitter` as a constant.

    Examples:
        >>> import anyops
        >>> anyops.cholesky_jitter([[[4, 2], [2, 5]], [[1, 1], [1, 1]]]).jitter
        array([0.e+00, 1.e-10])

    Args:
        x: Hermitian matrices, shape `(*, n, n)`.
        upper: Return the upper factor, and read the upper triangle.
        rtol: As in `cholesky`.
        max_jitter: The largest fraction to try.
        on_error: `"nan"` gives NaN where no jitter sufficed instead of raising.

    Returns:
        `(factor, jitter)` of shapes `(*, n, n)` and `(*)`. `jitter` is 0 where none was needed.

    Raises:
        NotPositiveDefiniteError: No jitter up to `max_jitter` sufficed for a matrix.
    """
    result: JitterResult[ArrayT] = _CHOLESKY_JITTER(
        x, upper=upper, rtol=rtol, max_jitter=max_jitter, on_error=on_error
    )
    return result
