"""Every usual form of input gives the result of clean input, and nothing is lost silently."""

import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import xarray as xr
import zarr
from calls import FLOATING, LOGICAL, SPECTRAL, call, parts
from support import assert_close, to_numpy

import anyops

every_operator = pytest.mark.parametrize("name", FLOATING + SPECTRAL + LOGICAL)


def test_the_calls_cover_every_operator():
    names = {*FLOATING, *SPECTRAL, *LOGICAL, "tril_indices", "triu_indices"}
    assert names == set(anyops.operators)


def _read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def _unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


FORMS = {
    "read-only": _read_only,
    "strided": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "fortran": np.asfortranarray,
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": _unaligned,
    "unmasked": np.ma.masked_array,
    "list": np.ndarray.tolist,
    "list of arrays": list,
    "xarray": xr.DataArray,
}


@every_operator
@pytest.mark.parametrize(("batch", "n"), [((), 3), ((3,), 4), ((7, 43), 5), ((2,), 70)])
def test_forms_of_numpy_input(name, batch, n, tmp_path):
    op, (arrays, options) = anyops.operators[name], call(name, batch, n)
    before, expected = [x.copy() for x in arrays], op(*arrays, **options)

    def mapped(x):
        np.save(path := tmp_path / f"{id(x)}.npy", x)
        return np.load(path, mmap_mode="r")

    for form in (*FORMS.values(), mapped):
        result = op(*map(form, arrays), **options)
        assert_close(result, expected)
        assert all(type(x) is np.ndarray and x.flags.writeable for x in parts(result))
    assert all(map(np.array_equal, arrays, before, strict=True))
    assert not any(np.shares_memory(x, y) for x in parts(expected) for y in arrays)


@every_operator
@pytest.mark.filterwarnings("ignore:the matrix subclass:PendingDeprecationWarning")
def test_frames_and_matrices(name):
    op, (arrays, options) = anyops.operators[name], call(name, ())
    for form in (pd.DataFrame, lambda x: pd.DataFrame(x).astype("Float64"), np.matrix):
        assert_close(op(form(arrays[0]), *arrays[1:], **options), op(*arrays, **options))


@every_operator
@pytest.mark.parametrize(("batch", "n"), [((0,), 3), ((2,), 0)])
def test_empty_input(library, name, batch, n):
    op, (arrays, options) = anyops.operators[name], call(name, batch, n)
    result, specs = op(*map(library, arrays), **options), anyops.infer(op, *arrays, **options)
    assert [to_numpy(x).shape for x in parts(result)] == [spec.shape for spec in parts(specs)]


def test_empty_matrices_keep_their_meaning(library):
    assert_close(anyops.slogdet(library(np.ones((2, 0, 0)))), ([1, 1], [0, 0]))
    assert_close(
        anyops.matmul(library(np.ones((2, 0))), library(np.ones((0, 3)))), np.zeros((2, 3))
    )
    assert_close(anyops.lu_unpack(library(np.ones((3, 0))), []).P, np.eye(3))


@pytest.mark.parametrize("name", [name for name in FLOATING + LOGICAL if len(call(name)[0]) > 1])
def test_host_data_joins_the_other_library(library, name):
    op, ((first, *rest), options) = anyops.operators[name], call(name)
    for form in (FORMS["reversed"], FORMS["swapped"], FORMS["list"]):
        result = op(library(first), *map(form, rest), **options)
        assert type(parts(result)[0]) is type(library(first))
        assert_close(result, op(first, *rest, **options))
    with pytest.raises(TypeError, match=rf"^{name}: \w+ is a torch array and \w+ is a jax array"):
        op(torch.from_numpy(first), *map(jnp.asarray, rest), **options)


@pytest.mark.parametrize(
    ("x", "y", "solved", "multiplied"),
    [
        ("float32", "float64", "float64", "float64"),
        ("float32", "complex64", "complex64", "complex64"),
        ("float64", "complex64", "complex128", "complex128"),
        ("float16", "float16", "float16", "float16"),
        ("float16", "float32", "float32", "float32"),
        ("float32", "int64", "float32", "float32"),
        ("float16", "bool", "float16", "float16"),
        ("int8", "uint8", "float64", "int16"),
        ("bool", "bool", "float64", "float64"),
        ("float32", [1.0, 2.0], "float32", "float32"),
        ("float32", [1j, 2], "complex64", "complex64"),
        ("int8", [1.5, 2], "float64", "float64"),
        ("int8", [300, 2], "float64", "int64"),
    ],
)
def test_promotion(x, y, solved, multiplied):
    arrays = np.eye(2, dtype=x), np.ones(2, y) if isinstance(y, str) else y
    for op, dtype in (anyops.solve, solved), (anyops.matmul, multiplied):
        assert op(*arrays).dtype == dtype
        assert_close(op(*arrays), arrays[1])


def test_integers_take_the_default_float_of_the_moment():
    tensor = torch.eye(2, dtype=torch.int32)
    assert anyops.inv(tensor).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert anyops.inv(tensor).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert anyops.inv(tensor.bfloat16()).dtype == torch.bfloat16


def test_pivots_of_any_integer_dtype_are_never_narrowed():
    (lu, pivots), _ = call("lu_unpack", (40,))
    for dtype in "uint8", "int8", "int64", "uint64":
        assert_close(anyops.lu_unpack(lu, pivots.astype(dtype)), anyops.lu_unpack(lu, pivots))
    with pytest.raises(ValueError, match=r"pivots\[0, 0\] holds 42949672"):
        anyops.lu_unpack(lu, pivots + np.int64(2**32))
    with jax.enable_x64(False), pytest.raises(ValueError, match="too large for int32"):
        anyops.lu_unpack(jnp.asarray(lu), pivots + np.int64(2**32))


@pytest.fixture(scope="module")
def refused():
    x = np.eye(3)
    return [
        (np.ma.masked_array(x, x == 0), r"has masked entries.*\.filled\("),
        (list(np.ma.masked_array(x, x == 0)), "has masked entries"),
        (scipy.sparse.csr_array(x), r"is a SciPy sparse matrix\. Pass \w+\.toarray\(\)"),
        (torch.eye(3).to_sparse(), r"is a sparse tensor\. Pass \w+\.to_dense\(\)"),
        (zarr.array(x), r"is a zarr array on disk\. Pass dask\.array\.from_array"),
        (xr.DataArray(da.eye(3)), r'is an xarray .*apply_ufunc\(\.\.\., dask="allowed"\)'),
        (list(da.eye(3)), "is a list of dask arrays"),
        (x.astype(str), "must hold bools, integers or floats, got dtype str"),
        (None, "must be an array or hold numbers, got NoneType"),
        (pd.DataFrame([[1, pd.NA]], dtype="Float64"), "must be an array or hold numbers"),
    ]


@every_operator
def test_refused_input(name, refused):
    op, ((_, *rest), options) = anyops.operators[name], call(name, ())
    for value, message in refused:
        with pytest.raises(TypeError, match=rf"^{name}: \w+(\[0\])? {message}"):
            op(value, *rest, **options)
    with pytest.raises(ValueError, match=rf"^{name}: \w+ must be rectangular"):
        op([[1, 2], [3]], *rest, **options)


@pytest.mark.parametrize("name", FLOATING)
def test_long_double_is_refused(name):
    (_, *rest), options = call(name)
    with pytest.raises(TypeError, match=rf"^{name}: \w+ has the long double dtype float128"):
        anyops.infer(anyops.operators[name], anyops.Spec((2, 3, 3), "float128"), *rest, **options)
