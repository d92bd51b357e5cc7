"""Run a task on the device arrays of any library, as one kernel where that is faster."""

import pkgutil
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from importlib.util import find_spec
from typing import Protocol

from anyops.core.aliases import Array
from anyops.core.axes import Axes
from anyops.core.dtypes import FLOATING
from anyops.core.task import KernelResult, Task
from anyops.engine.cuda import dispatch
from anyops.engine.cuda.fusion import FusedBody
from anyops.engine.cuda.launch import Device
from anyops.engine.planning.items import ItemView
from anyops.engine.planning.problem import ProblemSpec
from anyops.portable.backend import Backend
from anyops.tracing.backend import trace_body
from anyops.tracing.program import TracedBody
from anyops.tracing.program_task import ProgramTask


class DeviceMemory(Protocol):
    """The arrays and streams of one library. Each method works on the device of `x`."""

    def get_address(self, x: Array, /) -> int: ...

    def get_strides(self, x: Array, /) -> tuple[int, ...]:
        """Return the strides in entries."""

    def get_stream(self, x: Array, /) -> int: ...

    def is_capturing(self, x: Array, /) -> bool:
        """Return whether the stream records a CUDA graph, and so cannot be waited for."""

    def allocate(self, x: Array, shape: tuple[int, ...], dtype: str, /) -> Array: ...

    def allocate_mask(self, x: Array, shape: tuple[int, ...], /) -> Array:
        """Return a bool array that is false."""


@cache
def find_device(ordinal: int) -> Device | None:
    """Return a GPU, unless the `cuda` extra is missing or its NVRTC cannot compile for that GPU."""
    if not (find_spec("cuda") and find_spec("cuda.core") and find_spec("cuda.bindings")):
        return None
    device = pkgutil.resolve_name("anyops.engine.cuda.runtime:Device")(ordinal)
    return device if device.is_supported else None


def select_fused_body(
    task: Task, shapes: Sequence[tuple[int, ...]], dtype: str, ordinal: int
) -> FusedBody | None:
    """Return a task as one kernel, or `None` if the library's own operators should run it."""
    is_empty = any(0 in shape for shape in shapes)
    is_traceable = isinstance(task, ProgramTask) or (dtype in FLOATING and any(task.axes.operands))
    if is_empty or not is_traceable or not task.axes.shares_batch:
        return None
    if (device := find_device(ordinal)) is None:
        return None
    options, operands = tuple(task.options.items()), zip(shapes, task.operand_dtypes, strict=True)
    return _select_fused_body(
        task.body, options, task.axes, task.independent, tuple(operands), dtype, device
    )


@lru_cache(256)
def _select_fused_body(
    body: Callable[..., KernelResult],
    options: tuple[tuple[str, object], ...],
    axes: Axes,
    independent: str,
    operands: tuple[tuple[tuple[int, ...], str], ...],
    dtype: str,
    device: Device,
) -> FusedBody | None:
    shapes, dtypes = zip(*operands, strict=True)

    def trace(item_shapes: Sequence[tuple[int, ...]]) -> TracedBody:
        return trace_body(body, options, tuple(zip(item_shapes, dtypes, strict=True)))

    problem = ProblemSpec.describe(axes, shapes, dtype, dict(options))
    view_items = partial(ItemView, axes, problem, trace=trace)
    for folded in dispatch.list_folded_axes(view_items(""), independent):
        items = view_items(folded)
        if strategy := dispatch.choose_strategy(items):
            return FusedBody(items, strategy, device)
    return None


def narrow_pivots(backend: Backend, task: Task, arrays: Sequence[Array]) -> Sequence[Array]:
    """Convert pivots to int32. One that does not fit becomes 0, which is invalid."""
    index = task.pivots_index
    if index is None or backend.dtype_name(arrays[index].dtype) == "int32":
        return arrays
    wide = backend.cast(arrays[index], backend.nearest_dtype("int64", None))
    narrow = backend.cast(wide, "int32")
    return (*arrays[:index], backend.xp.where(narrow == wide, narrow, 0), *arrays[index + 1 :])


def run_fused_body(
    memory: DeviceMemory, fused: FusedBody, arrays: Sequence[Array], *, reports_failures: bool
) -> KernelResult | None:
    """Enqueue the kernel, or return `None` if none fits the GPU.

    With `reports_failures` it waits for one flag, and runs again with masks if that is set.
    """
    first, layouts = arrays[0], tuple(map(memory.get_strides, arrays))
    if (launch := fused.get_launch(layouts, has_dense_masks=False)) is None:
        return None
    outputs = tuple([memory.allocate(first, *result) for result in fused.results])
    addresses = list(map(memory.get_address, (*arrays, *outputs)))
    stream, mask_count = memory.get_stream(first), len(fused.mask_names)
    if not (mask_count and reports_failures) or memory.is_capturing(first):
        launch(stream, addresses + [0] * mask_count)
        return KernelResult(outputs)
    flag = memory.allocate_mask(first, ())
    launch(stream, addresses + [memory.get_address(flag)] * mask_count)
    if not flag:
        return KernelResult(outputs)
    masks = [memory.allocate_mask(first, shape) for shape in fused.mask_shapes]
    if (launch := fused.get_launch(layouts, has_dense_masks=True)) is None:
        return None
    launch(stream, [*addresses, *map(memory.get_address, masks)])
    return KernelResult(outputs, **dict(zip(fused.mask_names, masks, strict=True)))
