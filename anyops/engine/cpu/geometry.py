"""The division of a kernel's batch axes into units of work."""

import math
from collections.abc import Sequence

from anyops.engine.cpu.driver import STRIPE_COUNT, Partition
from anyops.engine.kernels.lane_schedule import INTERLEAVED_LENGTH
from anyops.engine.planning.layout import BatchAxis

# Costs are approximate nanoseconds on one core.
_MIN_UNIT_COST = 10_000
_MAX_UNIT_COST = 500_000
_PREFERRED_UNIT_COUNT = 64
_MIN_SUMMED_GROUPS = 8
_MAX_SUMMED_GROUPS = 256
_MAX_PARTIAL_SUM_BYTES = 2 << 20


def partition_batch(
    axes: Sequence[BatchAxis],
    group_size: int,
    item_cost: float,
    shared_cost: float,
    sum_bytes: int = 0,
) -> tuple[Partition[int], float]:
    """Return the partition, and the cost of one unit.

    Each segment costs `shared_cost` more, and writes partial sums of `sum_bytes`.
    """
    inner_size, outer_count = axes[-1].size, math.prod(axis.size for axis in axes[:-1])
    total_cost = inner_size * outer_count * item_cost
    unit_cost = min(max(total_cost / _PREFERRED_UNIT_COUNT, _MIN_UNIT_COST), _MAX_UNIT_COST)
    # Where an outer axis is minor in memory, short segments visit each cache line only once.
    is_interleaved = any(
        0 < abs(stride) < abs(inner_stride)
        for axis in axes[:-1]
        for stride, inner_stride in zip(axis.strides, axes[-1].strides, strict=True)
    )
    preferred_cost = INTERLEAVED_LENGTH * item_cost if is_interleaved else unit_cost
    segment_cost = max(preferred_cost, 16 * shared_cost)
    length = min(math.ceil(segment_cost / item_cost), inner_size)
    if sum_bytes:  # Short segments round less, but their partial sums must fit in memory.
        min_length = math.ceil(inner_size * outer_count * sum_bytes / _MAX_PARTIAL_SUM_BYTES)
        length = min(length, _MAX_SUMMED_GROUPS * group_size)
        length = min(max(length, min_length, _MIN_SUMMED_GROUPS * group_size), inner_size)
    length += -length % group_size
    segments_per_unit = max(round(unit_cost / (length * item_cost)), 1)
    segment_count = -(-inner_size // length) * outer_count
    units_per_stripe = -(-segment_count // (segments_per_unit * STRIPE_COUNT))
    partition = Partition(inner_size, length, segments_per_unit, segment_count, units_per_stripe)
    return partition, length * segments_per_unit * item_cost
