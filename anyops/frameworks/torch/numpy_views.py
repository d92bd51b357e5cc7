"""Zero-copy conversion between CPU tensors and NumPy arrays."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _has_storage,
    _len_torch_dispatch_stack,
    _to_dlpack_versioned,
)
from torch.autograd import forward_ad

from anyops.core.task import Arrays

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_traced() -> bool:
    """Whether something records or transforms operations, and so would miss those of NumPy."""
    return (
        _are_functorch_transforms_active()
        or _len_torch_dispatch_stack() > 0
        or _get_tracing_state() is not None
        or forward_ad._current_level >= 0
    )


def can_view_as_numpy(tensors: Iterable[Tensor]) -> bool:
    if is_traced():
        return False
    for x in tensors:  # noqa: SIM110 (a generator is measurable in a small call)
        if not (type(x) in PLAIN_TYPES and x.is_cpu and _has_storage(x)):
            return False
    return True


class _DLPackExporter:
    """Exports a tensor without the checks of `Tensor.__dlpack__`, which take two microseconds."""

    __slots__ = ("tensor",)
    tensor: Tensor

    def __dlpack__(
        self, dl_device: object = None, copy: object = None, max_version: object = None
    ) -> object:
        return _to_dlpack_versioned(self.tensor)


def materialize(x: Tensor) -> Tensor:
    """Return `x` with its values in memory, unlike a ZeroTensor or a lazy conjugate or negative."""
    if not x.data_ptr():
        return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    return x.detach().resolve_conj().resolve_neg() if x.is_conj() or x.is_neg() else x


def call_on_views(function: Callable[..., Arrays], *tensors: Tensor) -> Arrays:
    """Call `function` on NumPy views of `tensors`, and wrap its results as tensors.

    The views must not outlive the call, since the tensors can still be resized. `Tensor.numpy`
    would make their storage non-resizable permanently.
    """
    exporter: Any = _DLPackExporter()  # It has only the part of the protocol that NumPy calls.
    views = []
    for x in tensors:
        exporter.tensor = materialize(x)
        views.append(np.from_dlpack(exporter))
    return tuple([None if x is None else torch.from_numpy(x) for x in function(*views)])
