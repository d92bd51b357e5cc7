"""The interface between the suite and the library under test."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from array_api_compat import array_namespace

from .matrices import HostArray
from .standard import DTYPES, FUNCTIONS


@dataclass
class Target:
    """An Array API namespace on one device. Subclass it if the defaults do not suit a library."""

    xp: Any
    device: Any = None

    #: Operators must only build a graph. The subclass then counts its `computations`.
    lazy: ClassVar[bool] = False
    #: anyops cannot read values, so a failed matrix gives NaN instead of an error.
    hides_values: ClassVar[bool] = False

    def from_numpy(self, x: HostArray) -> Any:
        """Return the library's array with the values and dtype of `x`. It may alias `x`."""
        return self.xp.asarray(x, **self.placement)

    def to_numpy(self, x: Any) -> HostArray:
        """Return the computed values of `x`, without a copy if possible."""
        try:
            return np.from_dlpack(x)
        except (AttributeError, BufferError):
            return np.asarray(x)

    def store(self, x: HostArray, rng: np.random.Generator) -> Any:
        """Like `from_numpy`, with strides, chunks or other storage drawn from `rng`."""
        return self.from_numpy(x.copy(order="F") if rng.integers(2) else x)

    def describe_storage(self, x: Any) -> str:
        """Describe the storage that `store` selected, for a failure report."""
        return ""

    def settings(
        self, operands: Sequence[HostArray], rng: np.random.Generator | None
    ) -> AbstractContextManager[Any]:
        """Return the library's configuration for one call; the default one if `rng` is None."""
        return nullcontext()

    def index_options(self, rows: int, rng: np.random.Generator | None) -> dict[str, Any]:
        """Return the namespace, device and chunk options of `triu_indices` and `tril_indices`."""
        return {"xp": self.xp, **self.placement}

    def computations(self) -> int:
        """Return the number of graphs that a lazy library has run."""
        return 0

    def find_device(self, name: str) -> Any:
        """Return the device that prints as `name` or `Device('name')`, or else `name` itself."""
        for device in self.namespace.__array_namespace_info__().devices():
            if name == str(device) or repr(name) in repr(device):
                return device
        return name

    @property
    def placement(self) -> dict[str, Any]:
        return {} if self.device is None else {"device": self.device}

    @cached_property
    def sample(self) -> Any:
        return self.from_numpy(np.ones((2, 2), np.float32))

    @cached_property
    def namespace(self) -> Any:
        """The namespace that anyops computes with, which may be array-api-compat's wrapper."""
        return array_namespace(self.sample)

    @cached_property
    def dtypes(self) -> dict[str, Any]:
        """The library's dtypes by name, for those that a round trip from NumPy preserves."""
        dtypes = {}
        for name in DTYPES:
            try:
                x = self.from_numpy(np.ones(2, name))
                if self.to_numpy(x).dtype == name:
                    dtypes[name] = x.dtype
            except Exception:  # The exception type for an unsupported dtype varies.
                continue
        return dtypes

    def missing_functions(self) -> list[str]:
        return [name for name in FUNCTIONS if not hasattr(self.namespace, name)]
