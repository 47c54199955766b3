"""Divides bags among the shards, where a row for each share is fewer bytes than one for each id.

A *share* is the part of one bag that lies on one shard; see `ps.kernels.bags`.
"""

import math

import numpy as np

from ps import limits
from ps.arrays import NO_FLOATS, Floats, Ints
from ps.bags import Bags
from ps.kernels import bags as loops
from ps.kernels import grouping
from ps.kernels.backend import Groups
from ps.kernels.cpu.sums import sum_addresses
from ps.layout import Layout
from ps.protocol.payloads import BagKeys
from ps.protocol.v1.ps_pb2 import Parts

_MARKS_PER_ROW = 4  # Near the point where the choice turns, the estimate is then within about 1%.


class Split:
    """Some bags as shares: `keys[shard]` is what each shard is sent."""

    def __init__(self, bags: Bags, shards: grouping.Words, tally: Ints) -> None:
        self._count, self._weighted = len(bags), bags.weights is not None
        weights = NO_FLOATS if bags.weights is None else bags.weights
        ids, moved = np.empty_like(bags.ids), np.empty_like(weights)
        shares = int(tally[:, loops.SHARES].sum())
        ends, self._bags = np.zeros(shares + 1, np.int64), np.empty(shares, np.int64)
        loops.split(bags.ids, bags.bounds, weights, shards, tally, ids, moved, ends[1:], self._bags)
        sizes = (ends[1:] - ends[:-1]).astype(np.uint32)
        self.keys: list[BagKeys] = []
        self._shares: list[slice] = []
        own = mine = slice(0, 0)
        for id_stop, share_stop, _ in tally.tolist():
            own, mine = slice(own.stop, id_stop), slice(mine.stop, share_stop)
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

    def add_shares(self, cursors: list[int], out: Floats) -> None:
        """Add up each bag's shares, in the order of the shards.

        `cursors` has the address of each shard's rows, and is moved past them.
        """
        size, addresses = 4 * out.shape[1], np.empty(len(self._bags), np.int64)
        for shard, mine in enumerate(self._shares):
            start = cursors[shard]
            cursors[shard] += size * (mine.stop - mine.start)
            addresses[mine] = np.arange(start, cursors[shard], size)
        by_bag = grouping.transposed(Groups(np.arange(len(addresses) + 1), self._bags), self._count)
        sum_addresses(Groups(by_bag.bounds, addresses[by_bag.members]), out)


def split_if_smaller(bags: Bags, layout: Layout, width: int, merged: bool) -> Split | None:
    """None if listing rows takes fewer bytes. Those are one per distinct id if `merged`."""
    count = len(bags.ids)
    if count <= len(bags) and bags.sizes.max(initial=0) <= 1:
        return None
    # Every id travels with the shares, and that many bytes would buy this many listed rows.
    row_bytes, share_bytes = 4 * width + 8, 4 * width + 4
    keys = count * (8 if bags.weights is None else 12) / row_bytes
    most = min(keys + len(bags) * layout.shards, count)
    shards, tally = np.empty(count, np.int32), np.empty((layout.shards, 3), np.int64)
    marks = np.zeros(_MARKS_PER_ROW * int(most) + 64, np.uint8)
    marked = loops.survey(bags.ids, bags.bounds, layout.owner_array, shards, tally, marks)
    rows: float = count
    if merged and marked < len(marks):  # Linear counting (Whang et al., 1990).
        rows = min(rows, -len(marks) * math.log1p(-marked / len(marks)))
    shares = int(tally[:, loops.SHARES].sum())
    if keys + shares * share_bytes / row_bytes >= rows or count >= limits.BAG_IDS:
        return None
    return Split(bags, shards, tally)
