"""Bags on a shard: checking them, finding their distinct ids, and pooling their rows."""

from collections import deque
from typing import NamedTuple

import numpy as np

from ps.arrays import Floats, Ints
from ps.errors import InvalidError
from ps.kernels import wire
from ps.kernels.backend import Groups
from ps.kernels.routing import grouping
from ps.kernels.routing.bags import safe_magnitude
from ps.kernels.routing.grouping import Distinct
from ps.protocol.payloads import BagKeys
from ps.tables.embedding_table import EmbeddingTable

_KEPT_IDS = 1 << 21
_KEPT_LISTS = 256
_INITIAL_BYTES = 64 << 20  # of the rows that are made at once for ids that have none


class BagPart(NamedTuple):
    """One entry of `Parts.bags`, checked. Only a push's has `values`: a gradient for each bag."""

    table: EmbeddingTable
    ids: Ints
    bounds: Ints
    weights: Floats | None
    values: Floats

    @classmethod
    def of(cls, table: EmbeddingTable, keys: BagKeys, values: Floats) -> "BagPart":
        name = table.spec.name
        bounds = np.zeros(len(keys.sizes) + 1, np.int64)
        np.cumsum(keys.sizes, dtype=np.int64, out=bounds[1:])
        if bounds[-1] != len(keys.ids):
            raise InvalidError(
                f"the sizes of the bags of {name!r} add up to {bounds[-1]:,}, "
                f"but there are {len(keys.ids):,} ids"
            )
        if keys.weights is not None and wire.exceeds(keys.weights, wire.LARGEST[wire.FLOAT32]):
            raise InvalidError(f"the weights of the bags of {name!r} have NaN or infinity")
        return cls(table, keys.ids, bounds, keys.weights, values.reshape(-1, table.spec.width))

    def may_overflow(self, limit: float) -> bool:
        """False if the ids' merged gradients are sure to be finite and within `limit`."""
        largest = 1.0 if self.weights is None else float(np.abs(self.weights).max(initial=0))
        return wire.exceeds(self.values.reshape(-1), safe_magnitude(limit, len(self.ids), largest))

    def by_id(self, distinct: Distinct) -> Groups:
        """Each distinct id's gradient, as a sum of `values` in order of occurrence."""
        bags = Groups(self.bounds, distinct.places, self.weights)
        return grouping.transposed(bags, len(distinct.ids))

    def by_occurrence(self) -> Groups:
        """A gradient for each of `ids`."""
        bags = np.repeat(np.arange(len(self.values)), np.diff(self.bounds))
        return Groups(np.arange(len(bags) + 1), bags, self.weights)

    def pool(self, distinct: Distinct, slots: Ints, out: Floats) -> None:
        """`slots` are those of the distinct ids."""
        table, absent, initial = self.table, slots < 0, out[:0]
        if unseen := np.count_nonzero(absent):
            if 4 * table.spec.width * unseen > _INITIAL_BYTES and len(out) > 1:
                self._pool_halves(distinct, slots, out)
                return
            initial = table.initial(distinct.ids[absent])
            slots = np.where(absent, -np.cumsum(absent, dtype=np.int64), slots)
        groups = Groups(self.bounds, slots.take(distinct.places), self.weights)
        filled = self.bounds[1:] > self.bounds[:-1]
        if filled.all():
            table.context.backend.pool(table.rows, groups, initial, out)
            return
        sums = np.empty((np.count_nonzero(filled), out.shape[1]), np.float32)
        groups = groups._replace(bounds=np.unique(self.bounds))
        table.context.backend.pool(table.rows, groups, initial, sums)
        out[~filled], out[filled] = 0, sums

    def _pool_halves(self, distinct: Distinct, slots: Ints, out: Floats) -> None:
        for start, stop in ((0, len(out) // 2), (len(out) // 2, len(out))):
            bounds, places, weights, _ = Groups(self.bounds, distinct.places, self.weights).part(
                start, stop
            )
            used = grouping.distinct(places)
            half = self._replace(bounds=bounds, weights=weights)
            half.pool(
                Distinct(distinct.ids[used.ids], used.places), slots[used.ids], out[start:stop]
            )


class RecentBags:
    """The distinct ids of recent pulls' bags. A push usually has the same, and takes them over."""

    def __init__(self) -> None:
        self._kept: deque[tuple[bytes, Distinct]] = deque()
        self._ids = 0

    def seen(self, part: BagPart) -> Distinct:
        """For a pull or a check, which a push will follow."""
        found = self.take(part)
        if len(part.ids) <= _KEPT_IDS:
            self._kept.appendleft((part.ids.tobytes(), found))
            self._ids += len(part.ids)
        while self._ids > _KEPT_IDS or len(self._kept) > _KEPT_LISTS:
            self._ids -= len(self._kept.pop()[1].places)
        return found

    def take(self, part: BagPart) -> Distinct:
        for place, (ids, found) in enumerate(self._kept):
            if len(ids) == part.ids.nbytes and ids.startswith(part.ids.data):
                del self._kept[place]
                self._ids -= len(part.ids)
                return found
        return grouping.distinct(part.ids)
