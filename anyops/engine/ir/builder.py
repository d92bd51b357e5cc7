"""Memory, control flow and cross-lane operations for code that emits a kernel."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

from anyops.engine.ir.affine import Affine, Integer, to_value
from anyops.engine.ir.instructions import Buffer, Space
from anyops.engine.ir.numbers import Number, join_parts
from anyops.engine.ir.values import Emitter, Value

OUT_OF_BOUNDS = -1
"""The status of a kernel that a bounds check has stopped."""


class Builder(Emitter):
    def __init__(self, lane_count: int, *, checks_bounds: bool = False) -> None:
        super().__init__(lane_count)
        self.checks_bounds = checks_bounds

    def add_parameter(self) -> Value:
        parameter = self.make_value("int64", False)
        self.function.parameters.append(parameter)
        return parameter

    def emit_loop(self, start: Integer, stop: Integer, step: int = 1) -> Iterator[Affine]:
        """Yield the index once. What the caller emits meanwhile is the loop's body."""
        index = self.make_value("int64", False)
        with self.emit_block("for", [to_value(self, x) for x in (start, stop, step)], (index,)):
            yield Affine({index: 1})

    def emit_if(self, condition: Value | bool) -> AbstractContextManager[None]:
        """Return a context whose instructions run, in all lanes, if any lane's condition holds."""
        return self.emit_block("if", (self.reduce_any(self.convert(condition, "bool")),))

    def emit_return(self, status: int) -> None:
        self.emit("return", (self.make_constant(status, "int64"),))

    def check_range(self, x: Value, stop: Value | int, mask: Value | None = None) -> None:
        """Stop the kernel unless `0 <= x < stop` in every lane under `mask`."""
        is_outside = (x < 0) | (x >= stop)
        with self.emit_if(is_outside if mask is None else is_outside & mask):
            self.emit_return(OUT_OF_BOUNDS)

    def get_lane_index(self, kind: str = "int64") -> Value:
        return self.emit_pure("lane_index", (), kind, True)

    def reduce_any(self, condition: Value) -> Value:
        return (
            self.emit_pure("any", (condition,), "bool", False) if condition.varying else condition
        )

    def extract_lane(self, x: Value, lane: int) -> Value:
        return self.emit_pure("extract", (x, self.make_constant(lane, "int32")), x.kind, False)

    def exchange_lanes(self, x: Value, distance: int) -> Value:
        return self.emit_pure("exchange", (x, self.make_constant(distance, "int32")), x.kind, True)

    def allocate(self, kind: str, size: int, space: Space, varying: bool) -> Buffer:
        buffer = Buffer(self.make_name("b"), kind, space, size, varying)
        self.function.buffers.append(buffer)
        return buffer

    def bind_buffer(self, address: Value, kind: str) -> Buffer:
        buffer = Buffer(self.make_name("b"), kind, "global")
        self.emit("bind", (address,), buffer=buffer)
        return buffer

    def load(self, buffer: Buffer, offset: Integer | Value, mask: Value | None = None) -> Value:
        operands = self._make_address(buffer, offset, mask)
        result = self.make_value(buffer.kind, buffer.varying or operands[0].varying)
        self.emit("load", operands, (result,), buffer)
        return result

    def store(
        self, buffer: Buffer, offset: Integer | Value, x: Value | float, mask: Value | None = None
    ) -> None:
        operands = self._make_address(buffer, offset, mask)
        x = self.convert(x, buffer.kind, buffer.varying or operands[0].varying)
        self.emit("store", (*operands, x), buffer=buffer)

    def load_lanes(
        self, buffer: Buffer, offset: Integer, stride: Integer, count: int, mask: Value | None
    ) -> list[Value]:
        """Load `count` consecutive scalars for each lane, with the lanes `stride` apart."""
        results = [self.make_value(buffer.kind, True) for _ in range(count)]
        operands = self._make_lane_address(buffer, offset, stride, count, mask)
        self.emit("load_lanes", operands, results, buffer)
        return results

    def store_lanes(
        self,
        buffer: Buffer,
        offset: Integer,
        stride: Integer,
        xs: Sequence[Value],
        mask: Value | None,
    ) -> None:
        operands = self._make_lane_address(buffer, offset, stride, len(xs), mask)
        operands += [self.convert(x, buffer.kind, True) for x in xs]
        self.emit("store_lanes", operands, buffer=buffer)

    def prefetch(self, buffer: Buffer, offset: Integer) -> None:
        self.emit("prefetch", (to_value(self, offset),), buffer=buffer)

    def add_atomically(self, buffer: Buffer, offset: Integer, x: int) -> Value:
        previous = self.make_value(buffer.kind, False)
        operands = to_value(self, offset), self.make_constant(x, buffer.kind)
        self.emit("atomic_add", operands, (previous,), buffer)
        return previous

    def _make_address(
        self, buffer: Buffer, offset: Integer | Value, mask: Value | None
    ) -> list[Value]:
        offset = offset if isinstance(offset, Value) else to_value(self, offset)
        if self.checks_bounds and buffer.size and offset.literal is None:
            self.check_range(offset, buffer.size, mask)
        return [offset, self.make_constant(True, "bool") if mask is None else mask]

    def _make_lane_address(
        self, buffer: Buffer, offset: Integer, stride: Integer, count: int, mask: Value | None
    ) -> list[Value]:
        first, step = to_value(self, offset), to_value(self, stride)
        if self.checks_bounds and buffer.size:
            self.check_range(self.get_lane_index() * step + first, buffer.size - count + 1, mask)
        return [first, step, self.make_constant(True, "bool") if mask is None else mask]


class Variable:
    """A number that can change, and so can carry a value out of a loop or a branch."""

    def __init__(self, builder: Builder, initial: Number, *, varying: bool) -> None:
        self._builder = builder
        self._buffer = builder.allocate(initial.real.kind, len(initial.parts), "private", varying)
        self.write(initial)

    def read(self) -> Number:
        return join_parts([self._builder.load(self._buffer, i) for i in range(self._buffer.size)])

    def write(self, x: Number) -> None:
        for i, part in enumerate(x.parts):
            self._builder.store(self._buffer, i, part)
