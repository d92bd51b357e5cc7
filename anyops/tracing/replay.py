"""Running a program as batched calls of an array library.

Each value has the shape of its variable after any batch axes, which broadcast.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from anyops.core.aliases import Array
from anyops.core.dtypes import FLOATING
from anyops.core.shapes import broadcast
from anyops.portable import matrices
from anyops.portable.backend import Backend
from anyops.tracing.program import Loop, Node, Program, Variable

type Batch = tuple[int, ...]

_MAX_MASKED_ENTRIES = 1024


def get_batch(x: Array, variable: Variable) -> Batch:
    return tuple(x.shape[: x.ndim - len(variable.shape)])


def find_common_batch(arrays: Sequence[Array], variables: Sequence[Variable]) -> Any:
    return broadcast(dict(enumerate(map(get_batch, arrays, variables))))  # type: ignore[arg-type]


class Replay:
    def __init__(self, backend: Backend, device: object) -> None:
        self.backend, self.xp, self.device = backend, backend.xp, device

    def run(self, program: Program, arrays: Sequence[Array]) -> list[Array]:
        values = dict(zip(program.inputs, arrays, strict=True))
        last_uses = {x: node for node in program.nodes for x in node.operands}
        for node in program.nodes:
            rule: Callable[..., Any] = getattr(self, f"_run_{node.primitive}", self._run_kernel)
            results = rule(node, *(values[x] for x in node.operands), **node.attributes)
            results = results if isinstance(results, list | tuple) else [results]
            values.update(zip(node.results, results, strict=True))
            for x in set(node.operands).difference(program.outputs):
                if last_uses[x] is node:
                    del values[x]
        return [values[x] for x in program.outputs]

    def narrow_dtype(self, dtype: str) -> str:
        return self.backend.nearest_dtype(dtype, self.device)

    def cast(self, x: Array, dtype: str) -> Array:
        if dtype == "bool" and self.backend.dtype_name(x.dtype) != "bool":
            return x != 0
        if not dtype.startswith("complex"):
            x = matrices.real(self.backend, x)
        return self.backend.cast(x, self.narrow_dtype(dtype))

    def expand(self, x: Array, shape: Sequence[int]) -> Array:
        return x if tuple(x.shape) == tuple(shape) else self.xp.broadcast_to(x, tuple(shape))

    def _move_axis(self, x: Array, source: int, destination: int) -> Array:
        order = [axis for axis in range(x.ndim) if axis != source]
        order.insert(destination, source)
        return self.xp.permute_dims(x, tuple(order))  # torch.vmap has no rule for moveaxis.

    def _share_batch(self, node: Node, arrays: Sequence[Array]) -> list[Array]:
        batch = find_common_batch(arrays, node.operands)
        return [self.expand(x, batch + y.shape) for x, y in zip(arrays, node.operands, strict=True)]

    def _create(self, variable: Variable, value: complex, batch: Batch = ()) -> Array:
        dtype = self.backend.dtype(self.narrow_dtype(variable.dtype))
        return self.expand(
            self.xp.full((), value, dtype=dtype, device=self.device), batch + variable.shape
        )

    def _run_kernel(self, node: Node, *arrays: Array, **options: object) -> Any:
        if not hasattr(self.backend, node.primitive):
            raise TypeError(
                f"jacobian through an operator that uses {node.primitive} needs the compiled "
                "engine. Pass NumPy arrays of float32 or float64, or use vjp"
            )
        arrays = tuple(self._share_batch(node, arrays))
        if matrices.is_empty(*arrays):
            return [
                self._create(x, 0, get_batch(arrays[0], node.operands[0])) for x in node.results
            ]
        return getattr(self.backend, node.primitive)(*arrays, **options)

    def _run_constant(self, node: Node, value: complex) -> Array:
        return self._create(node.results[0], value)

    def _run_arange(self, node: Node) -> Array:
        (result,) = node.results
        return self.cast(self.backend.arange(result.shape[0], self.device), result.dtype)

    def _run_region_mask(self, node: Node, region: Any) -> Array:
        return self.backend.make_region_mask(self._create(node.results[0], False), region)

    def _run_elementwise(self, node: Node, *arrays: Array, function: str) -> Array:
        return getattr(self.xp, function)(*arrays)

    def _run_astype(self, node: Node, x: Array) -> Array:
        return self.cast(x, node.results[0].dtype)

    def _run_where(self, node: Node, *arrays: Array) -> Array:
        return self.xp.where(*arrays)

    def _run_broadcast(self, node: Node, x: Array) -> Array:
        (source,), (result,) = node.operands, node.results
        key = (
            *[None] * (len(result.shape) - len(source.shape)),
            *[slice(None)] * len(source.shape),
        )
        return self.expand(x[(..., *key)], get_batch(x, source) + result.shape)

    def _run_index(self, node: Node, x: Array, key: Sequence[int | range | None]) -> Array:
        # PyTorch has no negative steps.
        items = [
            _to_slice(i if i.step > 0 else i[::-1]) if isinstance(i, range) else i for i in key
        ]
        kept = [item for item in key if not isinstance(item, int)]
        axes = tuple(i - len(kept) for i, item in enumerate(kept) if item and item.step < 0)
        return self.xp.flip(x[(..., *items)], axis=axes) if axes else x[(..., *items)]

    def _run_permute(self, node: Node, x: Array, axes: Sequence[int]) -> Array:
        rank = x.ndim - len(axes)
        return self.xp.permute_dims(x, (*range(rank), *(rank + axis for axis in axes)))

    def _run_diagonal(self, node: Node, x: Array) -> Array:
        size = node.results[0].shape[-1]
        flat = self.xp.reshape(x[..., :size, :size], (*x.shape[:-2], size * size))
        return flat[..., :: size + 1]

    def _run_reshape(self, node: Node, x: Array) -> Array:
        return self.xp.reshape(x, get_batch(x, node.operands[0]) + node.results[0].shape)

    def _run_concat(self, node: Node, *arrays: Array, axis: int) -> Array:
        return self.xp.concat(
            self._share_batch(node, arrays), axis=axis - len(node.results[0].shape)
        )

    def _run_update(
        self, node: Node, x: Array, values: Array, key: Sequence[int | range | None]
    ) -> Array:
        (target, source), xp = node.operands, self.xp
        size, batch = math.prod(source.shape), get_batch(values, source)
        positions = np.full(target.shape, -1, self.narrow_dtype("int64"))
        items = tuple(_to_slice(item) if isinstance(item, range) else item for item in key)
        positions[items] = np.arange(size).reshape(source.shape)
        order = self.backend.from_numpy(np.maximum(positions, 0).ravel(), self.device)
        new = xp.take(xp.reshape(values, (*batch, size)), order, axis=len(batch))
        is_written = self.backend.from_numpy(np.asarray(positions >= 0), self.device)
        return xp.where(is_written, xp.reshape(new, batch + target.shape), x)

    def _run_take(self, node: Node, x: Array, *indices: Array) -> Array:
        (table, index, *_), shape, xp = node.operands, node.results[0].shape, self.xp
        sizes, flat = table.shape[: len(indices)], None
        for size, own in zip(sizes, indices, strict=True):
            own = xp.where(own < 0, 0, xp.where(own >= size, size - 1, own))
            flat = own if flat is None else flat * size + own
        table_batch, count = get_batch(x, table), math.prod(index.shape)
        rows_shape = (math.prod(sizes), math.prod(table.shape[len(sizes) :]))
        rows, batch = xp.reshape(x, table_batch + rows_shape), get_batch(flat, index)
        if table_batch:
            order = xp.reshape(flat, (*batch, count))
            batch = find_common_batch([x, flat], [table, index])
            rows, order = self.expand(rows, batch + rows_shape), self.expand(order, (*batch, count))
            return xp.reshape(self.backend.take_rows(rows, order), batch + shape)
        order = xp.reshape(flat, (math.prod(batch) * count,))
        return xp.reshape(xp.take(rows, order, axis=0), batch + shape)

    def _run_argsort(self, node: Node, x: Array) -> Array:
        return self.cast(self.xp.argsort(x, axis=-1, stable=True), "int64")

    def _run_reduce(self, node: Node, x: Array, function: str, axes: Sequence[int]) -> Array:
        own = tuple(axis - len(node.operands[0].shape) for axis in axes)
        return self.cast(getattr(self.xp, function)(x, axis=own), node.results[0].dtype)

    def _run_matmul(self, node: Node, x: Array, y: Array) -> Array:
        return matrices.multiply(self.backend, x, y)

    def _run_solve_triangular(self, node: Node, a: Array, b: Array, **options: bool) -> Array:
        def solve(b: Array) -> Array:
            return self.backend.solve_triangular(a, b, adjoint=False, **options)

        return matrices.solve_in_turn(self.backend, a, b, solve)

    def _run_retry(
        self, node: Node, *arrays: Array, attempt: Program, parameters: Sequence[float]
    ) -> Sequence[Array]:
        outputs, captured = arrays[: len(node.results)], arrays[len(node.results) :]
        for parameter in parameters:
            failed = outputs[-1]
            if self.backend.try_evaluate_any(failed) is False:
                break
            new = self.run(attempt, [self._create(attempt.inputs[0], parameter), *captured])
            outputs = tuple(
                self.xp.where(matrices.per_matrix(failed, len(own.shape)), x, old)
                for x, old, own in zip(new, outputs, node.results, strict=True)
            )
        return outputs

    def _run_operator(self, node: Node, *arrays: Array, call: Any) -> list[Array]:
        backend, task, mask_names = self.backend, call.task, call.body.mask_names
        # A pullback would sum the gradient of a broadcast operand, which each item still needs.
        if task.pivots_index is not None or task.pullback is None:
            arrays = tuple(self._share_batch(node, arrays))
        if backend.fuses_pullbacks:
            with suppress(ValueError):  # Only the body tells which items have failed.
                run = backend.prepare(task, [x.shape for x in arrays], task.operand_dtypes[0])
                masks = node.results[len(task.dtypes) :]
                return [*run(*map(self.xp.asarray, arrays)), *(self._create(x, 0) for x in masks)]
        result = task.evaluate(backend, *arrays)
        pivots = result.invalid_pivots
        result = result._replace(
            invalid_pivots=pivots if pivots is None else self.xp.any(pivots, axis=-1)
        )
        return [*result.outputs, *(getattr(result, name) for name in mask_names)]

    def _run_scan(self, node: Node, *arrays: Array, body: Program, loop: Loop) -> Sequence[Array]:
        carry, xs, captured = loop.split(arrays)
        batch, count, xp = find_common_batch(arrays, node.operands), loop.carry_count, self.xp
        if not loop.length:
            return [*carry, *(self._create(x, 0) for x in node.results[count:])]
        _, x_types, captured_types = loop.split(body.inputs)
        if not count and loop.guard is None:  # The steps are independent: one more batch axis.
            captured = [
                xp.expand_dims(x, axis=len(get_batch(x, own))) if get_batch(x, own) else x
                for x, own in zip(captured, captured_types, strict=True)
            ]
            return [
                self.expand(y, (*get_batch(y, own)[:-1], loop.length, *own.shape))
                for y, own in zip(self.run(body, xs + captured), body.outputs, strict=True)
            ]

        def run_step(*inputs: Array) -> list[Array]:
            if loop.guard is None:
                outputs = self.run(body, [*inputs, *captured])
            else:
                outputs = self._run_guarded(body, loop, [*inputs, *captured])
            return [
                self.expand(y, batch + own.shape)
                for y, own in zip(outputs, body.outputs, strict=True)
            ]

        carry = [
            self.expand(x, batch + own.shape) for x, own in zip(carry, body.inputs, strict=False)
        ]
        xs = [
            self._move_axis(x, x.ndim - 1 - len(own.shape), 0)
            for x, own in zip(xs, x_types, strict=True)
        ]
        can_stop = not xs and len(body.outputs) == count
        steps = range(loop.length)[:: -1 if loop.reverse else 1]
        results = self.backend.run_loop(
            run_step, carry, xs, steps, loop.guard if can_stop else None
        )
        return [*results[:count], *(self._move_axis(y, 0, len(batch)) for y in results[count:])]

    def _run_guarded(self, body: Program, loop: Loop, inputs: Sequence[Array]) -> list[Array]:
        assert loop.guard is not None
        is_active, count = inputs[loop.guard], loop.carry_count
        kept = [*inputs[:count], *(self._create(y, 0) for y in body.outputs[count:])]
        if self.backend.try_evaluate_any(is_active) is False:
            return kept

        def select(x: Array, other: Array, variable: Variable) -> Array:
            return self.xp.where(matrices.per_matrix(is_active, len(variable.shape)), x, other)

        # A framework's own derivative would multiply a finished item's infinite term by zero.
        masked = list(inputs)
        for index, (x, own) in enumerate(zip(inputs, body.inputs, strict=True)):
            is_small = get_batch(x, own) or math.prod(own.shape) <= _MAX_MASKED_ENTRIES
            is_tracked = is_small and getattr(x, "requires_grad", False)
            if own.dtype in FLOATING and (index < count + loop.xs_count or is_tracked):
                masked[index] = select(x, self._create(own, 0), own)
        return list(map(select, self.run(body, masked), kept, body.outputs))


def _to_slice(indices: range) -> slice:
    if not indices:
        return slice(0, 0)
    stop = indices[-1] + (1 if indices.step > 0 else -1)
    return slice(indices[0], stop if stop >= 0 else None, indices.step)
