"""The bodies of `lstsq`: weighting and scaling the rows, and solving with the factors."""

import math
from typing import NamedTuple

from anyops.calls.declaration import Operator
from anyops.core.aliases import Array
from anyops.core.task import Arrays, KernelResult
from anyops.core.tolerances import get_lstsq_rtol
from anyops.ops.numerical_rank import (
    ConstantFinder,
    RankFactors,
    factor_design,
    factor_triangle,
    find_constant_columns,
    solve_upper,
)
from anyops.ops.steps import zero_where
from anyops.portable.backend import Backend
from anyops.portable.householder import divide_by_real
from anyops.portable.matrices import (
    adjoint,
    is_complex,
    is_empty,
    like,
    multiply,
    per_matrix,
    real,
)
from anyops.portable.scaling import scale_into_range


class _RowWeights(NamedTuple):
    """The square roots of the weights as a column, divided by `unit` so that none exceeds 1."""

    roots: Array
    unit: Array
    is_excluded: Array


def _get_rtol(backend: Backend, rtol: float | None, a: Array) -> float:
    return get_lstsq_rtol(rtol, backend.dtype_name(a.dtype), *a.shape[-2:])


def _prepare_weights(backend: Backend, weights: Array | None) -> _RowWeights | None:
    if weights is None:
        return None
    xp, column = backend.xp, real(backend, weights)[..., None]
    is_valid = (column > 0) & (column < math.inf)
    if is_complex(backend, weights):
        is_valid = is_valid & (xp.imag(weights)[..., None] == 0)
    is_excluded = weights[..., None] == 0
    roots = xp.where(is_valid, xp.sqrt(xp.where(is_valid, column, 1)), 0)
    if is_empty(weights) or backend.has_chunks:  # No chunk should wait for all the others.
        unit = xp.ones_like(xp.sum(roots, axis=-2, keepdims=True))
    else:
        unit = xp.max(backend.stop_gradient(roots), axis=-2, keepdims=True)
        unit = xp.where(unit == 0, 1, unit)
        roots = roots * (1 / unit)
    return _RowWeights(xp.where(is_valid | is_excluded, roots, math.nan), unit, is_excluded)


def _weight_rows(backend: Backend, x: Array, weights: _RowWeights | None) -> Array:
    if weights is None:
        return x
    xp, roots = backend.xp, like(backend, weights.roots, x)
    if not backend.differentiates_bodies:
        return xp.where(weights.is_excluded, 0, x * roots)
    # The derivative of a product would multiply a zero cotangent by NaN.
    is_finite = xp.isfinite(x) & xp.isfinite(roots)
    product = xp.where(is_finite, x, 0) * xp.where(is_finite, roots, 0)
    return xp.where(is_finite | weights.is_excluded, product, math.nan)


def _mask_rows(backend: Backend, a: Array, weights: _RowWeights | None) -> Array:
    a = backend.stop_gradient(a)
    return a if weights is None else backend.xp.where(weights.is_excluded, math.nan, a)


def _bind_constant_finder(
    backend: Backend, a: Array, weights: _RowWeights | None
) -> ConstantFinder:
    def attempt(_: float | Array, masked: Array) -> Arrays:
        is_constant = find_constant_columns(backend, masked)
        return is_constant, backend.xp.zeros_like(is_constant[..., 0, 0])

    def find_constants(mask: Array) -> Array:
        masked = _mask_rows(backend, a, weights)
        no_columns = backend.xp.zeros_like(masked[..., :1, :], dtype=mask.dtype)
        return backend.retry(attempt, [0.0], masked, (no_columns, mask))[0]

    return find_constants


def _rescale(backend: Backend, x: Array, scales: Array | None, *, inverse: bool = False) -> Array:
    if scales is None:
        return x
    return x * per_matrix(like(backend, 1 / scales if inverse else scales, x))


class _Solution(NamedTuple):
    values: Array
    squares: Array
    """The squared norms of the residuals, shape `(*, 1, r)`."""
    is_failed: Array
    """The mask of the columns with NaN or infinity."""


