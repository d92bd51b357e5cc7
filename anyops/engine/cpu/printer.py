"""Print the IR as LLVM assembly, in which a varying register is a vector."""

import struct
from collections.abc import Sequence
from itertools import count

import numpy as np

from anyops.engine.cpu.shuffles import Shuffler
from anyops.engine.ir.instructions import (
    ARITHMETIC,
    COMPARISONS,
    FLOATS,
    KIND_BYTES,
    Buffer,
    Function,
    Instruction,
    Register,
)

CACHE_LINE_BYTES = 64

_TYPES = {
    "bool": "i1",
    "int8": "i8",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
    "float32": "float",
    "float64": "double",
}
# No fast-math flag appears, so NaN and infinity keep their meaning.
_INTEGER_OPCODES = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "sdiv",
    "remainder": "srem",
    "minimum": "@llvm.smin",
    "maximum": "@llvm.smax",
    "and": "and",
    "or": "or",
    "xor": "xor",
    "shift_left": "shl",
    "shift_right": "lshr",
    "less": "icmp slt",
    "less_equal": "icmp sle",
    "equal": "icmp eq",
    "not_equal": "icmp ne",
}
_FLOAT_OPCODES = {
    "add": "fadd",
    "subtract": "fsub",
    "multiply": "fmul",
    "divide": "fdiv",
    "negate": "fneg",
    "abs": "@llvm.fabs",
    "sqrt": "@llvm.sqrt",
    "fma": "@llvm.fmuladd",
    "less": "fcmp olt",
    "less_equal": "fcmp ole",
    "equal": "fcmp oeq",
    "not_equal": "fcmp une",
}


def lay_out_scratch(function: Function) -> tuple[dict[Buffer, int], int]:
    """Return the byte offset of each scratch buffer, and the size of them all."""
    offsets, total = {}, 0
    for buffer in function.buffers:
        if buffer.space == "scratch":
            offsets[buffer] = total
            copies = function.lane_count if buffer.varying else 1
            total += buffer.size * copies * KIND_BYTES[buffer.kind]
            total += -total % CACHE_LINE_BYTES
    return offsets, total


def print_llvm(function: Function) -> str:
    """Return a module that defines `i64 @kernel(ptr scratch, i64 parameters...)`."""
    printer, (offsets, _) = _Printer(function.lane_count), lay_out_scratch(function)
    parameters = "".join(f", i64 %{x.name}" for x in function.parameters)
    printer.lines += [f"define i64 @kernel(ptr noalias %scratch{parameters}) nounwind {{", "entry:"]
    for buffer in function.buffers:
        if buffer in offsets:
            definition = f"getelementptr i8, ptr %scratch, i64 {offsets[buffer]}"
        else:
            definition = f"alloca [{buffer.size} x {printer.format_type(buffer)}]"
        printer.lines.append(f"%{buffer.name} = {definition}")
    printer.print_block(function.body)
    return "\n".join([*printer.lines, "ret i64 0", "}", ""])


