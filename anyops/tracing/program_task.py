"""A traced function as a task, so that every backend serves it as it does an operator."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import compress
from typing import Any

from anyops.core.aliases import Array
from anyops.core.axes import Axes
from anyops.core.errors import Index
from anyops.core.failure_sites import SiteFailures
from anyops.core.shapes import Shape, Size, broadcast
from anyops.core.task import Arrays, KernelResult, Task
from anyops.portable.backend import Backend
from anyops.tracing.backend import TracingBackend
from anyops.tracing.derivatives.reverse import derive_gradient_program
from anyops.tracing.inlining import expand_program
from anyops.tracing.program import VIEWS, Program
from anyops.tracing.replay import Replay, find_common_batch, get_batch

WHOLE_BATCH, NO_BATCH = -1, -2


@dataclass(frozen=True)
class ItemAxes(Axes):
    """Core axes of fixed sizes, and results that may be sums over batch axes."""

    fixed_sizes: tuple[tuple[str, int], ...] = ()
    result_batches: tuple[int, ...] = ()
    """For each result `WHOLE_BATCH`, `NO_BATCH`, or the operand to whose batch it is summed."""

    @property
    def shares_batch(self) -> bool:
        return set(self.result_batches) <= {WHOLE_BATCH}

    @property
    def sums_items(self) -> bool:
        return True

    def sizes(self, shapes: Sequence[Shape]) -> dict[str, Size]:
        return dict(self.fixed_sizes)

    def result_shapes(self, names: Sequence[str], shapes: Sequence[Shape]) -> list[Shape]:
        batches, sizes = self.batches(shapes), self.sizes(shapes)
        options = [*batches, (), broadcast(dict(zip(names, batches, strict=True)))]
        return [
            (*options[index], *(sizes[letter] for letter in core))
            for core, index in zip(self.results, self.result_batches, strict=True)
        ]


@dataclass(frozen=True)
class ProgramBody:
    """A body that runs a program. An output after the results is the mask of failures."""

    program: Program = field(compare=False, repr=False)
    result_batches: tuple[int, ...]
    dtypes: tuple[str, ...]
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Identifies the program in another process, which compiles it once for all chunks."""

    def __dask_tokenize__(self) -> tuple[object, ...]:
        return self.token, self.result_batches, self.dtypes  # Far faster than hashing each node.

    def __call__(self, backend: Backend, *arrays: Array) -> KernelResult:
        program, count = self.program, len(self.dtypes)
        replay = Replay(backend, backend.device(arrays[0]))
        inputs = [replay.cast(x, own.dtype) for x, own in zip(arrays, program.inputs, strict=True)]
        if isinstance(backend, TracingBackend):
            outputs = expand_program(backend, program, *inputs)
            return KernelResult(tuple(map(replay.cast, outputs, self.dtypes)), *outputs[count:])
        batch = find_common_batch(inputs, program.inputs)
        batches = [*map(get_batch, inputs, program.inputs), (), batch]
        views = {x for node in program.nodes if _may_alias(node.primitive) for x in node.results}
        views.update(program.inputs)
        outputs, results = replay.run(program, inputs), []
        for index, (x, own) in enumerate(zip(outputs, program.outputs, strict=True)):
            whole = replay.expand(x, batch + own.shape)
            if index < count:
                shape = batches[self.result_batches[index]] + own.shape
                dtype = backend.dtype(replay.narrow_dtype(self.dtypes[index]))
                copies = whole is not x or own in views
                whole = backend.xp.astype(_sum_to(backend, whole, shape), dtype, copy=copies)
                views.add(own)
            results.append(whole)
        return KernelResult(tuple(results[:count]), *results[count:])


def _may_alias(primitive: str) -> bool:
    return primitive in (*VIEWS, "astype", "reshape", "scan")


def _sum_to(backend: Backend, x: Array, shape: tuple[int, ...]) -> Array:
    padded = (1,) * (x.ndim - len(shape)) + shape
    if axes := tuple(axis for axis, size in enumerate(padded) if size != x.shape[axis]):
        x = backend.xp.sum(x, axis=axes)
    return x if tuple(x.shape) == shape else backend.xp.reshape(x, shape)


@lru_cache(256)
def _derive_gradient_body(body: ProgramBody, needs_gradient: tuple[bool, ...]) -> ProgramBody:
    """Return the body from the cotangents, the results and the operands to the gradients."""
    program = derive_gradient_program(body.program, len(body.dtypes), needs_gradient)
    first = 2 * len(body.dtypes)
    operands = tuple(compress(range(first, len(program.inputs)), needs_gradient))
    return ProgramBody(program, operands, tuple(x.dtype for x in program.outputs))


@dataclass(frozen=True)
class ProgramPullback:
    body: ProgramBody

    def __call__(
        self,
        backend: Backend,
        cotangents: Arrays,
        results: Arrays,
        arrays: Arrays,
        needs_gradient: Sequence[bool],
    ) -> Arrays:
        body = _derive_gradient_body(self.body, tuple(needs_gradient))
        gradients = iter(body(backend, *cotangents, *results, *arrays).outputs)
        return tuple(
            backend.xp.astype(next(gradients), x.dtype, copy=False) if is_needed else None
            for x, is_needed in zip(arrays, needs_gradient, strict=True)
        )


@dataclass(frozen=True)
class ProgramTask(Task):
    """Its mask of failures spans the whole batch, and has a last axis over the failure sites."""

    axes: ItemAxes
    body: ProgramBody

    def derive_pullback(self, needs_gradient: Sequence[bool]) -> "ProgramTask":
        task: Any = super().derive_pullback(needs_gradient)
        body = replace(_derive_gradient_body(self.body, tuple(needs_gradient)), dtypes=task.dtypes)
        cores = task.axes.operands, task.axes.results
        axes = ItemAxes(*cores, self.axes.fixed_sizes, body.result_batches)
        derived: ProgramTask = replace(task, axes=axes, body=body)
        return derived

    def compute_mask_shapes(self, shapes: Sequence[Shape]) -> tuple[Shape | None, Shape | None]:
        batch = broadcast(dict(zip(self.operands, self.axes.batches(shapes), strict=True)))
        return (*batch, *self.body.program.outputs[-1].shape) if self.failure else None, None

    def create_error(self, index: Index) -> Exception:
        assert isinstance(self.failure, SiteFailures)
        return self.failure.sites[index[-1]].create_error(self.name, self.locate(index[:-1]))