def _find_nonfinite_columns(backend: Backend, x: Array) -> Array:
    return ~backend.xp.all(backend.xp.isfinite(x), axis=-2, keepdims=True)


def _apply_factors(backend: Backend, factors: RankFactors, b: Array) -> _Solution:
    is_failed: Array | bool = False
    if backend.differentiates_bodies:
        is_failed = _find_nonfinite_columns(backend, b)
        b = zero_where(backend, is_failed | per_matrix(real(backend, factors.rank) < 0), b)
    coordinates, squares = backend.project_onto_basis(factors.basis, b)
    values = multiply(backend, factors.expansion, solve_upper(backend, factors.upper, coordinates))
    return _Solution(values, squares, _find_nonfinite_columns(backend, coordinates) | is_failed)


def _solve_reduced(
    backend: Backend, factors: RankFactors, is_pivoted: Array, b: Array
) -> _Solution:
    """Like `_apply_factors` for the results of `factor_triangle`, without its identity matrices."""
    if factors.expansion.shape[-2] > b.shape[-2]:
        return _apply_factors(backend, factors, b)
    xp, is_failed = backend.xp, _find_nonfinite_columns(backend, b)
    values = solve_upper(backend, factors.upper, b)
    regular = _Solution(values, xp.zeros_like(real(backend, values[..., :1, :])), is_failed)
    if backend.try_evaluate_any(is_pivoted) is False:
        return regular
    pairs = zip(_apply_factors(backend, factors, b), regular, strict=True)
    return _Solution(*(xp.where(per_matrix(is_pivoted), *pair) for pair in pairs))


def _finish_solution(
    backend: Backend,
    solution: _Solution,
    rank: Array,
    b_scales: Array | None,
    unit: Array | None = None,
) -> KernelResult:
    """Return the results of `lstsq`.

    Args:
        backend: The backend of the arrays.
        solution: That of the scaled problem.
        rank: As in `RankFactors`.
        b_scales: The factor by which `b` has been multiplied.
        unit: The factor by which the square roots of the weights have been divided.
    """
    xp, rank, squares = backend.xp, backend.cast(real(backend, rank), "int32"), solution.squares
    is_failed = per_matrix(rank < 0) | solution.is_failed
    values = _rescale(backend, solution.values, b_scales, inverse=True)
    for _ in range(2):
        squares = _rescale(backend, squares, b_scales, inverse=True)
        squares = squares if unit is None else squares * unit
    if backend.try_evaluate_any(is_failed) is not False:
        values, squares = (xp.where(is_failed, math.nan, x) for x in (values, squares))
    batch_zeros = xp.zeros_like(xp.any(is_failed | (squares < 0), axis=(-2, -1)), dtype=rank.dtype)
    return KernelResult((values, squares[..., 0, :], rank + batch_zeros))


def _solve_with_factors(
    backend: Backend, factors: RankFactors, b: Array, unit: Array | None = None
) -> KernelResult:
    b, scales = scale_into_range(backend, b)
    return _finish_solution(
        backend, _apply_factors(backend, factors, b), factors.rank, scales, unit
    )


def _factor_explicitly(
    backend: Backend, a: Array, weights: _RowWeights | None, rtol: float | None
) -> RankFactors:
    design = _weight_rows(backend, a, weights)
    if is_empty(design):
        xp, k = backend.xp, min(a.shape[-2:])
        zeros = xp.zeros_like(design)
        rank = xp.sum(zeros, axis=(-2, -1))
        return RankFactors(
            zeros[..., :k], zeros[..., :k, :k], adjoint(backend, zeros)[..., :k], rank
        )
    design, scales = scale_into_range(backend, design)
    find_constants = _bind_constant_finder(backend, a, weights)
    factors = factor_design(backend, design, _get_rtol(backend, rtol, a), find_constants)
    return factors._replace(expansion=_rescale(backend, factors.expansion, scales))


