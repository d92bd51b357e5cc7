"""The check of singular matrices, special values, extreme scales and cancellation."""

import numpy as np

from ..case import Call
from ..cases.edge_cases import EDGE_CASES, EdgeCase
from ..execution import CaseExecution, MismatchError
from ..matrices import cast_to_double

_RELATIVE_TOLERANCE = 1e-4


def check_edge_cases(execution: CaseExecution) -> None:
    """Run each of the operator's edge cases, tiled over the recipe's batch."""
    dtype = np.dtype(execution.recipe.dtype)
    for edge_case in EDGE_CASES[execution.case.name](np.finfo(dtype)):
        repeats = (*execution.recipe.batch, 1, 1)
        args = tuple(np.tile(np.asarray(x, dtype), repeats) for x in edge_case.args)
        if edge_case.fails and args[0].size and not execution.target.hides_values:
            _expect_failure(execution, edge_case, Call(args))
        call_result = execution.execute(Call(args, {"on_error": "nan"} if edge_case.fails else {}))
        for position, expected in enumerate(edge_case.expected):
            actual = call_result.outputs[position]
            assert actual is not None
            if expected is None:
                continue
            if not np.allclose(
                cast_to_double(actual), expected, _RELATIVE_TOLERANCE, 0, equal_nan=True
            ):
                problem = (
                    f"{call_result.describe_output(position)} is wrong for {edge_case.description}"
                )
                raise MismatchError(problem, expected, actual)


def _expect_failure(execution: CaseExecution, edge_case: EdgeCase, call: Call) -> None:
    assert execution.case.fault
    try:
        call_result = execution.execute(call)
    except execution.case.fault.error:
        return
    problem = f"a matrix with {edge_case.description} was accepted"
    raise MismatchError(problem, execution.case.fault.error.__name__, call_result.outputs)
