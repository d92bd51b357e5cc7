"""Conversion of host data to NumPy arrays, which raises where it would lose information."""

import numbers
import re
from collections import UserList, deque
from collections.abc import Callable

import numpy as np

from anyops.core.aliases import Array, HostArray

_ON_DISK_PACKAGES = ("h5netcdf", "h5py", "netCDF4", "tables", "tensorstore", "zarr")
_PYTHON_NUMBERS = (bool, int, float, complex)
_SEQUENCES = (list, tuple, deque, UserList)
_FLOATING_DTYPE_NAME = re.compile(r"float|complex|bf16|fp\d", re.IGNORECASE)


def get_package(value: object) -> str:
    """Return the top-level package that defines the type of `value`."""
    return type(value).__module__.partition(".")[0]


def convert_to_numpy(
    name: str, value: Array, is_library_array: Callable[[object], bool]
) -> tuple[HostArray, bool]:
    """Return `value` in native byte order, and whether it has a dtype, as Python numbers do not."""
    has_dtype = type(value) is np.ndarray or _validate_nested(name, value, is_library_array)
    if get_package(value) == "pint":  # Dimensionless, but its `__array__` would warn.
        return convert_to_numpy(name, value.magnitude, is_library_array)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular: {error}") from None
    if array.dtype == object:
        array = _unbox_numbers(name, array)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return array, has_dtype


def has_masked_entries(value: object) -> bool:
    mask = getattr(value, "mask", None)
    return isinstance(mask, np.ndarray | np.bool | bool) and bool(np.count_nonzero(mask))


def get_unit(value: object) -> object:
    """Return the unit object of an astropy, unyt or pint array, or `None`."""
    if isinstance(value, np.ma.MaskedArray) and not hasattr(value, "unit"):
        value = value.data
    unit = getattr(value, "unit", None)
    return getattr(value, "units", None) if unit is None else unit


def reject_unit(name: str, value: object, advice: str = "") -> None:
    """Raise `TypeError` if `value` has a unit other than the unscaled dimensionless one."""
    unit = get_unit(value)
    if unit is None or str(unit) in ("", "dimensionless"):
        return
    raise TypeError(
        f"{name} has the unit '{unit}', which would be lost. "
        "Convert the operands to consistent units and pass their magnitudes, "
        f"as in {advice or format_magnitude(name, value)}"
    )


def format_magnitude(name: str, value: object) -> str:
    """Return the expression that strips the unit from `value` in its library."""
    method = next((method for method in ("to_value", "m_as") if hasattr(value, method)), None)
    return f"{name}.{method}(unit)" if method else f"numpy.asarray({name})"


def _validate_nested(name: str, value: Array, is_library_array: Callable[[object], bool]) -> bool:
    """Validate `value` and its items, and return whether any of them has a dtype."""
    if not isinstance(value, _SEQUENCES):
        if isinstance(value, (*_PYTHON_NUMBERS, range)):
            return isinstance(value, np.generic)
        _validate_array(name, value)
        return True
    if isinstance(value, tuple) and get_package(value) == "anyops":
        fields = ", ".join(f"{name}.{field}" for field in value._fields)  # type: ignore[attr-defined]
        raise TypeError(
            f"{name} is a {type(value).__name__}, the named tuple of an operator's results. "
            f"Pass one of its fields: {fields}"
        )
    has_dtype = not isinstance(value, list | tuple)
    if set(map(type, value)).issubset(_PYTHON_NUMBERS):
        return has_dtype
    for index, item in enumerate(value):
        if not isinstance(item, _SEQUENCES) and is_library_array(item):
            raise TypeError(
                f"{name} is a list of {get_package(item)} arrays. "
                "Join them with that library's stack function"
            )
        has_dtype |= _validate_nested(f"{name}[{index}]", item, is_library_array)
    return has_dtype


def _validate_array(name: str, value: Array) -> None:
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return
    package = get_package(value)
    if type(value).__module__.startswith("scipy.sparse"):
        raise TypeError(f"{name} is a SciPy sparse matrix. Pass {name}.toarray()")
    if package in _ON_DISK_PACKAGES:
        raise TypeError(
            f"{name} is a {package} array on disk. Pass dask.array.from_array({name}) to stream "
            f"it, or {name}[...] to load it"
        )
    if package == "dask":
        raise TypeError(
            f"{name} is a lazy Dask {type(value).__name__}. Pass a dask.array, such as "
            f"{name}.to_dask_array(lengths=True) for a data frame"
        )
    # xarray and pandas expose metadata and columns as attributes, so only their data is checked.
    if hasattr(type(value), "_in_memory"):
        variable: Array = getattr(value, "variable", value)
        _validate_attributes(f"{name}.data", variable._data)  # The property `data` would load it.
        if not value._in_memory:
            raise TypeError(
                f"{name} is an xarray object whose data is lazy or on disk. Call the operator "
                f'through xarray.apply_ufunc(..., dask="allowed"), or pass {name}.load()'
            )
    elif hasattr(type(value), "iloc"):
        for dtype in value.dtypes if value.ndim == 2 else [value.dtype]:
            if hasattr(dtype, "units"):  # The dtype of pint-pandas.
                reject_unit(name, dtype, f"{name}.pint.dequantify()")
    else:
        _validate_attributes(name, value)


def _validate_attributes(name: str, value: Array) -> None:
    """Raise `TypeError` for a mask, unit, gradient or dtype that `numpy.asarray` would drop."""
    if has_masked_entries(value):
        filled = (
            f"{name}.filled(numpy.nan)"
            if hasattr(value, "filled")
            else f"numpy.where({name}.mask, numpy.nan, {name}.data)"
        )
        raise TypeError(
            f"{name} has masked entries, and its mask would be lost. "
            f"Pass {filled}, or another fill value"
        )
    reject_unit(name, value)
    if isinstance(value, np.ndarray):
        return
    package = get_package(value)
    if getattr(value, "requires_grad", None) is True or (
        getattr(value, "stop_gradient", None) is False
    ):
        raise TypeError(
            f"{name} is a {package} tensor that requires a gradient, which would be lost in the "
            f"conversion to NumPy. Pass {name}.detach(), and use anyops.vjp for the gradient"
        )
    dtype = getattr(value, "dtype", None)
    if isinstance(dtype, np.dtype) or not _FLOATING_DTYPE_NAME.search(str(dtype)):
        return
    if np.asarray(value).dtype.kind in "iu":  # The library exports the bit patterns.
        raise TypeError(
            f"{name} is a {package} tensor of dtype {dtype}, which NumPy would read as integers. "
            "Convert it to float32"
        )


def _unbox_numbers(name: str, array: HostArray) -> HostArray:
    """Convert an object array, such as that of a pandas frame with nullable or mixed columns."""
    items = array.ravel()
    for item in items:
        if not isinstance(item, numbers.Number | np.bool):
            raise TypeError(f"{name} must be an array or hold numbers, got {type(item).__name__}")
    unboxed = np.array(items.tolist()).reshape(array.shape)
    if unboxed.dtype != object:
        return unboxed
    try:
        return array.astype(complex if any(map(np.iscomplexobj, items)) else float)
    except OverflowError:
        raise ValueError(f"{name} holds an integer too large for any dtype") from None