def solve_least_squares(
    backend: Backend, a: Array, b: Array, weights: Array | None = None, *, rtol: float | None
) -> KernelResult:
    rows = _prepare_weights(backend, weights)
    rhs, unit = _weight_rows(backend, b, rows), rows and rows.unit
    if is_empty(a, rhs) or backend.differentiates_bodies:
        factors = _factor_explicitly(backend, a, rows, rtol)
        return _solve_with_factors(backend, factors, rhs, unit)
    design, rtol = _weight_rows(backend, a, rows), _get_rtol(backend, rtol, a)
    if backend.has_chunks:
        r, projection, tail = backend.reduce_to_triangle(design, rhs)
        is_constant = find_constant_columns(backend, _mask_rows(backend, a, rows))
        flags = like(backend, is_constant[..., 0, :], r)
        solution, squares, rank = _SOLVE_TRIANGLE(r, flags, projection, rtol=rtol)
        return KernelResult((solution, squares + tail[..., 0, :], rank))
    r, projection, tail, a_scales, b_scales = backend.reduce_in_range(design, rhs)
    factors, is_pivoted = factor_triangle(backend, r, rtol, _bind_constant_finder(backend, a, rows))
    values, squares, is_failed = _solve_reduced(backend, factors, is_pivoted, projection)
    solution = _Solution(_rescale(backend, values, a_scales), squares + tail, is_failed)
    return _finish_solution(backend, solution, factors.rank, b_scales, unit)


def run_factor_stage(backend: Backend, a: Array, *, rtol: float | None) -> KernelResult:
    return KernelResult(tuple(_factor_explicitly(backend, a, None, rtol)))


def run_solution_stage(backend: Backend, *arrays: Array, rtol: float | None) -> KernelResult:
    *factors, b = arrays
    return _solve_with_factors(backend, RankFactors(*factors), b)


def _solve_triangle(
    backend: Backend, r: Array, is_constant: Array, b: Array, *, rtol: float
) -> KernelResult:
    factors, is_pivoted = factor_triangle(
        backend, r, rtol, lambda _: is_constant[..., None, :] != 0
    )
    solution = _solve_reduced(backend, factors, is_pivoted, b)
    return _finish_solution(backend, solution, factors.rank, None)


_SOLVE_TRIANGLE = Operator(
    "lstsq_triangle",
    ("r", "is_constant", "b"),
    "mn,n,mr->nr,r,",
    lambda *shapes, **options: None,
    _solve_triangle,
    result_dtypes=("same", "real", "int32"),
    named_results=lambda *results: results,
)
"""The last step of a tree of QR factorizations, as an operator so that it runs on whole chunks."""


def compute_covariance_root(
    backend: Backend, a: Array, weights: Array | None = None, *, rtol: float | None
) -> KernelResult:
    """Return `G` with `G Gᴴ = pinv(aᴴ W a)`, or zeros for a matrix with NaN or infinity."""
    xp, rows = backend.xp, _prepare_weights(backend, weights)
    if backend.has_chunks and not is_empty(a):
        # The solutions for the columns of an identity matrix are the pseudoinverse of R.
        r = backend.qr(_weight_rows(backend, a, rows), "r")[1]
        flags = like(backend, find_constant_columns(backend, _mask_rows(backend, a, rows)), r)
        identity = backend.make_identities(r[..., : r.shape[-2]])
        rtol = _get_rtol(backend, rtol, a)
        root, _, rank = _SOLVE_TRIANGLE(r, flags[..., 0, :], identity, rtol=rtol)
    else:
        factors = _factor_explicitly(backend, a, rows, rtol)
        inverse = solve_upper(backend, factors.upper, backend.make_identities(factors.upper))
        root = multiply(backend, factors.expansion, inverse)
        root = root if rows is None else divide_by_real(backend, root, rows.unit)
        rank = real(backend, factors.rank)
    return KernelResult((xp.where(per_matrix(rank < 0), 0, root),))
