"""The expression of each live variable while a program is lowered, and the tiles that hold them."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from anyops.engine.ir.affine import Integer
from anyops.engine.ir.instructions import Buffer
from anyops.engine.ir.values import Value
from anyops.engine.kernels.assignment import assign, can_overwrite
from anyops.engine.kernels.expressions import Expression, Scalar
from anyops.engine.kernels.schedule import Schedule
from anyops.engine.kernels.structure import Regions, analyze_regions
from anyops.engine.kernels.tiles import Tile, find_tiles
from anyops.tracing.program import Node, Program, Variable


class ConstantTable:
    """Numbers that a kernel reads when it runs, so that other values need no other kernel."""

    def __init__(self, schedule: Schedule, address: Value) -> None:
        self._builder = schedule.builder
        self._buffer = schedule.builder.bind_buffer(address, "float64")
        self.values: list[float] = []

    def load(self, values: Sequence[float], index: Integer, kind: str) -> Value:
        """Add `values` to the table, and load one of them."""
        first = len(self.values)
        self.values += values
        return self._builder.load(self._buffer, first + index).cast(kind)


class Environment:
    """It overwrites and releases only the buffers that it has allocated itself."""

    def __init__(
        self,
        schedule: Schedule,
        constants: ConstantTable,
        regions: Regions,
        bindings: Mapping[Variable, Expression],
        uses: Iterable[Variable],
    ) -> None:
        self.schedule, self.constants, self.regions = schedule, constants, regions
        self.use_counts = Counter(uses)
        self.values = {x: value for x, value in bindings.items() if self.use_counts[x]}
        self._stacks: dict[Variable, Tile] = {}
        """Where the packed variables can be read again."""
        self._buffers: list[Buffer] = []
        self.destinations: dict[Variable, Tile] = {}
        """The targets of outputs that nothing else reads, which a loop may write as it goes."""
        self._base_schedule = self._looped_schedule = schedule
        if schedule.tuning.unrolls and schedule.tuning.max_unrolled_size < math.inf:
            self._looped_schedule = copy.copy(schedule)
            self._looped_schedule.tuning = replace(schedule.tuning, unrolls=False)

    def create_child(
        self, program: Program, inputs: Sequence[Expression], *, is_rare: bool = False
    ) -> "Environment":
        """Return the environment of a nested program, which only reads `inputs`."""
        schedule = self._base_schedule
        if is_rare:
            schedule, inputs = schedule.prepare_rare_branch(inputs)
        bindings = dict(zip(program.inputs, inputs, strict=True))
        uses = [*list_operands(program.nodes), *program.outputs]
        regions = analyze_regions(program)
        return Environment(schedule, self.constants, regions, bindings, uses)

    def select_schedule(self, size: float) -> Schedule:
        """Set and return the schedule for code with about `size` operations."""
        is_small = size <= self._base_schedule.tuning.max_unrolled_size
        self.schedule = self._base_schedule if is_small else self._looped_schedule
        return self.schedule

    def allocate(self, x: Variable, minor_axis: int | None = None) -> Tile:
        tile = self.schedule.allocate(x.shape, x.dtype, minor_axis)
        self._buffers.append(tile.buffer)
        return tile

    def get_unpacked(self, x: Variable) -> Expression:
        """Return `x` in the caller's memory if it is there, for code that rarely runs."""
        return self._stacks.get(x) or self.values[x]

    def read(self, x: Variable) -> Expression:
        """Return `x` in a form whose entries are cheap to load."""
        value = self.values[x]
        if isinstance(value, Tile) and value.is_stack:
            self._stacks[x] = value
            self.values[x] = self._evaluate(x, None)
        return self.values[x]

    def read_tile(self, x: Variable, minor_axis: int | None = None) -> Tile:
        """Return `x` as a tile that is only read; with `minor_axis`, as one in scratch memory."""
        value = self.read(x)
        if isinstance(value, Tile) and _has_layout(value, minor_axis):
            return value
        tile = self.values[x] = self._reuse_tile(x, minor_axis) or self._evaluate(x, minor_axis)
        return tile

    def take_tile(self, x: Variable, minor_axis: int | None = None) -> Tile:
        """Return `x` as a tile that the caller may overwrite."""
        is_expendable = self.use_counts[x] == 1 or x in self._stacks
        tile = self._reuse_tile(x, minor_axis) if is_expendable else None
        if tile and x in self._stacks:
            self.values[x] = self._stacks.pop(x)
        return tile or self._evaluate(x, minor_axis)

    def copy_to_tile(self, x: Variable) -> Tile:
        return self._evaluate(x, None)

    def store(self, x: Variable, target: Tile) -> None:
        """Write `x` to a tile that it does not depend on, which may be the caller's memory."""
        if self.values[x] is target:
            return
        self.select_schedule(math.prod(x.shape))
        source = self.read(x)
        if target.is_stack:
            is_direct = isinstance(source, Scalar) and not x.shape
        else:  # Lanes along the target's rows would gather from a tile in the other order.
            matrices = [tile for tile in find_tiles(source) if len(tile.shape) == 2]
            is_direct = (
                len(x.shape) != 2
                or not self.schedule.has_vector_loops
                or all(tile.get_minor_axis() == target.get_minor_axis() for tile in matrices)
            )
        assign(self.schedule, target, source if is_direct else self.read_tile(x))

    def finish_uses(self, variables: Iterable[Variable]) -> None:
        """Count one use of each variable, and release the buffers that are no longer needed."""
        self.use_counts.subtract(variables)
        self.values = {x: value for x, value in self.values.items() if self.use_counts[x]}
        live = self._find_live_buffers(None)
        for buffer in self._buffers:
            if buffer not in live and buffer.space != "private":
                self.schedule.release_buffer(buffer)
        self._buffers = [buffer for buffer in self._buffers if buffer in live]

    def _find_live_buffers(self, ignored: Variable | None) -> set[Buffer]:
        others = (value for x, value in self.values.items() if x is not ignored)
        return {tile.buffer for value in others for tile in find_tiles(value)}

    def _reuse_tile(self, x: Variable, minor_axis: int | None) -> Tile | None:
        """Evaluate `x` into a tile that nothing else reads, if its expression has one."""
        value, shared = self.values[x], self._find_live_buffers(x)
        for tile in find_tiles(value):
            is_exclusive = tile.buffer in self._buffers and tile.buffer not in shared
            if is_exclusive and can_overwrite(tile, value) and _has_layout(tile, minor_axis):
                assign(self.schedule, tile, value, self.regions.needed[x])
                return tile
        return None

    def _evaluate(self, x: Variable, minor_axis: int | None) -> Tile:
        value = self.values[x]
        if minor_axis is None and len(x.shape) > 1:  # The source's layout is the fastest to copy.
            sources = (tile for tile in find_tiles(value) if tile.shape == x.shape)
            minor_axis = next((tile.get_minor_axis() for tile in sources), None)
        tile = self.allocate(x, minor_axis)
        assign(self.schedule, tile, value, self.regions.needed[x])
        return tile


def list_operands(nodes: Sequence[Node]) -> list[Variable]:
    return [x for node in nodes for x in node.operands]


def _has_layout(tile: Tile, minor_axis: int | None) -> bool:
    if minor_axis is None:
        return True
    is_exact = tile.strides[minor_axis] == 1 and tile.strides.count(1) == 1
    return is_exact and tile.buffer.space != "global"
