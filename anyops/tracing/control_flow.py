"""`scan` and `while_loop`: recorded inside a vectorized function, and plain loops outside."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import array_api_compat
import numpy as np

from anyops.core.aliases import Array
from anyops.core.options import integer
from anyops.tracing.functions.conversion import astype, result_type, to_tracer
from anyops.tracing.loops import record_scan
from anyops.tracing.program import Loop
from anyops.tracing.scope import TracingError, current_scope
from anyops.tracing.tracer import Storage, Tracer

type Tree = Any
"""An array, `None`, or a tuple of these."""


def flatten_tree(tree: Tree) -> list[Array]:
    if isinstance(tree, tuple):
        return [leaf for branch in tree for leaf in flatten_tree(branch)]
    return [] if tree is None else [tree]


def rebuild_tree(template: Tree, leaves: Iterator[Array]) -> Tree:
    if isinstance(template, tuple):
        branches = [rebuild_tree(branch, leaves) for branch in template]
        return template._make(branches) if hasattr(template, "_make") else tuple(branches)
    return None if template is None else next(leaves)


def _get_shapes(tree: Tree) -> object:
    if isinstance(tree, tuple):
        return [_get_shapes(branch) for branch in tree]
    return None if tree is None else tuple(tree.shape if hasattr(tree, "shape") else np.shape(tree))


def _validate_carry(caller: str, old: Tree, new: Tree) -> None:
    if (expected := _get_shapes(old)) != (actual := _get_shapes(new)):
        raise TracingError(
            f"{caller}: the carry must keep its structure and shapes {expected}, got {actual}. "
            "Start with arrays of the final shapes, and write to parts of them"
        )


def _validate_count(caller: str, name: str, value: object) -> int:
    count = integer(f"{caller}: {name}", value)
    if count < 0:
        raise ValueError(f"{caller}: {name} must be at least 0, got {count}")
    return count


def _trace_tree(tree: Tree) -> Tree:
    return rebuild_tree(tree, map(to_tracer, flatten_tree(tree)))


class _PromotionNeeded(Exception):
    """The first step gives the carry wider dtypes, with which the loop must start instead."""

    def __init__(self, dtypes: Sequence[np.dtype[Any]]) -> None:
        self.dtypes = dtypes


def _record_carried_loop(
    step: Callable[[Tree, Tree], tuple[Tree, Tree]], carry: Tree, xs: Tree, loop: Loop
) -> tuple[Tree, Tree]:
    initial, sequences = list(map(to_tracer, flatten_tree(carry))), flatten_tree(xs)
    loop, templates = loop._replace(carry_count=len(initial), xs_count=len(sequences)), []

    def run_step(*inputs: Tracer) -> list[Tracer]:
        old, leaves = inputs[: len(initial)], iter(inputs)
        for x in inputs[len(initial) :]:
            x.storage = Storage([], None)  # In NumPy, a write to `x` would change `xs`.
        new_carry, y = step(rebuild_tree(carry, leaves), rebuild_tree(xs, leaves))
        new_carry = _trace_tree(new_carry)
        if loop.guard is None:
            _validate_carry("scan", rebuild_tree(carry, iter(old)), new_carry)
        new, dtypes = flatten_tree(new_carry), []
        for x, own in zip(old, new, strict=True):
            is_kept = x.variable.dtype == own.variable.dtype and not x.variable.is_weak
            dtypes.append(None if is_kept else result_type(x, own))
        pairs = list(zip(old, dtypes, strict=True))
        if any(own is not None and (x.variable.is_weak or x.dtype != own) for x, own in pairs):
            raise _PromotionNeeded([x.dtype if own is None else own for x, own in pairs])
        templates.append(y)
        new = [x if own is None else astype(x, own) for x, own in zip(new, dtypes, strict=True)]
        return [*new, *map(to_tracer, flatten_tree(y))]

    while True:
        try:
            results = iter(record_scan(run_step, [*initial, *sequences], loop))
        except _PromotionNeeded as promotion:
            initial = list(map(astype, initial, promotion.dtypes))
        else:
            return rebuild_tree(carry, results), rebuild_tree(templates[-1], results)


def _copy_host_arrays(tree: Tree) -> Tree:
    """Return a carry that a step may modify in place."""
    leaves = (x.copy() if isinstance(x, np.ndarray) else x for x in flatten_tree(tree))
    return rebuild_tree(tree, leaves)


def _stack_leaves(leaves: Sequence[Array]) -> Array:
    is_host = isinstance(leaves[0], complex | float | int | list)
    return (np if is_host else array_api_compat.array_namespace(leaves[0])).stack(leaves)


def scan(
    step: Callable[[Tree, Tree], tuple[Tree, Tree]],
    carry: Tree,
    xs: Tree = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Tree, Tree]:
    """Run `step` along the first axis of `xs`, as `jax.lax.scan` does.

    Inside `vectorize` the step is compiled once, however long the loop is.

    Examples:
        >>> import anyops, numpy
        >>> anyops.scan(lambda total, x: (total + x, total), 0, numpy.array([1, 2, 3]))[1]
        array([0, 1, 3])

    Args:
        step: `step(carry, x) -> (carry, y)`. The carry keeps its shapes; `y` may be `None`.
        carry: The initial carry: an array or a tuple of arrays.
        xs: An array or a tuple of arrays, or `None` to give `None` for each `x`.
        length: The number of steps, which is needed only without `xs`.
        reverse: Run from the last index to the first. `ys` keeps the order of `xs`.

    Returns:
        `(carry, ys)`, where `ys` stacks each `y` along a new first axis.
    """
    is_traced = current_scope.get() is not None
    xs = _trace_tree(xs) if is_traced else xs
    sequences = [x if hasattr(x, "shape") else np.asarray(x) for x in flatten_tree(xs)]
    lengths = [x.shape[0] if x.ndim else None for x in sequences]
    lengths += [] if length is None else [_validate_count("scan", "length", length)]
    if len(set(lengths)) != 1 or lengths[0] is None:
        raise ValueError(
            "scan: xs and length must give one number of steps, got "
            f"shapes {[tuple(x.shape) for x in sequences]} and length={length}"
        )

    def run_step(carry: Tree, x: Tree) -> tuple[Tree, Tree]:
        result = step(carry, x)
        if not isinstance(result, tuple) or len(result) != 2:
            raise TracingError("scan: step must return (carry, y). Use None for no y")
        return result

    if is_traced:
        loop = Loop(0, 0, lengths[0], bool(reverse))
        return _record_carried_loop(run_step, carry, xs, loop)
    order, ys = -1 if reverse else 1, []
    for index in range(lengths[0])[::order]:
        items = (x[index] if isinstance(x, np.ndarray) else x[index, ...] for x in sequences)
        new_carry, y = run_step(_copy_host_arrays(carry), rebuild_tree(xs, items))
        _validate_carry("scan", carry, new_carry)
        carry = new_carry
        ys.append(y)
    if not ys:  # One step on zeros gives the shapes.
        namespaces = map(array_api_compat.array_namespace, sequences)
        zeros = (
            xp.sum(x, axis=0, dtype=x.dtype) for xp, x in zip(namespaces, sequences, strict=True)
        )
        with np.errstate(all="ignore"):
            y = run_step(_copy_host_arrays(carry), rebuild_tree(xs, zeros))[1]
        return carry, rebuild_tree(y, (_stack_leaves([x])[:0, ...] for x in flatten_tree(y)))
    columns = zip(*map(flatten_tree, ys[::order]), strict=True)
    return carry, rebuild_tree(ys[0], map(_stack_leaves, columns))


def while_loop(
    condition: Callable[[Tree], Array],
    body: Callable[[Tree], Tree],
    carry: Tree,
    *,
    max_iterations: int,
) -> Tree:
    """Apply `body` while `condition` holds, at most `max_iterations` times.

    Inside `vectorize` each item stops on its own: it then keeps its carry, and cannot fail.

    Examples:
        >>> import anyops
        >>> anyops.while_loop(lambda x: x < 100, lambda x: 2 * x, 3, max_iterations=20)
        192

    Args:
        condition: `condition(carry)` gives one bool.
        body: `body(carry) -> carry`, with the same shapes.
        carry: The initial carry: an array or a tuple of arrays.
        max_iterations: The limit on the number of iterations.

    Returns:
        The last carry.
    """
    limit = _validate_count("while_loop", "max_iterations", max_iterations)

    def test_condition(carry: Tree) -> Array:
        is_active = condition(carry)
        if (shapes := _get_shapes(is_active)) != ():
            raise TracingError(
                f"while_loop: condition must return one bool, got shape {shapes}. Use any or all"
            )
        return is_active

    if current_scope.get() is None:
        for _ in range(limit):
            if not test_condition(carry):
                break
            new_carry = body(_copy_host_arrays(carry))
            _validate_carry("while_loop", carry, new_carry)
            carry = new_carry
        return carry

    def add_guard(carry: Tree) -> tuple[Tracer, Tree]:
        return astype(test_condition(carry), bool), carry

    def run_step(state: tuple[Tracer, Tree], _: None) -> tuple[Tree, None]:
        new = _trace_tree(body(state[1]))
        _validate_carry("while_loop", state[1], new)
        return add_guard(new), None

    state, loop = add_guard(_trace_tree(carry)), Loop(0, 0, limit, guard=0)
    return _record_carried_loop(run_step, state, None, loop)[0][1]
