"""Allocation and layout of host arrays."""

import ctypes
import math
import mmap
import sys
import threading
from functools import cache, partial

import numpy as np
from numpy._core.multiarray import _get_madvise_hugepage
from numpy.typing import DTypeLike

from anyops.core.aliases import HostArray
from anyops.core.task import Arrays

_CACHE_LINE_BYTES = 64
_HUGE_PAGE = 2 << 20
_MALLOC_REUSES = 32 << 20
"""glibc keeps freed blocks up to this size, so padding must not take an array beyond it."""

_WORD_BYTES = ctypes.sizeof(ctypes.c_ssize_t)
_WORDS_AFTER_HEADER = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_ssize_t))
"""Indexed by an object's address in words, it gives the object's first field."""

_local = threading.local()


class InPlaceRunner(partial[Arrays]):
    """A runner whose keyword `outputs` takes contiguous arrays to write the results into."""


def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> HostArray:
    """`np.empty`, with large arrays aligned for vector stores and JAX's `device_put`.

    A very large one takes whole huge pages: the small pages at its ends would cost more faults
    than all the rest.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < 1 << 16:
        return np.empty(shape, dtype)
    _raise_trim_threshold(min(4 << size.bit_length(), _MALLOC_REUSES - _HUGE_PAGE))
    is_huge = size >= 2 * _HUGE_PAGE and not 0 < _MALLOC_REUSES - size <= 2 * _HUGE_PAGE
    alignment = _HUGE_PAGE if is_huge else _CACHE_LINE_BYTES
    try:
        memory = np.empty(size + -size % alignment + alignment, np.uint8)
    except MemoryError:
        raise MemoryError(
            f"cannot allocate {size / 2**30:,.1f} GiB for an array with shape {shape} and dtype "
            f"{np.dtype(dtype)}. Process the batch in smaller slices, or pass a Dask array"
        ) from None
    return np.ndarray(shape, dtype, memory, -get_address(memory) % alignment)


@cache
def _raise_trim_threshold(size: int) -> None:
    """Make glibc keep about twice `size` freed bytes for reuse, rather than return them.

    It keeps twice the largest block that it has unmapped. The results of one call exceed that when
    they are freed together, and then the next call faults on every page. The block that is
    allocated here is never touched, so it takes no memory with any allocator.
    """
    np.empty(size, np.uint8)


def advise_huge_pages(x: HostArray) -> None:
    """Ask Linux for huge pages in another library's contiguous buffer, as NumPy does.

    Faults on the small pages of fresh memory take longer than most kernels.
    """
    if x.nbytes >= 2 * _HUGE_PAGE and _get_madvise_hugepage() and sys.platform == "linux":
        padding = -get_address(x) % _HUGE_PAGE
        length = (x.nbytes - padding) // _HUGE_PAGE * _HUGE_PAGE
        address = ctypes.c_void_p(get_address(x) + padding)
        ctypes.pythonapi.madvise(address, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def get_address(x: HostArray) -> int:
    """Return `x.ctypes.data` in a tenth of the time: in NumPy's ABI it follows the header."""
    address: int = _WORDS_AFTER_HEADER[id(x) // _WORD_BYTES]
    return address


def is_transposed(x: HostArray) -> bool:
    return bool(abs(x.strides[-2]) < abs(x.strides[-1]))


def reserve_scratch(size: int) -> int:
    """Return the address of `size` bytes, which the current thread keeps for its kernels."""
    if size > getattr(_local, "size", -1):
        _local.memory = np.zeros(size + _CACHE_LINE_BYTES, np.uint8)
        address = get_address(_local.memory)
        _local.address, _local.size = address + -address % _CACHE_LINE_BYTES, size
    return int(_local.address)
