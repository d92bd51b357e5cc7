"""Checks `vjp` against finite differences of the reference, along one random direction."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import anyops

from ..case import Call
from ..execution import CaseExecution, MismatchError
from ..matrices import (
    DEFAULT_CONDITION,
    HostArray,
    cast_to_double,
    conjugate_transpose,
    sample_gaussian,
)
from .results import MAX_ERROR_RATIO

type _OptionalArrays = Sequence[HostArray | None]

DIFFERENCE_STEP = 1e-6
#: A central difference with that step is accurate to about 1e-9; the margin is for conditioning.
DIFFERENCE_ERROR = 1e-7


def is_floating(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind in "fc"


def check_gradients(execution: CaseExecution) -> None:
    rng = execution.create_rng()
    cotangents = _sample_cotangents(execution.get_result().outputs, rng)
    gradients = _compute_gradients(execution, execution.call, cotangents)
    if len(gradients) != len(execution.call.args):
        raise MismatchError(
            "the number of gradients is wrong", len(execution.call.args), len(gradients)
        )
    for position, (x, gradient) in enumerate(zip(execution.call.args, gradients, strict=True)):
        label = f"the gradient of argument {position}"
        expected_spec = (x.shape, x.dtype.name) if is_floating(x) else None
        actual_spec = None if gradient is None else (gradient.shape, gradient.dtype.name)
        if actual_spec != expected_spec:
            raise MismatchError(f"{label} has the wrong shape or dtype", expected_spec, actual_spec)
        if gradient is None:
            continue
        tolerance = DIFFERENCE_ERROR + _get_rounding_tolerance(x)
        direction = sample_gaussian(rng, x.shape, x.dtype)
        if execution.case.gradient == "hermitian":
            direction = (direction + conjugate_transpose(direction)) / 2
            atol = tolerance * np.max(np.abs(gradient), initial=0)
            if not np.allclose(gradient, conjugate_transpose(gradient), rtol=0, atol=atol):
                raise MismatchError(
                    f"{label} is not Hermitian", conjugate_transpose(gradient), gradient
                )
        # By the definition of the pullback, Re⟨gradient, direction⟩ = Re⟨cotangent, derivative⟩.
        actual = np.vdot(cast_to_double(gradient), direction).real
        expected, magnitude = _estimate_directional_derivative(
            execution, position, direction, cotangents
        )
        if not abs(actual - expected) <= tolerance * (magnitude + np.linalg.norm(gradient)):
            raise MismatchError(f"{label} has a wrong directional derivative", expected, actual)


def check_failed_gradients(execution: CaseExecution) -> None:
    """Make the first matrix fail. If its cotangent is zero, no gradient may change."""
    fault, rng = execution.case.fault, execution.create_rng()
    assert fault
    regular = execution.build_call(fault.options)
    stack = regular.args[0].copy()
    is_failed = np.zeros(stack.shape[:-2], bool)
    is_failed.flat[0] = True
    fault.corrupt(stack[(0,) * is_failed.ndim], regular.options, rng)
    corrupted = Call((stack, *regular.args[1:]), {**regular.options, "on_error": "nan"})
    batch_ndim = max(is_failed.ndim, len(execution.recipe.batch) if regular.args[1:] else 0)
    cotangents = []
    for x in execution.get_result().outputs:
        assert x is not None
        mask = is_failed.reshape(is_failed.shape + (1,) * (x.ndim - batch_ndim))
        cotangents.append(np.where(mask, 0, sample_gaussian(rng, x.shape, x.dtype)).astype(x.dtype))
    gradients = [_compute_gradients(execution, call, cotangents) for call in (regular, corrupted)]
    for position, (expected, actual) in enumerate(zip(*gradients, strict=True)):
        if expected is None or actual is None:
            continue
        atol = _get_rounding_tolerance(actual) * np.abs(expected).max(initial=0)
        if not np.allclose(actual, expected, rtol=0, atol=atol):
            problem = f"a failed matrix changed the gradient of argument {position}"
            raise MismatchError(problem, expected, actual)


def _get_rounding_tolerance(x: HostArray) -> float:
    return MAX_ERROR_RATIO * DEFAULT_CONDITION * float(np.finfo(x.dtype).eps)


def _sample_cotangents(outputs: _OptionalArrays, rng: np.random.Generator) -> _OptionalArrays:
    """If several outputs are floating, the cotangent of one of them may be None."""
    has_several = sum(map(is_floating, outputs)) > 1
    unused_position = rng.integers(2 * len(outputs)) if has_several else None
    return [
        sample_gaussian(rng, x.shape, x.dtype).astype(x.dtype)
        if x is not None and is_floating(x) and position != unused_position
        else None
        for position, x in enumerate(outputs)
    ]


def _compute_gradients(
    execution: CaseExecution, call: Call, cotangents: _OptionalArrays
) -> _OptionalArrays:
    target, operator = execution.target, execution.case.operator
    with execution.convert_call(call) as target_call:
        computation_count = target.computations()
        result, pullback = anyops.vjp(operator, *target_call.args, **target_call.options)
        converted = tuple(None if x is None else target.from_numpy(x.copy()) for x in cotangents)
        gradients = pullback(converted if isinstance(result, tuple) else converted[0])
        if target.computations() > computation_count:
            raise MismatchError("vjp ran a graph", "nothing computed", "a computation")
        return execution.fetch_outputs(gradients)


def _estimate_directional_derivative(
    execution: CaseExecution, position: int, direction: HostArray, cotangents: _OptionalArrays
) -> tuple[float, float]:
    """Return Re⟨cotangent, derivative⟩ by central differences, and the magnitude of its terms."""

    def evaluate_perturbed(step: float) -> Sequence[Any]:
        args = execution.get_double_args()
        args[position] = args[position] + step * direction
        return execution.compute_reference(replace(execution.call, args=tuple(args)))

    total, magnitude = 0.0, execution.call.error_floor  # Terms that cancel still add error.
    perturbed = map(evaluate_perturbed, (DIFFERENCE_STEP, -DIFFERENCE_STEP))
    for cotangent, forward, backward in zip(cotangents, *perturbed, strict=True):
        if cotangent is not None:
            derivative = (forward - backward) / (2 * DIFFERENCE_STEP)
            total += np.vdot(cotangent, derivative).real
            magnitude += float(np.linalg.norm(derivative) + np.linalg.norm(forward))
    return total, magnitude
