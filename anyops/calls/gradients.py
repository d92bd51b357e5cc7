"""Gradients without a framework."""

import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from anyops.calls.declaration import Operator, in_context
from anyops.calls.inference import bind
from anyops.calls.plan import Plan, add_axes, drop_axes
from anyops.calls.vectorized import Vectorized, find_vectorized
from anyops.core import dtypes
from anyops.core.aliases import Array
from anyops.core.declaration import OperatorSpec
from anyops.core.labels import LabeledAxis, get_labeled_axes, validate_cotangent_labels
from anyops.core.shapes import differ, shape_of
from anyops.core.task import Arrays
from anyops.frameworks.torch.detection import get_dynamo_entry
from anyops.portable.matrices import real
from anyops.registry.lookup import library_name
from anyops.registry.operands import collect_operands


def vjp(
    op: Callable[..., Any], /, *args: Any, wrt: int | Iterable[int] | None = None, **options: Any
) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """The result of `op(*args, **options)`, and the function that pulls a cotangent back.

    It works on any backend, and lazily on Dask. Complex gradients follow PyTorch's convention.
    The pullback refers to the operands and the result, so do not change them before it runs.

    Examples:
        >>> import anyops
        >>> _, pullback = anyops.vjp(anyops.slogdet, [[2.0, 0.0], [0.0, 4.0]])
        >>> pullback((None, 1.0))[0].diagonal()
        array([0.5 , 0.25])

    Args:
        op: One of the floating-point `anyops.operators`, or a vectorized function.
        *args: Its arguments.
        wrt: The position or positions of the arguments to differentiate; all by default.
        **options: Its options.

    Returns:
        `(result, pullback)`. `pullback(cotangent)` takes the result's structure, with `None`
        for an unused part, and returns a tuple with a gradient for each argument: `None` for
        pivots and for positions left out of `wrt`.
    """
    if untraced := get_dynamo_entry():
        return untraced("eager", partial(vjp, op, *args, wrt=wrt, **options))  # type: ignore[no-any-return]
    if vectorized := find_vectorized(op):
        return _differentiate_vectorized(vectorized, args, wrt, options)
    operator, args, options = bind("vjp", op, args, options)
    if not isinstance(operator, Operator) or operator.pullback is None:
        raise TypeError(f"vjp: {operator.name} has no gradient, because its result is discrete")
    needs_gradient = _select_arguments(operator, wrt)
    operands, plan = operator.get_plan(args, options)
    arrays = plan.enter(operands)
    parts = plan.run(*arrays)
    operand_axes = list(map(get_labeled_axes, operator.operands, args))
    return plan.leave(parts), partial(_pull_back, plan, arrays, parts, needs_gradient, operand_axes)


def _differentiate_vectorized(
    vectorized: Vectorized, args: Sequence[Any], wrt: Any, options: dict[str, Any]
) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    plan, operands = vectorized.prepare(args, options)
    selected = _select_arguments(replace(plan.operator, operands=tuple(vectorized.names)), wrt)
    needs_gradient = [False] * len(operands)
    for index, name in enumerate(vectorized.names):
        needs_gradient[index] = selected[index] and plan.dtypes[index] in dtypes.FLOATING
        if wrt is not None and selected[index] and not needs_gradient[index]:
            raise TypeError(
                f"vjp: {name} has dtype {plan.dtypes[index]}, and so no gradient. "
                "Convert it to a floating dtype"
            )
    arrays = plan.enter(operands)
    parts = plan.run(*arrays)
    operand_axes = list(
        map(get_labeled_axes, plan.operator.operands, [*args, *operands[len(args) :]])
    )
    pull_back = partial(_pull_back, plan, arrays, parts, needs_gradient, operand_axes)
    return plan.leave(parts), lambda cotangent: pull_back(cotangent)[: len(args)]


def _select_arguments(operator: OperatorSpec, wrt: Any) -> tuple[bool, ...]:
    everything = range(len(operator.operands))
    positions = everything if wrt is None else list(wrt) if isinstance(wrt, Iterable) else [wrt]
    for position in positions:
        if not isinstance(position, numbers.Integral):
            raise TypeError(f"vjp: wrt must hold argument positions, got {position!r}")
        if position not in everything:
            raise ValueError(
                f"vjp: wrt must hold positions in 0..{everything[-1]} for {operator.name}, "
                f"got {position}"
            )
    return tuple(index in positions and index != operator.pivots_index for index in everything)


