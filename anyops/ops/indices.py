"""The indices of a triangle, in time and memory that follow their number."""

from dataclasses import dataclass
from functools import cache
from typing import Any, SupportsIndex

import numpy as np

from anyops.calls.declaration import Declaration, in_context, public, store_plan
from anyops.core import dtypes
from anyops.core.declaration import calls_by_name
from anyops.core.options import integer
from anyops.core.shapes import Spec
from anyops.core.triangle import Triangle
from anyops.frameworks.torch.detection import get_dynamo_entry
from anyops.portable.backend import Backend
from anyops.registry.lookup import (
    backend_of_namespace,
    library_name,
    numpy_backend,
    plans,
)

_IMMUTABLE_TYPES = {int, type(None)}


@cache
def _get_max_integer(dtype: str) -> int:
    return int(np.iinfo(dtype).max)


def _validate_count(name: str, value: Any, minimum: int) -> int:
    count = integer(name, value)
    if not minimum <= count < 2**63:
        raise ValueError(f"{name} must be at least {minimum} and below 2**63, got {count}")
    return count


def _resolve_backend(xp: Any) -> Backend:
    if xp is None:
        return numpy_backend()
    backend = backend_of_namespace(xp) if hasattr(xp, "__name__") else None
    if backend is None or not hasattr(backend.xp, "asarray"):
        raise TypeError(f"xp must be an Array API namespace such as numpy or torch, got {xp!r}")
    return backend


def _resolve_dtype(backend: Backend, dtype: Any, device: Any, triangle: Triangle) -> str:
    widest = backend.nearest_dtype("int64", device)
    if dtype is None:
        name = widest
    elif isinstance(dtype, str):
        name = dtype
    else:
        name = np.dtype(dtype).name if isinstance(dtype, type) else backend.dtype_name(dtype)
    if name not in dtypes.INTEGER:
        raise TypeError(f"dtype must be an integer dtype, got {dtype!r}")
    if name != widest and backend.nearest_dtype(name, device) != name:
        library = library_name(backend.xp)
        raise TypeError(f"dtype must be one that {library} has here, got {name}")
    limit = _get_max_integer(name)
    if max(triangle.rows, triangle.cols) > limit and (largest := triangle.largest_index()) > limit:
        raise ValueError(f"dtype must hold the largest index, {largest}, got {name}")
    if triangle.size > _get_max_integer(widest):
        library = library_name(backend.xp)
        raise ValueError(f"{library} cannot hold {triangle.size} index pairs in one array")
    return name


@dataclass(frozen=True)
class _IndexOperator(Declaration):
    upper: bool

    @property
    def name(self) -> str:
        return "triu_indices" if self.upper else "tril_indices"

    def __post_init__(self) -> None:
        calls_by_name[self.name] = self

    def __call__(self, row: Any, **options: Any) -> Any:
        if untraced := get_dynamo_entry():
            return untraced(self.name, row, **options)
        try:
            backend, triangle, dtype, chunks = self._validate(row, **options)
            return backend.triangle_indices(triangle, dtype, options["device"], chunks)
        except (TypeError, ValueError) as error:
            raise in_context(self.name, error) from None
        except MemoryError as error:
            raise MemoryError(
                f"{self.name}: the indices do not fit in memory ({error}). "
                "Pass xp=dask.array to get them in chunks"
            ) from None

    def infer(self, *args: Any, **options: Any) -> Spec:
        try:
            _, triangle, dtype, _ = self._validate(*args, **options)
        except (TypeError, ValueError) as error:
            raise in_context(self.name, error) from None
        return Spec((2, triangle.size), dtype)

    def _validate(
        self, row: Any, device: Any, chunks: Any, col: Any, offset: Any, dtype: Any, xp: Any
    ) -> tuple[Backend, Triangle, str, int | None]:
        is_cacheable = {type(row), type(col), type(offset), type(chunks)} <= _IMMUTABLE_TYPES
        key = (self.upper, row, col, offset, chunks, id(xp)) if is_cacheable else None
        if (plan := plans.get(key)) is None:
            plan = *self._validate_sizes(row, col, offset, chunks, xp), xp  # Keeps `id(xp)` valid.
            if is_cacheable:
                store_plan(key, plan)
        backend, triangle, chunks, _ = plan
        # The dtypes that a library has can change between calls.
        return backend, triangle, _resolve_dtype(backend, dtype, device, triangle), chunks

    def _validate_sizes(
        self, row: Any, col: Any, offset: Any, chunks: Any, xp: Any
    ) -> tuple[Backend, Triangle, int | None]:
        rows = _validate_count("row", row, 0)
        cols = rows if col is None else _validate_count("col", col, 0)
        # Offsets beyond the matrix all mean the same, and this keeps them within int64.
        triangle = Triangle(
            rows, cols, min(max(integer("offset", offset), -rows), cols), self.upper
        )
        backend = _resolve_backend(xp)
        if chunks is not None:
            if not backend.has_chunks:
                raise ValueError(f"chunks applies only with xp=dask.array, got chunks={chunks!r}")
            chunks = _validate_count("chunks", chunks, 1)
        return backend, triangle, chunks


_TRIU, _TRIL = _IndexOperator(upper=True), _IndexOperator(upper=False)


@public(_TRIU)
def triu_indices(
    row: SupportsIndex,
    *,
    col: SupportsIndex | None = None,
    offset: SupportsIndex = 0,
    dtype: Any = None,
    xp: Any = None,
    device: Any = None,
    chunks: SupportsIndex | None = None,
) -> Any:
    """The rows and columns of the entries on and above a diagonal, in row-major order.

    Examples:
        >>> import anyops
        >>> anyops.triu_indices(3, offset=1)
        array([[0, 0, 1],
               [1, 2, 2]])

    Args:
        row: The number of rows.
        col: The number of columns; `row` by default. It is keyword-only because a second
            positional argument means columns in PaddlePaddle and the offset in NumPy.
        offset: The diagonal: 0 is the main one, and positive ones lie above it.
        dtype: An integer dtype that holds the indices; by default int64, or int32 where the
            library has no int64.
        xp: The library of the result; NumPy by default.
        device: The device of the result.
        chunks: For Dask, the chunk length along `N`.

    Returns:
        One array of shape `(2, N)`.
    """
    return _TRIU(row, col=col, offset=offset, dtype=dtype, xp=xp, device=device, chunks=chunks)


@public(_TRIL)
def tril_indices(
    row: SupportsIndex,
    *,
    col: SupportsIndex | None = None,
    offset: SupportsIndex = 0,
    dtype: Any = None,
    xp: Any = None,
    device: Any = None,
    chunks: SupportsIndex | None = None,
) -> Any:
    """The rows and columns of the entries on and below a diagonal. See `triu_indices`.

    Examples:
        >>> import anyops
        >>> anyops.tril_indices(3, col=10**10)
        array([[0, 1, 1, 2, 2, 2],
               [0, 0, 1, 0, 1, 2]])
    """
    return _TRIL(row, col=col, offset=offset, dtype=dtype, xp=xp, device=device, chunks=chunks)
