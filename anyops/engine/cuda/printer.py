"""Print the IR as CUDA C. The lanes are a team of threads in one warp.

A register is a scalar of each thread, a private buffer is an array of each thread, and a uniform
scratch buffer is the team's shared memory.
"""

import math
from collections.abc import Sequence

import numpy as np

from anyops.engine.cuda.analysis import RegisterFacts
from anyops.engine.cuda.barriers import LOADS, STORES, insert_barriers
from anyops.engine.ir.instructions import (
    FLOATS,
    KIND_BYTES,
    Buffer,
    Function,
    Instruction,
    Register,
    walk_instructions,
)

WARP_SIZE = 32
KERNEL_NAME = "anyops_kernel"

_FULL_MASK = "0xffffffffu"
_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "float32": "float",
    "float64": "double",
}
_FORMATS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "remainder": "{} % {}",
    "minimum": "{0} < {1} ? {0} : {1}",
    "maximum": "{0} < {1} ? {1} : {0}",
    "negate": "-{}",
    "abs": "fabs({})",
    "sqrt": "sqrt({})",
    "fma": "fma({}, {}, {})",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "shift_left": "{} << {}",
    "shift_right": "{} >> {}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "select": "{} ? {} : {}",
    "broadcast": "{}",
    "lane_index": "lane",
}
_UNSIGNED_OPCODES = ("add", "subtract", "multiply", "shift_left", "shift_right")
"""Integers wrap around in the IR, whereas signed overflow is undefined in C."""
_OPCODES = {*_FORMATS, *LOADS, *STORES, "bind", "cast", "bitcast"}
_OPCODES |= {"any", "extract", "exchange", "for", "if", "return"}
_BITCASTS = {
    "float32": "__int_as_float",
    "float64": "__longlong_as_double",
    "int32": "__float_as_int",
    "int64": "__double_as_longlong",
}


def can_print(function: Function) -> bool:
    return all(x.opcode in _OPCODES for x in walk_instructions(function.body))


