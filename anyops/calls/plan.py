"""A validated call: what goes in, the task for the backend, and what comes out."""

import operator as builtin_operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from anyops.core import dtypes
from anyops.core.aliases import Array, HostArray
from anyops.core.axes import Axes
from anyops.core.batch_merging import MergedBatchTask, merge_batch_axes
from anyops.core.declaration import OperatorSpec
from anyops.core.host_data import get_unit
from anyops.core.options import checked
from anyops.core.shapes import Shape, Spec, shape_of
from anyops.core.task import Arrays, Runner, Task
from anyops.registry.lookup import library_name
from anyops.registry.operands import Operands

Steps = list[tuple[int, Callable[[Array], Array]]]
"""Conversions to apply in turn, each with the position of its array."""


class Plan:
    """All that follows from the operands' shapes and dtypes, and the options."""

    def __init__(self, operator: OperatorSpec, operands: Operands, options: dict[str, Any]) -> None:
        self.operator, self.backend, self.device = operator, operands.backend, operands.device
        self.options, self.untyped = checked(options), operands.untyped
        is_numpy = library_name(self.backend.xp) == "numpy"
        self._joins = [isinstance(x, np.ndarray) and not is_numpy for x in operands.arrays]
        self._uses_default = False
        self.shapes = [shape_of(x) for x in operands.arrays]
        self.dtypes = list(map(self._dtype_of, operands.arrays, self._joins))
        self.dtype = self._common_dtype()

        self.axes = Axes.parse(operator.rule(*self.shapes, **self.options) or operator.axes)
        self.returned = [index for index, core in enumerate(self.axes.results) if core != "-"]
        self._cores = [self.axes.results[index] for index in self.returned]
        shapes = Axes(self.axes.operands, tuple(self._cores)).result_shapes(
            operator.operands, self.shapes
        )
        self.results = list(zip(shapes, self._result_dtypes(operator, self.dtype), strict=False))
        self.merged_shapes = merge_batch_axes(self.axes, self.shapes)

    def call(self, arrays: Sequence[Array]) -> Any:
        outputs = self.run(*(self.enter(arrays) if self._entry else arrays))
        return self.leave(outputs) if self._exit else self.pack(outputs)

    def enter(self, arrays: Sequence[Array]) -> Arrays:
        """The operands as the body takes them."""
        return _apply(self._entry, arrays)

    def leave(self, outputs: Arrays) -> Any:
        """The body's results as the user takes them."""
        return self.pack(_apply(self._exit, outputs))

    def pack(self, outputs: Sequence[Any]) -> Any:
        if len(self.axes.results) == 1:
            return outputs[0]
        assert self.operator.named_results
        if len(outputs) < len(self.axes.results):
            by_index = dict(zip(self.returned, outputs, strict=True))
            outputs = [by_index.get(index) for index in range(len(self.axes.results))]
        return self.operator.named_results(*outputs)

    def is_reusable_for(self, values: Sequence[Any], operands: Operands) -> bool:
        """Whether any other values of the same types, shapes and dtypes could use this plan."""
        return (
            self.backend.plans_by_type
            and not self._uses_default
            and not any(self._joins)
            and all(map(builtin_operator.is_, values, operands.arrays))
            and "object" not in self.dtypes
            and all(get_unit(x) is None for x in values)
        )

    @cached_property
    def task(self) -> Task:
        task = self._task_of(self.operator, self.returned)
        if self.operator.stages is None:
            return task
        first, second = (self._task_of(stage) for stage in self.operator.stages)
        return replace(task, stages=(first, second))

    @cached_property
    def run(self) -> Runner:
        if not self.returned:
            return lambda *arrays: ()
        shapes = self.merged_shapes or self.shapes
        cores = zip(shapes, self.axes.operands, self.task.axes.operands, strict=True)
        shapes = [_with_axes(shape, core, full) for shape, core, full in cores]
        return self.backend.prepare(self.task, shapes, dtypes.working(self.dtype))

    def join(self, x: HostArray, name: str, dtype: str, device: Any) -> Array:
        """Return host data as an array of the call's library."""
        if dtype == "bool":
            return self.backend.from_numpy(np.asarray(x != 0), device)
        with np.errstate(over="ignore"):
            converted = x.astype(dtype, copy=False)
        if dtype in dtypes.INTEGER and not np.array_equal(converted, x):
            raise ValueError(
                f"{self.operator.name}: {name} holds integers too large for {dtype}, "
                f"the widest that {library_name(self.backend.xp)} has here"
            )
        return self.backend.from_numpy(converted, device)

    def reshape(self, x: Array, shape: Shape) -> Array:
        return self.backend.xp.reshape(x, shape)

    def _dtype_of(self, x: Array, joins: bool) -> str:
        if isinstance(x, Spec):
            return x.dtype
        if joins:
            return self.backend.nearest_dtype(x.dtype.name, self.device)
        return self.backend.dtype_name(x.dtype)

    def _default_float(self) -> str:
        self._uses_default = True
        return self.backend.default_dtype("real floating", self.device)

    def _common_dtype(self) -> str:
        named = dict(zip(self.operator.operands, self.dtypes, strict=True))
        if (index := self.operator.pivots_index) is not None:
            name = self.operator.operands[index]
            pivots = named.pop(name)
            # An empty list has no integers to show.
            if pivots not in dtypes.INTEGER and not (
                name in self.untyped and 0 in self.shapes[index]
            ):
                raise TypeError(f"{name} must have an integer dtype, got {pivots}")
        dtype = dtypes.common(named, self.untyped, self.operator.domain, self._default_float)
        if isinstance(self.options.get("scalar"), complex) and dtype not in dtypes.COMPLEX:
            raise TypeError(
                f"scalar must be real for {dtype} operands, got {self.options['scalar']}"
            )
        return dtype

    @staticmethod
    def _result_dtypes(operator: OperatorSpec, dtype: str) -> list[str]:
        kinds = operator.result_dtypes or ["same"] * len(operator.body_axes.results)
        return [{"same": dtype, "real": dtypes.real_part(dtype)}.get(kind, kind) for kind in kinds]

    def _task_of(self, operator: OperatorSpec, returned: Sequence[int] | None = None) -> Task:
        axes = operator.body_axes
        if returned is not None:  # An option may resize a result without changing its rank.
            cores = zip(self.axes.results, axes.results, strict=False)
            results = (own if own != "-" and len(own) == len(full) else full for own, full in cores)
            axes = Axes(axes.operands, tuple(results))
        result_dtypes = self._result_dtypes(operator, dtypes.working(self.dtype))
        indices = range(len(axes.results)) if returned is None else returned
        options = {name: value for name, value in self.options.items() if name != "vector"}
        raises = options.pop("on_error", None) == "raise"
        create_task: Callable[..., Task] = Task
        if self.merged_shapes:
            create_task = partial(
                MergedBatchTask,
                merged_batch=self.axes.batches(self.merged_shapes)[0],
                original_batch=self.axes.batches(self.shapes)[0],
            )
        return create_task(
            name=self.operator.name,
            routine=operator.routine,
            operands=(self.operator.operands[0], *operator.operands[1:]),
            operand_dtypes=tuple(
                "int32" if index == operator.pivots_index else dtypes.working(self.dtype)
                for index in range(len(operator.operands))
            ),
            pivots_index=operator.pivots_index,
            axes=Axes(axes.operands, tuple(axes.results[index] for index in indices)),
            independent=operator.independent,
            dtypes=tuple(result_dtypes[index] for index in indices),
            body=operator.body,
            options=options,
            failure=operator.failure if raises else None,
            ignores_failures=self.options.get("on_error") == "nan",
            pullback=operator.pullback,
            reads=tuple(item in operator.reads for item in (*operator.operands, *indices)),
            constants=tuple(new for new, old in enumerate(indices) if old in operator.constants),
        )

    @cached_property
    def _entry(self) -> Steps:
        steps: Steps = []
        for index, name in enumerate(self.operator.operands):
            actual, expected = self.dtypes[index], dtypes.working(self.dtype)
            if index == self.operator.pivots_index:
                expected = actual if actual in dtypes.INTEGER else "int32"
            if self._joins[index]:
                steps.append(
                    (index, partial(self.join, name=name, dtype=expected, device=self.device))
                )
            elif actual != expected and self.operator.domain != "truth":
                steps.append((index, partial(self.backend.cast, name=expected)))
            if self.merged_shapes:
                steps.append((index, partial(self.reshape, shape=self.merged_shapes[index])))
            core, full = self.axes.operands[index], self.task.axes.operands[index]
            if core != full:
                steps.append((index, add_axes(core, full)))
        return steps

    @cached_property
    def _exit(self) -> Steps:
        steps: Steps = []
        for index, (core, full) in enumerate(zip(self._cores, self.task.axes.results, strict=True)):
            if self.merged_shapes:
                steps.append((index, partial(self.reshape, shape=self.results[index][0])))
            elif core != full:
                steps.append((index, drop_axes(core, full)))
            if self.results[index][1] != self.task.dtypes[index]:
                steps.append((index, partial(self.backend.cast, name=self.results[index][1])))
        return steps


def add_axes(core: str, full: str) -> Callable[[Array], Array]:
    """The indexing that gives a vector with the axes `core` the axes `full`."""
    return builtin_operator.itemgetter((..., *(slice(None) if c in core else None for c in full)))


def drop_axes(core: str, full: str) -> Callable[[Array], Array]:
    return builtin_operator.itemgetter((..., *(slice(None) if c in core else 0 for c in full)))


def _with_axes(shape: Shape, core: str, full: str) -> Shape:
    if core == full:
        return shape
    return (*shape[:-1], *(shape[-1] if letter == core else 1 for letter in full))


def _apply(steps: Steps, arrays: Sequence[Array]) -> Arrays:
    converted = list(arrays)
    for index, step in steps:
        converted[index] = step(converted[index])
    return tuple(converted)
