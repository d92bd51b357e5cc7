"""A conversion that would drop a unit, a mask, a gradient or a dtype raises `TypeError`."""

from collections import deque, namedtuple

import astropy.units
import dask.array as da
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pint
import pytest
import torch
import unyt
import xarray as xr
from astropy.nddata import CCDData, NDDataArray
from astropy.table import Column
from astropy.utils.masked import Masked
from calls import FLOATING, LOGICAL, call
from support import assert_close
from unyt.dask_array import unyt_from_dask

import anyops

QUANTITY_TYPES = {"astropy": astropy.units.Quantity, "pint": pint.Quantity, "unyt": unyt.unyt_array}
quantity_types = pytest.mark.parametrize("quantity", QUANTITY_TYPES.values(), ids=QUANTITY_TYPES)
batches = pytest.mark.parametrize("batch", [(), (2000,)])


def assert_rejected_everywhere(convert, message, batch):
    """Pass `convert(x)` for each floating operand `x` of each operator in turn."""
    for name in FLOATING + LOGICAL:
        if batch and name in ("lu_solve", "lu_unpack"):  # Tiling is faster than factoring each.
            arrays, options = call(name, ())
            arrays = [np.tile(x, (*batch, *[1] * x.ndim)) for x in arrays]
        else:
            arrays, options = call(name, batch)
        for index in (index for index, x in enumerate(arrays) if x.dtype.kind == "f"):
            operands = [convert(x) if i == index else x for i, x in enumerate(arrays)]
            with pytest.raises(TypeError, match=rf"^{name}: \w+\S* {message}"):
                anyops.operators[name](*operands, **options)


@batches
@quantity_types
def test_units_are_rejected(quantity, batch):
    message = r"has the unit '(km|kilometer)'.*\.(to_value|m_as)\(unit\)"
    for wrap in (lambda x: x, lambda x: [x], lambda x: deque([x]), xr.DataArray, da.from_array):
        assert_rejected_everywhere(lambda x, wrap=wrap: wrap(quantity(x, "km")), message, batch)


@quantity_types
def test_units_are_rejected_beside_every_library(library, quantity):
    with pytest.raises(TypeError, match=r"^solve: b has the unit"):
        anyops.solve(library(np.eye(2)), quantity([1000.0, 1000], "m"))
    with pytest.raises(TypeError, match=r"^solve: b\[1\] has the unit"):
        anyops.solve(library(np.eye(2)), [1.0, quantity([1.0, 2], "m")[0]])
    with pytest.raises(TypeError, match="the cotangent has the unit"):
        anyops.vjp(anyops.inv, library(np.eye(2)))[1](quantity(np.eye(2), "m"))


@quantity_types
def test_only_unscaled_dimensionless_quantities_are_accepted(quantity):
    assert_close(anyops.inv(quantity(2 * np.eye(2), "")), np.eye(2) / 2)
    with pytest.raises(TypeError, match="has the unit"):
        anyops.inv(quantity(np.eye(2), "%"))


def test_units_of_other_containers_are_rejected():
    identity = np.eye(2)
    assert_close(anyops.inv(unyt_from_dask(da.eye(2), "dimensionless")), identity)
    for value in (
        unyt_from_dask(da.eye(2), "km"),
        Column(identity, unit="km"),
        CCDData(identity, unit="km"),
        np.ma.masked_array(identity * astropy.units.km),
    ):
        with pytest.raises(TypeError, match=r"^inv: a has the unit 'km'"):
            anyops.inv(value)


def test_metadata_and_column_names_are_not_units():
    names = ["unit", "units", "mask", "requires_grad"]
    assert_close(anyops.inv(pd.DataFrame(np.eye(4), columns=names)), np.eye(4))
    assert_close(anyops.solve(np.eye(4), pd.Series(np.ones(4), names)), np.ones(4))
    assert_close(anyops.inv(xr.DataArray(np.eye(2), attrs={"units": "K"})), np.eye(2))


