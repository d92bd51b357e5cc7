"""A vectorized function whose captured arrays are arguments, as a compiled graph needs it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anyops.calls.snapshots import take_snapshot
from anyops.calls.vectorized import Vectorized
from anyops.core.declaration import calls_by_name
from anyops.core.shapes import Spec
from anyops.tracing.closures import State, rebuild_state


def lift_captured_arrays(
    state: State, arguments: Sequence[Any], captured: Sequence[Spec]
) -> Vectorized | None:
    """Return a function of the arguments and then the captured arrays.

    Args:
        state: Describes the vectorized function and the keyword arguments of a call.
        arguments: A `Spec` or a number for each positional argument.
        captured: The arrays that `state` leaves out.

    Returns:
        `None` if the function may read other state, or fails without the arrays' values.
    """
    wrapper, options = rebuild_state(state, [np.zeros(())] * len(captured))
    if take_snapshot(wrapper, options) is None:
        return None
    vectorized, count = wrapper._vectorized, len(arguments)

    def run_item(*items: Any) -> Any:
        wrapper, options = rebuild_state(state, items[count:])
        return wrapper._vectorized.function(*items[:count], **options)

    cores: list[Any] = [*vectorized._operands, *(x.shape for x in captured)]
    lifted = Vectorized(run_item, cores, vectorized._results, vectorized._is_summed)
    lifted.name, lifted.names[:count] = vectorized.name, vectorized.names
    try:
        lifted.infer(*arguments, *captured)
    except Exception:  # The user's code may raise anything. The eager call reports a real error.
        return None
    return lifted


calls_by_name["lift_captured_arrays"] = lift_captured_arrays
