"""Run a program over a batch of NumPy arrays, on the threads."""

import math
import os
import threading
from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from anyops.core.aliases import HostArray
from anyops.engine.cpu import threads
from anyops.engine.cpu.driver import (
    COUNTER_COUNT,
    MASK_WAS_SET,
    NEXT_UNIT,
    KernelSpec,
    Status,
    build_kernel,
)
from anyops.engine.cpu.geometry import partition_batch
from anyops.engine.cpu.jit import MachineCode, load_function
from anyops.engine.cpu.memory import get_address, reserve_scratch
from anyops.engine.ir.builder import OUT_OF_BOUNDS
from anyops.engine.kernels.schedule import Tuning
from anyops.engine.kernels.tiles import count_parts
from anyops.engine.planning.costs import count_bytes, estimate_costs
from anyops.engine.planning.layout import BatchAxis, order_axes, specialize_strides
from anyops.tracing.program import Program

# In approximate nanoseconds on one core.
_MIN_COST_PER_THREAD = 130_000
_MAX_UNINTERRUPTED_COST = 20_000_000
"""The main thread returns to Python this often, so that Ctrl-C works."""

_MAX_POLLS = 100_000
"""Polling for the last units is faster than sleeping, up to about half a millisecond."""
_UNLIMITED = 1 << 62
_MAX_LAYOUTS = 16


class _SummedOutput(NamedTuple):
    position: int
    shape: tuple[int, ...]
    """Of the partial sums: the segments of the inner axis, the outer axes and the item's axes."""
    axes: tuple[int, ...]

    def write(self, partial_sums: HostArray, output: HostArray) -> None:
        dtype = np.result_type(output.dtype, float) if output.dtype.kind in "fc" else output.dtype
        with np.errstate(all="ignore"):
            total = np.add.reduce(partial_sums, self.axes, dtype)
            output[...] = total.reshape(output.shape)


class _Launch(NamedTuple):
    code: MachineCode
    constants: HostArray
    header: "array[int]"
    """The job up to the arrays' addresses."""
    thread_count: int
    max_uninterrupted_units: int
    is_short: bool
    sums: list[_SummedOutput]


@lru_cache(1024)
def _compile_kernel(spec: KernelSpec) -> tuple[MachineCode, HostArray]:
    function, constants = build_kernel(spec)
    return load_function(function), np.array(constants, np.float64)