def lay_out_shared_memory(function: Function) -> tuple[dict[Buffer, tuple[int, int]], int]:
    """Return each shared buffer's byte offset and team stride, and the bytes that a warp needs."""
    layout, total, lane_count = {}, 0, function.lane_count
    for buffer in function.buffers:
        if buffer.space == "scratch" and not buffer.varying:
            # An odd multiple of `lane_count` puts the teams of a warp in different banks.
            stride = (-(-buffer.size // lane_count) | 1) * lane_count
            layout[buffer] = total, stride
            total += WARP_SIZE // lane_count * stride * KIND_BYTES[buffer.kind]
    return layout, total


def print_cuda(function: Function, constant_count: int, block_size: int) -> str:
    """Return a kernel whose one argument is a struct of int64 fields and float64 constants.

    The function's first parameter is the index of the team in the grid, its second is the address
    of the constants, and the others are the fields.
    """
    team_index, constants, *fields = function.parameters
    printer, lane_count = _Printer(function), function.lane_count
    layout, warp_bytes = lay_out_shared_memory(function)
    printer.lines += [
        f"struct Arguments {{ long long {', '.join(x.name for x in fields)};",
        f"  double constants[{max(constant_count, 1)}]; }};",
        f'extern "C" __global__ void __launch_bounds__({block_size})',
        f"{KERNEL_NAME}(const __grid_constant__ Arguments arguments) {{",
        "extern __shared__ double pool[];",
        f"char* warp_pool = (char*)pool + threadIdx.x / {WARP_SIZE} * {warp_bytes};",
        f"const int lane = threadIdx.x % {lane_count};",
        f"const int team = threadIdx.x % {WARP_SIZE} / {lane_count};",
        f"const unsigned team_mask = {2**lane_count - 1}u << team * {lane_count};",
        f"const long long {team_index.name} =",
        f"  (long long)blockIdx.x * {block_size // lane_count} + threadIdx.x / {lane_count};",
        f"const double* {constants.name} = arguments.constants;",
        *(f"const long long {x.name} = arguments.{x.name};" for x in fields),
    ]
    for buffer in function.buffers:
        name, c_type = buffer.name, _TYPES[buffer.kind]
        if buffer in layout:
            offset, stride = layout[buffer]
            definition = f"* {name} = ({c_type}*)(warp_pool + {offset}) + team * {stride}"
        else:
            definition = f" {name}[{buffer.size}]"
        printer.lines.append(f"{c_type}{definition};")
    body = insert_barriers(function.body, printer.facts) if lane_count > 1 else function.body
    printer.print_block(body, _FULL_MASK)
    return "\n".join([*printer.lines, "}", ""])


def _format_value(x: Register) -> str:
    if x.literal is None:
        return x.name
    if x.kind == "bool":
        return "true" if x.literal else "false"
    if x.kind not in FLOATS:
        if abs(x.literal) < 2 ** min(8 * KIND_BYTES[x.kind] - 1, 31):
            return f"({x.literal})"
        return f"(({_TYPES[x.kind]}){int(x.literal) % 2**64}ull)"
    with np.errstate(over="ignore"):
        number = np.array(x.literal, x.kind)
    if math.isfinite(number):
        return f"({float(number).hex()}{'f' * (x.kind == 'float32')})"
    return f"{_BITCASTS[x.kind]}({number.view(f'u{number.itemsize}')}ull)"


def _format_cast(x: Register, kind: str) -> str:
    text = _format_value(x)
    if x.kind not in FLOATS or kind in FLOATS:
        return f"({_TYPES[kind]}){text}"
    # The IR saturates, and converts NaN to 0.
    converted = f"__{_TYPES[x.kind]}2{'ll' if kind == 'int64' else 'int'}_rz({text})"
    if KIND_BYTES[kind] < 4:
        converted = f"min(max({converted}, {np.iinfo(kind).min}), {np.iinfo(kind).max})"
    return f"{text} != {text} ? 0 : {converted}"


class _Printer:
    def __init__(self, function: Function) -> None:
        team_index, self._constants, *_ = function.parameters
        self.facts = RegisterFacts(function, team_index)
        self.lines: list[str] = []
        self._lane_count = function.lane_count
        self._stored = {x.buffer for x in walk_instructions(function.body) if x.opcode in STORES}
        self._read_only: set[Buffer] = set()

    def print_block(self, body: Sequence[Instruction], mask: str) -> None:
        """`mask` names the threads of the warp that are certain to run `body` together."""
        for instruction in body:
            opcode, results, operands, buffer, _ = instruction
            if opcode == "barrier":
                self.lines.append(f"__syncwarp({mask});")
            elif opcode in ("for", "if"):
                self._print_control_flow(instruction, mask)
            elif opcode == "return":  # Only bounds checks leave a CUDA kernel early.
                self.lines.append("__trap();")
            elif buffer and opcode == "bind":
                self._print_bind(buffer, *operands)
            elif buffer:
                self._print_access(instruction, buffer)
            else:
                self._define(results[0], self._format_operation(instruction, mask))

    def _format_type(self, x: Register) -> str:
        # The GPU has no 64-bit integer unit.
        return "int" if self.facts.fits_int32(x) else _TYPES[x.kind]

    def _define(self, x: Register, text: str) -> None:
        self.lines.append(f"const {self._format_type(x)} {x.name} = {text};")

    def _format_operation(self, instruction: Instruction, mask: str) -> str:
        opcode, (result,), operands, _, _ = instruction
        texts, kind = list(map(_format_value, operands)), result.kind
        if opcode in _UNSIGNED_OPCODES and kind not in FLOATS and not self.facts.fits_int32(result):
            unsigned = f"(unsigned {_TYPES[kind].removeprefix('signed ')})"
            texts = ["(unsigned)" * (KIND_BYTES[kind] < 4) + unsigned + x for x in texts]
        if opcode in _FORMATS:
            return _FORMATS[opcode].format(*texts)
        match opcode:
            case "cast":
                return _format_cast(operands[0], kind)
            case "bitcast":
                return f"{_BITCASTS[kind]}({texts[0]})"
            case _ if self._lane_count == 1:
                return texts[0]
            case "any":
                return f"(__ballot_sync({mask}, {texts[0]}) & team_mask) != 0"
        function = {"extract": "__shfl_sync", "exchange": "__shfl_xor_sync"}[opcode]
        return f"{function}({mask}, +{texts[0]}, {texts[1]}, {self._lane_count})"

    def _print_control_flow(self, instruction: Instruction, mask: str) -> None:
        opcode, results, operands, _, body = instruction
        if opcode == "if":
            self.lines.append(f"if ({_format_value(operands[0])}) {{")
        else:
            (index,), (start, stop, step) = results, map(_format_value, operands)
            is_rare = mask != _FULL_MASK
            if is_rare or any(x.opcode in ("for", "barrier") for x in walk_instructions(body)):
                self.lines.append("#pragma unroll 1")  # Unrolling it would only add compile time.
            definition = f"{self._format_type(index)} {index.name} = {start}"
            self.lines.append(
                f"for ({definition}; {index.name} < {stop}; {index.name} += {step}) {{"
            )
        may_diverge = any(map(self.facts.differs_between_teams, operands))
        self.print_block(body, "team_mask" if may_diverge else mask)
        self.lines.append("}")

    def _print_bind(self, buffer: Buffer, address: Register) -> None:
        c_type = _TYPES[buffer.kind]
        self.lines.append(f"{c_type}* {buffer.name} = ({c_type}*){_format_value(address)};")
        if address is not self._constants:
            self.lines.append(f"__builtin_assume(__isGlobal({buffer.name}));")
            if buffer not in self._stored:
                self._read_only.add(buffer)

    def _print_access(self, instruction: Instruction, buffer: Buffer) -> None:
        opcode, results, (offset, *operands), _, _ = instruction
        index_type = "(long long)" if buffer.space == "global" else "(int)"
        start = index_type + _format_value(offset)
        if opcode.endswith("_lanes"):
            start += f" + lane * {index_type}{_format_value(operands.pop(0))}"
        mask, *stored = operands
        for i, x in enumerate(results or stored):
            entry = f"{buffer.name}[{start}{f' + {i}' if i else ''}]"
            if stored:
                guard = "" if mask.literal else f"if ({_format_value(mask)}) "
                self.lines.append(f"{guard}{entry} = {_format_value(x)};")
            else:
                entry = f"__ldg(&{entry})" if buffer in self._read_only else entry
                self._define(x, entry if mask.literal else f"{_format_value(mask)} ? {entry} : 0")
