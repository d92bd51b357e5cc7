"""What anyops needs to know about an array library: dtypes, devices and whether values show."""

import math
from typing import Any

import array_api_compat
import numpy as np

from anyops.core import dtypes
from anyops.core.aliases import Array, HostArray
from anyops.core.errors import Index

_NARROWER = {"float64": "float32", "complex128": "complex64", "int64": "int32", "uint64": "uint32"}


class Library:
    """An Array API namespace, with helpers for dtypes, devices and reading values."""

    def __init__(self, xp: Any) -> None:
        self.xp = xp

    def dtype(self, name: str) -> Any:
        return getattr(self.xp, name)

    def dtype_name(self, dtype: Any) -> str:
        if isinstance(dtype, np.dtype):
            return dtype.name
        for name in dtypes.SUPPORTED:
            candidate = getattr(self.xp, name, None)
            if candidate is not None and dtype == candidate:
                return name
        return str(dtype)

    def default_dtype(self, kind: str, device: Any) -> str:
        """The default of a kind of the standard, such as `"real floating"` or `"indexing"`."""
        return self.dtype_name(
            self.xp.__array_namespace_info__().default_dtypes(device=device)[kind]
        )

    def nearest_dtype(self, name: str, device: Any) -> str:
        """`name`, or its 32-bit counterpart on a device without 64-bit numbers."""
        if name not in _NARROWER:
            return name
        supported = self.xp.__array_namespace_info__().dtypes(device=device, kind=None)
        return name if name in supported else _NARROWER[name]

    def device(self, x: Array) -> Any:
        return array_api_compat.device(x)

    def cast(self, x: Array, name: str) -> Array:
        if self.dtype_name(x.dtype) == name:
            return x
        with np.errstate(over="ignore"):  # As in arithmetic, overflow gives infinity silently.
            return self.xp.astype(x, self.dtype(name))

    def from_numpy(self, x: HostArray, device: Any) -> Array:
        # A copy has none of the negative strides or read-only memory that libraries reject.
        return self.xp.asarray(x.copy(), device=device)

    def normalize_chunks(self, x: Array) -> Array:
        """`x` in a form on which the library's own functions can be trusted."""
        return x

    def arange(self, stop: int, device: Any) -> Array:
        dtype = self.dtype(self.default_dtype("indexing", device))
        return self.xp.arange(stop, dtype=dtype, device=device)

    def positions(self, x: Array, axis: int) -> Array:
        """0, 1, 2, ... along an axis of `x`."""
        return self.arange(x.shape[axis], self.device(x))

    def try_evaluate_any(self, mask: Array) -> bool | None:
        """Whether any entry is true, or `None` where values cannot be seen."""
        found = self.xp.any(mask)
        try:
            return bool(found)
        except (TypeError, ValueError):  # Raised by the standard's lazy arrays.
            return None

    def first_true(self, mask: Array) -> Index | None:
        """The index of the first true entry, if there is one and it can be seen."""
        if not self.try_evaluate_any(mask):
            return None
        # Not argmax, which some libraries lack on devices without 64-bit integers.
        flat = self.xp.reshape(mask, (-1,))
        first = self.xp.min(self.xp.where(flat, self.positions(flat, 0), math.prod(mask.shape)))
        return tuple(map(int, np.unravel_index(int(first), tuple(mask.shape))))
