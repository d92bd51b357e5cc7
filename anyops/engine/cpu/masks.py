"""Cached masks of a matrix's triangles and of its diagonal."""

from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from anyops.core.aliases import HostArray
from anyops.core.region import Region

_MAX_CONTIGUOUS_SIZE = 16_384


@lru_cache(128)
def get_region_mask(shape: tuple[int, int], region: Region) -> HostArray:
    """Return a read-only mask. A large one is a view of one value for each diagonal."""
    rows, cols = shape
    if rows * cols > _MAX_CONTIGUOUS_SIZE:
        return sliding_window_view(region.compare(np.arange(rows - 1, -cols, -1), 0), cols)[::-1]
    mask: HostArray = (
        region.compare(*np.indices(shape, sparse=True)) if rows * cols else np.zeros(shape, bool)
    )
    mask.flags.writeable = False
    return mask
