"""PyTorch's CUDA tensors as the engine's device memory, and the products that they lack."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._C import _has_storage

from anyops.engine.cuda.dispatch import IS_ENABLED
from anyops.frameworks.torch.numpy_views import PLAIN_TYPES, is_traced

_MAX_INTEGER_TERMS = 1 << 24


def is_truncated_by_tf32(x: Tensor) -> bool:
    is_single = x.dtype in (torch.float32, torch.complex64)
    return is_single and torch.backends.cuda.matmul.fp32_precision == "tf32"


def multiply_in_double_precision(x: Tensor, y: Tensor) -> Tensor:
    """Avoid TF32. Switching it off would affect other threads, and would miss the backward pass."""
    wide = torch.promote_types(x.dtype, torch.float64)
    return (x.to(wide) @ y.to(wide)).to(x.dtype)


def multiply_integers(x: Tensor, y: Tensor) -> Tensor:
    """Return `x @ y` as sums of at most `_MAX_INTEGER_TERMS` elementwise products."""
    total = x[..., :, :1] * y[..., :1, :]
    step = max(_MAX_INTEGER_TERMS // total.numel(), 1)
    for start in range(1, x.shape[-1], step):
        terms = x[..., :, start : start + step, None] * y[..., None, start : start + step, :]
        total = total + terms.sum(-2, dtype=x.dtype)
    return total


def can_launch_on(tensors: Sequence[Tensor]) -> bool:
    """Return whether all are plain tensors on one NVIDIA GPU."""
    if not (tensors[0].is_cuda and IS_ENABLED) or is_traced() or torch.version.hip:
        return False
    device = tensors[0].device
    return all(type(x) in PLAIN_TYPES and _has_storage(x) and x.device == device for x in tensors)


class TorchMemory:
    get_address = staticmethod(Tensor.data_ptr)

    def get_strides(self, x: Tensor) -> tuple[int, ...]:
        return x.stride()

    def get_stream(self, x: Tensor) -> int:
        return torch._C._cuda_getCurrentRawStream(x.get_device())

    def is_capturing(self, x: Tensor) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def allocate(self, x: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
        return x.new_empty(shape, dtype=getattr(torch, dtype))

    def allocate_mask(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        return x.new_zeros(shape, dtype=torch.bool)
