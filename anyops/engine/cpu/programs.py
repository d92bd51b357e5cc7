"""Run a vectorized function: as compiled kernels, or replayed on slices of the batch."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple, cast

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.shapes import Shape, broadcast
from anyops.core.task import Arrays, Runner, Task
from anyops.engine.cpu import dispatch
from anyops.engine.cpu.launch import BatchedProgram
from anyops.engine.cpu.memory import InPlaceRunner, allocate
from anyops.engine.cpu.replays import make_replay_runner
from anyops.engine.planning.costs import count_bytes
from anyops.portable.backend import Backend
from anyops.tracing.backend import trace_body
from anyops.tracing.program import VIEWS, Program, find_dependents, select_outputs
from anyops.tracing.program_task import ItemAxes, ProgramBody, ProgramTask

type Batch = tuple[int, ...]


class _Kernels(NamedTuple):
    batch: Batch
    result_shapes: list[Batch]
    mask_shapes: list[Batch]
    kernels: list[tuple[BatchedProgram, tuple[int, ...]]]
    """Each with the indices of its outputs. Without any, the program is replayed."""
    item_bytes: float


_select_outputs = lru_cache(256)(select_outputs)


@lru_cache(256)
def _plan_kernels(
    body: ProgramBody, axes: ItemAxes, shapes: tuple[Shape, ...], dtypes: tuple[str, ...]
) -> _Kernels:
    names, batches = list(map(str, range(len(shapes)))), cast(list[Batch], axes.batches(shapes))
    batch = cast(Batch, broadcast(dict(zip(names, batches, strict=True))))
    results = cast(list[Batch], axes.result_shapes(names, shapes))
    operands = zip(body.program.inputs, dtypes, strict=True)
    program, mask_names = trace_body(body, (), tuple((x.shape, own) for x, own in operands))
    mask_shapes, kernels = [batch + x.shape for x in program.outputs[len(results) :]], []
    if 0 not in batch and (tuning := dispatch.choose_program_tuning(program, math.prod(batch))):
        for indices in _group_outputs(batch, [*results, *mask_shapes], program):
            mask_count = len(mask_names) * (indices[-1] >= len(results))
            own = _select_outputs(program, indices)
            kernels.append((BatchedProgram(own, mask_count, tuning, batch), indices))
    item_inputs = [x for x, own in zip(program.inputs, batches, strict=True) if math.prod(own) > 1]
    # About a quarter of the temporaries are live at once.
    views = {x for node in program.nodes if node.primitive in VIEWS for x in node.results}
    item_bytes = max(count_bytes(find_dependents(program, item_inputs) - views) / 4, 1)
    return _Kernels(batch, results, mask_shapes, kernels, item_bytes)


def select_program_runner(backend: Backend, task: ProgramTask, shapes: Sequence[Shape]) -> Runner:
    batch, result_shapes, mask_shapes, kernels, item_bytes = _plan_kernels(
        task.body, task.axes, tuple(map(tuple, shapes)), task.operand_dtypes
    )
    if not kernels:
        return make_replay_runner(backend, task, batch, item_bytes, result_shapes)
    types = list(zip(result_shapes, map(np.dtype, task.dtypes), strict=True))

    def run(*arrays: HostArray, outputs: Arrays = ()) -> Arrays:
        # Untouched pages of zeros cost neither time nor memory.
        masks = [np.zeros(x, bool) for x in mask_shapes]
        outputs = (*(outputs or [allocate(*own) for own in types]), *masks)
        for kernel, indices in kernels:
            if kernel.run(*arrays, *[outputs[index] for index in indices]):
                backend.check_matrices(task, outputs[-1])
        return outputs[: len(types)]

    return InPlaceRunner(run)


def convert_pullback(
    task: Task, needs_gradient: Sequence[bool], shapes: Sequence[Batch]
) -> ProgramTask | None:
    """Return an operator's pullback as a program that sums the gradients of broadcast operands.

    Returns `None` if nothing is broadcast, or if the pullback's own products are faster.
    """
    if type(task) is not Task or math.prod(shapes[0]) < dispatch.MIN_SUMMED_COUNT:
        return None
    pullback = task.derive_pullback(needs_gradient)
    batches = cast(list[Batch], pullback.axes.batches(shapes))
    cores = tuple(shape[len(batch) :] for shape, batch in zip(shapes, batches, strict=True))
    if not (
        task.axes.shares_batch
        and any(needs_gradient)
        and len(set(batches)) > 1
        and set(pullback.operand_dtypes) <= {"float32", "float64"}
        and dispatch.gains_from_summed_pullback(cores, math.prod(batches[0]))
    ):
        return None
    summed = tuple(compress(range(2 * len(task.dtypes), len(shapes)), needs_gradient))
    operands = tuple(zip(cores, pullback.operand_dtypes, strict=True))
    program = trace_body(pullback.body, tuple(pullback.options.items()), operands).program
    sizes = cast(dict[str, int], pullback.axes.sizes(shapes))
    axes = ItemAxes(pullback.axes.operands, pullback.axes.results, tuple(sizes.items()), summed)
    body = _create_body(program, summed, pullback.dtypes)
    fields: dict[str, Any] = {**vars(pullback), "axes": axes, "body": body, "options": {}}
    return ProgramTask(**fields)


_create_body = lru_cache(256)(ProgramBody)


def _group_outputs(batch: Batch, shapes: Sequence[Batch], program: Program) -> list[Batch]:
    """Return the indices of the outputs of each kernel, whose sums need an axis in common."""
    groups: list[tuple[set[int], list[int]]] = []
    for index, (shape, x) in enumerate(zip(shapes, program.outputs, strict=True)):
        padded = (1,) * (len(batch) + len(x.shape) - len(shape)) + shape
        axes = {axis for axis, size in enumerate(batch) if size != padded[axis]}
        axes = axes or set(range(-1, len(batch)))
        group = next((own for own in groups if own[0] & axes), None)
        if group is None:
            groups.append((axes, [index]))
        else:
            group[0].intersection_update(axes)
            group[1].append(index)
    return [tuple(indices) for _, indices in groups]
