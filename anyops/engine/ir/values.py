"""Real values whose Python operators emit instructions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import NoReturn

from anyops.engine.ir.instructions import (
    COMPARISONS,
    FLOATS,
    Buffer,
    Function,
    Instruction,
    Register,
)


class Emitter:
    """Appends instructions to a function, and reuses a pure one that is already in scope."""

    def __init__(self, lane_count: int) -> None:
        self.function = Function(lane_count)
        self.lane_count = lane_count
        self._block = self.function.body
        self._computed: dict[tuple[object, ...], tuple[Value, ...]] = {}
        self._serial_numbers = count()

    def make_name(self, prefix: str = "v") -> str:
        return f"{prefix}{next(self._serial_numbers)}"

    def make_value(self, kind: str, varying: bool) -> Value:
        return Value(self, self.make_name(), kind, varying)

    def make_constant(self, literal: float, kind: str, varying: bool = False) -> Value:
        literal = (float if kind in FLOATS else bool if kind == "bool" else int)(literal)
        return Value(self, repr(literal), kind, varying, literal)

    def emit(
        self,
        opcode: str,
        operands: Sequence[Value],
        results: Sequence[Value] = (),
        buffer: Buffer | None = None,
    ) -> None:
        self._block.append(Instruction(opcode, results, operands, buffer))

    def emit_all(self, instructions: Sequence[Instruction]) -> None:
        self._block += instructions

    def emit_pure(self, opcode: str, operands: Sequence[Value], kind: str, varying: bool) -> Value:
        key = (opcode, kind, varying, *[x.name for x in operands])
        results = self._computed.get(key)
        if results is None:
            results = self._computed[key] = (self.make_value(kind, varying),)
            self.emit(opcode, operands, results)
        return results[0]

    def emit_once(
        self, emit: Callable[..., tuple[Value, ...]], *operands: Value
    ) -> tuple[Value, ...]:
        """Return `emit(*operands)`, a pure function with control flow, reused while in scope."""
        key = (emit, *[(x.name, x.kind, x.varying) for x in operands])
        if key not in self._computed:
            self._computed[key] = emit(*operands)
        return self._computed[key]

    @contextmanager
    def emit_block(
        self, opcode: str, operands: Sequence[Value], results: Sequence[Value] = ()
    ) -> Iterator[None]:
        body: list[Instruction] = []
        self._block.append(Instruction(opcode, results, operands, None, body))
        with self.append_to(body):
            yield

    @contextmanager
    def append_to(self, block: list[Instruction]) -> Iterator[None]:
        """Emit at the end of `block`, whose values are out of scope afterward."""
        outer, self._block, visible_count = self._block, block, len(self._computed)
        yield
        self._block = outer
        while len(self._computed) > visible_count:
            self._computed.popitem()

    def convert(self, x: Value | float, kind: str, varying: bool = False) -> Value:
        """Return a value or a Python number as a value that is varying if `varying` is true."""
        if not isinstance(x, Value):
            return self.make_constant(x, kind, varying)
        if x.varying or not varying:
            return x
        if x.literal is not None:
            return self.make_constant(x.literal, x.kind, varying)
        return self.emit_pure("broadcast", (x,), x.kind, varying)

    def apply(self, opcode: str, *operands: Value | float) -> Value:
        """Emit arithmetic or a comparison. Python numbers take the kind of the other operands."""
        values = [x for x in operands if isinstance(x, Value)]
        kind, varying = values[0].kind, any(x.varying for x in values)
        converted = [self.convert(x, kind, varying) for x in operands]
        return self.emit_pure(opcode, converted, "bool" if opcode in COMPARISONS else kind, varying)


class Value(Register):
    __slots__ = ("emitter", "upper_bound")

    def __init__(
        self, emitter: Emitter, name: str, kind: str, varying: bool, literal: float | None = None
    ) -> None:
        self.name, self.kind, self.varying, self.literal = name, kind, varying, literal
        self.emitter = emitter
        self.upper_bound: int | None = None

    def __bool__(self) -> NoReturn:
        raise TypeError("an IR value is not known until the kernel runs. Use select or emit_if")

    @property
    def parts(self) -> tuple[Value, ...]:
        return (self,)

    @property
    def real(self) -> Value:
        return self

    def conjugate(self) -> Value:
        return self

    def cast(self, kind: str) -> Value:
        if kind == self.kind:
            return self
        if kind == "bool":
            return self != 0
        return self.emitter.emit_pure("cast", (self,), kind, self.varying)

    def bitcast(self, kind: str) -> Value:
        return self.emitter.emit_pure("bitcast", (self,), kind, self.varying)

    def select(self, x: Value | float, y: Value | float) -> Value:
        """Return `x` where this condition holds, and `y` elsewhere."""
        values = [z for z in (x, y) if isinstance(z, Value)]
        kind, varying = values[0].kind, self.varying or any(z.varying for z in values)
        if self.literal is not None:
            return self.emitter.convert(x if self.literal else y, kind, varying)
        operands = [self.emitter.convert(z, kind, varying) for z in (self, x, y)]
        return self.emitter.emit_pure("select", operands, kind, varying)

    def sqrt(self) -> Value:
        return self.emitter.apply("sqrt", self)

    def fma(self, factor: Value | float, addend: Value | float) -> Value:
        """Return `self * factor + addend`."""
        return self.emitter.apply("fma", self, factor, addend)

    def __abs__(self) -> Value:
        if self.kind in FLOATS:
            return self.emitter.apply("abs", self)
        return self.emitter.apply("maximum", self, -self)

    def __neg__(self) -> Value:
        return self.emitter.apply("negate", self) if self.kind in FLOATS else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __add__(self, other: Value | float) -> Value:
        return self.emitter.apply("add", self, other)

    def __sub__(self, other: Value | float) -> Value:
        return self.emitter.apply("subtract", self, other)

    def __rsub__(self, other: float) -> Value:
        return self.emitter.apply("subtract", other, self)

    def __mul__(self, other: Value | float) -> Value:
        return self.emitter.apply("multiply", self, other)

    def __truediv__(self, other: Value | float) -> Value:
        return self.emitter.apply("divide", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return self.emitter.apply("divide", other, self)

    def __mod__(self, other: Value | int) -> Value:
        return self.emitter.apply("remainder", self, other)

    def __and__(self, other: Value | int) -> Value:
        return self.emitter.apply("and", self, other)

    def __or__(self, other: Value | int) -> Value:
        return self.emitter.apply("or", self, other)

    def __xor__(self, other: Value | int) -> Value:
        return self.emitter.apply("xor", self, other)

    def __lshift__(self, other: Value | int) -> Value:
        return self.emitter.apply("shift_left", self, other)

    def __rshift__(self, other: Value | int) -> Value:
        return self.emitter.apply("shift_right", self, other)

    def __lt__(self, other: Value | float) -> Value:
        return self.emitter.apply("less", self, other)

    def __le__(self, other: Value | float) -> Value:
        return self.emitter.apply("less_equal", self, other)

    def __gt__(self, other: Value | float) -> Value:
        return self.emitter.apply("less", other, self)

    def __ge__(self, other: Value | float) -> Value:
        return self.emitter.apply("less_equal", other, self)

    def __eq__(self, other: Value | float) -> Value:  # type: ignore[override]
        return self.emitter.apply("equal", self, other)

    def __ne__(self, other: Value | float) -> Value:  # type: ignore[override]
        return self.emitter.apply("not_equal", self, other)

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__
    __hash__ = Register.__hash__
