"""Powers and the logarithm of a Hermitian matrix: `f(x) = V f(w) Vᴴ`."""

from collections.abc import Callable, Sequence
from functools import partial

from anyops.calls.declaration import public
from anyops.core.aliases import Array, ArrayT, Operand
from anyops.core.errors import Failure, NotPositiveDefiniteError
from anyops.core.options import OnError
from anyops.core.shapes import square_rule
from anyops.core.task import Arrays, KernelResult
from anyops.ops.eigh import eigh, transform_back
from anyops.ops.products import matmul
from anyops.ops.spectral_steps import (
    compute_squared_moduli,
    declare_operator,
    divide_where,
    estimate_rounding_error,
    find_failed,
    get_hermitian_part,
    get_spectral_rtol,
    multiply_by_real,
    read_hermitian,
    scale_finite_matrices,
)
from anyops.ops.steps import zero_where
from anyops.portable.backend import Backend
from anyops.portable.matrices import (
    adjoint,
    conj,
    fill_failed,
    identity_like,
    is_empty,
    mirror_lower,
    real,
)

_OUTSIDE_DOMAIN = Failure(
    NotPositiveDefiniteError,
    "has a negative or zero eigenvalue for which the function is not defined, or NaN or infinity "
    "in the triangle read. Add a multiple of the identity if it is nearly singular",
)


def _find_noise(backend: Backend, x: Array, values: Array, vectors: Array) -> Array:
    """Return the mask of the eigenvalues that cannot be told from zero.

    Either the terms of `vᴴ x v` cancel, or it disagrees with the eigenvalue. Unlike a fraction of
    the largest eigenvalue, this test keeps the small ones of a matrix in mixed units.
    """
    xp, diagonal = backend.xp, real(backend, backend.diagonal(x))[..., None]
    terms = xp.sum(compute_squared_moduli(backend, vectors) * xp.abs(diagonal), axis=-2)
    products = conj(backend, vectors) * backend.matmul(x, vectors)
    quotients = xp.sum(real(backend, products), axis=-2)
    is_cancelled = xp.abs(quotients) <= get_spectral_rtol(backend, values) * terms
    return is_cancelled | (xp.abs(quotients - values) >= 0.5 * xp.abs(values))


def _restrict_to_domain(
    backend: Backend, x: Array, values: Array, vectors: Array, exponent: float | None
) -> tuple[Array, Array]:
    """Return the eigenvalues to use, and the mask of those outside the function's domain.

    An `exponent` of `None` stands for the logarithm.
    """
    xp, is_integer = backend.xp, exponent is not None and exponent.is_integer()
    if exponent is not None and exponent >= 0 and is_integer:
        return values, xp.isnan(values)
    is_zero = _find_noise(backend, x, values, vectors)
    if exponent is not None and exponent > 0:
        is_outside = ~(values >= -estimate_rounding_error(backend, values))
        return xp.where(is_zero | (values < 0), 0, values), is_outside
    is_outside = is_zero | (xp.isnan(values) if is_integer else ~(values > 0))
    return xp.where(is_outside, 1, values), is_outside


def _raise_to_power(backend: Backend, values: Array, exponent: float) -> Array:
    if abs(exponent) not in (0.5, 1):
        return values**exponent
    root = backend.xp.sqrt(values) if abs(exponent) == 0.5 else values
    return root if exponent > 0 else 1 / root


def _apply_function(
    backend: Backend, x: Array, *, upper: bool, exponent: float | None = None
) -> KernelResult:
    if is_empty(x):
        return KernelResult((x * 1,))
    xp = backend.xp
    x, scale, is_invalid = scale_finite_matrices(backend, read_hermitian(backend, x, upper=upper))
    values, vectors = backend.eigh(x, vectors=True)
    values, is_outside = _restrict_to_domain(backend, x, values, vectors, exponent)
    if exponent is None:
        mapped = xp.log(values) + xp.log(scale)
    else:
        mapped = _raise_to_power(backend, values, exponent)
    left = multiply_by_real(backend, vectors, mapped[..., None, :])
    result = backend.matmul(left, adjoint(backend, vectors))
    if exponent is not None:  # Last, since an eigenvalue can overflow although no entry does.
        factor = _raise_to_power(backend, scale, exponent)
        result = multiply_by_real(backend, result, factor[..., None])
    failed = is_invalid | xp.any(is_outside, axis=-1)
    return KernelResult((fill_failed(backend, mirror_lower(backend, result), failed),), failed)


def _compute_divided_differences(
    backend: Backend, values: Array, mapped: Array, slopes: Array, grow: Callable[[Array], Array]
) -> Array:
    """Return `(f(a) - f(b)) / (a - b)` for all pairs of `values`, and `f'(a)` for equal ones.

    Args:
        backend: The backend of the arrays.
        values: The arguments.
        mapped: `f(values)`.
        slopes: `f'(values)`.
        grow: Maps `z` to `(f(b + b z) - f(b)) / (b f'(b))` without cancellation.
    """
    xp, bases = backend.xp, values[..., None, :]
    gaps = values[..., :, None] - bases
    is_close = xp.abs(gaps) <= 0.5 * xp.abs(bases)
    has_offset = is_close & (gaps != 0)
    offsets = xp.where(has_offset, divide_where(backend, has_offset, gaps, bases), 0.5)
    near = slopes[..., None, :] * xp.where(has_offset, grow(offsets) / offsets, 1)
    far = divide_where(backend, ~is_close, mapped[..., :, None] - mapped[..., None, :], gaps)
    return xp.where(is_close, near, far)