@batches
@pytest.mark.parametrize(
    "apply_mask",
    [
        Masked,
        lambda x, mask: CCDData(x, mask=mask, unit=""),
        lambda x, mask: NDDataArray(x, mask=mask),
        lambda x, mask: [Masked(x, mask)],
        lambda x, mask: xr.DataArray(Masked(x, mask)),
    ],
)
def test_masks_are_rejected(apply_mask, batch):
    assert_rejected_everywhere(lambda x: apply_mask(x, x == x.max()), "has masked entries", batch)
    result = anyops.inv(apply_mask(2 * np.eye(2), np.zeros((2, 2), bool)))
    assert_close(result.squeeze(), np.eye(2) / 2)


@pytest.mark.parametrize(("batch", "chunks"), [((), 1), ((), -1), ((2000,), (500, 2, 2))])
def test_masked_dask_chunks(batch, chunks):
    x = da.from_array(np.tile(2 * np.eye(2), (*batch, 1, 1)), chunks)
    masked = da.ma.masked_equal(x, 0)
    (gradient,) = anyops.vjp(anyops.cholesky, x)[1](masked)
    for result in anyops.cholesky(masked), anyops.matmul(x, masked), gradient:
        with pytest.raises(TypeError, match=r"has masked entries.*dask\.array\.ma\.filled\(x, "):
            result.compute(scheduler="sync")
    assert_close(anyops.inv(da.ma.filled(masked, 0)), x / 4)
    assert_close(anyops.inv(da.ma.masked_equal(x, 7)), x / 4)


class MockTensor:
    """Converts as PaddlePaddle's tensor does: without its gradient, and bfloat16 as its bits."""

    def __init__(self, array, dtype="float64", **attributes):
        self.array, self.shape, self.dtype = array, array.shape, f"paddle.{dtype}"
        vars(self).update(attributes)

    def __array__(self, dtype=None, copy=None):
        if self.dtype == "paddle.bfloat16":
            return (self.array.astype("float32").view("uint32") >> 16).astype("uint16")
        return self.array


@batches
@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"stop_gradient": False}, r"requires a gradient.*\.detach\(\)"),
        ({"requires_grad": True}, r"requires a gradient.*\.detach\(\)"),
        ({"dtype": "bfloat16"}, "bfloat16.*Convert it to float32"),
    ],
)
def test_tensors_without_a_backend(attributes, message, batch):
    message = rf"is a \w+ tensor .*{message}"
    assert_rejected_everywhere(lambda x: MockTensor(x, **attributes), message, batch)
    assert_rejected_everywhere(lambda x: [MockTensor(x, **attributes)], message, batch)


@pytest.mark.parametrize("dtype", ["float32", "uint16"])
def test_plain_tensors_without_a_backend_are_converted(dtype):
    x = MockTensor(2 * np.eye(2, dtype=dtype), dtype, stop_gradient=True, requires_grad=False)
    assert_close(anyops.inv(x), np.eye(2) / 2)


@batches
def test_named_tuple_of_results_is_rejected(library, batch):
    x = library(np.tile(np.eye(2), (*batch, 1, 1)))
    with pytest.raises(TypeError, match=r"^cholesky_logdet: factor is a JitterResult.*r\.factor"):
        anyops.cholesky_logdet(anyops.cholesky_jitter(x))
    with pytest.raises(TypeError, match=r"^solve: b is a SlogdetResult.*b\.sign, b\.logabsdet"):
        anyops.solve(x, anyops.slogdet(x))
    assert_close(anyops.solve(np.eye(2), namedtuple("Point", "x y")(1, 2)), [1, 2])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_are_rejected(layout):
    def nest(x):
        return torch.nested.nested_tensor([torch.tensor(x)] * 2, layout=layout)

    assert_rejected_everywhere(nest, r"is a nested tensor.*\.unbind\(\)", ())


@batches
@pytest.mark.filterwarnings("ignore:ComplexHalf support is experimental")
@pytest.mark.parametrize(
    ("convert", "dtype", "advised_dtype"),
    [
        (lambda x: torch.tensor(x).to(torch.float8_e4m3fn), "float8_e4m3fn", "float32"),
        (lambda x: torch.tensor(x).to(torch.complex32), "complex32", "complex64"),
        (lambda x: jnp.asarray(x, jnp.float8_e5m2), "float8_e5m2", "float32"),
    ],
)
def test_narrow_floats_are_rejected(convert, dtype, advised_dtype, batch):
    assert_rejected_everywhere(convert, f"has dtype {dtype}.*it to {advised_dtype}$", batch)
