"""The rules of valid IR: scopes, types, and which operands may be varying."""

from collections.abc import Sequence

from anyops.engine.ir.instructions import (
    ARITHMETIC,
    COMPARISONS,
    KIND_BYTES,
    OTHER_OPCODES,
    Buffer,
    Function,
    Instruction,
    Register,
)


class InvalidIRError(Exception):
    """A fault in anyops itself: it has emitted an instruction that breaks a rule."""


def verify_function(function: Function) -> None:
    names = {x.name for x in function.parameters} | {x.name for x in function.buffers}
    _verify_block(function.body, names)


def _verify_block(body: Sequence[Instruction], visible: set[str]) -> None:
    defined: list[str] = []
    for instruction in body:
        opcode, results, operands, buffer, nested = instruction
        used = [x.name for x in operands if x.literal is None]
        new = [x.name for x in results]
        if buffer:
            (new if opcode == "bind" else used).append(buffer.name)
        if not visible.issuperset(used):
            raise InvalidIRError(f"{opcode} uses {sorted(set(used) - visible)} outside its scope")
        if not _is_well_typed(instruction):
            types = [(x.kind, "varying" if x.varying else "uniform") for x in (*operands, *results)]
            raise InvalidIRError(f"{opcode} cannot have operands and results of types {types}")
        visible.update(new)
        _verify_block(nested, visible)
        if opcode == "for":
            visible.difference_update(new)
        else:
            defined += new
    visible.difference_update(defined)


def _have_one_type(*registers: Register) -> bool:
    return len({(x.kind, x.varying) for x in registers}) == 1


def _is_uniform(x: Register, kind: str) -> bool:
    return x.kind == kind and not x.varying


def _is_well_typed(instruction: Instruction) -> bool:
    opcode, results, operands, buffer, _ = instruction
    if signature := ARITHMETIC.get(opcode) or COMPARISONS.get(opcode):
        return (
            len(operands) == signature.operand_count
            and operands[0].kind in signature.kinds
            and _have_one_type(*operands)
            and results[0].varying == operands[0].varying
            and results[0].kind == ("bool" if opcode in COMPARISONS else operands[0].kind)
        )
    if opcode not in OTHER_OPCODES:
        return False
    if buffer:
        return _is_valid_access(instruction, buffer)
    match opcode, operands:
        case "select", [condition, x, y]:
            is_aligned = condition.varying == x.varying
            return condition.kind == "bool" and is_aligned and _have_one_type(x, y, *results)
        case "cast", [x]:
            return x.varying == results[0].varying and results[0].kind not in ("bool", x.kind)
        case "bitcast", [x]:
            is_same_size = KIND_BYTES[x.kind] == KIND_BYTES[results[0].kind]
            return x.varying == results[0].varying and is_same_size
        case "broadcast", [x]:
            return _is_uniform(x, results[0].kind) and results[0].varying
        case "lane_index", []:
            return results[0].varying
        case "any", [x]:
            return x.varying and x.kind == "bool"
        case "extract" | "exchange", [x, lane]:
            return x.varying and lane.literal is not None
        case "for", [_, _, step]:
            return all(_is_uniform(x, "int64") for x in operands) and (step.literal or 0) > 0
        case "if" | "return", [x]:
            return _is_uniform(x, "bool" if opcode == "if" else "int64")
    return False


def _is_valid_access(instruction: Instruction, buffer: Buffer) -> bool:
    opcode, results, (offset, *operands), _, _ = instruction
    if offset.kind != "int64":
        return False
    if buffer.size and offset.literal is not None and not 0 <= offset.literal < buffer.size:
        return False
    match opcode, operands:
        case "load" | "store", [mask, *stored]:
            varying = buffer.varying or offset.varying
            if mask.literal is None and not offset.varying:
                return False
        case "load_lanes" | "store_lanes", [stride, mask, *stored]:
            varying = True
            if mask.literal is None and (stride.literal, len(results) + len(stored)) != (1, 1):
                return False
            if buffer.varying or offset.varying or not _is_uniform(stride, "int64"):
                return False
        case _:
            return not offset.varying and buffer.space == "global"
    values = (*results, *stored)
    return mask.kind == "bool" and all(
        (x.kind, x.varying) == (buffer.kind, varying) for x in values
    )