def _compute_power_differences(backend: Backend, values: Array, exponent: float) -> Array:
    xp = backend.xp
    if exponent in (0, 1):
        return xp.full_like(values[..., None], exponent)
    # At zero the slope is zero or infinite. It has no term if the rank stays constant.
    is_nonzero = values != 0
    mapped = _raise_to_power(backend, xp.where(is_nonzero, values, 1), exponent)
    mapped = xp.where(is_nonzero, mapped, 0)
    slopes = exponent * divide_where(backend, is_nonzero, mapped, values)
    return _compute_divided_differences(
        backend, values, mapped, slopes, lambda z: xp.expm1(exponent * xp.log1p(z)) / exponent
    )


def _pullback(
    backend: Backend,
    cotangents: Arrays,
    results: Arrays,
    arrays: Arrays,
    needs_gradient: Sequence[bool],
    *,
    upper: bool,
    exponent: float | None = None,
) -> Arrays:
    # By Daleckii and Krein, df = V (D ∘ (Vᴴ dx V)) Vᴴ for the divided differences D of f.
    xp, (x,), (cotangent,) = backend.xp, arrays, cotangents
    if is_empty(x):
        return (cotangent * 1,)
    is_failed = find_failed(backend, results[0], 2)
    x = xp.where(is_failed, identity_like(backend, x), read_hermitian(backend, x, upper=upper))
    cotangent = get_hermitian_part(backend, zero_where(backend, is_failed, cotangent))
    values, vectors = eigh(x)
    values = _restrict_to_domain(backend, x, values, vectors, exponent)[0]
    if exponent is None:
        differences = _compute_divided_differences(
            backend, values, xp.log(values), 1 / values, xp.log1p
        )
    else:
        differences = _compute_power_differences(backend, values, exponent)
    projected = matmul(adjoint(backend, vectors), matmul(cotangent, vectors))
    return (transform_back(backend, vectors, multiply_by_real(backend, projected, differences)),)


_declare = partial(
    declare_operator,
    operands=("x",),
    axes="nn->nn",
    rule=square_rule("x"),
    body=_apply_function,
    pullback=_pullback,
    reads=("x", 0),
    failure=_OUTSIDE_DOMAIN,
    routine="heevd_function",
)
_HERMITIAN_POWER, _HERMITIAN_LOG = _declare("hermitian_power"), _declare("hermitian_log")


@public(_HERMITIAN_POWER)
def hermitian_power(
    x: Operand[ArrayT], /, *, exponent: float, upper: bool = False, on_error: OnError = "raise"
) -> ArrayT:
    """A real power of Hermitian matrices, such as the square root or the inverse square root.

    An exponent that is not an integer needs eigenvalues that are not negative, and a negative
    exponent needs eigenvalues that are not zero. An eigenvalue within rounding of zero counts as
    zero. The gradient is Hermitian, and right at repeated eigenvalues.

    Examples:
        >>> import anyops
        >>> anyops.hermitian_power([[5, 4], [4, 5]], exponent=0.5).round(6)
        array([[2., 1.],
               [1., 2.]])

    Args:
        x: Shape `(*, n, n)`.
        exponent: A finite real number.
        upper: Read the upper triangle instead of the lower.
        on_error: `"nan"` gives NaN (and a zero gradient) for a failed matrix instead of raising.

    Returns:
        Exactly Hermitian matrices, shape `(*, n, n)`.

    Raises:
        NotPositiveDefiniteError: An eigenvalue is outside the domain, or a matrix has NaN or
            infinity in the triangle read.
    """
    result: ArrayT = _HERMITIAN_POWER(x, exponent=exponent, upper=upper, on_error=on_error)
    return result


@public(_HERMITIAN_LOG)
def hermitian_log(
    x: Operand[ArrayT], /, *, upper: bool = False, on_error: OnError = "raise"
) -> ArrayT:
    """The logarithm of Hermitian positive definite matrices, which `matrix_exp` inverts.

    The gradient is Hermitian, and right at repeated eigenvalues.

    Examples:
        >>> import anyops
        >>> anyops.hermitian_log([[2, 1], [1, 2]]).round(3)
        array([[0.549, 0.549],
               [0.549, 0.549]])

    Args:
        x: Shape `(*, n, n)`.
        upper: Read the upper triangle instead of the lower.
        on_error: `"nan"` gives NaN (and a zero gradient) for a failed matrix instead of raising.

    Returns:
        Exactly Hermitian matrices, shape `(*, n, n)`.

    Raises:
        NotPositiveDefiniteError: An eigenvalue is negative or within rounding of zero, or a
            matrix has NaN or infinity in the triangle read.
    """
    result: ArrayT = _HERMITIAN_LOG(x, upper=upper, on_error=on_error)
    return result
