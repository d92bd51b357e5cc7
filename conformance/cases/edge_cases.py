"""Inputs at the limits of floating point, whose expected results are known exactly."""

from collections.abc import Callable, Iterator
from math import inf, log, nan
from typing import Any, NamedTuple

import numpy as np

type Matrix = Any


class EdgeCase(NamedTuple):
    description: str
    args: tuple[Matrix, ...]
    expected: tuple[Any, ...]
    """Each output, to four digits. A scalar is broadcast, and None skips the comparison."""
    fails: bool = False
    """Whether the call raises unless it has `on_error="nan"`."""


def _list_singular_matrices(info: np.finfo[Any]) -> Iterator[tuple[str, Matrix]]:
    yield "proportional rows", [[2, 4], [3, 6]]
    yield "linearly dependent rows", [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
    yield "a pivot of rounding noise", [[1, 1], [1, 1 + 2 * float(info.eps)]]


_NONFINITE_MATRICES = (
    ("NaN below a zero", [[0, 1], [nan, 1]]),
    ("NaN beside a zero pivot", [[nan, 0], [0, 0]]),
    ("an infinite pivot", [[inf, 0], [0, 1]]),
)


def _list_inv_examples(info: np.finfo[Any]) -> Iterator[EdgeCase]:
    for description, a in _list_singular_matrices(info):
        yield EdgeCase(description, (a,), (nan,), fails=True)
    for description, a in _NONFINITE_MATRICES:
        yield EdgeCase(description, (a,), (nan,))


def _list_solve_examples(info: np.finfo[Any]) -> Iterator[EdgeCase]:
    for edge_case in _list_inv_examples(info):
        yield edge_case._replace(args=(*edge_case.args, np.ones((len(edge_case.args[0]), 1))))
    large = 1 / (8 * float(info.eps))
    a = np.array([[1, large, large], [1, 1, 0], [1, 0, 1]])
    yield EdgeCase("badly scaled rows", (a, a.sum(1, keepdims=True)), (1,))
    a = np.array([[4, 1], [2, 3]]) / (2 * float(info.tiny))
    yield EdgeCase("a pivot with a subnormal reciprocal", (a, a.sum(1, keepdims=True)), (1,))


def _list_slogdet_examples(info: np.finfo[Any]) -> Iterator[EdgeCase]:
    for description, a in _list_singular_matrices(info):
        yield EdgeCase(description, (a,), (0, -inf))
    for description, a in _NONFINITE_MATRICES:
        yield EdgeCase(description, (a,), (nan, nan))
    large = 0.75 * float(info.max)
    a = [[large, large], [-large, large]]
    yield EdgeCase("an elimination that overflows", (a,), (1, 2 * log(large) + log(2)))


def _list_cholesky_examples(info: np.finfo[Any]) -> Iterator[EdgeCase]:
    x = [[1, 1], [1, 1 + 2 * float(info.eps)]]
    yield EdgeCase("a pivot of rounding noise", (x,), (nan,), fails=True)


def _list_jitter_examples(info: np.finfo[Any]) -> Iterator[EdgeCase]:
    noise, jitter = float(info.eps) / 4, 1e-10 if info.bits == 64 else 1e-6
    x = np.diag([0.5, -noise, 0.7])
    yield EdgeCase("a negative diagonal entry of rounding noise", (x,), (None, jitter))
    x = np.array([[1, 0, 0], [0, noise, 2 * noise], [0, 2 * noise, noise]]) * 3
    yield EdgeCase("positive diagonal entries of rounding noise", (x,), (None, jitter))


def _list_fusion_examples(info: np.finfo[Any]) -> Iterator[EdgeCase]:
    large, y = 16 / float(info.eps), np.ones((2, 1))
    yield EdgeCase("one dominant product", ([[large, 1]], y), (2 * large,))
    yield EdgeCase("one nonzero product", ([[0.1, 0]], 0.7 * y), (0,))


EDGE_CASES: dict[str, Callable[[np.finfo[Any]], Iterator[EdgeCase]]] = {
    "cholesky": _list_cholesky_examples,
    "cholesky_jitter": _list_jitter_examples,
    "fusion_squared_mat_sub": _list_fusion_examples,
    "inv": _list_inv_examples,
    "slogdet": _list_slogdet_examples,
    "solve": _list_solve_examples,
}
"""For each operator, a function from a dtype's `finfo` to the edge cases."""
