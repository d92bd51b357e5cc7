"""Finding the backend of an array or a namespace."""

import pkgutil
from importlib.metadata import entry_points
from typing import Any

import array_api_compat
import numpy as np

from anyops.engine.cuda.dispatch import IS_ENABLED
from anyops.portable.backend import Backend

_BUILT_IN = {
    "anyops": "anyops.tracing.backend:TracingBackend",
    "cubed": "anyops.backends.cubed.backend:CubedBackend",
    "dask": "anyops.backends.dask:DaskBackend",
    "jax": "anyops.backends.jax:JaxBackend",
    "marray": "anyops.backends.marray:MarrayBackend",
    "mlx": "anyops.backends.mlx:MlxBackend",
    "numpy": "anyops.engine.cpu.backend:NumPyBackend",
    "sparse": "anyops.backends.sparse:SparseBackend",
    "torch": "anyops.backends.torch.backend:TorchBackend",
}

if IS_ENABLED:
    _BUILT_IN["cupy"] = "anyops.backends.cupy:CuPyBackend"

# Namespaces that follow the standard only through array-api-compat, or under another name.
_STANDARD_NAMESPACE = {
    "array_api_compat.numpy": "numpy",  # Importing the wrapper takes a tenth of a second.
    "cupy": "array_api_compat.cupy",
    "dask": "array_api_compat.dask.array",
    "dask.array": "array_api_compat.dask.array",
    "jax": "jax.numpy",
    "torch": "array_api_compat.torch",
}

_registered: dict[str, type[Backend]] = {}
_by_namespace: dict[int, Backend] = {}  # A backend keeps its namespace, and so its id, alive.
_by_type: dict[type, Backend] = {}

plans: dict[Any, Any] = {}
"""Prepared calls. They are kept here because a registration makes them stale."""


def register_backend(name: str, cls: type[Backend] | None) -> None:
    """Serve the arrays of a library with `cls`, ahead of any entry point or built-in backend.

    Args:
        name: The top package name of the library's namespace, such as `"cupy"`.
        cls: A subclass of `Backend`, or `None` to undo a registration.
    """
    if not isinstance(name, str):
        raise TypeError(f"register_backend: name must be a string, got {name!r}")
    if not name.isidentifier():
        raise ValueError(f"register_backend: name must be a top package name, got {name!r}")
    if cls is None:
        _registered.pop(name, None)
    else:
        _registered[name] = _require_backend(cls, "register_backend: cls")
    for cache in (_by_namespace, _by_type, plans):
        cache.clear()


def library_name(xp: Any) -> str:
    name: str = xp.__name__
    return name.removeprefix("array_api_compat.").partition(".")[0]


def backend_of_array(x: Any) -> Backend | None:
    """The backend of a library's array, or `None` for any other object."""
    backend = _by_type.get(type(x))
    if backend is None and array_api_compat.is_array_api_obj(x):
        backend = backend_of_namespace(array_api_compat.array_namespace(x))
        if backend.plans_by_type:
            _by_type[type(x)] = backend
    return backend


def numpy_backend() -> Backend:
    return backend_of_namespace(np)


def backend_of_namespace(xp: Any) -> Backend:
    if xp.__name__ in _STANDARD_NAMESPACE:
        xp = pkgutil.resolve_name(_STANDARD_NAMESPACE[xp.__name__])
    backend = _by_namespace.get(id(xp))
    if backend is None:
        backend = _by_namespace.setdefault(id(xp), _backend_class(library_name(xp))(xp))
    return backend


def _backend_class(name: str) -> type[Backend]:
    if name in _registered:
        return _registered[name]
    for entry in entry_points(group="anyops.backends", name=name):
        source = f"the anyops.backends entry point {name} = {entry.value}"
        try:
            loaded = entry.load()
        except Exception as error:
            raise ImportError(f"{source} failed to load: {error}") from error
        return _require_backend(loaded, source)
    return pkgutil.resolve_name(_BUILT_IN[name]) if name in _BUILT_IN else Backend


def _require_backend(cls: object, source: str) -> type[Backend]:
    if not (isinstance(cls, type) and issubclass(cls, Backend)):
        raise TypeError(f"{source} must be a subclass of anyops.Backend, got {cls!r}")
    return cls
