"""Sorting a call's arguments into one library's arrays and the host data that joins them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anyops.core.aliases import Array
from anyops.core.host_data import convert_to_numpy, reject_unit
from anyops.core.shapes import Spec
from anyops.portable.backend import Backend
from anyops.registry.lookup import backend_of_array, library_name, numpy_backend


class Operands(NamedTuple):
    backend: Backend
    arrays: tuple[Array, ...]
    """The library's own arrays, NumPy arrays for all other data, and `Spec`s as they came."""
    untyped: tuple[str, ...]
    """The arguments that came as Python numbers, and so have no precision of their own."""
    device: Any


def backend_for(*arrays: object) -> Backend:
    """The backend that serves a call on these operands.

    Examples:
        >>> import anyops
        >>> type(anyops.backend_for([[1.0]])).__name__
        'NumPyBackend'
    """
    names = [f"argument {index + 1}" for index in range(len(arrays))]
    return collect_operands(names, arrays).backend


def collect_operands(names: Sequence[str], values: Sequence[Array]) -> Operands:
    selected: Backend | None = None
    selected_by, device, arrays, untyped = "", None, [], []
    for name, value in zip(names, values, strict=True):
        if (backend := _find_backend(value)) is not None:
            _validate_library_array(name, value)
            if selected is None:
                selected, selected_by, device = backend, name, backend.device(value)
            elif backend is not selected:
                raise TypeError(
                    f"{selected_by} is a {library_name(selected.xp)} array and {name} is a "
                    f"{library_name(backend.xp)} array. Convert one to the other's library"
                )
        elif not isinstance(value, Spec):
            value, has_dtype = convert_to_numpy(name, value, lambda x: bool(_find_backend(x)))
            if not has_dtype:
                untyped.append(name)
        arrays.append(value)
    return Operands(selected or numpy_backend(), tuple(arrays), tuple(untyped), device)


def _find_backend(value: object) -> Backend | None:
    """Return the backend of `value`, or `None` for host data, which includes NumPy arrays."""
    return None if isinstance(value, np.ndarray | np.generic) else backend_of_array(value)


def _validate_library_array(name: str, value: Array) -> None:
    reject_unit(name, value)
    if getattr(value, "is_nested", False):
        raise TypeError(
            f"{name} is a nested tensor, whose items may differ in shape. "
            f"Call the operator on each item of {name}.unbind()"
        )
