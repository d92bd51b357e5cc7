"""Loops in a static graph, whose tasks are skipped once a mask has no true entry."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.blockwise import optimize_blockwise
from dask.core import flatten, get, keys_in_tasks
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, DataNode, Task, TaskRef

from anyops.chunked import blockwise, chunking
from anyops.chunked.graph import Key
from anyops.core.aliases import Array
from anyops.core.task import Arrays


def iterate_while_any(
    step: Callable[..., Sequence[Array]], state: Sequence[Array], guard: int, step_count: int
) -> Arrays:
    """Replace `state` by `step(*state)` until `state[guard]` is false, at most `step_count` times.

    `step` is called once, and its tasks are repeated under other keys. If the first iteration is
    skipped they all receive `None`, so that no chunk is read from disk or sent to a worker.
    """
    flag = state[guard].any()
    inputs = [_map_chunks(f"retry-input{i}", x, flag) for i, x in enumerate(state)]
    outputs = {
        i: _map_chunks(f"retry-output{i}", chunking.rechunk(x, inputs[i].chunks))
        for i, x in enumerate(step(*inputs))
        if x is not inputs[i]
    }
    carried = [(inputs[i], x) for i, x in outputs.items()]
    if step_count > 1:
        carried.append((flag, outputs[guard].any()))
    outer = HighLevelGraph.merge(*(x.dask for x in inputs))
    name = f"retry-{tokenize([x.name for _, x in carried], step_count)}"
    graph = _unroll_loop(name, outer, carried, flag, step_count)

    def select(original: Array, updated: Array) -> Array:
        selected = f"select-{tokenize(name, updated.name)}"
        layer = {
            (selected, *key[1:]): (_select, (name, step_count - 1, key), (original.name, *key[1:]))
            for key in flatten(updated.__dask_keys__())
        }
        dependencies = {**graph.dependencies, selected: {name, original.name}}
        result = HighLevelGraph({**graph.layers, selected: layer}, dependencies)
        return da.Array(result, selected, original.chunks, meta=original._meta)

    return tuple(select(x, outputs[i]) if i in outputs else x for i, x in enumerate(state))


def _map_chunks(name: str, x: Array, *flag: Array) -> Array:
    operands = [chunking.labelled(y, "") for y in (x, *flag)]
    chunks = dict(zip(operands[0][1], x.chunks, strict=True))
    return blockwise.build(name, _pass_if, operands, operands[0][1], chunks, x._meta, name)


def _unroll_loop(
    name: str,
    outer: HighLevelGraph,
    carried: Sequence[tuple[Array, Array]],
    flag: Array,
    step_count: int,
) -> HighLevelGraph:
    """Return `outer` with a layer that has a task `(name, iteration, key)` for each task of a step.

    `carried` pairs each input of the step with the output that replaces it in the next iteration.
    """
    graph = HighLevelGraph.merge(*(x.dask for _, x in carried))
    layers = {x: layer for x, layer in graph.layers.items() if x not in outer.layers}
    body = HighLevelGraph(layers, {x: graph.dependencies[x] & layers.keys() for x in layers})
    previous = {
        new: old
        for pair in carried
        for old, new in zip(*(flatten(x.__dask_keys__()) for x in pair), strict=True)
    }
    all_keys, tasks, aliases = graph.get_all_external_keys(), {}, {}
    for key, task in optimize_blockwise(body, list(previous)).items():
        if isinstance(task, Alias):
            aliases[key] = task.target
            continue
        keys = sorted(keys_in_tasks(all_keys, [task]), key=str)
        default = [previous[key]] if key in previous else []
        tasks[key] = partial(_run_if, task, key, keys), [(flag.name,), *keys, *default]

    def resolve_alias(key: Key) -> Key:
        return resolve_alias(aliases[key]) if key in aliases else key

    unrolled: dict[Key, Task] = {}
    renamed: dict[Key, Key] = {}
    for iteration in range(step_count):
        renamed |= {key: (name, iteration, key) for key in tasks}
        for key, (run, keys) in tasks.items():
            arguments = (TaskRef(renamed.get(x, x)) for x in map(resolve_alias, keys))
            unrolled[renamed[key]] = Task(renamed[key], run, *arguments)
        renamed |= {old: renamed[new] for new, old in previous.items()}
    referenced = {flag.name, *(x.name for x, _ in carried)}
    referenced.update(*(graph.dependencies[x] for x in layers))
    return HighLevelGraph(
        {**outer.layers, name: unrolled}, {**outer.dependencies, name: referenced - layers.keys()}
    )


def _run_if(task: Any, key: Key, keys: Sequence[Key], is_needed: bool, *values: Any) -> Any:
    """Run `task` on the `values` of `keys`. A further value is the result if it is skipped."""
    if not is_needed:
        return values[-1] if len(values) > len(keys) else None
    arguments = {name: DataNode(name, x) for name, x in zip(keys, values, strict=False)}
    with np.errstate(all="ignore"):  # A retry works on the items that overflowed or are NaN.
        return get({key: task, **arguments}, [key])[0]


def _pass_if(chunk: Array, is_needed: bool = True) -> Array | None:
    return chunk if is_needed else None


def _select(updated: Array | None, original: Array) -> Array:
    return original if updated is None else updated
