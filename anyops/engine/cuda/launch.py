"""Launch a program over a batch of arrays in device memory."""

import math
import os
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from anyops.engine.cuda.driver import KernelSpec, Partition, Strategy, build_kernel
from anyops.engine.cuda.printer import WARP_SIZE, can_print, lay_out_shared_memory, print_cuda
from anyops.engine.ir.instructions import KIND_BYTES
from anyops.engine.ir.verifier import verify_function
from anyops.engine.kernels.tiles import count_parts
from anyops.engine.planning.layout import BatchAxis, order_axes, specialize_strides
from anyops.tracing.program import Program

_MAX_WARPS_PER_BLOCK = 4
_MAX_PREFERRED_BLOCK_BYTES = 24 << 10
"""Smaller blocks waste less of a multiprocessor's shared memory."""
_MAX_LOCAL_BYTES = 4096
"""The driver reserves a thread's local memory for every thread that the GPU can hold."""
_MIN_WARP_COUNT = 8192
"""Enough to fill the GPU, beyond which a team takes more groups and so reuses shared operands."""
_MAX_GROUPS_PER_SEGMENT = 16


class Kernel(Protocol):
    def launch(self, stream: int, block_count: int, arguments: Sequence[int]) -> None: ...


class Device(Hashable, Protocol):
    """A GPU, or an emulation of one."""

    max_shared_bytes: int

    def load_kernel(self, source: str, block_size: int, shared_bytes: int) -> Kernel: ...


class Launch(NamedTuple):
    """A kernel with all its arguments but the addresses of the arrays."""

    kernel: Kernel
    block_count: int
    array_count: int
    header: list[int]
    constants: list[int]
    """The bits of the float64 constant table."""

    def __call__(self, stream: int, addresses: Sequence[int]) -> None:
        self.kernel.launch(stream, self.block_count, [*self.header, *addresses, *self.constants])


@lru_cache(1024)
def _compile_kernel(spec: KernelSpec, device: Device) -> tuple[Kernel, int, list[int]] | None:
    """Return the kernel, its block size and its constants, unless the GPU cannot run it."""
    function, constants = build_kernel(spec)
    warp_bytes = lay_out_shared_memory(function)[1]
    local = [x for x in function.buffers if x.varying and x.space == "scratch"]
    local_bytes = sum(x.size * KIND_BYTES[x.kind] for x in local)
    if (
        warp_bytes > device.max_shared_bytes
        or local_bytes > _MAX_LOCAL_BYTES
        or not can_print(function)
    ):
        return None
    verify_function(function)
    warp_count = min(_MAX_PREFERRED_BLOCK_BYTES // max(warp_bytes, 1), _MAX_WARPS_PER_BLOCK) or 1
    block_size = warp_count * WARP_SIZE
    source = print_cuda(function, len(constants), block_size)
    kernel = device.load_kernel(source, block_size, warp_count * warp_bytes)
    return kernel, block_size, np.array(constants or [0], np.float64).view(np.int64).tolist()


def prepare_launch(
    program: Program,
    mask_count: int,
    strategy: Strategy,
    device: Device,
    batch: tuple[int, ...],
    strides: Sequence[Sequence[int]],
) -> Launch | None:
    """`strides` count scalars, along `batch` and the item's axes, for each input and output."""
    variables, rank = (*program.inputs, *program.outputs), len(batch)
    item_sizes = [math.prod(x.shape) * count_parts(x.dtype) for x in variables]
    array_count = len(variables) - mask_count
    batch_strides = zip(*(own[:rank] for own in strides), strict=True)
    # Masks have no weight, so that a flag and a whole mask share a kernel.
    weights = item_sizes[:array_count] + [0] * mask_count
    axes = order_axes(list(map(BatchAxis, batch, batch_strides)), weights)
    *outer, inner = axes
    if inner.size < strategy.tuning.group_size:
        strategy = replace(strategy, tuning=replace(strategy.tuning, lane_count=1))
    strides = [[*(x.strides[i] for x in axes), *own[rank:]] for i, own in enumerate(strides)]
    layouts = tuple(
        specialize_strides(own, len(outer), x.shape, size)
        if index < array_count
        else (None,) * len(own)
        for index, (own, x, size) in enumerate(zip(strides, variables, item_sizes, strict=True))
    )
    checks_bounds = bool(os.environ.get("ANYOPS_CHECK_BOUNDS"))
    spec = KernelSpec(program, mask_count, strategy, len(outer), layouts, checks_bounds)
    if (compiled := _compile_kernel(spec, device)) is None:
        return None
    kernel, block_size, constants = compiled
    tuning, outer_count = strategy.tuning, math.prod(axis.size for axis in outer)
    group_count, segment_length = -(-inner.size // tuning.group_size), 1
    if 0 in inner.strides[: len(program.inputs)]:
        warp_count = group_count * outer_count * tuning.lane_count // WARP_SIZE
        segment_length = (
            min(warp_count // _MIN_WARP_COUNT, _MAX_GROUPS_PER_SEGMENT, group_count) or 1
        )
    inner_count = -(-group_count // segment_length)
    partition = Partition(inner.size, segment_length, inner_count * outer_count, inner_count)
    header = [*partition, *(axis.size for axis in outer)]
    for own, layout in zip(strides, layouts, strict=True):
        header += [stride for stride, static in zip(own, layout, strict=True) if static is None]
    block_count = -(-partition.segment_count * tuning.lane_count // block_size)
    return Launch(kernel, block_count, len(variables), header, constants)
