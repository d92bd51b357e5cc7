"""The checks on the result of one valid call."""

from collections.abc import Sequence

import numpy as np
from array_api_compat import array_namespace

import anyops

from ..execution import CallResult, CaseExecution, MismatchError, unpack_outputs
from ..matrices import HostArray, cast_to_double

#: LAPACK's bound on an error in units of n·eps.
MAX_ERROR_RATIO = 30


def compare_outputs(
    execution: CaseExecution, call_result: CallResult, expected_outputs: Sequence[HostArray | None]
) -> None:
    """Raise `MismatchError` unless shapes, dtypes and values match `expected_outputs`."""
    call, dtypes = execution.call, execution.case.result_dtypes
    if len(call_result.outputs) != len(expected_outputs):
        raise MismatchError(
            "the number of results is wrong", len(expected_outputs), len(call_result.outputs)
        )
    for position, (expected, actual) in enumerate(
        zip(expected_outputs, call_result.outputs, strict=True)
    ):
        label = call_result.describe_output(position)
        if expected is None or actual is None:
            if expected is not actual:
                raise MismatchError(
                    f"{label} must be None if and only if it is disabled", expected, actual
                )
            continue
        dtype = np.dtype(dtypes(execution.dtype)[position]) if dtypes else execution.dtype
        if actual.shape != expected.shape:
            raise MismatchError(f"{label} has the wrong shape", expected.shape, actual.shape)
        if actual.dtype != dtype:
            raise MismatchError(f"{label} has the wrong dtype", dtype, actual.dtype)
        if call.error_gain is None:
            continue
        if dtype.kind not in "fc":
            if not np.array_equal(actual, expected):
                raise MismatchError(f"{label} differs from the reference", expected, actual)
            continue
        magnitude = np.max(np.abs(expected), where=np.isfinite(expected), initial=0)
        atol = MAX_ERROR_RATIO * execution.eps * (call.error_gain * magnitude + call.error_floor)
        if dtype == np.float16:  # The cast of the result adds a rounding error.
            atol += magnitude * float(np.finfo(dtype).eps)
        with np.errstate(all="ignore"):
            is_close = np.isclose(
                cast_to_double(actual), expected, rtol=0, atol=atol, equal_nan=True
            )
        if not is_close.all():
            where = tuple(np.argwhere(~is_close)[0].tolist())
            problem = f"{label} is {actual[where]} at {where}, not {expected[where]} ± {atol:.1e}"
            raise MismatchError(problem, expected, actual)


def check_values(execution: CaseExecution) -> None:
    call_result = execution.get_result()
    expected = execution.compute_reference(execution.call)
    compare_outputs(execution, call_result, expected)
    if execution.case.compute_residual and execution.dtype != np.float16:
        with np.errstate(all="ignore"):
            error = execution.case.compute_residual(
                call_result.cast_to_double(), *execution.get_double_args(), **execution.call.options
            )
        if not error / execution.eps < MAX_ERROR_RATIO:
            problem = (
                f"the residual is {error / execution.eps:.3g} n·eps, not below {MAX_ERROR_RATIO}"
            )
            raise MismatchError(problem, expected, call_result.outputs)


def check_structure(execution: CaseExecution) -> None:
    assert execution.case.evaluate_invariants
    call_result = execution.get_result()
    invariants = execution.case.evaluate_invariants(
        call_result.cast_to_double(), *execution.get_double_args(), **execution.call.options
    )
    for invariant, is_satisfied in invariants.items():
        if not np.all(is_satisfied):
            where = tuple(np.argwhere(~is_satisfied)[0].tolist())
            raise MismatchError(
                f"an invariant is violated at {where}", invariant, call_result.outputs
            )


def check_infer(execution: CaseExecution) -> None:
    """A lazy array declares a shape and dtype before it has values; both must be as inferred."""
    call_result = execution.get_result()
    inferred = anyops.infer(
        execution.case.operator, *call_result.target_call.args, **call_result.target_call.options
    )
    specs = (inferred,) if isinstance(inferred, anyops.Spec) else tuple(inferred)
    expected = [None if spec is None else (spec.shape, spec.dtype) for spec in specs]
    computed = [None if x is None else (x.shape, x.dtype.name) for x in call_result.outputs]
    if computed != expected:
        raise MismatchError(
            "the shapes and dtypes are not those that infer gives", expected, computed
        )
    for spec, x in zip(specs, unpack_outputs(call_result.result), strict=True):
        if spec and (
            tuple(x.shape) != spec.shape or x.dtype != execution.target.dtypes[spec.dtype]
        ):
            raise MismatchError(
                "a result declares another shape or dtype", spec, (x.shape, x.dtype)
            )


def check_device(execution: CaseExecution) -> None:
    call_result, target = execution.get_result(), execution.target
    device = getattr(target.sample, "device", None)
    for position, x in enumerate(unpack_outputs(call_result.result)):
        if x is None:
            continue
        label = call_result.describe_output(position)
        if array_namespace(x) is not target.namespace:
            raise MismatchError(f"{label} is of another library", type(target.sample), type(x))
        if getattr(x, "device", None) != device:
            raise MismatchError(f"{label} is on another device", device, x.device)


def check_inputs_unchanged(execution: CaseExecution) -> None:
    call_result = execution.get_result()
    for position, (original, x) in enumerate(
        zip(execution.call.args, call_result.target_call.args, strict=True)
    ):
        if not isinstance(original, np.ndarray):
            continue
        current = execution.target.to_numpy(x)
        if not np.array_equal(original, current, equal_nan=True):
            raise MismatchError(f"argument {position} was changed", original, current)
        for output_position, value in enumerate(call_result.outputs):
            if value is not None and np.shares_memory(value, current):
                label = call_result.describe_output(output_position)
                problem = f"{label} shares memory with argument {position}"
                raise MismatchError(problem, "a new array", "a view")


def check_lazy(execution: CaseExecution) -> None:
    if execution.get_result().has_computed:
        raise MismatchError("the call ran a graph", "nothing computed", "a computation")
