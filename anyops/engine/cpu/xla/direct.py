"""A handler in machine code, which runs a short kernel on XLA's thread without the GIL."""

import ctypes
import hashlib
import math
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from anyops.core.shapes import Shape
from anyops.engine.cpu import dispatch
from anyops.engine.cpu.buffers import has_matrix_algorithm, trace_item
from anyops.engine.cpu.driver import COUNTER_COUNT, Partition
from anyops.engine.cpu.float_environment import DEFAULT_FLOAT_ENVIRONMENT
from anyops.engine.cpu.jit import get_host_processor, link_copy
from anyops.engine.cpu.launch import BatchedProgram
from anyops.engine.cpu.xla import abi
from anyops.engine.planning.costs import estimate_costs
from anyops.portable.opaque import OpaqueCall
from anyops.tracing.program import Program, TracedBody

# In approximate nanoseconds. From these costs on, threads repay a callback into Python.
_MAX_STACK_COST = 200_000
_MAX_SINGLE_ITEM_COST = 1_000_000

_DEFAULT_MXCSR = ctypes.c_uint32(0x1F80)
"""XLA's threads flush subnormal numbers. On x86, `fesetenv` takes longer than a small kernel."""

_ASSEMBLY = """
; The metadata handler, the kernel, its scratch bytes, the float environment and the job header.
@settings = global {{ptr, ptr, i64, ptr, [{header_length} x i64]}} zeroinitializer
declare ptr @malloc(i64)
declare void @free(ptr)
declare void @{get_mode}(ptr)
declare void @{set_mode}(ptr)

define ptr @handle(ptr %frame) {{
  %job = alloca [{job_length} x i64]
  %saved_mode = alloca [16 x i64]
  {load_extension}
  %is_query = icmp ne ptr %extension, null
  br i1 %is_query, label %query, label %execute
query:
  %answer = load ptr, ptr @settings
  %error = call ptr %answer(ptr %frame)
  ret ptr %error
execute:
  %kernel = load ptr, ptr getelementptr (i64, ptr @settings, i64 1)
  %scratch_bytes = load i64, ptr getelementptr (i64, ptr @settings, i64 2)
  %default_mode = load ptr, ptr getelementptr (i64, ptr @settings, i64 3)
  %header = load [{header_length} x i64], ptr getelementptr (i64, ptr @settings, i64 4)
  store [{header_length} x i64] %header, ptr %job
  {store_addresses}
  %memory = call ptr @malloc(i64 %scratch_bytes)
  %padded = getelementptr i8, ptr %memory, i64 63
  %scratch = call ptr @llvm.ptrmask(ptr %padded, i64 -64)
  call void @{get_mode}(ptr %saved_mode)
  call void @{set_mode}(ptr %default_mode)
  call i64 %kernel(ptr %scratch, ptr %job, i64 1, i64 0)
  call void @{set_mode}(ptr %saved_mode)
  call void @free(ptr %memory)
  ret ptr null
}}
"""


class DirectHandler(NamedTuple):
    """Takes contiguous operands, and gives each of `body`'s outputs for the whole batch."""

    name: str
    """The same in every process, so that JAX's persistent cache can hold the program."""
    address: int
    body: TracedBody
    batch: tuple[int, ...]


_handlers: dict[str, tuple[int, object]] = {}
"""Addresses, with the owners of their memory. XLA cannot unregister a handler."""


def _is_x86() -> bool:
    return get_host_processor().triple.startswith("x86_64")


def _print_load(name: str, base: str, offset: int) -> str:
    return (
        f"%{name}.address = getelementptr i8, ptr %{base}, i64 {offset}\n"
        f"%{name} = load ptr, ptr %{name}.address"
    )


def _print_handler(header_length: int, program: Program) -> str:
    lines, position = [], header_length
    for group, variables in ("operands", program.inputs), ("results", program.outputs):
        offset = getattr(abi.CallFrame, group).offset + abi.Buffers.items.offset
        lines.append(_print_load(group, "frame", offset))
        for index in range(len(variables)):
            lines += [
                _print_load(f"buffer{position}", group, 8 * index),
                _print_load(f"data{position}", f"buffer{position}", abi.Buffer.data.offset),
                f"%field{position} = getelementptr i64, ptr %job, i64 {position}",
                f"store ptr %data{position}, ptr %field{position}",
            ]
            position += 1
    return _ASSEMBLY.format(
        get_mode="llvm.x86.sse.stmxcsr" if _is_x86() else "fegetenv",
        set_mode="llvm.x86.sse.ldmxcsr" if _is_x86() else "fesetenv",
        header_length=header_length,
        job_length=position,
        load_extension=_print_load("extension", "frame", abi.CallFrame.extension_start.offset),
        store_addresses="\n".join(lines),
    )


class _DirectProgram(BatchedProgram):
    def link_handler(self, shapes: Sequence[Any], metadata_handler: Any) -> tuple[str, int]:
        """Return the name and the address of the handler for operands of these shapes."""
        program = self._program
        shapes = [*shapes, *(self._batch + x.shape for x in program.outputs)]
        dtypes = [x.dtype for x in (*program.inputs, *program.outputs)]
        launch = self._prepare_launch(list(map(np.empty, shapes, dtypes)))
        header = launch.header[:]
        # The first unit takes every segment, which saves the atomic operations of the others.
        unit_index, total_index = (
            COUNTER_COUNT + Partition._fields.index(name)
            for name in ("segments_per_unit", "segment_count")
        )
        header[unit_index] = header[total_index]
        identity = launch.code.key, header[:-1], launch.constants.tobytes()
        name = f"anyops_{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}"
        if name not in _handlers:
            library = link_copy(_print_handler(len(header), program), name, "handle", "settings")
            functions = (
                ctypes.cast(x, ctypes.c_void_p).value or 0
                for x in (metadata_handler, cast(Any, launch.code.call))
            )
            environment = ctypes.addressof(
                _DEFAULT_MXCSR if _is_x86() else DEFAULT_FLOAT_ENVIRONMENT
            )
            settings = array(
                "q", [*functions, launch.code.scratch_bytes + 64, environment, *header]
            )
            ctypes.memmove(library["settings"], settings.tobytes(), 8 * len(settings))
            _handlers[name] = library["handle"], (library, launch)
        return name, _handlers[name][0]


def create_direct_handler(
    call: OpaqueCall, shapes: Sequence[Shape], metadata_handler: Any
) -> DirectHandler | None:
    """Return `None` unless the call is short and XLA's own code would call LAPACK or loop."""
    if not ((body := trace_item(call, shapes)) and has_matrix_algorithm(body.program)):
        return None
    batches = cast(list[tuple[int, ...]], call.task.axes.batches(shapes))
    program, batch = body.program, np.broadcast_shapes(*batches)
    count, item_cost = math.prod(batch), estimate_costs(program, program.inputs)[0]
    if count * item_cost > (_MAX_STACK_COST if count > 1 else _MAX_SINGLE_ITEM_COST):
        return None
    if not (tuning := dispatch.choose_program_tuning(program, count)):
        return None
    # With a mask count of 0, masks are written in full and need not start false.
    name, address = _DirectProgram(program, 0, tuning, batch).link_handler(shapes, metadata_handler)
    return DirectHandler(name, address, body, batch)
