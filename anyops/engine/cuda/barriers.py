"""Insert a barrier wherever a lane may access memory that another lane has just accessed.

The IR's lanes run in lockstep, whereas the threads of a warp are only ordered by barriers.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from anyops.engine.cuda.analysis import RegisterFacts
from anyops.engine.ir.instructions import Buffer, Instruction, walk_instructions

BARRIER = Instruction("barrier", (), ())
LOADS, STORES = ("load", "load_lanes"), ("store", "store_lanes")


class _Access(NamedTuple):
    buffer: Buffer
    is_store: bool
    lanes: dict[int, int] | None
    """For each offset, a bitmask of the lanes that access it; `None` if offsets are dynamic."""


class _AccessSet:
    def __init__(self, accesses: Iterable[_Access] = ()) -> None:
        self._lanes: dict[tuple[Buffer, bool], dict[int, int] | None] = {}
        self.update(accesses)

    def list_accesses(self) -> list[_Access]:
        return [_Access(*key, lanes) for key, lanes in self._lanes.items()]

    def update(self, accesses: Iterable[_Access]) -> None:
        for buffer, is_store, lanes in accesses:
            known = self._lanes.setdefault((buffer, is_store), {})
            if known is None or lanes is None:
                self._lanes[buffer, is_store] = None
            else:
                known.update({offset: x | known.get(offset, 0) for offset, x in lanes.items()})

    def conflicts_with(self, accesses: Iterable[_Access]) -> bool:
        return any(
            _is_shared_between_lanes(self._lanes[buffer, was_store], lanes)
            for buffer, is_store, lanes in accesses
            for was_store in (False, True)
            if (is_store or was_store) and (buffer, was_store) in self._lanes
        )


def _is_shared_between_lanes(first: dict[int, int] | None, second: dict[int, int] | None) -> bool:
    if first is None or second is None:
        return True
    return any((first[i] | lanes).bit_count() > 1 for i, lanes in second.items() if i in first)


def insert_barriers(body: Sequence[Instruction], facts: RegisterFacts) -> list[Instruction]:
    stored = {x.buffer for x in walk_instructions(body) if x.opcode in STORES}

    def list_accesses(instruction: Instruction) -> list[_Access]:
        return [
            _Access(x.buffer, x.opcode in STORES, _locate_lanes(x, facts))
            for x in walk_instructions([instruction])
            if x.buffer and x.buffer in stored and x.opcode in (*LOADS, *STORES)
            if x.buffer.space != "private" and not x.buffer.varying
        ]

    def process_block(block: Sequence[Instruction]) -> tuple[list[Instruction], _AccessSet]:
        """Return the block with barriers, and the accesses that follow its last barrier."""
        processed, pending = [], _AccessSet()
        for instruction in block:
            accesses = list_accesses(instruction)
            if pending.conflicts_with(accesses):
                processed.append(BARRIER)
                pending = _AccessSet()
            if instruction.body:
                nested, trailing = process_block(instruction.body)
                if instruction.opcode != "if" and trailing.conflicts_with(accesses):
                    nested, trailing = [*nested, BARRIER], _AccessSet()
                instruction, accesses = instruction._replace(body=nested), trailing.list_accesses()
            processed.append(instruction)
            pending.update(accesses)
        return processed, pending

    return process_block(body)[0]


def _locate_lanes(instruction: Instruction, facts: RegisterFacts) -> dict[int, int] | None:
    opcode, results, operands, _, _ = instruction
    address_count = 3 if opcode.endswith("_lanes") else 2
    values = [own for x in operands[: address_count - 1] if (own := facts.get_lane_values(x))]
    if len(values) < address_count - 1:
        return None
    offsets, stride = values[0], values[1][0] if address_count == 3 else 0
    mask, lanes = facts.get_lane_values(operands[address_count - 1]), dict[int, int]()
    for lane, offset in enumerate(offsets):
        if mask is None or mask[lane]:
            start = offset + lane * stride
            for i in range(start, start + len(results) + len(operands) - address_count):
                lanes[i] = lanes.get(i, 0) | 1 << lane
    return lanes
