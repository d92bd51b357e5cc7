"""`vectorize` and `jacobian`."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Literal

import numpy as np

from anyops.calls.declaration import in_context
from anyops.calls.vectorized import Vectorized
from anyops.core.dtypes import FLOATING
from anyops.core.signature import Signature
from anyops.tracing.control_flow import flatten_tree, rebuild_tree
from anyops.tracing.derivatives.forward import record_jacobians
from anyops.tracing.functions.conversion import asarray, to_tracer
from anyops.tracing.loops import create_success_status, fold_failures, trace_nested
from anyops.tracing.scope import FailureFlag, current_scope, get_scope
from anyops.tracing.tracer import Tracer


def vectorize(
    signature: str, *, reduction: Literal["sum"] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a function that is written for one item run on stacks from any library, fused.

    The arrays and numbers that the function captures or takes by keyword are not vectorized, and
    are never stale.

    Examples:
        >>> import anyops
        >>> @anyops.vectorize("(n,n),(n)->()")
        ... def compute_mahalanobis(covariance, x):
        ...     return x @ anyops.cholesky_solve(anyops.cholesky(covariance), x)
        >>> compute_mahalanobis([[4.0, 0.0], [0.0, 1.0]], [[2.0, 0.0], [2.0, 3.0]])
        array([ 1., 10.])

    Args:
        signature: The core shapes of the positional arguments and the results, as for a
            generalized ufunc. `()` is a scalar, an integer is a fixed size, and a size that only
            results have is found by tracing.
        reduction: `"sum"` sums each result over all batch axes, without storing the items.

    Returns:
        A decorator. The decorated function's `__wrapped__` runs on one item's plain arrays.
    """
    try:
        parsed = Signature.parse(signature)
        if reduction is not None and not (isinstance(reduction, str) and reduction == "sum"):
            raise ValueError(f'reduction must be "sum" or None, got {reduction!r}')
    except (TypeError, ValueError) as error:
        raise in_context("vectorize", error) from None

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(function):
            raise TypeError(f"vectorize: expected a function to decorate, got {function!r}")
        vectorized = Vectorized(function, parsed.operands, parsed.results, reduction is not None)

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return vectorized(args, kwargs)

        vectorized.wrapper = call
        call._vectorized = vectorized  # type: ignore[attr-defined]
        return call

    return decorate


def jacobian(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that gives the derivative of `function` by its first argument.

    It works in forward mode, inside `vectorize` or on one item's arrays.

    Examples:
        >>> import anyops, numpy
        >>> anyops.jacobian(lambda x: x * x[0])(numpy.array([2.0, 3.0]))
        array([[4., 0.],
               [3., 2.]])

    Args:
        function: Takes an array and any further arguments, and returns an array or a tuple.

    Returns:
        A function with the same arguments. Each result has the shape `(*output, *argument)`.
    """
    if not callable(function):
        raise TypeError(f"jacobian: expected a function, got {function!r}")
    by_rank: dict[int, Vectorized] = {}

    def trace_jacobian(x: object, /, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        point, templates = to_tracer(x), []
        if point.variable.is_weak or point.variable.dtype not in FLOATING:
            point = asarray(point, np.result_type(point.dtype, 1.0))

        def run_function(argument: Tracer) -> list[Tracer]:
            result, scope = function(argument, *args, **kwargs), get_scope()
            templates.append((result, bool(scope.failures)))
            status = [fold_failures(create_success_status(), scope)] if scope.failures else []
            return [*map(to_tracer, flatten_tree(result)), *status]

        program, captured = trace_nested(run_function, [point.variable])
        ((template, can_fail),) = templates
        count = len(program.outputs) - can_fail
        results = record_jacobians(point, *captured, program=program, count=count)
        if can_fail:
            get_scope().failures.append(FailureFlag(results[-1].variable, None))
        return rebuild_tree(template, iter(results))

    def compute_jacobian(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if current_scope.get() is not None:
            return trace_jacobian(x, args, kwargs)
        rank = x.ndim if hasattr(x, "ndim") else np.ndim(x)
        if rank not in by_rank:
            by_rank[rank] = Vectorized(trace_jacobian, [tuple(f"n{i}" for i in range(rank))], None)
            by_rank[rank].name = "jacobian"
        return by_rank[rank]((x,), {"args": args, "kwargs": kwargs})

    return compute_jacobian
