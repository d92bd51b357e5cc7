"""The one operator through which compiled graphs and `torch.func` reach the CPU engine."""

import hashlib
import itertools
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch, _has_storage
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from anyops.core.aliases import HostArray
from anyops.core.shapes import Shape
from anyops.core.task import Arrays, KernelResult
from anyops.engine.cpu.buffers import is_worth_callback, select_writer
from anyops.engine.cpu.host import host
from anyops.engine.cpu.memory import allocate
from anyops.frameworks.torch.numpy_views import PLAIN_TYPES, call_on_views
from anyops.portable.backend import Backend
from anyops.portable.opaque import OpaqueCall

_calls_by_key: dict[str, OpaqueCall] = {}
_key_counter = itertools.count()
_library = torch.library.Library("anyops", "FRAGMENT")
_library.define("call(Tensor[] operands, str key) -> Tensor[]")


def can_call_engine(tensors: Sequence[Tensor]) -> bool:
    """Return false where a program must consist of PyTorch's operators, as an exported one must."""
    transforms = [x.key() for x in _functorch.get_interpreter_stack() or ()]
    if _functorch.TransformType.Functionalize in transforms or torch._C._get_tracing_state():
        return False
    tensors = list(map(torch.func.debug_unwrap, tensors))
    if torch.compiler.is_exporting() or not all(x.is_cpu and _has_storage(x) for x in tensors):
        return False
    if torch.compiler.is_compiling():
        return all(type(x) in (*PLAIN_TYPES, FakeTensor, FunctionalTensor) for x in tensors)
    return not torch._C._len_torch_dispatch_stack() and all(type(x) in PLAIN_TYPES for x in tensors)


def is_worth_calling(call: OpaqueCall, tensors: Sequence[Tensor]) -> bool:
    """The example sizes of a dynamic graph decide, without a guard."""
    shapes = (tuple(n if isinstance(n, int) else _get_hint(n) for n in x.shape) for x in tensors)
    return _is_worth_calling(call, tuple(shapes))


def _get_hint(size: torch.SymInt) -> int:
    # Importing this module takes a second, but a symbolic size shows that it is loaded.
    return torch.fx.experimental.symbolic_shapes.optimization_hint(size)


@lru_cache(1024)
def _is_worth_calling(call: OpaqueCall, shapes: tuple[Shape, ...]) -> bool:
    return is_worth_callback(call, shapes, avoids_lapack=True)


def evaluate(backend: Backend, call: OpaqueCall, tensors: Sequence[Tensor]) -> Arrays:
    """Return the results and then the two masks, each of which may be `None`."""
    if not torch.compiler.is_compiling():
        return call_on_views(partial(_run_engine, call), *tensors)
    if not is_worth_calling(call, tensors):
        outputs, *masks = call.task.evaluate(backend, *tensors)
        return *outputs, *masks
    # A compiled graph has no use for masks.
    return *torch.ops.anyops.call(tensors, _register_call(call)), None, None


@cache
def _register_call(call: OpaqueCall) -> str:
    # Inductor's disk cache assumes that a key and the operands determine the results' types.
    types = hashlib.sha256(repr((call.task.axes, call.task.dtypes)).encode()).hexdigest()[:12]
    key = f"{call}:{types}:{next(_key_counter)}"
    _calls_by_key[key] = call
    return key


@lru_cache(1024)
def _prepare_buffers(call: OpaqueCall, shapes: tuple[Shape, ...]) -> Any:
    types = list(zip(call.task.result_shapes(shapes), call.task.dtypes, strict=True))
    return select_writer(host, call, shapes), types, call.task.compute_mask_shapes(shapes)


def _run_engine(call: OpaqueCall, *arrays: HostArray) -> Arrays:
    write, types, mask_shapes = _prepare_buffers(call, tuple([x.shape for x in arrays]))
    outputs = tuple([allocate(*own) for own in types])
    masks = [None if shape is None else allocate(shape, bool) for shape in mask_shapes]
    write(arrays, KernelResult(outputs, *masks))
    return *outputs, *masks


@torch.library.impl("anyops::call", "cpu", lib=_library)
def _run_operator(operands: list[Tensor], key: str) -> list[Tensor]:
    return list(call_on_views(partial(_run_engine, _calls_by_key[key]), *operands)[:-2])


@torch.library.register_fake("anyops::call", lib=_library)  # type: ignore[untyped-decorator]
def _infer_results(operands: list[Tensor], key: str) -> list[Tensor]:
    task = _calls_by_key[key].task
    types = zip(task.result_shapes([tuple(x.shape) for x in operands]), task.dtypes, strict=True)
    return [operands[0].new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in types]
