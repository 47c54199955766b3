"""Divides bags among the shards, where a row for each share is fewer bytes than one for each id.

A *share* is the part of one bag that lies on one shard; see `ps.kernels.routing.bags`.
"""

import math

import numpy as np

from ps import limits
from ps.arrays import NO_FLOATS, Floats, Ints
from ps.bags import Bags
from ps.kernels.backend import Groups
from ps.kernels.cpu.sums import sum_addresses
from ps.kernels.routing import bags as loops
from ps.layout import Layout
from ps.protocol.payloads import BagKeys
from ps.protocol.v1.ps_pb2 import Parts

_MARKS_PER_ROW = 4  # Near the point where the choice turns, the estimate is then within about 1%.


class Split:
    """Some bags as shares: `keys[shard]` is what each shard is sent."""

    def __init__(self, bags: Bags, shards: loops.Shorts, counts: Ints) -> None:
        """`shards` and `counts` are from `loops.survey`."""
        self._count, self._weighted = len(bags), bags.weights is not None
        weights = NO_FLOATS if bags.weights is None else bags.weights
        ids, moved = np.empty_like(bags.ids), np.empty_like(weights)
        self._tally = tally = np.empty((len(counts), 3), np.int64)
        shares = np.empty((2, min(len(ids), self._count * len(counts))), np.int64)
        loops.split(bags.ids, bags.bounds, weights, shards, counts, ids, moved, tally, shares)
        self._bags, sizes = shares[loops.BAG], shares[loops.SIZE].astype(np.uint32)
        self.keys: list[BagKeys] = []
        self._shares: list[slice] = []
        own = slice(0, 0)
        for first, last, stop in tally.tolist():
            own, mine = slice(own.stop, stop), slice(first, last)
            self.keys.append(BagKeys(ids[own], sizes[mine], moved[own] if self._weighted else None))
            self._shares.append(mine)

    def describe(self, parts: Parts, name: str, shard: int) -> None:
        ids, sizes, _ = self.keys[shard]
        parts.bags.add(name=name, ids=len(ids), bags=len(sizes), weighted=self._weighted)

    def copy_rows(self, values: Floats, shard: int, out: Floats) -> int:
        """Put each of a shard's shares' rows at the start of `out`. Returns how many values."""
        bags = self._bags[self._shares[shard]]
        place = out[: len(bags) * values.shape[1]].reshape(len(bags), values.shape[1])
        values.take(bags, axis=0, out=place, mode="clip")  # Under "raise" it would copy twice.
        return place.size

    def add_shares(self, cursors: Ints, out: Floats) -> None:
        """Add up each bag's shares, in the order of the shards.

        `cursors` has the address of each shard's rows, and is moved past them.
        """
        bounds, addresses = np.zeros(self._count + 2, np.int64), np.empty_like(self._bags)
        loops.locate_shares(self._bags, self._tally, 4 * out.shape[1], cursors, bounds, addresses)
        sum_addresses(Groups(bounds[:-1], addresses), out)


def split_if_smaller(bags: Bags, layout: Layout, width: int, merged: bool) -> Split | None:
    """None if listing rows takes fewer bytes. Those are one per distinct id if `merged`."""
    count, shares = len(bags.ids), loops.expected_shares(bags.bounds, layout.shards)
    size = count * (8 if bags.weights is None else 12) + shares * (4 * width + 4)
    even = size / (4 * width + 8)  # So many listed rows take as many bytes.
    if even >= count or count >= limits.BAG_IDS:
        return None
    shards, counts = np.empty(count, np.uint16), np.zeros(layout.shards, np.int64)
    marks = np.zeros(_MARKS_PER_ROW * int(even) + 64, np.uint8)
    marked = loops.survey(bags.ids, layout.owner_array, shards, counts, marks)
    # That many distinct ids would set about this many marks (linear counting; Whang et al., 1990).
    if merged and marked <= len(marks) * -math.expm1(-even / len(marks)):
        return None
    return Split(bags, shards, counts)