def _pull_back(
    plan: Plan,
    arrays: Arrays,
    parts: Arrays,
    needs_gradient: Sequence[bool],
    operand_axes: Sequence[Sequence[LabeledAxis]],
    cotangent: Any,
) -> tuple[Any, ...]:
    if untraced := get_dynamo_entry():
        arguments = plan, arrays, parts, needs_gradient, operand_axes, cotangent
        return untraced("eager", partial(_pull_back, *arguments))  # type: ignore[no-any-return]
    backend, task = plan.backend, plan.task
    assert task.pullback
    dtype = plan.dtype
    if dtype not in dtypes.FLOATING:  # Integer products and factors have floating gradients.
        dtype = backend.default_dtype("real floating", backend.device(arrays[0]))
        arrays = tuple(
            x if index == task.pivots_index else backend.cast(x, dtype)
            for index, x in enumerate(arrays)
        )
        operand_dtypes = tuple(backend.dtype_name(x.dtype) for x in arrays)
        task = replace(task, operand_dtypes=operand_dtypes, dtypes=(dtype,) * len(parts))
        parts = tuple(backend.cast(part, dtype) for part in parts)
    try:
        cotangents = _cotangents(plan, parts, cotangent)
        cores = plan.axes.results
        for core, value in zip(cores, cotangent if len(cores) > 1 else [cotangent], strict=True):
            if labeled_axes := get_labeled_axes("the cotangent", value):
                validate_cotangent_labels(
                    labeled_axes, core, operand_axes, plan.axes, task.independent
                )
    except (TypeError, ValueError) as error:
        raise in_context(f"{task.name}'s pullback", error) from None
    values = map(backend.normalize_chunks, (*cotangents, *parts, *arrays))
    gradients = iter(backend.pull_back(task, needs_gradient, *values))
    return tuple(
        _like_argument(plan, index, next(gradients), dtype) if is_needed else None
        for index, is_needed in enumerate(needs_gradient)
    )


def _cotangents(plan: Plan, parts: Arrays, cotangent: Any) -> Sequence[Array]:
    """One cotangent for each of the body's results, in its layout and dtype."""
    count = len(plan.axes.results)
    if count == 1:
        cotangent = (cotangent,)
    elif not isinstance(cotangent, tuple | list) or len(cotangent) != count:
        raise TypeError(
            f"the cotangent must be a tuple of {count} parts like the result, "
            "with None for an unused one"
        )
    for position, value in enumerate(cotangent):
        if value is not None and position not in plan.returned:
            raise ValueError(
                f"cotangent {position} must be None, since that result is switched off"
            )
    return [
        plan.backend.make_zeros_like(part)
        if cotangent[position] is None
        else _like_result(plan, index, part, cotangent[position])
        for index, (position, part) in enumerate(zip(plan.returned, parts, strict=True))
    ]


def _like_result(plan: Plan, index: int, part: Array, value: Any) -> Array:
    backend, expected = plan.backend, plan.results[index][0]
    operands = collect_operands(("the result", "the cotangent"), (part, value))
    if operands.backend is not backend:
        raise TypeError(
            f"the cotangent must be a {library_name(backend.xp)} array like the result, "
            f"got a {library_name(operands.backend.xp)} array"
        )
    value, dtype = operands.arrays[1], backend.dtype_name(part.dtype)
    shape = shape_of(value)
    if len(shape) != len(expected) or any(map(differ, shape, expected)):
        raise ValueError(f"the cotangent must have the result's shape {expected}, got {shape}")
    given_dtype = backend.dtype_name(value.dtype)
    if given_dtype not in dtypes.SUPPORTED or (
        given_dtype in dtypes.COMPLEX and dtype not in dtypes.COMPLEX
    ):
        raise TypeError(f"the cotangent of a {dtype} result cannot have dtype {given_dtype}")
    if dtype not in dtypes.FLOATING:
        return backend.make_zeros_like(part)
    if isinstance(value, np.ndarray):  # A cached plan may have been made for another device.
        value = plan.join(value, "the cotangent", dtype, operands.device)
    if plan.merged_shapes:
        return backend.cast(plan.reshape(value, part.shape), dtype)
    core, full = plan.axes.results[plan.returned[index]], plan.task.axes.results[index]
    return backend.cast(value if core == full else add_axes(core, full)(value), dtype)


def _like_argument(plan: Plan, position: int, gradient: Array, result_dtype: str) -> Array:
    core, full = plan.axes.operands[position], plan.task.axes.operands[position]
    if plan.merged_shapes:
        gradient = plan.reshape(gradient, plan.shapes[position])
    elif core != full:
        gradient = drop_axes(core, full)(gradient)
    dtype = plan.dtypes[position]
    if dtype not in dtypes.COMPLEX:
        gradient, result_dtype = real(plan.backend, gradient), dtypes.real_part(result_dtype)
    is_typed = dtype in dtypes.FLOATING and plan.operator.operands[position] not in plan.untyped
    return plan.backend.cast(gradient, dtype if is_typed else result_dtype)
