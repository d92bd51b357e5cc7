"""Cheap, conservative tests that an operator's body would accept every matrix as it is.

`False` decides nothing: it only sends the call to the body. Callers ignore floating-point errors.
"""

import math
from collections.abc import Callable

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.dtypes import get_float_limits
from anyops.core.tolerances import get_cholesky_rtol, get_lu_rtol

_MAX_LIST_SIZE = 40
"""Below this many entries, a Python loop is faster than a NumPy reduction."""
_PYTHON_FLOAT = np.dtype(float)
_MAX_DOT_SIZE = 10_000
"""For more entries, NumPy's BLAS would start threads that compete with SciPy's."""

type Screen = Callable[[HostArray], bool]


def sum_squares(x: HostArray) -> float:
    """Return the sum of the squared moduli of all entries."""
    parts = x.ravel("K")
    if parts.size < _MAX_LIST_SIZE and parts.dtype is _PYTHON_FLOAT:
        return (norm := math.hypot(*parts.tolist())) * norm
    if parts.dtype.kind == "c":
        parts = parts.view(parts.real.dtype)
    if parts.size <= _MAX_DOT_SIZE:
        return float(parts.dot(parts))
    head_size = parts.size % _MAX_DOT_SIZE
    head, rows = parts[:head_size], parts[head_size:].reshape(-1, _MAX_DOT_SIZE)
    return sum(np.vecdot(rows, rows).tolist(), float(head.dot(head)))


def make_diagonal_screen(dtype: str) -> Screen:
    """Return a test that every diagonal entry of a stack has a normal reciprocal."""
    (_, min_pivot, max_pivot), is_real = get_float_limits(dtype), np.dtype(dtype).kind == "f"

    def is_regular(matrices: HostArray) -> bool:
        diagonal = matrices.diagonal(0, -2, -1)
        if not is_real or diagonal.size >= _MAX_LIST_SIZE:
            magnitudes = abs(diagonal).ravel()  # The arg functions are the fastest reductions.
            smallest, largest = magnitudes.argmin(), magnitudes.argmax()
            low: float = magnitudes.item(smallest)
            high: float = magnitudes.item(largest)
            return min_pivot <= low and high <= max_pivot
        for pivot in diagonal.ravel().tolist():  # noqa: SIM110  # Faster than a generator.
            if not min_pivot <= abs(pivot) <= max_pivot:
                return False
        return True

    return is_regular


def make_cholesky_screen(
    dtype: str, rtol: float | None, shape: tuple[int, ...]
) -> Callable[[HostArray, HostArray], bool]:
    """Return a test of `(x, factor)`."""
    is_real, cutoff = np.dtype(dtype).kind == "f", 2 * get_cholesky_rtol(rtol, dtype)
    min_pivot = get_float_limits(dtype).min_pivot

    def test_as_lists(x: HostArray, factor: HostArray) -> bool:
        roots = factor.diagonal().tolist()
        for entry in reversed(x.diagonal().tolist()):
            if not (root := roots.pop()) * root > cutoff * entry:
                return False
        return True

    def test_as_arrays(x: HostArray, factor: HostArray) -> bool:
        if x.size <= _MAX_DOT_SIZE:  # The norm of the stack bounds each entry, in fewer calls.
            all_roots = factor.diagonal(0, -2, -1).real.ravel()
            root = all_roots.item(all_roots.argmin())
            if root * root > cutoff * math.sqrt(sum_squares(x) + min_pivot):
                return True
        entries, roots = x.diagonal(0, -2, -1), factor.diagonal(0, -2, -1)
        if not is_real:  # LAPACK ignores the imaginary part, where the body rejects NaN.
            entries, roots = entries.real + 0 * entries.imag, roots.real
        ratios = (entries / np.square(roots)).ravel()
        return bool(ratios.item(ratios.argmax()) * cutoff < 1)  # `argmax` finds NaN.

    return (
        test_as_lists
        if is_real and len(shape) == 2 and shape[0] < _MAX_LIST_SIZE // 2
        else test_as_arrays
    )


def make_lu_screen(
    dtype: str, rtol: float | None, shape: tuple[int, ...] = (), *, is_pivoted: bool = True
) -> Screen:
    """Return a test that LU factors are finite, and that no pivot is extreme or near `rtol`.

    The `shape` of the factors, where it is known, may select a faster test. `is_pivoted` tells
    that they come from partial pivoting, which keeps `|L| <= √2`.
    """
    cutoff, min_pivot = 2 * get_lu_rtol(rtol, dtype), get_float_limits(dtype).min_pivot
    has_regular_diagonal = make_diagonal_screen(dtype)

    def test_pivots(lu: HostArray, square: float, smallest: float) -> bool:
        """`square` is the sum of all squares, and `smallest` the least modulus of a pivot."""
        if smallest > cutoff * square + min_pivot:  # `square` bounds the sum of a pivot's terms.
            return True
        max_sum = math.sqrt(2 * lu.shape[-1] * (square + min_pivot)) if is_pivoted else math.inf
        if smallest > cutoff * max_sum + min_pivot:
            return True
        if not (has_regular_diagonal(lu) and np.isfinite(lu).all()):
            return False
        if not cutoff:
            return True
        magnitudes = abs(lu)
        sums = np.einsum("...jp,...pj->...j", np.tril(magnitudes, -1), magnitudes)
        return bool((magnitudes.diagonal(0, -2, -1) > cutoff * sums).all())

    def is_regular(lu: HostArray) -> bool:
        square, diagonal = sum_squares(lu), lu.diagonal(0, -2, -1)
        if diagonal.size < _MAX_LIST_SIZE // 4 and square < math.inf:
            smallest = min(map(abs, diagonal.ravel().tolist()))
        else:
            magnitudes = abs(diagonal).ravel()
            smallest = magnitudes.item(magnitudes.argmin())
        return test_pivots(lu, square, smallest)

    def test_one_matrix(lu: HostArray) -> bool:
        entries = lu.ravel("K")
        square, pivots = float(entries.dot(entries)), entries[:: shape[0] + 1]
        if len(pivots) < _MAX_LIST_SIZE // 2:
            smallest = min(map(abs, pivots.tolist()))
        else:
            smallest = abs(pivots.item(abs(pivots).argmin()))
        return test_pivots(lu, square, smallest)

    def test_as_list(lu: HostArray) -> bool:
        entries = lu.ravel("K").tolist()
        square, smallest = math.sumprod(entries, entries), min(map(abs, entries[:: shape[0] + 1]))
        return test_pivots(lu, square, smallest)

    is_one_square = len(shape) == 2 and shape[0] == shape[1]
    is_short = is_one_square and shape[0] ** 2 <= _MAX_DOT_SIZE and np.dtype(dtype).kind == "f"
    if is_short and shape[0] ** 2 < _MAX_LIST_SIZE and dtype == "float64":
        return test_as_list
    return test_one_matrix if is_short else is_regular


def compute_max_log_condition(dtype: str, rtol: float | None, n: int) -> float:
    """Return the log of a condition number below which no pivot of `getrf` is near `rtol`.

    Partial pivoting keeps `|L| <= √2`. So a pivot is at least `1 / (√(2n) ‖A⁻¹‖)`, and the sum of
    its terms is at most `growth**(n - 1) ‖A‖`.
    """
    growth = 2 if np.dtype(dtype).kind == "f" else 1 + math.sqrt(2)
    cutoff = 2 * max(get_lu_rtol(rtol, dtype), get_lu_rtol(None, dtype))
    return -math.log(cutoff * math.sqrt(2 * n)) - (n - 1) * math.log(growth)
