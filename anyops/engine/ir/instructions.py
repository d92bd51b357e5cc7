"""The data structures of the IR, and the table of its opcodes.

A function runs on `lane_count` lanes in lockstep: the lanes of a vector register, or threads of
a warp. A uniform register has one value for all lanes, and a varying one has a value for each.
Control flow is always uniform.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

FLOATS = ("float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64")
KINDS = ("bool", *INTEGERS, *FLOATS)
KIND_BYTES = {"bool": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8, "float32": 4, "float64": 8}

type Space = Literal["global", "scratch", "private"]
"""The caller's arrays; workspace that the caller provides; or an array meant for registers."""


@dataclass(eq=False, slots=True)
class Register:
    """An SSA value, or a constant if `literal` is set."""

    name: str
    kind: str
    varying: bool
    literal: float | None = None


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array of scalars. Each lane has its own copy of a varying buffer."""

    name: str
    kind: str
    space: Space
    size: int = 0
    """The number of scalars; 0 for a global buffer, whose size is not known."""
    varying: bool = False


class Instruction(NamedTuple):
    opcode: str
    results: Sequence[Register]
    operands: Sequence[Register]
    buffer: Buffer | None = None
    body: Sequence[Instruction] = ()


@dataclass
class Function:
    """A kernel with int64 parameters. It returns an int64 status, 0 unless it runs `return`."""

    lane_count: int
    parameters: list[Register] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    """The scratch and private buffers."""
    body: list[Instruction] = field(default_factory=list)


class Signature(NamedTuple):
    operand_count: int
    kinds: Sequence[str]


_NUMBERS, _BITS = (*INTEGERS, *FLOATS), ("bool", *INTEGERS)

ARITHMETIC = {
    "add": Signature(2, _NUMBERS),
    "subtract": Signature(2, _NUMBERS),
    "multiply": Signature(2, _NUMBERS),
    "divide": Signature(2, _NUMBERS),  # Integers are truncated.
    "remainder": Signature(2, INTEGERS),
    "minimum": Signature(2, INTEGERS),
    "maximum": Signature(2, INTEGERS),
    "negate": Signature(1, FLOATS),
    "abs": Signature(1, FLOATS),
    "sqrt": Signature(1, FLOATS),
    "fma": Signature(3, FLOATS),  # Fused where the processor can.
    "and": Signature(2, _BITS),
    "or": Signature(2, _BITS),
    "xor": Signature(2, _BITS),
    "shift_left": Signature(2, INTEGERS),
    "shift_right": Signature(2, INTEGERS),  # Shifts in zeros.
}
"""Opcodes whose operands and result have one type."""

COMPARISONS = {
    "less": Signature(2, _NUMBERS),
    "less_equal": Signature(2, _NUMBERS),
    "equal": Signature(2, KINDS),
    "not_equal": Signature(2, KINDS),  # The only one that is true for NaN.
}
"""Opcodes whose operands have one type, and whose result is bool."""

OTHER_OPCODES = {
    "select": "(condition, x, y)",
    "cast": "(x): the same number in the result's kind",
    "bitcast": "(x): the same bits in the result's kind",
    "broadcast": "(uniform) -> varying",
    "lane_index": "() -> varying",
    "any": "(varying bool) -> uniform",
    "extract": "(varying, literal lane) -> uniform",
    "exchange": "(varying, literal distance): lane i gets the value of lane i ^ distance",
    "bind": "(address): defines a global buffer",
    "load": "(offset, mask): a gather if the offset is varying; 0 in masked lanes",
    "store": "(offset, mask, x)",
    "load_lanes": (
        "(offset, stride, mask): result e of lane i is at offset + i * stride + e. "
        "A mask needs a stride of 1 and one result"
    ),
    "store_lanes": "(offset, stride, mask, *xs)",
    "prefetch": "(offset): the offset may lie outside the buffer",
    "atomic_add": "(offset, x) -> the previous value",
    "for": "(start, stop, literal step) -> the index, which is defined in the body",
    "if": "(condition)",
    "return": "(status)",
}


def walk_instructions(body: Sequence[Instruction]) -> Iterator[Instruction]:
    for instruction in body:
        yield instruction
        yield from walk_instructions(instruction.body)


def format_function(function: Function) -> str:
    """Return the IR as text, for debugging."""

    def format_block(body: Sequence[Instruction], indent: str) -> Iterator[str]:
        for opcode, results, operands, buffer, nested in body:
            targets = ", ".join(
                f"{x.name}: {'varying ' * x.varying}{x.kind}" for x in results
            ) + " = " * bool(results)
            sources = [buffer.name] if buffer else []
            sources += [x.name for x in operands]
            yield f"{indent}{targets}{opcode} {', '.join(sources)}".rstrip()
            yield from format_block(nested, indent + "  ")

    parameters = ", ".join(x.name for x in function.parameters)
    buffers = (
        f"  {x.name}: {x.space} {'varying ' * x.varying}{x.kind}[{x.size}]"
        for x in function.buffers
    )
    header = f"kernel({parameters}) on {function.lane_count} lanes"
    return "\n".join([header, *buffers, *format_block(function.body, "  ")])
