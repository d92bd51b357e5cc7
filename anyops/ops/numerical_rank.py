"""The rank of a design matrix, and the factors that give its least squares solutions."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from anyops.core.aliases import Array
from anyops.core.region import Region
from anyops.core.task import Arrays
from anyops.portable.backend import Backend
from anyops.portable.householder import divide_by_real, make_identity, normalize_columns
from anyops.portable.matrices import (
    adjoint,
    is_complex,
    like,
    per_matrix,
    solve_in_turn,
)

_MAX_COMPARISON_SIZE = 16
"""The bound from the comparison matrix can grow exponentially with the size."""

type ConstantFinder = Callable[[Array], Array]
"""Returns the mask of the constant columns, which must be right for the matrices under a mask."""


class RankFactors(NamedTuple):
    """The pseudoinverse as `expansion @ inv(upper) @ basisᴴ`, with `k = min(m, n)`.

    Beyond the rank, `basis` and `expansion` have zero columns, and `upper` is the identity.
    """

    basis: Array
    """`(*, m, k)`: orthonormal columns that span the range."""
    upper: Array
    """`(*, k, k)`: upper triangular."""
    expansion: Array
    """`(*, n, k)`: from the coefficients of the independent columns to the minimum norm."""
    rank: Array
    """In the dtype of the other factors; -1 for a matrix with NaN or infinity."""


def find_constant_columns(backend: Backend, a: Array) -> Array:
    """Return the mask, shape `(*, 1, n)`, of the columns whose entries are equal or NaN."""
    xp, is_ignored = backend.xp, backend.xp.isnan(a)

    def is_constant(x: Array) -> Array:
        largest = xp.max(xp.where(is_ignored, -math.inf, x), axis=-2, keepdims=True)
        return largest == xp.min(xp.where(is_ignored, math.inf, x), axis=-2, keepdims=True)

    if is_complex(backend, a):
        return is_constant(xp.real(a)) & is_constant(xp.imag(a))
    return is_constant(a)


def solve_upper(backend: Backend, upper: Array, b: Array) -> Array:
    solve = partial(backend.solve_triangular, upper, upper=True, adjoint=False, unit_diagonal=False)
    return solve_in_turn(backend, upper, b, solve)


def _take_columns(backend: Backend, x: Array, order: Array) -> Array:
    return backend.xp.matrix_transpose(backend.take_rows(backend.xp.matrix_transpose(x), order))


def _bound_inverse(backend: Backend, upper: Array) -> Array:
    """Return an upper bound on the squared Frobenius norm of the inverse of a triangle."""
    if upper.shape[-1] > _MAX_COMPARISON_SIZE:
        return backend.sum_squares(solve_upper(backend, upper, backend.make_identities(upper)))
    # The comparison matrix's inverse bounds each modulus, so one solve bounds each row's sum.
    xp, moduli = backend.xp, backend.xp.abs(upper)
    comparison = xp.where(backend.make_region_mask(moduli, Region.DIAGONAL), moduli, -moduli)
    return backend.sum_squares(solve_upper(backend, comparison, xp.ones_like(moduli[..., :1])))


def _screen_columns(
    backend: Backend, r: Array, rtol: float, find_constants: ConstantFinder
) -> tuple[Array, Array, Array]:
    """Return the masks of the noise columns, the doubtful matrices and the non-finite ones.

    A matrix is doubtful unless its smallest singular value is proved to exceed `rtol` once its
    columns have norm 1. That bounds each pivot of `factor_with_pivoting` too.
    """
    xp, (unit, norms) = backend.xp, normalize_columns(backend, backend.stop_gradient(r))
    is_invalid = ~xp.all(norms < math.inf, axis=(-2, -1))
    is_noise = (norms > 0) & (norms < rtol * xp.max(norms, axis=-1, keepdims=True))
    has_noise = xp.any(is_noise, axis=(-2, -1))
    if backend.try_evaluate_any(has_noise) is not False:
        is_noise = is_noise & ~find_constants(has_noise)
    if r.shape[-2] < r.shape[-1]:
        return is_noise, ~is_invalid, is_invalid
    is_regular = (_bound_inverse(backend, unit) * rtol**2 < 1) & ~xp.any(is_noise, axis=(-2, -1))
    return is_noise, ~(is_regular | is_invalid), is_invalid


def _flush_noise(backend: Backend, x: Array, rtol: float | Array) -> Array:
    """Return `x` with zeros for entries of at most `rtol`, and with its derivative unchanged."""
    return x - backend.xp.where(backend.xp.abs(x) <= rtol, backend.stop_gradient(x), 0)


def factor_with_pivoting(backend: Backend, rtol: float | Array, x: Array) -> RankFactors:
    """Return a complete orthogonal decomposition of `x`, whose noise columns are already zero."""
    xp, n, k = backend.xp, x.shape[-1], min(x.shape[-2:])
    unit, norms = normalize_columns(backend, backend.stop_gradient(x))
    norms = xp.where(norms == 0, xp.max(norms, axis=-1, keepdims=True), norms)
    norms = xp.where(norms == 0, 1, norms)
    # Of two parallel columns the longer one goes first, so that `dependence` stays small.
    preference = xp.sqrt(xp.sqrt(norms / xp.max(norms, axis=-1, keepdims=True)))
    order = backend.find_column_order(unit * like(backend, 1 + preference / 1024, x))
    ordered = _take_columns(backend, divide_by_real(backend, x, norms), order)
    norms = _take_columns(backend, norms, order)

    basis, t = backend.qr(backend.stop_gradient(ordered), "reduced")
    steps, columns = backend.positions(t, -2), backend.positions(t, -1)
    pivots = xp.abs(backend.diagonal(t[..., :k] if n > k else t))
    rank = xp.min(xp.where(pivots > rtol, k, steps), axis=-1)
    is_basic_row, is_basic = steps[:, None] < per_matrix(rank), steps < per_matrix(rank)
    if backend.differentiates_bodies:  # A factorization has a derivative only at full rank.
        independent = xp.where(is_basic, ordered[..., :k] if n > k else ordered, basis)
        basis = backend.qr(independent, "reduced")[0]
        t = backend.matmul(adjoint(backend, basis), ordered)
    identity = make_identity(backend, x, k, k)
    upper = xp.where(is_basic, t[..., :k] if n > k else t, identity)

    # The dependent columns as combinations of the basic ones. Rounding noise there would let a
    # long column stand in for a short one that it has nothing in common with.
    trailing = xp.where(is_basic_row & (columns >= per_matrix(rank)), t, 0)
    dependence = solve_upper(backend, upper, _flush_noise(backend, trailing, rtol))
    basic_norms = xp.where(is_basic, norms[..., :k] if n > k else norms, 1)
    dependence = _flush_noise(backend, dependence, rtol) * like(backend, norms, x)
    dependence = divide_by_real(backend, dependence, xp.matrix_transpose(basic_norms))

    # The minimum-norm solution of [I, dependence] x = u, from the QR of that matrix's adjoint.
    z, s = backend.qr(make_identity(backend, x, n, k) + adjoint(backend, dependence), "reduced")
    inverse = adjoint(backend, solve_upper(backend, s, adjoint(backend, xp.where(is_basic, z, 0))))
    # Its basic rows are recomputed, so that the constraint holds however the columns are scaled.
    basic_rows = identity - backend.matmul(dependence, inverse)
    expansion = xp.where(is_basic_row, basic_rows, inverse[..., :k, :] if n > k else inverse)
    if n > k:
        expansion = xp.concat([expansion, inverse[..., k:, :]], axis=-2)
    return RankFactors(
        xp.where(is_basic, basis, 0),
        upper * like(backend, basic_norms, x),
        backend.take_rows(expansion, backend.invert_order(order)),
        like(backend, rank, x),
    )


def _make_regular_factors(backend: Backend, r: Array) -> RankFactors:
    """Return the factors of a triangle of full column rank; for a wide one, their shapes."""
    k, n = r.shape[-2:]
    upper = r[..., :k] if n > k else r
    expansion = backend.make_identities(backend.xp.matrix_transpose(r))
    rank = backend.xp.full_like(r[..., 0, 0], n)
    return RankFactors(backend.make_identities(upper), upper, expansion, rank)


def _mark_invalid(backend: Backend, factors: RankFactors, is_invalid: Array) -> RankFactors:
    return factors._replace(rank=backend.xp.where(is_invalid, -1, factors.rank))


def factor_triangle(
    backend: Backend, r: Array, rtol: float, find_constants: ConstantFinder
) -> tuple[RankFactors, Array]:
    """Return the factors of `r`, the triangular factor of a design matrix, and a mask.

    For a square `r` outside the mask, `basis` and `expansion` are the identity.
    """
    xp = backend.xp
    is_noise, is_doubtful, is_invalid = _screen_columns(backend, r, rtol, find_constants)

    def attempt(rtol: float | Array, x: Array) -> Arrays:
        factors = factor_with_pivoting(backend, rtol, x)
        return *factors, xp.zeros_like(factors.rank, dtype=is_doubtful.dtype)

    outputs = (*_make_regular_factors(backend, r), xp.asarray(is_doubtful, copy=True))
    *factors, _ = backend.retry(attempt, [rtol], xp.where(is_noise, 0, r), outputs)
    return _mark_invalid(backend, RankFactors(*factors), is_invalid), is_doubtful


def factor_design(
    backend: Backend, design: Array, rtol: float, find_constants: ConstantFinder
) -> RankFactors:
    """Return the factors of a design matrix, with an explicit basis."""
    if not backend.differentiates_bodies:
        q, r = backend.qr(design, "reduced")
        factors, _ = factor_triangle(backend, r, rtol, find_constants)
        return factors._replace(basis=backend.matmul(q, factors.basis))
    # The derivative must pass through no factorization of a singular or non-finite matrix.
    xp, r = backend.xp, backend.qr(backend.stop_gradient(design), "r")[1]
    is_noise, is_doubtful, is_invalid = _screen_columns(backend, r, rtol, find_constants)
    if backend.try_evaluate_any(is_doubtful | is_invalid) is False:
        q, r = backend.qr(design, "reduced")
        return _make_regular_factors(backend, r)._replace(basis=q)
    design = xp.where(is_noise | per_matrix(is_invalid), 0, design)
    return _mark_invalid(backend, factor_with_pivoting(backend, rtol, design), is_invalid)
