"""The QR factorization with the conventions of the `qr` operator, around any backend's kernel."""

from anyops.core.aliases import Array
from anyops.core.task import Arrays
from anyops.portable.backend import Backend
from anyops.portable.householder import QRMode, make_identity, pad_rows
from anyops.portable.matrices import (
    fill_failed,
    identity_like,
    is_empty,
    like,
    per_matrix,
    real,
    triangle,
)
from anyops.portable.scaling import scale_into_range


def factor_scaled_qr(backend: Backend, x: Array, mode: QRMode) -> Arrays:
    """Return `(Q, R)`, or `(R,)` in mode `"r"`, with no negative entry on the diagonal of `R`.

    Both are NaN for a matrix with NaN or infinity.
    """
    xp, (row_count, column_count), k = backend.xp, x.shape[-2:], min(x.shape[-2:])
    if is_empty(x):
        height = row_count if mode == "complete" else k
        zeros = xp.sum(x, axis=(-2, -1), keepdims=True)
        q = zeros + make_identity(backend, x, row_count, height)
        r = zeros + make_identity(backend, x, height, column_count)
        return (r,) if mode == "r" else (q, r)
    x, scales = scale_into_range(backend, x)
    if backend.differentiates_bodies and backend.has_derivative(x):
        outputs = _factor_differentiably(backend, x, mode)
    else:
        outputs = _factor_with_signs(backend, x, mode)
    if scales is None:
        return outputs
    *q, r = outputs
    is_invalid = ~xp.all(xp.isfinite(r), axis=(-2, -1))
    r = r * per_matrix(like(backend, 1 / scales, r))
    return tuple(fill_failed(backend, output, is_invalid) for output in (*q, r))


def _get_pivots(backend: Backend, r: Array) -> Array:
    k = min(r.shape[-2:])
    return real(backend, backend.diagonal(r if r.shape[-2] == r.shape[-1] else r[..., :k, :k]))


def _factor_with_signs(backend: Backend, x: Array, mode: QRMode) -> Arrays:
    xp, k, (q, r) = backend.xp, min(x.shape[-2:]), backend.qr(x, mode)
    pivots = _get_pivots(backend, r)
    signs = like(backend, xp.where(pivots < 0, -1, xp.ones_like(pivots)), r)
    if r.shape[-2] > k:
        signs = xp.concat([signs, xp.ones_like(r[..., k:, 0])], axis=-1)
    r = triangle(backend, r * signs[..., None], upper=True)
    return (r,) if q is None else (q * signs[..., None, :], r)


def _factor_differentiably(backend: Backend, x: Array, mode: QRMode) -> Arrays:
    """Return the factors with the derivative of the pullback, from a kernel that has fewer.

    A framework differentiates only the reduced factorization of finite matrices of full rank.
    """
    xp, (row_count, column_count), k = backend.xp, x.shape[-2:], min(x.shape[-2:])
    has_complement = mode == "complete" and row_count > k
    constants = _factor_with_signs(
        backend, backend.stop_gradient(x), "complete" if has_complement else "reduced"
    )
    is_invalid = per_matrix(~xp.all(xp.isfinite(constants[1]), axis=(-2, -1)))
    basis = constants[0][..., :k] if has_complement else constants[0]
    # Adding a constant to a zero pivot changes no other entry of the factors.
    shifts = basis * like(backend, _get_pivots(backend, constants[1]) == 0, x)[..., None, :]
    if column_count > k:
        shifts = xp.concat([shifts, xp.zeros_like(x[..., k:])], axis=-1)
    regular = xp.where(is_invalid, identity_like(backend, x), x + shifts)
    q, r = _factor_with_signs(backend, regular, "reduced")
    if has_complement:
        identity = identity_like(backend, constants[0])
        complement = xp.where(is_invalid, identity, constants[0])[..., k:]
        q = _factor_with_signs(backend, xp.concat([regular, complement], axis=-1), "reduced")[0]
        r = pad_rows(backend, r, x)
    pairs = zip(constants, (q, r), strict=True)
    return tuple(value + (y - backend.stop_gradient(y)) for value, y in pairs)[mode == "r" :]
