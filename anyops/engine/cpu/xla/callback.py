"""A handler in Python, which reads the shapes from its buffers and so can run on any shard."""

import ctypes
import itertools
import traceback
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.task import KernelResult
from anyops.engine.cpu.buffers import select_writer
from anyops.engine.cpu.memory import advise_huge_pages
from anyops.engine.cpu.xla import abi
from anyops.portable.backend import Backend
from anyops.portable.opaque import OpaqueCall, replace_selected

_Memory = ctypes.c_char * (1 << 60)
_MAX_SHAPES = 8
_keys = itertools.count()


class Callback:
    """A call whose handler finds it by the attribute `key`, for as long as this object lives."""

    def __init__(
        self, backend: Backend, call: OpaqueCall, dtypes: Sequence[Any], has_masks: Sequence[bool]
    ) -> None:
        """`dtypes` has those of the operands, the results and the masks that are present."""
        self._select_writer = lru_cache(_MAX_SHAPES)(partial(select_writer, backend, call))
        self._dtypes, self._has_masks = dtypes, has_masks
        self._result_count, self.key = len(call.task.dtypes), next(_keys)
        _callbacks[self.key] = self

    def __call__(self, frame: Any) -> None:
        groups = frame.operands, frame.results
        buffers = [x[0] for group in groups for x in group.items[: group.size]]
        arrays, count = list(map(_view_buffer, buffers, self._dtypes)), groups[0].size
        operands, results = arrays[:count], tuple(arrays[count : count + self._result_count])
        masks = replace_selected([None] * 2, self._has_masks, arrays[count + len(results) :])
        for result in results:
            advise_huge_pages(result)
        write = self._select_writer(tuple([x.shape for x in operands]))
        write(operands, KernelResult(results, *masks))


_callbacks: WeakValueDictionary[int, Callback] = WeakValueDictionary()


def _view_buffer(buffer: Any, dtype: Any) -> HostArray:
    return np.ndarray(buffer.dims[: buffer.rank], dtype, _Memory.from_address(buffer.data))


def create_callback_handler(minor_version: int) -> Any:
    """Return the handler of every `Callback`. The caller must keep it alive."""

    def handle(pointer: Any) -> int | None:
        frame = pointer[0]
        if frame.extension_start:
            metadata = abi.MetadataExtension.from_address(frame.extension_start).metadata[0]
            size = ctypes.sizeof(abi.Version)
            metadata.version = abi.Version(size, None, abi.MAJOR_VERSION, minor_version)
            metadata.traits = 0
            return None
        try:
            _callbacks[frame.attributes.items[0][0].value[0]](frame)
        except BaseException:  # ctypes would print it, and XLA would use the unwritten results.
            message, size = traceback.format_exc().encode(), ctypes.sizeof(abi.ErrorArguments)
            arguments = abi.ErrorArguments(size, None, message, abi.INTERNAL_ERROR)
            return int(frame.api[0].create_error(arguments))
        return None

    return abi.Handler(handle)
