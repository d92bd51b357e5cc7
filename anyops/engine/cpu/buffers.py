"""Run a task into buffers that a framework owns, with masks in place of exceptions."""

import math
from collections.abc import Callable, Sequence
from typing import cast

from anyops.core.aliases import HostArray
from anyops.core.dtypes import FLOATING
from anyops.core.shapes import Shape
from anyops.core.task import KernelResult
from anyops.engine.cpu import dispatch, runners, slicing, ufuncs
from anyops.engine.cpu.float_environment import DEFAULT_FLOAT_ENVIRONMENT, FloatEnvironment, libc
from anyops.engine.cpu.memory import InPlaceRunner
from anyops.engine.planning.costs import count_products
from anyops.engine.planning.problem import ProblemSpec
from anyops.portable.backend import Backend, mask_buffers
from anyops.portable.opaque import OpaqueCall
from anyops.tracing.backend import trace_body
from anyops.tracing.program import Program, TracedBody

type Writer = Callable[[Sequence[HostArray], KernelResult], None]
"""Takes the operands, and contiguous buffers for the results and the masks."""

# Approximate nanoseconds of a framework's own code, from which a callback into Python is faster.
_MIN_STACK_COST = 15_000
_MIN_SINGLE_MATRIX_COST = 100_000
_MIN_PRODUCT_COST = 400_000
_COST_PER_ITEM = 300


def trace_item(call: OpaqueCall, shapes: Sequence[Shape]) -> TracedBody | None:
    """Return the call's program for one item, or `None` if the engine does not run it."""
    task = call.task
    if call.dtype not in FLOATING or task.routine in ufuncs.UFUNCS.keys() - {"gemm"}:
        return None
    if any(0 in shape for shape in shapes):
        return None
    cores = [
        cast(tuple[int, ...], shape[len(batch) :])
        for shape, batch in zip(shapes, task.axes.batches(shapes), strict=True)
    ]
    types = tuple(zip(cores, task.operand_dtypes, strict=True))
    return trace_body(task.body, tuple(task.options.items()), types)


def has_matrix_algorithm(program: Program) -> bool:
    """Return whether `program` factors, solves or iterates, and does more than swap rows."""
    has_arithmetic = any(count_products(x) or x.primitive == "scan" for x in program.nodes)
    return has_arithmetic and dispatch.calls_lapack(program)


def is_worth_callback(
    call: OpaqueCall, shapes: Sequence[Shape], *, avoids_lapack: bool = False
) -> bool:
    """Return whether a compiled program should call the engine instead of its own operators.

    This includes every stack that XLA's LAPACK calls would divide among threads, which can hang.
    With `avoids_lapack` it includes factorizations and solves of any size.
    """
    if not (call.is_single_call(shapes) and (body := trace_item(call, shapes))):
        return False
    task, cores = call.task, [x.shape for x in body.program.inputs]
    batches = cast(list[tuple[int, ...]], task.axes.batches(shapes))
    item_count = max(map(math.prod, batches))
    entry_cost = max(math.prod(core) * (4 + min(core, default=0) / 4) for core in cores)
    cost = item_count * (_COST_PER_ITEM + entry_cost)
    if (
        cost < (_MIN_STACK_COST if item_count > 1 else _MIN_SINGLE_MATRIX_COST)
        and not avoids_lapack
    ):
        return False
    if task.axes.sums_items:
        return True
    if has_matrix_algorithm(body.program):
        return not call.is_pullback or bool(runners.select_fused_task(task, shapes, call.dtype))
    has_loop = any(count_products(x) or x.primitive == "swap_rows" for x in body.program.nodes)
    if not (avoids_lapack or has_loop):
        return False  # XLA fuses such work with its neighbors, and drops its unused results.
    return cost >= _MIN_PRODUCT_COST and bool(
        _is_tall_pullback(call, shapes) or runners.select_fused_task(task, shapes, call.dtype)
    )


def _is_tall_pullback(call: OpaqueCall, shapes: Sequence[Shape]) -> bool:
    """Return whether a product's pullback runs in slices of rows, which stay in the cache."""
    problem = ProblemSpec.describe(call.task.axes, shapes, call.dtype, call.task.options)
    slices = slicing.plan_slices(call.task, problem)
    return slices is not None and str(slices.label) in call.task.additive


def select_writer(backend: Backend, call: OpaqueCall, shapes: Sequence[Shape]) -> Writer:
    run = backend.prepare(call.task, shapes, call.dtype)

    def write(arrays: Sequence[HostArray], buffers: KernelResult) -> None:
        for mask in buffers[1:]:
            if mask is not None:
                mask.fill(False)
        # XLA's threads flush subnormal numbers, and so would each thread that they start.
        environment = FloatEnvironment()
        libc.fegetenv(environment)
        libc.fesetenv(DEFAULT_FLOAT_ENVIRONMENT)
        mask_buffers.current = buffers
        try:
            if isinstance(run, InPlaceRunner):
                run(*arrays, outputs=buffers.outputs)
            else:
                for buffer, output in zip(buffers.outputs, run(*arrays), strict=True):
                    buffer[...] = output
        finally:
            mask_buffers.current = None
            libc.fesetenv(environment)

    return write
