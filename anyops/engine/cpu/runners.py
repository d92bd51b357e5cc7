"""Assemble the function that runs a task: a shortcut, a compiled kernel, or the body in slices."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.axes import Axes
from anyops.core.dtypes import FLOATING
from anyops.core.shapes import Shape, has_large_array
from anyops.core.task import Arrays, KernelResult, Runner, Task
from anyops.engine.cpu import dispatch, panels, slicing, ufuncs
from anyops.engine.cpu.fusion import FusedBody
from anyops.engine.cpu.lapack import large, small_batch, spectra
from anyops.engine.cpu.lapack.fallback import add_fallback, evaluate_with_fallback
from anyops.engine.cpu.lapack.least_squares import make_large_gels
from anyops.engine.cpu.lapack.small_spectra import DECOMPOSITIONS
from anyops.engine.cpu.memory import InPlaceRunner
from anyops.engine.cpu.programs import select_program_runner
from anyops.engine.planning.items import ItemView, Tracing
from anyops.engine.planning.problem import ProblemSpec
from anyops.portable.backend import Backend
from anyops.tracing.backend import trace_body
from anyops.tracing.program_task import ProgramTask

type _Body = Callable[..., KernelResult]

_LARGE_SHORTCUTS = large.SHORTCUTS | panels.SHORTCUTS | {"gels": make_large_gels}


def select_runner(
    backend: Backend, uncompiled: Backend, task: Task, shapes: Sequence[Shape], dtype: str
) -> Runner:
    """`uncompiled` runs the body when a small-batch shortcut returns `None`."""
    if isinstance(task, ProgramTask):
        return select_program_runner(backend, task, shapes)
    if any(0 in shape for shape in shapes):
        return partial(backend.run, task)
    problem = ProblemSpec.describe(task.axes, shapes, dtype, task.options)
    routine = task.routine if dtype in FLOATING else None
    shortcut = small_batch.is_small_batch(routine, problem) and small_batch.make_shortcut(
        routine, problem
    )
    if not shortcut and (fused := select_fused_task(task, shapes, dtype)):
        return InPlaceRunner(_run_fused, backend, task, fused)
    if routine in DECOMPOSITIONS and (runner := _slice_decomposition(uncompiled, task, problem)):
        return runner
    if shortcut := shortcut or small_batch.make_shortcut(routine, problem):
        return add_fallback(task, shortcut, partial(uncompiled.run, task))
    run_body = _select_body_runner(backend, task, problem)
    shortcut = routine in _LARGE_SHORTCUTS and _LARGE_SHORTCUTS[routine](problem)
    return add_fallback(task, shortcut, run_body) if shortcut else run_body


def select_fused_task(task: Task, shapes: Sequence[Shape], dtype: str) -> FusedBody | None:
    options, operands = tuple(task.options.items()), zip(shapes, task.operand_dtypes, strict=True)
    return select_fused_body(
        task.body, options, task.axes, task.independent, tuple(operands), dtype
    )


@lru_cache(256)
def select_fused_body(
    body: _Body,
    options: tuple[tuple[str, object], ...],
    axes: Axes,
    independent: str,
    operands: tuple[tuple[Shape, str], ...],
    dtype: str,
) -> FusedBody | None:
    shapes, dtypes = zip(*operands, strict=True)
    problem = ProblemSpec.describe(axes, shapes, dtype, dict(options))
    trace = _bind_tracing(body, dtypes, problem)
    return dispatch.select_fused_body(axes, independent, problem, trace)


def _bind_tracing(body: _Body, dtypes: Sequence[str], problem: ProblemSpec) -> Tracing:
    options = tuple(problem.options.items())
    return lambda shapes: trace_body(body, options, tuple(zip(shapes, dtypes, strict=True)))


def _select_body_runner(backend: Backend, task: Task, problem: ProblemSpec) -> Runner:
    slices = slicing.plan_slices(task, problem)
    if task.routine in ufuncs.UFUNCS:
        run_ufunc = ufuncs.make_runner(task.routine, slices)
        if task.routine != "gemm" and has_large_array(problem.shapes, dispatch.MIN_LOGICAL_COUNT):
            return _add_real_kernel(task, problem.shapes, run_ufunc)
        return run_ufunc
    items = ItemView(task.axes, problem, "", _bind_tracing(task.body, task.operand_dtypes, problem))
    if slices is None or not dispatch.gains_from_slices(items):
        return partial(backend.run, task)
    if task.stages and not slices.has_axis(task.axes.operands[0], problem.shapes[0]):
        return partial(backend.run_stages, task.stages, problem.dtype)
    return InPlaceRunner(_run_sliced, backend, slices, task.evaluate)


def _slice_decomposition(backend: Backend, task: Task, problem: ProblemSpec) -> Runner | None:
    """LAPACK's spectral drivers scale poorly with BLAS's threads, so the batch is split instead."""
    # Such a slice runs far more Python than a kernel's, so it must be three times as long.
    item_cost = spectra.estimate_cost(problem.shapes[0], problem.dtype) / 3
    if (slices := slicing.plan_slices(task, problem, item_cost)) is None:
        return None
    evaluate = partial(evaluate_with_fallback, task, DECOMPOSITIONS[str(task.routine)](problem))
    return InPlaceRunner(_run_sliced, backend, slices, evaluate)


def _add_real_kernel(task: Task, shapes: Sequence[Shape], run_ufunc: Runner) -> Runner:
    """NumPy would need a pass to compare each real operand with zero, and one to combine them."""

    @cache
    def select_kernel(*dtypes: np.dtype[Any]) -> FusedBody | None:
        if not all(dtype in ("float32", "float64") for dtype in dtypes):
            return None
        operands = tuple(zip(shapes, map(str, dtypes), strict=True))
        return select_fused_body(task.body, (), task.axes, "", operands, str(dtypes[0]))

    def run(*arrays: HostArray) -> Arrays:
        fused = select_kernel(*[x.dtype for x in arrays])
        return fused(*arrays).outputs if fused else run_ufunc(*arrays)

    return run


def _run_fused(
    backend: Backend, task: Task, fused: FusedBody, *arrays: HostArray, outputs: Arrays = ()
) -> Arrays:
    return backend.raise_on_failure(task, fused(*arrays, outputs=outputs), arrays)


def _run_sliced(
    backend: Backend,
    slices: slicing.SlicePlan,
    evaluate: _Body,
    *arrays: HostArray,
    outputs: Arrays = (),
) -> Arrays:
    def write(operands: Sequence[HostArray], targets: Sequence[HostArray]) -> KernelResult:
        result = evaluate(backend, *operands)
        for target, output in zip(targets, result.outputs, strict=True):
            target[...] = output
        return result

    return backend.raise_on_failure(slices.task, slices.run(write, arrays, outputs), arrays)
