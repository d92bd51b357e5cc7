"""Stacks may have as many axes as NumPy allows."""

import numpy as np
import pytest
from calls import FLOATING, LOGICAL, call, parts
from support import LIBRARIES, assert_close, to_numpy

import anyops


def insert_axes(x, count):
    """Insert `count` axes of size 1 between the first two."""
    return x.reshape(x.shape[0], *[1] * count, *x.shape[1:])


@pytest.mark.parametrize("name", FLOATING + LOGICAL)
@pytest.mark.parametrize(
    ("library_name", "batch", "count"),
    [
        ("numpy", (2, 3), 38),
        ("numpy", (2, 3), 60),
        ("numpy", (40, 50), 38),
        ("torch", (2, 3), 38),
        ("dask", (2, 3), 20),
    ],
)
def test_many_batch_axes(name, library_name, batch, count):
    op, (arrays, options) = anyops.operators[name], call(name, batch)
    expanded = [LIBRARIES[library_name](insert_axes(x, count)) for x in arrays]
    if len(arrays) > 1 and not name.startswith("lu_"):  # Broadcast along the first batch axis.
        arrays, expanded = [arrays[0][0], *arrays[1:]], [expanded[0][0], *expanded[1:]]

    def assert_matches(actual, expected):
        for x, y in zip(parts(actual), parts(expected), strict=True):
            if y is not None:
                assert x.ndim == y.ndim + count
                assert_close(to_numpy(x).squeeze(), y)

    result, expected = op(*expanded, **options), op(*arrays, **options)
    assert_matches(result, expected)
    if name in FLOATING:
        gradients = anyops.vjp(op, *expanded, **options)[1](result)
        assert_matches(gradients, anyops.vjp(op, *arrays, **options)[1](expected))


def test_stack_of_vectors_with_64_axes():
    b = np.ones((*[1] * 62, 5, 2))
    x, pullback = anyops.vjp(anyops.solve, 2 * np.eye(2), b, vector=True)
    assert (x.shape, pullback(b)[1].shape) == (b.shape, b.shape)
    assert_close(x.ravel(), np.full(10, 0.5))


@pytest.mark.parametrize("name", FLOATING + LOGICAL)
def test_many_empty_batch_axes(name):
    op, (arrays, options) = anyops.operators[name], call(name, (0,) * 40)
    assert all(x.shape[:40] == (0,) * 40 for x in parts(op(*arrays, **options)))


@pytest.mark.parametrize("library_name", ["numpy", "torch", "dask"])
def test_error_index_is_in_the_original_batch(library_name):
    a = np.tile(np.eye(2), (2, 3, 1, 1))
    a[1, 2] = 0
    with pytest.raises(anyops.SingularMatrixError) as caught:
        to_numpy(anyops.solve(LIBRARIES[library_name](insert_axes(a, 20)), [1, 1]))
    assert caught.value.index == (1, *[0] * 20, 2)
