"""Prefetch the next group evenly over all loops of this one, and not only during its transfers.

A burst of prefetches fills the processor's miss queue and stalls it, so that memory traffic and
arithmetic are serialized. Spread out, they overlap. No estimate here can affect a result.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

from anyops.engine.ir.affine import Integer, to_affine, to_value
from anyops.engine.ir.builder import Builder, Variable
from anyops.engine.ir.instructions import KIND_BYTES, Buffer, Instruction, Register
from anyops.engine.kernels.lane_schedule import CACHE_LINE_BYTES, MAX_PREFETCH_BYTES
from anyops.engine.kernels.tiles import Tile

_MAX_BURST_LINE_COUNT = 4
_MARGIN_LINE_COUNT = 32
"""The lead beyond one group, so that the last prefetches arrive before they are needed."""
_MIN_COST_PER_LINE = 25
"""A kernel with less arithmetic only waits for memory, and is faster with bursts."""
_MAX_DENSE_TRIANGLE_SIZE = 28**2
"""Up to this many scalars, a triangle lies in most of its matrix's cache lines."""
_INDEX_RULES: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": lambda x, y: x // (y or 1),
    "minimum": min,
    "maximum": max,
    "less": operator.lt,
    "and": operator.and_,
}


class _Block:
    """The body of a group, a loop or a branch, and how often one group runs it."""

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self.instructions = cast(list[Instruction], instructions)
        self.children = [_Block(x.body) for x in instructions if x.body]
        self.run_count = 0.0

    def walk(self) -> Iterator[_Block]:
        yield self
        for child in self.children:
            yield from child.walk()

    def count_runs(self, values: dict[str, int], weight: float) -> None:
        """Interpret the index arithmetic. A block whose runs depend on data keeps the count 0."""
        self.run_count += weight
        children = iter(self.children)
        for opcode, results, operands, _, body in self.instructions if self.children else ():
            child = next(children) if body else None
            known: list[Any] = [values.get(x.name, x.literal) for x in operands]
            if None in known:
                continue
            if child and opcode == "for":
                indices = range(*known)
                samples = _sample_indices(indices)
                for index in samples:
                    values[results[0].name] = index
                    child.count_runs(values, weight * len(indices) / len(samples))
            elif child and known[0]:
                child.count_runs(values, weight)
            elif opcode in _INDEX_RULES and results[0].kind in ("int64", "bool"):
                values[results[0].name] = _INDEX_RULES[opcode](*known)

    def estimate_cost(self) -> float:
        """Count the vector operands and results in all runs, without those of the children."""
        registers = (x for own in self.instructions for x in (*own.results, *own.operands))
        return self.run_count * sum(x.varying for x in registers)

    def count_accesses(self, buffer: Buffer, lane_count: int) -> float:
        """Count the scalars of `buffer` that all runs load or store, with those of the children."""
        values = (x for own in self.instructions if own.buffer is buffer for x in _list_data(own))
        count = self.run_count * sum(lane_count if x.varying else 1 for x in values)
        return count + sum(child.count_accesses(buffer, lane_count) for child in self.children)


def _list_data(instruction: Instruction) -> Sequence[Register]:
    """Return the values that an instruction loads or stores."""
    address_length = {"store": 2, "store_lanes": 3}.get(instruction.opcode)
    return instruction.operands[address_length:] if address_length else instruction.results


def _sample_indices(indices: range) -> Sequence[int]:
    """Return at most four, whose mean and variance are close to those of all."""
    if len(indices) <= 4:
        return indices
    outer, inner = len(indices) // 10, 2 * len(indices) // 5
    return indices[outer], indices[inner], indices[~inner], indices[~outer]


class _Stream:
    """The cache lines of a dense stack that the next group will access."""

    def __init__(self, builder: Builder, item: Tile, stride: int, group_size: int) -> None:
        self._builder, self.buffer, self.item_size = builder, item.buffer, abs(stride)
        line_size = CACHE_LINE_BYTES // KIND_BYTES[item.buffer.kind]
        self._step = line_size if stride > 0 else -line_size
        self.line_count = self.item_size * group_size / line_size
        start = item.offset + self._step * math.ceil(self.line_count + _MARGIN_LINE_COUNT)
        self._cursor = Variable(builder, to_value(builder, start), varying=False)

    def replace_prefetches(self, block: _Block, lines_per_cost: float, limit: float) -> float:
        """Emit the prefetches of `block` if they exceed `limit` lines. Return the remainder."""
        instructions, line_count = block.instructions, block.estimate_cost() * lines_per_cost
        instructions[:] = [
            x for x in instructions if (x.opcode, x.buffer) != ("prefetch", self.buffer)
        ]
        for child in block.children:
            burst_limit = _MAX_BURST_LINE_COUNT * block.run_count
            line_count += self.replace_prefetches(child, lines_per_cost, burst_limit)
        if line_count <= limit:
            return line_count
        # Only whole lines: repeated prefetches of one line can triple the time of a short loop.
        if count := int(line_count / block.run_count):
            with self._builder.append_to(instructions):
                offset = to_affine(self._cursor.read().real)
                for i in range(count):
                    self._builder.prefetch(self.buffer, offset + i * self._step)
                self._cursor.write(to_value(self._builder, offset + count * self._step))
        return line_count - count * block.run_count


@contextmanager
def spread_prefetches(
    builder: Builder, stacks: Sequence[tuple[Tile, Integer]], group_size: int
) -> Iterator[None]:
    """Return a context in which to emit one group.

    `stacks` has, for each array, the group's tile and the stride from one item to the next.
    """
    max_bytes = MAX_PREFETCH_BYTES * (2 if group_size == 1 else 1)
    streams = [
        _Stream(builder, x, stride, group_size)
        for x, stride in stacks
        if isinstance(stride, int)
        and 0 < abs(stride) < min(2 * x.count_scalars(), max_bytes // KIND_BYTES[x.buffer.kind])
    ]
    body: list[Instruction] = []
    with builder.append_to(body):
        yield
    group = _Block(body)
    group.count_runs({}, 1)
    fractions = {
        x: group.count_accesses(x.buffer, builder.lane_count) / (x.item_size * group_size)
        for x in streams
    }
    streams = [x for x in streams if fractions[x] > 1 / 3]  # A triangle counts as its matrix.
    cost = sum(block.estimate_cost() for block in group.walk())
    is_compute_bound = cost > _MIN_COST_PER_LINE * sum(x.line_count for x in streams)
    has_dense_triangle = any(
        fractions[x] < 0.9 and x.item_size <= _MAX_DENSE_TRIANGLE_SIZE for x in streams
    )
    is_mostly_looped = 2 * group.estimate_cost() < cost
    if is_mostly_looped and (is_compute_bound or has_dense_triangle):
        for stream in streams:
            stream.replace_prefetches(group, stream.line_count / cost, 0)
    builder.emit_all(body)
