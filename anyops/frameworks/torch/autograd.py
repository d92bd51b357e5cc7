"""Derivatives and batching for results that were computed outside PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from anyops.core.dtypes import FLOATING
from anyops.core.task import Arrays, Runner, Task
from anyops.engine.cpu.host import host
from anyops.frameworks.torch import operator
from anyops.frameworks.torch.numpy_views import call_on_views, can_view_as_numpy
from anyops.frameworks.torch.transforms import get_primal
from anyops.portable.backend import Backend
from anyops.portable.opaque import MappedAxes, OpaqueCall, replace_selected


class WithPullback(torch.autograd.Function):
    """For eager calls outside transforms, at a fraction of the overhead of `EngineCall`."""

    @staticmethod
    def forward(ctx: Any, backend: Backend, task: Task, run: Runner, *tensors: Tensor) -> Arrays:
        results = run(*tensors)
        ctx.backend, ctx.task = backend, task
        ctx.save_for_backward(*_select_residuals(ctx, task, tensors, results))
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Arrays:
        task, needs_gradient = ctx.task, ctx.needs_input_grad[3:]
        values = _arrange_values(task, cotangents, ctx.saved_tensors)
        if torch.is_grad_enabled() or not can_view_as_numpy(values):
            gradients = ctx.backend.pull_back(task, needs_gradient, *values)
        else:
            gradients = call_on_views(partial(host.pull_back, task, needs_gradient), *values)
        return None, None, None, *_pad_with_none(needs_gradient, gradients)


class EngineCall(torch.autograd.Function):
    """Gives a call's results and two masks. Both modes come from its pullback, if it has one."""

    @staticmethod
    def forward(backend: Backend, call: OpaqueCall, *tensors: Tensor) -> Arrays:
        return operator.evaluate(backend, call, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Arrays) -> None:
        ctx.backend, ctx.call, *tensors = inputs
        residuals = _select_residuals(ctx, ctx.call.task, tensors, output[:-2])
        ctx.save_for_backward(*residuals)
        ctx.save_for_forward(*residuals)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Arrays:
        call, needs_gradient = ctx.call, ctx.needs_input_grad[2:]
        values = _arrange_values(call.task, cotangents[:-2], ctx.saved_tensors)
        pullback = call.task.pullback and call.derive_pullback(needs_gradient)
        if (
            pullback
            and operator.can_call_engine(values)
            and pullback.is_single_call([tuple(x.shape) for x in values])
            and operator.is_worth_calling(pullback, values)
        ):
            gradients = EngineCall.apply(ctx.backend, pullback, *values)[:-2]
        else:
            gradients = _pull_back(ctx.backend, call.task, needs_gradient, values)
        return None, None, *_pad_with_none(needs_gradient, gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Arrays:
        task, is_perturbed = ctx.call.task, [x is not None for x in tangents[2:]]
        if not any(is_variable := _find_variable_results(task)):
            return (None,) * (len(is_variable) + 2)
        # PyTorch turns forward mode off here, which would zero an outer level's derivative.
        with forward_ad._set_fwd_grad_enabled(True):
            residuals = [get_primal(x) for x in ctx.saved_tensors]
            results = residuals[len(is_perturbed) :]

            def compute_vjp(*cotangents: Tensor) -> Arrays:
                values = _arrange_values(task, _pad_with_none(is_variable, cotangents), residuals)
                return _pull_back(ctx.backend, task, is_perturbed, values)

            zeros = map(torch.zeros_like, compress(results, is_variable))
            transpose = torch.func.vjp(compute_vjp, *zeros)[1]
            derivatives = transpose(tuple(compress(tangents[2:], is_perturbed)))
        return *_pad_with_none(is_variable, derivatives), None, None

    @staticmethod
    def vmap(
        info: Any, axes: MappedAxes, backend: Backend, call: OpaqueCall, *tensors: Tensor
    ) -> tuple[Arrays, MappedAxes]:
        if aligned := call.align_mapped_axes(backend.xp, tensors, axes[2:]):
            outputs = EngineCall.apply(backend, call, *aligned[0])
            outputs, output_axes = call.locate_mapped_axes(outputs, aligned[1])
            return tuple(outputs), tuple(output_axes)
        outputs = torch.vmap(partial(_replay, backend, call.task), tuple(axes[2:]))(*tensors)
        return (*outputs, None, None), (*[0] * len(outputs), None, None)


def _replay(backend: Backend, task: Task, *tensors: Tensor) -> Arrays:
    return task.evaluate(backend, *tensors).outputs


def _pull_back(
    backend: Backend, task: Task, needs_gradient: Sequence[bool], values: Arrays
) -> Arrays:
    """Return the needed gradients, computed by operators that are differentiable themselves."""
    if task.pullback:
        return backend.pull_back(task, needs_gradient, *values)
    # A view drops the wrappers of finished transforms, which `vjp` would confuse with its own.
    operands = [x.view_as(x) for x in values[2 * len(task.dtypes) :]]
    is_variable = _find_variable_results(task)

    def evaluate(*tensors: Tensor) -> Arrays:
        outputs = _replay(backend, task, *replace_selected(operands, needs_gradient, tensors))
        return tuple(compress(outputs, is_variable))

    pullback: Callable[..., Arrays] = torch.func.vjp(evaluate, *compress(operands, needs_gradient))[
        1
    ]
    return pullback(tuple(compress(values, is_variable)))


def _find_variable_results(task: Task) -> list[bool]:
    return [x in FLOATING and i not in task.constants for i, x in enumerate(task.dtypes)]


def _select_residuals(ctx: Any, task: Task, operands: Sequence[Tensor], results: Arrays) -> Arrays:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*(results[index] for index in task.constants))
    # Whatever is saved must not be edited in place, so only shapes are kept where that will do.
    reads = task.reads if task.pullback else [True] * len(operands) + [False] * len(results)
    values = zip((*operands, *results), reads, strict=True)
    return tuple(x if is_read else _make_zeros_like(x) for x, is_read in values)


def _arrange_values(task: Task, cotangents: Sequence[Tensor | None], residuals: Any) -> Arrays:
    """Return the operands of the pullback's task."""
    operands, results = residuals[: len(task.operands)], residuals[len(task.operands) :]
    pairs = zip(cotangents, results, strict=True)
    return *(_make_zeros_like(y) if x is None else x for x, y in pairs), *results, *operands


def _pad_with_none(is_present: Sequence[bool], tensors: Sequence[Tensor]) -> list[Any]:
    return replace_selected([None] * len(is_present), is_present, tensors)


def _make_zeros_like(x: Tensor) -> Tensor:
    return x.new_zeros(()).expand(x.shape)
