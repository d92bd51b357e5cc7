"""The plan of a call of a vectorized function, whose operands include what it has captured."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from anyops.calls.plan import Plan, Steps
from anyops.core import dtypes
from anyops.core.declaration import OperatorSpec
from anyops.core.failure_sites import FailureSite, SiteFailures
from anyops.core.shapes import shape_of
from anyops.core.signature import Core, assign_letters
from anyops.registry.lookup import library_name
from anyops.registry.operands import Operands
from anyops.tracing.control_flow import Tree, rebuild_tree
from anyops.tracing.program import Program
from anyops.tracing.program_task import (
    NO_BATCH,
    WHOLE_BATCH,
    ItemAxes,
    ProgramBody,
    ProgramPullback,
    ProgramTask,
)


class TracedFunction:
    """A program with the core axes of its inputs and results, for any batch and any library."""

    def __init__(
        self, program: Program, cores: Sequence[Core], result_count: int, is_summed: bool
    ) -> None:
        """`cores` has those of the arguments and then of the results. Captured inputs have none."""
        self.program, argument_count = program, len(cores) - result_count
        results = program.outputs[:result_count]
        captured = [x.shape for x in program.inputs[argument_count:]]
        words, sizes = assign_letters(
            [*cores[:argument_count], *captured, *cores[argument_count:]],
            [x.shape for x in (*program.inputs, *results)],
        )
        batches = (NO_BATCH if is_summed else WHOLE_BATCH,) * result_count
        inputs, outputs = tuple(words[:-result_count]), tuple(words[-result_count:])
        self.axes = ItemAxes(inputs, outputs, tuple(sizes.items()), batches)
        self.body = ProgramBody(program, batches, tuple(x.dtype for x in results))


class ProgramPlan(Plan):
    def __init__(
        self,
        name: str,
        names: Sequence[str],
        traced: TracedFunction,
        operands: Operands,
        sites: tuple[FailureSite, ...],
        template: Tree,
    ) -> None:
        self.backend, self.device, self.untyped = (
            operands.backend,
            operands.device,
            operands.untyped,
        )
        self.operator = OperatorSpec(name, tuple(names), "", lambda: None, traced.body)
        self.options, self.merged_shapes, self._uses_default = {}, None, False
        self._traced, self._sites, self._template = traced, sites, template
        is_numpy = library_name(self.backend.xp) == "numpy"
        self._joins = [isinstance(x, np.ndarray) and not is_numpy for x in operands.arrays]
        self.is_bound_to_device = any(self._joins)
        """Whether host data joins the device that the other operands had in the first call."""
        self.shapes = list(map(shape_of, operands.arrays))
        self.dtypes = list(map(self._dtype_of, operands.arrays, self._joins))
        self._input_dtypes = [self._narrow(x.dtype) for x in traced.program.inputs]
        self.dtype = next((x for x in self._input_dtypes if x in dtypes.FLOATING), "float32")
        self.axes, self.returned = traced.axes, list(range(len(traced.axes.results)))
        # NumPy has no bfloat16, so it is computed in float32 as the operators compute it.
        is_bfloat = "bfloat16" in self.dtypes and "float32" not in self.dtypes
        results = ["bfloat16" if is_bfloat and x == "float32" else x for x in self.task.dtypes]
        self.results = list(zip(self.axes.result_shapes(names, self.shapes), results, strict=True))

    def _narrow(self, dtype: str) -> str:
        return self.backend.nearest_dtype(dtype, self.device)

    def pack(self, parts: Sequence[Any]) -> Any:
        return parts[0] if self._template is ... else rebuild_tree(self._template, iter(parts))

    @cached_property
    def task(self) -> ProgramTask:
        body, names = self._traced.body, self.operator.operands
        result_dtypes = tuple(map(self._narrow, body.dtypes))
        body = ProgramBody(body.program, body.result_batches, result_dtypes, body.token)
        return ProgramTask(
            name=self.operator.name,
            routine=None,
            operands=names,
            operand_dtypes=tuple(self._input_dtypes),
            pivots_index=None,
            axes=self._traced.axes,
            independent="",
            dtypes=result_dtypes,
            body=body,
            options={},
            failure=SiteFailures(sites=self._sites) if self._sites else None,
            pullback=ProgramPullback(body),
            reads=(True,) * len(names) + (False,) * len(result_dtypes),
            constants=tuple(i for i, x in enumerate(result_dtypes) if x not in dtypes.FLOATING),
            ignores_failures=not self._sites,
        )

    @cached_property
    def _entry(self) -> Steps:
        steps: Steps = []
        for index, dtype in enumerate(self._input_dtypes):
            if self._joins[index]:
                name = self.operator.operands[index]
                steps.append(
                    (index, partial(self.join, name=name, dtype=dtype, device=self.device))
                )
            elif self.dtypes[index] != dtype:
                steps.append((index, partial(self.backend.cast, name=dtype)))
        return steps

    @cached_property
    def _exit(self) -> Steps:
        return [
            (index, partial(self.backend.cast, name=dtype))
            for index, (_, dtype) in enumerate(self.results)
            if dtype != self.task.dtypes[index]
        ]