class _Printer:
    def __init__(self, lane_count: int) -> None:
        self.lane_count, self.label = lane_count, "entry"
        self.lines: list[str] = []
        self._serial_numbers = count()
        self._selections: set[str] = set()

    def format_type(self, x: Register | Buffer) -> str:
        return f"<{self.lane_count} x {_TYPES[x.kind]}>" if x.varying else _TYPES[x.kind]

    def format_value(self, x: Register) -> str:
        if x.literal is None:
            return f"%{x.name}"
        if x.kind in FLOATS:
            with np.errstate(over="ignore"):
                text = "0x" + struct.pack(">d", np.dtype(x.kind).type(x.literal)).hex()
        else:
            text = str(int(x.literal))
        return f"splat ({_TYPES[x.kind]} {text})" if x.varying else text

    def format_operand(self, x: Register) -> str:
        return f"{self.format_type(x)} {self.format_value(x)}"

    def define(self, text: str) -> str:
        """Print an instruction whose result the IR has no name for, and return the result."""
        name = f"%t{next(self._serial_numbers)}"
        self.lines.append(f"{name} = {text}")
        return name

    def print_block(self, body: Sequence[Instruction]) -> None:
        for instruction in body:
            opcode, results, operands, buffer, _ = instruction
            if opcode in ARITHMETIC or opcode in COMPARISONS:
                self.lines.append(f"%{results[0].name} = {self._format_arithmetic(instruction)}")
            elif buffer:
                getattr(self, f"_print_{opcode}")(buffer, results, *operands)
            elif opcode in ("for", "if", "return"):
                getattr(self, f"_print_{opcode}")(instruction)
            else:
                self.lines.append(f"%{results[0].name} = {self._format_other(instruction)}")

    def _format_arithmetic(self, instruction: Instruction) -> str:
        opcode, _, operands, _, _ = instruction
        operand_type = self.format_type(operands[0])
        name = (_FLOAT_OPCODES if operands[0].kind in FLOATS else _INTEGER_OPCODES)[opcode]
        if name.startswith("@"):
            return f"call {operand_type} {name}({', '.join(map(self.format_operand, operands))})"
        return f"{name} {operand_type} {', '.join(map(self.format_value, operands))}"

    def _format_other(self, instruction: Instruction) -> str:
        opcode, (result,), operands, _, _ = instruction
        target, typed = self.format_type(result), ", ".join(map(self.format_operand, operands))
        lanes = range(self.lane_count)
        match opcode:
            case "select":
                self._selections.add(result.name)
                return f"select {typed}"
            case "extract":
                return f"extractelement {typed}"
            case "any":
                return f"call i1 @llvm.vector.reduce.or({typed})"
            case "bitcast":
                return f"bitcast {typed} to {target}"
            case "cast":
                return self._format_cast(operands[0], result)
            case "lane_index":
                indices = ", ".join(f"{_TYPES[result.kind]} {lane}" for lane in lanes)
                return f"bitcast {target} <{indices}> to {target}"
            case "broadcast":
                vector = self.define(f"insertelement {target} poison, {typed}, i32 0")
                picks = [0] * self.lane_count
            case _:
                vector = self.format_value(operands[0])
                picks = [lane ^ int(operands[1].literal or 0) for lane in lanes]
        shuffler = Shuffler(self.define, _TYPES[result.kind])
        return shuffler.format_shuffle(vector, "poison", self.lane_count, picks)

    def _format_cast(self, x: Register, result: Register) -> str:
        source, target = self.format_operand(x), self.format_type(result)
        widens = KIND_BYTES[result.kind] > KIND_BYTES[x.kind]
        if x.kind in FLOATS:
            if result.kind not in FLOATS:  # The plain instruction is undefined out of range.
                return f"call {target} @llvm.fptosi.sat({source})"
            name = "fpext" if widens else "fptrunc"
        elif result.kind in FLOATS:
            name = "uitofp" if x.kind == "bool" else "sitofp"
        else:
            name = "zext" if x.kind == "bool" else "sext" if widens else "trunc"
        return f"{name} {source} to {target}"

    def _start_block(self, label: str) -> None:
        self.label = label
        self.lines.append(f"{label}:")

    def _print_for(self, instruction: Instruction) -> None:
        i = instruction.results[0].name
        start, stop, step = map(self.format_value, instruction.operands)
        is_entered = self.define(f"icmp slt i64 {start}, {stop}")
        self.lines.append(f"br i1 {is_entered}, label %{i}.body, label %{i}.end")
        phi = f"%{i} = phi i64 [{start}, %{self.label}], [%{i}.next, %{i}.latch]"
        self._start_block(f"{i}.body")
        self.lines.append(phi)
        self.print_block(instruction.body)
        self.lines += [
            f"br label %{i}.latch",
            f"{i}.latch:",
            f"%{i}.next = add nsw i64 %{i}, {step}",
        ]
        continues = self.define(f"icmp slt i64 %{i}.next, {stop}")
        self.lines.append(f"br i1 {continues}, label %{i}.body, label %{i}.end")
        self._start_block(f"{i}.end")

    def _print_if(self, instruction: Instruction) -> None:
        label, condition = f"if{next(self._serial_numbers)}", instruction.operands[0]
        self.lines.append(
            f"br {self.format_operand(condition)}, label %{label}, label %{label}.end"
        )
        self._start_block(label)
        self.print_block(instruction.body)
        self.lines.append(f"br label %{label}.end")
        self._start_block(f"{label}.end")

    def _print_return(self, instruction: Instruction) -> None:
        self.lines.append(f"ret {self.format_operand(instruction.operands[0])}")
        self._start_block(f"unreachable{next(self._serial_numbers)}")

    def _print_bind(self, buffer: Buffer, results: object, address: Register) -> None:
        self.lines.append(f"%{buffer.name} = inttoptr {self.format_operand(address)} to ptr")

    def _define_pointer(self, buffer: Buffer, offset: Register) -> str:
        indices = self.format_operand(offset)
        if buffer.varying and offset.varying:
            lanes = ", ".join(f"i64 {lane}" for lane in range(self.lane_count))
            indices += f", <{self.lane_count} x i64> <{lanes}>"
        return self.define(
            f"getelementptr {self.format_type(buffer)}, ptr %{buffer.name}, {indices}"
        )

    def _format_mask(self, mask: Register) -> str:
        value = "splat (i1 true)" if mask.literal else self.format_value(mask)
        return f"<{self.lane_count} x i1> {value}"

    def _print_read(self, result: Register, pointer: str, mask: Register, is_gather: bool) -> None:
        target = self.format_type(result)
        if is_gather or not mask.literal:
            name, source = (
                ("gather", f"<{self.lane_count} x ptr>") if is_gather else ("load", "ptr")
            )
            text = (
                f"call {target} @llvm.masked.{name}"
                f"({source} align 1 {pointer}, {self._format_mask(mask)}, {target} zeroinitializer)"
            )
        else:
            text = f"load {target}, ptr {pointer}, align 1"
        self.lines.append(f"%{result.name} = {text}")

    def _print_write(self, x: Register, pointer: str, mask: Register, is_scatter: bool) -> None:
        if is_scatter or not mask.literal:
            name, target = (
                ("scatter", f"<{self.lane_count} x ptr>") if is_scatter else ("store", "ptr")
            )
            self.lines.append(
                f"call void @llvm.masked.{name}"
                f"({self.format_operand(x)}, {target} align 1 {pointer}, {self._format_mask(mask)})"
            )
        else:
            self.lines.append(f"store {self.format_operand(x)}, ptr {pointer}, align 1")

    def _print_load(
        self, buffer: Buffer, results: Sequence[Register], offset: Register, mask: Register
    ) -> None:
        self._print_read(results[0], self._define_pointer(buffer, offset), mask, offset.varying)

    def _print_store(
        self, buffer: Buffer, results: object, offset: Register, mask: Register, x: Register
    ) -> None:
        pointer = self._define_pointer(buffer, offset)
        is_plain = buffer.space == "scratch" and mask.literal and not offset.varying
        if is_plain and x.name in self._selections:
            # Otherwise LLVM may make a masked store of it, which takes tens of cycles on AMD.
            self.lines.append(f"store volatile {self.format_operand(x)}, ptr {pointer}, align 1")
        else:
            self._print_write(x, pointer, mask, offset.varying)

    def _define_lane_pointers(
        self, buffer: Buffer, offset: Register, stride: Register, count: int
    ) -> tuple[list[str], bool]:
        """Return each lane's pointer; or only the first, and true, if the lanes are adjacent."""
        pointers = [self._define_pointer(buffer, offset)]
        if stride.literal == count:
            return pointers, True
        for _ in range(self.lane_count - 1):
            step = f"ptr {pointers[-1]}, {self.format_operand(stride)}"
            pointers.append(self.define(f"getelementptr {_TYPES[buffer.kind]}, {step}"))
        return pointers, False

    def _print_load_lanes(
        self,
        buffer: Buffer,
        results: Sequence[Register],
        offset: Register,
        stride: Register,
        mask: Register,
    ) -> None:
        pointers, are_adjacent = self._define_lane_pointers(buffer, offset, stride, len(results))
        if are_adjacent and len(results) == 1:
            self._print_read(results[0], pointers[0], mask, False)
            return
        shuffler = Shuffler(self.define, _TYPES[buffer.kind])
        vectors = shuffler.load_transposed(pointers, self.lane_count, len(results))
        for result, vector in zip(results, vectors, strict=True):
            target = self.format_type(result)
            self.lines.append(f"%{result.name} = bitcast {target} {vector} to {target}")

    def _print_store_lanes(
        self,
        buffer: Buffer,
        results: object,
        offset: Register,
        stride: Register,
        mask: Register,
        *xs: Register,
    ) -> None:
        pointers, are_adjacent = self._define_lane_pointers(buffer, offset, stride, len(xs))
        if are_adjacent and len(xs) == 1:
            self._print_write(xs[0], pointers[0], mask, False)
            return
        shuffler = Shuffler(self.define, _TYPES[buffer.kind])
        self.lines += shuffler.format_transposed_stores(
            list(map(self.format_value, xs)), pointers, self.lane_count
        )

    def _print_prefetch(self, buffer: Buffer, results: object, offset: Register) -> None:
        pointer = self._define_pointer(buffer, offset)
        self.lines.append(f"call void @llvm.prefetch(ptr {pointer}, i32 0, i32 2, i32 1)")

    def _print_atomic_add(
        self, buffer: Buffer, results: Sequence[Register], offset: Register, x: Register
    ) -> None:
        operands = f"ptr {self._define_pointer(buffer, offset)}, {self.format_operand(x)}"
        self.lines.append(f"%{results[0].name} = atomicrmw add {operands} acq_rel")
