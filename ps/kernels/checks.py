"""Checks of the arrays that a compiled loop is about to use as indices."""

import numpy as np

from ps.arrays import Floats, Ints
from ps.kernels.jit import BOOL, I64, kernel, reads


def check_groups(bounds: Ints, members: int, weights: Floats | None = None) -> None:
    """Raises unless `bounds` cuts exactly so many members into groups, and each has a weight."""
    if not _rises_to(bounds, members):
        raise ValueError(f"the bounds must start at 0, never fall, and end at {members:,}")
    if weights is not None and len(weights) != members:
        raise ValueError(f"there are {len(weights):,} weights for {members:,} members")


def check_indices(indices: Ints, count: int) -> None:
    """Raises unless every index is from 0 up to `count`."""
    if count < 0 or not _all_below(indices, count):
        raise ValueError(f"an index is not from 0 up to {count:,}")


# Neither loop stops at the first fault, so that both can be vectorised.


@kernel(BOOL(reads(I64), I64))
def _rises_to(bounds: Ints, end: int) -> bool:
    if len(bounds) == 0 or bounds[0] != 0 or bounds[len(bounds) - 1] != end:
        return False
    falls, later = 0, bounds[1:]
    for i in range(len(later)):
        falls += later[i] < bounds[i]
    return falls == 0


@kernel(BOOL(reads(I64), I64))
def _all_below(indices: Ints, count: int) -> bool:
    outside = 0
    for i in range(len(indices)):
        outside += int(np.uint64(indices[i]) >= np.uint64(count))
    return outside == 0