class BatchedProgram:
    """A program for arrays whose leading axes broadcast to `batch`.

    Its last `mask_count` outputs are masks that are rarely true, whose arrays must start false.
    An output whose array lacks batch axes is summed over them; all such must share one of those.
    """

    def __init__(
        self, program: Program, mask_count: int, tuning: Tuning, batch: tuple[int, ...]
    ) -> None:
        self._program, self._mask_count = program, mask_count
        self._tuning, self._batch = tuning, batch
        self._launches: dict[tuple[tuple[int, ...], ...], _Launch] = {}

    def run(self, *arrays: HostArray) -> bool:
        """Run on the inputs and then the outputs. Returns whether an entry of a mask is true."""
        key = tuple([x.strides for x in arrays])
        launch = self._launches.get(key)
        if launch is None:
            if not all(map(_has_whole_strides, arrays)):  # Such as a packed record's field.
                return self.run(*(x if _has_whole_strides(x) else x.copy() for x in arrays))
            if len(self._launches) >= _MAX_LAYOUTS:
                self._launches.clear()
            launch = self._launches[key] = self._prepare_launch(arrays)
        targets = arrays
        if launch.sums:
            buffers = {x.position: np.empty(x.shape, arrays[x.position].dtype) for x in launch.sums}
            arrays = tuple(buffers.get(position, x) for position, x in enumerate(arrays))
        job = launch.header + array("q", [get_address(x) for x in arrays])
        if launch.is_short:
            _run_units(launch.code, job, _UNLIMITED, 0)
        else:
            _run_job(launch, job, list(arrays))
        for x in launch.sums:
            x.write(arrays[x.position], targets[x.position])
        return bool(job[MASK_WAS_SET])

    def _prepare_launch(self, arrays: Sequence[HostArray]) -> _Launch:
        program, tuning = self._program, self._tuning
        variables, rank = (*program.inputs, *program.outputs), len(self._batch)
        item_sizes = [math.prod(x.shape) * count_parts(x.dtype) for x in variables]
        strides = [
            [
                stride // _get_scalar_bytes(x)
                for stride in np.broadcast_to(x, self._batch + own.shape).strides
            ]
            for x, own in zip(arrays, variables, strict=True)
        ]
        batch_strides = zip(*(own[:rank] for own in strides), strict=True)
        summed = [
            i
            for i in range(len(program.inputs), len(variables))
            if arrays[i].size < math.prod(self._batch + variables[i].shape)
        ]
        axes = order_axes(list(map(BatchAxis, self._batch, batch_strides)), item_sizes, summed)
        *outer, inner = axes
        if inner.size < tuning.group_size:
            tuning = replace(tuning, lane_count=1 << inner.size.bit_length() - 1)
        strides = [[*(x.strides[i] for x in axes), *own[rank:]] for i, own in enumerate(strides)]
        layouts = tuple(
            specialize_strides(own, len(outer), x.shape, size)
            for own, x, size in zip(strides, variables, item_sizes, strict=True)
        )
        checks_bounds = bool(os.environ.get("ANYOPS_CHECK_BOUNDS"))
        code, constants = _compile_kernel(
            KernelSpec(program, self._mask_count, tuning, len(outer), layouts, checks_bounds)
        )
        item_inputs = [
            x for x, stride in zip(program.inputs, inner.strides, strict=False) if stride
        ]
        item_cost, shared_cost = estimate_costs(program, item_inputs)
        sum_bytes = count_bytes(variables[i] for i in summed)
        partition, unit_cost = partition_batch(
            axes, tuning.group_size, item_cost, shared_cost if outer else 0, sum_bytes
        )
        segment_count = -(-inner.size // partition.segment_length)
        sums = [
            _SummedOutput(
                i,
                (segment_count, *(axis.size for axis in outer), *variables[i].shape),
                (0, *(index + 1 for index, axis in enumerate(outer) if not axis.strides[i])),
            )
            for i in summed
        ]
        header = [*[0] * COUNTER_COUNT, *partition, *(axis.size for axis in outer)]
        for own, layout in zip(strides, layouts, strict=True):
            header += [stride for stride, static in zip(own, layout, strict=True) if static is None]
        total_cost = math.prod(self._batch) * item_cost
        thread_count = int(total_cost / max(_MIN_COST_PER_THREAD, min(unit_cost, total_cost)))
        max_units = math.ceil(_MAX_UNINTERRUPTED_COST / unit_cost)
        is_short = thread_count <= 1 and total_cost < _MAX_UNINTERRUPTED_COST
        job = array("q", [*header, get_address(constants)])
        return _Launch(code, constants, job, thread_count, max_units, is_short, sums)


def _get_scalar_bytes(x: HostArray) -> int:
    return x.itemsize // 2 if x.dtype.kind == "c" else x.itemsize


def _has_whole_strides(x: HostArray) -> bool:
    return not any(stride % _get_scalar_bytes(x) for stride in x.strides)


def _run_units(code: MachineCode, job: "array[int]", max_units: int, max_polls: int) -> int:
    arguments = reserve_scratch(code.scratch_bytes), job.buffer_info()[0], max_units, max_polls
    while (status := code.call(*arguments)) == Status.PAUSED:
        pass
    if status == OUT_OF_BOUNDS:
        raise IndexError("a bounds check stopped a compiled kernel")
    return status


def _run_job(launch: _Launch, job: "array[int]", owners: list[HostArray]) -> None:
    """`owners` keeps the arrays alive for as long as another thread may access them."""
    run_units = partial(_run_units, launch.code, job)

    def run_helper(owners: object = owners) -> None:
        run_units(_UNLIMITED, 0)

    is_main = threading.current_thread() is threading.main_thread()
    max_units = launch.max_uninterrupted_units if is_main else _UNLIMITED
    if launch.thread_count <= 1 or threads.is_single_threaded():
        run_units(max_units, 0)
        return
    team, is_complete = threads.Team(run_helper, launch.thread_count), False
    try:
        team.start()
        is_complete = run_units(max_units, _MAX_POLLS) == Status.COMPLETE
    finally:
        if not is_complete:
            job[NEXT_UNIT] = _UNLIMITED  # After an exception, the helpers stop too.
            team.join()
        owners.clear()
