"""In-place calls to SciPy's BLAS and LAPACK, without the GIL that its Python wrappers hold."""

import ctypes
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np

from anyops.core.aliases import HostArray
from anyops.engine.cpu.blas_threads import get_blas_lock
from anyops.engine.cpu.memory import get_address

INFO = object()
"""The placeholder for a routine's `info` argument, whose value `call_routine` returns."""

type IntegerType = type[ctypes.c_int32 | ctypes.c_int64]

_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _get_capsule(symbol: str) -> object:
    from scipy.linalg import cython_blas, cython_lapack

    return cython_blas.__pyx_capi__.get(symbol) or cython_lapack.__pyx_capi__[symbol]


@cache
def _get_integer_type() -> IntegerType:
    """A capsule's name is its C signature, which has plain `int` only in 32-bit (LP64) builds."""
    signature = _get_capsule_name(_get_capsule("dgetrf"))
    return ctypes.c_int32 if signature.startswith(b"void (int *") else ctypes.c_int64


@cache
def _load_routine(name: str, dtype: str, argument_count: int) -> Callable[..., None]:
    capsule = _get_capsule({"f": "s", "d": "d", "F": "c", "D": "z"}[dtype] + name)
    address = _get_capsule_pointer(capsule, _get_capsule_name(capsule))
    routine = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * argument_count)(address)
    routine.__name__ = name  # type: ignore[attr-defined]  # Profilers show it.
    return routine


def call_routine(name: str, dtype: np.dtype[Any], *arguments: object) -> int:
    """Call a routine with flags (bytes), integers, scalars (floats) and column-major arrays.

    A 2-D array expands to two arguments: its address and its leading dimension. An int32 array is
    converted to LAPACK's integer type and back.
    """
    integer_type = _get_integer_type()
    info = integer_type(0)
    pointers: list[object] = []
    widened: list[tuple[HostArray, HostArray]] = []
    for argument in arguments:
        if type(argument) is bytes:
            pointers.append(argument)
        elif isinstance(argument, np.ndarray):
            if integer_type is ctypes.c_int64 and argument.dtype == np.int32:
                original, argument = argument, argument.astype(np.int64)
                widened.append((original, argument))
            pointers.append(get_address(argument))
            if argument.ndim == 2:
                pointers.append(_make_pointer(_get_leading_dimension(argument), integer_type))
        elif isinstance(argument, int):
            pointers.append(_make_pointer(argument, integer_type))
        elif isinstance(argument, float):
            pointers.append(dtype.type(argument).tobytes())
        else:
            pointers.append(ctypes.byref(info))
    routine = _load_routine(name, dtype.char, len(pointers))
    with get_blas_lock():
        routine(*pointers)
    for original, wide in widened:
        original[...] = wide
    return info.value


@lru_cache(1024)
def _make_pointer(value: int, integer_type: IntegerType) -> object:
    integer = integer_type(value)
    if integer.value != value:
        raise ValueError(f"a matrix dimension must be below 2**31 for LAPACK, got {value}")
    return ctypes.byref(integer)


def _get_leading_dimension(matrix: HostArray) -> int:
    rows, cols = matrix.shape
    return int(matrix.strides[1] // matrix.itemsize if cols > 1 else rows)


def is_column_major(matrix: HostArray) -> bool:
    (rows, cols), (row_stride, col_stride), size = matrix.shape, matrix.strides, matrix.itemsize
    return (
        matrix.flags.aligned
        and (rows == 1 or row_stride == size)
        and (cols == 1 or (col_stride % size == 0 and rows <= col_stride // size < 2**31))
    )


def as_column_major(matrix: HostArray) -> tuple[HostArray, bool]:
    """Return `matrix` or its transpose in LAPACK's layout, and whether it is the transpose."""
    if is_column_major(matrix):
        return matrix, False
    return matrix.T if is_column_major(matrix.T) else matrix.copy().T, True
