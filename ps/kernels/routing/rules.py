"""What the routing loops know of the map and the parameters, checked once for many calls."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ps import limits
from ps.layout import BUCKETS, SPREAD, Layout

# What becomes of the rows of an id that a part has more than once.
KEEP, SUM, MEAN = range(3)
# The columns of `RoutingRules.matrix`. Those from ROW_BOUNDS on are `Layout.row_bounds`.
WIDTH, MERGE, ROW_BOUNDS = range(3)

# Within these limits, no count of values or rows overflows 64 bits.
_MOST_WIDTH = 2**32
_MOST_ROWS = 2**40


class BucketOwners:
    """A map that is known to give every bucket to one of its shards."""

    __slots__ = ("array", "layout")

    def __init__(self, layout: Layout) -> None:
        array = np.array(layout.owners, np.int32)
        if len(array) != BUCKETS or not 0 <= array.min() <= array.max() < layout.shards:
            raise ValueError(f"the map must give each of {BUCKETS} buckets to one of its shards")
        if layout.shards > limits.SHARDS:
            raise ValueError(f"a map cannot have {layout.shards:,} shards")
        array.setflags(write=False)
        self.layout, self.array = layout, array


class PartRule(NamedTuple):
    """How the ids of one table or parameter are routed."""

    width: int  # The values in a row.
    rows: int  # The rows of a fixed-shape parameter, or 0 for a table.
    home: int  # See `ps.layout`.
    merge: int  # KEEP, SUM or MEAN.


class RoutingRules:
    """The rules for the parts of a call, as the loops take them. They never change."""

    __slots__ = ("matrix", "owners", "width_array", "widths")

    def __init__(self, owners: BucketOwners, parts: Sequence[PartRule]) -> None:
        layout = owners.layout
        matrix = np.zeros((len(parts), ROW_BOUNDS + layout.shards + 1), np.int64)
        for row, part in zip(matrix, parts, strict=True):
            sized = 1 <= part.width <= _MOST_WIDTH and 0 <= part.rows <= _MOST_ROWS
            placed = part.home == SPREAD or 0 <= part.home < layout.shards
            if not (sized and placed and part.merge in (KEEP, SUM, MEAN)):
                raise ValueError(f"cannot route by {part} among {layout.shards} shards")
            row[WIDTH], row[MERGE] = part.width, part.merge
            if part.rows:
                row[ROW_BOUNDS:] = layout.row_bounds(part.rows, part.home)
        self.owners, self.matrix, self.width_array = owners, matrix, matrix[:, WIDTH].copy()
        self.widths: tuple[int, ...] = tuple(self.width_array.tolist())
        for array in self.matrix, self.width_array:
            array.setflags(write=False)
