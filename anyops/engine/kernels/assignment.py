"""Evaluate an expression into a tile, skipping the entries that the tile already holds."""

from anyops.core.region import Region
from anyops.engine.ir.numbers import select
from anyops.engine.kernels.elementwise import FUNCTIONS
from anyops.engine.kernels.expressions import Elementwise, Expression, Indexed, RegionMask, Scalar
from anyops.engine.kernels.schedule import Schedule
from anyops.engine.kernels.tiles import Tile, find_tiles
from anyops.tracing.program import COSTLY_FUNCTIONS

_MAX_UNROLLED_EXPRESSION_SIZE = 10
_COSTLY = {FUNCTIONS[name] for name in COSTLY_FUNCTIONS}


def count_costly_functions(expression: Expression) -> int:
    """Count the functions whose code is so long that it should be emitted once, in a loop."""
    return sum(getattr(x, "function", None) in _COSTLY for x in expression.walk())


def assign(
    schedule: Schedule, target: Tile, source: Expression, region: Region = Region.FULL
) -> None:
    """Write at least `region` of `source`, which may read `target` if `can_overwrite` allows."""
    if patch := _match_patch(source):
        # Typically NaN for the items that failed, so most groups skip it.
        condition, replacement, base = patch
        assign(schedule, target, base, region)
        with schedule.builder.emit_if(condition.value.real):
            if schedule.has_item_per_lane:
                operands = (condition, replacement, target)
                replacement = Elementwise(target.shape, target.dtype, select, operands)
            _store_entries(schedule, target, replacement, region)
    elif isinstance(source, Tile):
        if not _is_identical(source, target):
            schedule.copy(target, source, region)
    elif target.buffer.space == "global":  # One pass, since the target is not in the cache.
        _store_entries(schedule, target, source, region)
    else:
        for part, piece in _split_regions(source, region):
            if not _is_identical(piece, target):
                _store_entries(schedule, target, piece, part)


def can_overwrite(target: Tile, source: Expression) -> bool:
    """Return whether `assign` reads each entry of `target` before it writes that entry."""
    if patch := _match_patch(source):
        return can_overwrite(target, patch[2])
    if target.shape != source.shape or target.dtype != source.dtype:
        return False
    if any(
        size != 1 and stride == 0 for size, stride in zip(target.shape, target.strides, strict=True)
    ):
        return False
    pieces = [x for x in _split_regions(source, Region.FULL) if not _is_identical(x[1], target)]
    written = Region.NONE
    for part, _ in pieces:
        written |= part
    for part, piece in pieces:
        if any(isinstance(x, Indexed) and _reads_buffer(x, target) for x in piece.walk()):
            return False
        may_read_mirror = len(target.shape) == 2 and (
            part == Region.DIAGONAL or not part.transpose() & written
        )
        for tile in find_tiles(piece):
            is_safe = tile.has_same_entries(target) or (
                may_read_mirror and tile.has_same_entries(target.transpose())
            )
            if tile.buffer is target.buffer and not is_safe:
                return False
    return not isinstance(source, Tile) or _is_identical(source, target)


def _reads_buffer(source: Expression, target: Tile) -> bool:
    return any(tile.buffer is target.buffer for tile in find_tiles(source))


def _is_identical(source: Expression, target: Tile) -> bool:
    return (
        isinstance(source, Tile)
        and source.has_same_entries(target)
        and source.is_conjugated == target.is_conjugated
    )


def _match_patch(source: Expression) -> tuple[Scalar, Expression, Expression] | None:
    """Match `where(condition, replacement, base)`, with one condition for the whole item."""
    if isinstance(source, Elementwise) and source.function is select:
        condition, replacement, base = source.operands
        if isinstance(condition, Scalar) and _reads_only(replacement, base):
            return condition, replacement, base
    return None


def _reads_only(source: Expression, base: Expression) -> bool:
    """Return whether each entry of `source` depends on no tile but for that entry of `base`."""
    if isinstance(source, Elementwise):
        return all(_reads_only(x, base) for x in source.operands)
    return not find_tiles(source) or (isinstance(base, Tile) and _is_identical(source, base))


def _split_regions(source: Expression, region: Region) -> list[tuple[Region, Expression]]:
    """Return an expression for each basic region, if that removes masks from the loops."""
    if any(isinstance(x, RegionMask) for x in source.walk()):
        return [(part, source.restrict(part)) for part in region]
    return [(region, source)]


def _store_entries(schedule: Schedule, target: Tile, source: Expression, region: Region) -> None:
    loop = None if _reads_buffer(source, target) else schedule.select_store_loop(target)
    is_short = len(list(source.walk())) <= _MAX_UNROLLED_EXPRESSION_SIZE
    if not loop and is_short and not count_costly_functions(source):
        loop = schedule.unrolled_range
    for index in schedule.iterate_entries(target, region, loop):
        target.store(index, source.load(index))
