"""Result shapes and dtypes without data."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from anyops.calls.declaration import Declaration, declarations, in_context
from anyops.calls.vectorized import find_vectorized
from anyops.frameworks.torch.detection import get_dynamo_entry

_get_signature = cache(inspect.signature)


def infer(op: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """The `Spec` of each result of `op(*args, **options)`, without touching data.

    It runs the rule that validates a real call, so it raises what that call would.

    Examples:
        >>> import anyops
        >>> anyops.infer(anyops.lu_factor, anyops.Spec((None, 5, 3), "float32")).pivots
        Spec(shape=(None, 3), dtype='int32')

    Args:
        op: One of `anyops.operators`, or a vectorized function.
        *args: Its arguments, with a `Spec` in place of any array.
        **options: Its options.

    Returns:
        A `Spec`, or the operator's named tuple of them.
    """
    if untraced := get_dynamo_entry():
        return untraced("eager", partial(infer, op, *args, **options))
    if vectorized := find_vectorized(op):
        return vectorized.infer(*args, **options)
    declaration, args, options = bind("infer", op, args, options)
    return declaration.infer(*args, **options)


def bind(
    caller: str, op: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Declaration, tuple[Any, ...], dict[str, Any]]:
    """The declaration of `op`, and its arguments with every default filled in."""
    if not inspect.isfunction(op) or op not in declarations:
        raise TypeError(
            f"{caller}: op must be one of the functions in anyops.operators, got {op!r}"
        )
    try:
        bound = _get_signature(op).bind(*args, **options)
    except TypeError as error:
        raise in_context(op.__name__, error) from None
    bound.apply_defaults()
    declaration = declarations[op]
    shorter = getattr(declaration, "without_last_operand", None)
    if shorter and bound.args[-1] is None:
        return shorter, bound.args[:-1], bound.kwargs
    return declaration, bound.args, bound.kwargs
