"""Polynomial approximations, derived from Taylor series by Chebyshev economization."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from anyops.engine.ir.elementary.floats import make_constant_like
from anyops.engine.ir.values import Value

_TAYLOR_TERM_COUNT = 32
_MIN_SPLIT_LENGTH = 7


class Series(NamedTuple):
    """A Taylor series at 0, for arguments from `low` to `high`."""

    get_coefficient: Callable[[int], float]
    low: float
    high: float


@cache
def economize_series(series: Series, tolerance: float) -> tuple[float, ...]:
    """Return the coefficients of a nearly minimax polynomial with an error below `tolerance`.

    Subtracting a multiple of the interval's monic Chebyshev polynomial of degree n removes the
    term of that degree, and changes the value by at most `2 * (width / 4)**n` times the multiple.
    """
    center, quarter_width = (series.low + series.high) / 2, (series.high - series.low) / 4
    chebyshev = [[2.0], [-center, 1.0]]
    while len(chebyshev) < _TAYLOR_TERM_COUNT:
        terms = zip([0, *chebyshev[-1]], [*chebyshev[-1], 0], [*chebyshev[-2], 0, 0], strict=True)
        chebyshev.append([a - center * b - quarter_width**2 * c for a, b, c in terms])
    coefficients = [series.get_coefficient(degree) for degree in range(_TAYLOR_TERM_COUNT)]
    for degree in range(_TAYLOR_TERM_COUNT - 1, 0, -1):
        leading = coefficients[degree]
        tolerance -= 2 * quarter_width**degree * abs(leading)
        if tolerance < 0:
            break
        pairs = zip(coefficients[:-1], chebyshev[degree][:-1], strict=True)
        coefficients = [a - leading * b for a, b in pairs]
    return tuple(coefficients)


def evaluate_series(series: Series, x: Value, tolerance: float) -> Value:
    """Return the sum of `series` at `x`, with an absolute truncation error below `tolerance`."""
    coefficients = economize_series(series, tolerance)
    if len(coefficients) < _MIN_SPLIT_LENGTH:
        return _evaluate_polynomial(coefficients, x)
    # The even and the odd terms are two chains of half the latency. The last step rounds most.
    constant, *higher = coefficients
    even, odd = (_evaluate_polynomial(higher[start::2], x * x) for start in (0, 1))
    return odd.fma(x, even).fma(x, constant)


def _evaluate_polynomial(coefficients: Sequence[float], x: Value) -> Value:
    *lower, leading = coefficients
    total = make_constant_like(x, leading)
    for coefficient in reversed(lower):
        total = total.fma(x, coefficient)
    return total
