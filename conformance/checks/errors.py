"""The checks of invalid inputs and of failed matrices."""

from dataclasses import replace

import numpy as np

from ..case import Call, InvalidInput
from ..execution import CaseExecution, MismatchError
from ..matrices import cast_to_double
from .results import compare_outputs


def check_invalid_inputs(execution: CaseExecution) -> None:
    for invalid in execution.case.invalid_inputs:
        dtype = invalid.options.get("dtype")
        if dtype is not None and dtype.name not in execution.target.dtypes:
            continue
        call = Call(invalid.args, invalid.options)
        if invalid.needs_values and execution.target.hides_values:
            first_output = execution.execute(call).outputs[0]
            if first_output is None or not np.isnan(first_output).all():
                raise MismatchError("invalid values gave a result", "NaN", first_output)
        else:
            _expect_rejection(execution, call, invalid)


def _expect_rejection(execution: CaseExecution, call: Call, invalid: InvalidInput) -> None:
    with execution.convert_call(call) as target_call:
        try:
            result = execution.case.operator(*target_call.args, **target_call.options)
            if invalid.needs_values:
                execution.fetch_outputs(result)
        except invalid.error as error:
            substrings = [execution.case.name, *invalid.expected_substrings]
            if not all(substring in str(error) for substring in substrings):
                raise MismatchError(
                    "the error message lacks a substring", substrings, str(error)
                ) from None
        else:
            raise MismatchError("an invalid input was accepted", invalid.error.__name__, result)


def check_failure(execution: CaseExecution) -> None:
    """Corrupt one or two matrices. They must fail, and the other results must not change."""
    fault, rng = execution.case.fault, execution.create_rng()
    assert fault
    # Rebuild the input, since it is well-conditioned only under the options used to build it.
    regular = execution.build_call(fault.options)
    stack, other_args, options = regular.args[0].copy(), regular.args[1:], regular.options
    batch = stack.shape[:-2]
    is_corrupted = np.zeros(batch, dtype=bool)
    is_corrupted.reshape(-1)[rng.integers(is_corrupted.size, size=2)] = True
    corrupted_indices = [tuple(index) for index in np.argwhere(is_corrupted).tolist()]
    for index in corrupted_indices:
        fault.corrupt(stack[index], options, rng)
    call = replace(regular, args=(stack, *other_args))

    if not execution.target.hides_values:
        # A lazy library reports whichever chunk fails first.
        _expect_error(
            execution, call, corrupted_indices if execution.target.lazy else corrupted_indices[:1]
        )
        call = replace(call, options={**options, "on_error": "nan"})

    batch_ndim = max(len(batch), len(execution.recipe.batch) if other_args else 0)
    expected = []
    for regular_output in execution.compute_reference(regular):
        assert regular_output is not None
        is_failed = is_corrupted.reshape(batch + (1,) * (regular_output.ndim - batch_ndim))
        expected.append(np.where(is_failed, np.nan, cast_to_double(regular_output)))
    compare_outputs(execution, execution.execute(call), expected)


def _expect_error(
    execution: CaseExecution, call: Call, corrupted_indices: list[tuple[int, ...]]
) -> None:
    assert execution.case.fault
    error_class = execution.case.fault.error
    try:
        call_result = execution.execute(call)
    except error_class as error:
        index = getattr(error, "index", None)
        if index not in corrupted_indices:
            raise MismatchError(
                "the error names the wrong matrix", corrupted_indices[0], index
            ) from None
    else:
        problem = f"the failure of matrix {corrupted_indices[0]} raised no error"
        raise MismatchError(problem, error_class.__name__, call_result.outputs)
