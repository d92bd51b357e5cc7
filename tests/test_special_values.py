"""NaN, infinity and entries near the limits of a dtype give one outcome on every path."""

import math

import dask
import dask.array as da
import numpy as np
import pytest
import torch
from calls import parts
from hypothesis import given, settings
from hypothesis import strategies as st
from support import LIBRARIES, to_numpy

import anyops


def make_path(library_name, count):
    def call(function, *arrays):
        stacks = (np.tile(x, (count, 1, 1)) if count else x for x in arrays)
        results = map(to_numpy, parts(function(*map(LIBRARIES[library_name], stacks))))
        return [x[-1] if count else x for x in results]

    return call


def call_under_vmap(function, *arrays):
    return [
        to_numpy(x)[0]
        for x in parts(torch.vmap(function)(*(torch.tensor(x[None]) for x in arrays)))
    ]


def call_on_tiles(function, *arrays):
    with dask.config.set({"array.chunk-size": "8B"}):
        results = parts(function(*(da.from_array(x, chunks=1) for x in arrays)))
    return dask.compute(*results, scheduler="sync")


PATHS = {
    "numpy": make_path("numpy", 0),
    "numpy-small-batch": make_path("numpy", 10),
    "numpy-stack": make_path("numpy", 2000),
    "dask-tiled": call_on_tiles,
    "torch": make_path("torch", 0),
    "torch-vmap": call_under_vmap,
    "jax": make_path("jax", 0),
    "strict": make_path("strict", 0),
}


@pytest.fixture(params=PATHS)
def call(request):
    return PATHS[request.param]


@pytest.mark.parametrize(
    "matrix",
    [
        [[0, 1], [math.nan, 1]],
        [[math.nan, 0], [0, 0]],
        [[math.inf, 0], [0, 1]],
        [[1, -math.inf], [0, 1]],
    ],
)
def test_a_nonfinite_matrix_gives_nan_without_an_error(call, matrix):
    a = np.array(matrix)
    lu, pivots = call(anyops.lu_factor, a)
    assert pivots.tolist() == [1, 2]
    for x in lu, *call(anyops.inv, a), *call(anyops.slogdet, a):
        assert np.isnan(x).all()


def test_complex_entries_near_overflow(call):
    z = np.array([[1e308 + 1e308j]])
    np.testing.assert_allclose(call(anyops.solve, z, z / 2)[0], [[0.5]])
    sign, logabsdet = call(anyops.slogdet, 1.3 * z)
    np.testing.assert_allclose(sign, (1 + 1j) / math.sqrt(2))
    np.testing.assert_allclose(logabsdet, math.log(1.3e308) + math.log(2) / 2)


def test_a_pivot_whose_reciprocal_is_subnormal(call):
    a = np.float32(2.0**125 * np.array([[4, 1], [2, 3]]))
    for function in anyops.solve, solve_in_two_calls:
        np.testing.assert_allclose(call(function, a, a.sum(1, keepdims=True))[0], 1, rtol=1e-6)


def test_elimination_does_not_overflow(call):
    a = 1e308 * np.array([[1, 1], [-1, 1]])
    np.testing.assert_allclose(call(anyops.solve, a, a[:, :1])[0], [[1], [0]], atol=1e-15)


def test_equilibration_keeps_a_subnormal_column():
    a = np.float32([[1e-40, 1e10], [0, 1]])
    for name in "numpy", "numpy-stack", "strict":
        np.testing.assert_allclose(
            PATHS[name](anyops.slogdet, a), [1, math.log(a[0, 0])], rtol=1e-6
        )


def solve_in_two_calls(a, b):
    return anyops.lu_solve(*anyops.lu_factor(a), b, on_error="nan")


def compute_everything(a, b):
    return (
        anyops.solve(a, b, on_error="nan"),
        *anyops.slogdet(a),
        solve_in_two_calls(a, b),
        anyops.cholesky(a, on_error="nan"),
    )


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@settings(max_examples=20)
@given(
    scale=st.sampled_from(["subnormal", "small", "unit", "huge"]),
    special=st.sampled_from([None, None, "dependent", math.nan, math.inf, -math.inf]),
    row=st.integers(0, 2),
    column=st.integers(0, 2),
)
def test_paths_agree(dtype, scale, special, row, column):
    info = np.finfo(dtype)
    scales = {
        "subnormal": info.tiny / 64,
        "small": info.tiny * 4096,
        "unit": 1,
        "huge": info.max / 6,
    }
    a = np.array([[5, 1, 2], [1, 4, -1], [2, -1, 3]], dtype)
    if dtype == "complex128":
        a[np.triu_indices(3, 1)] *= 0.5 + 1j
    if special == "dependent":
        a[row] = a[(row + 1) % 3] * 0.75
    a *= scales[scale]
    b = a[:, :1].copy()
    if isinstance(special, float):
        a[row, column] = special
    expected = PATHS["numpy"](compute_everything, a, b)
    if special is None:
        np.testing.assert_allclose(expected[0], [[1], [0], [0]], atol=1e-4)
    # Dask's tiles run NumPy's kernels, and JAX's CPU runtime flushes subnormal numbers to zero.
    for name in "numpy-small-batch", "numpy-stack", "strict", "torch-vmap", "jax":
        if scale == "subnormal" and name == "jax":
            continue
        for actual, reference in zip(PATHS[name](compute_everything, a, b), expected, strict=True):
            atol = 1e-4 * np.abs(reference).max() if np.isfinite(reference).all() else 0
            np.testing.assert_allclose(actual, reference, rtol=1e-4, atol=atol, err_msg=name)
