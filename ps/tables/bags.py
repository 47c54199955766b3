"""Bags on a shard: pooling their rows, and spreading their gradients over their ids."""

from typing import NamedTuple

import numpy as np

from ps.arrays import Floats, Ints, sorted_distinct
from ps.kernels import grouping, wire
from ps.kernels.backend import Groups
from ps.kernels.grouping import Distinct
from ps.kernels.routing.bags import safe_magnitude
from ps.tables.store import Store

_INITIAL_BYTES = 64 << 20  # At most so many bytes of initial rows are made at once.


class BagPart(NamedTuple):
    """The bags of one table in a batch. Bag i has the ids `ids[bounds[i] : bounds[i + 1]]`."""

    table: Store
    ids: Ints
    bounds: Ints
    weights: Floats | None
    values: Floats  # In a push this has a gradient for each bag, and otherwise it is empty.

    def may_overflow(self, limit: float) -> bool:
        """Returns False if the ids' merged gradients are sure to be finite and within `limit`."""
        largest = 1.0 if self.weights is None else float(np.abs(self.weights).max(initial=0))
        return wire.exceeds(self.values.reshape(-1), safe_magnitude(limit, len(self.ids), largest))

    def by_id(self, distinct: Distinct) -> Groups:
        """Returns each distinct id's gradient, as a sum of `values` in order of occurrence."""
        bags = Groups(self.bounds, distinct.places, self.weights)
        return grouping.transposed(bags, len(distinct.ids))

    def by_occurrence(self) -> Groups:
        """Returns a gradient for each of `ids`, as a multiple of its bag's."""
        bags = np.repeat(np.arange(len(self.values)), np.diff(self.bounds))
        return Groups(np.arange(len(bags) + 1), bags, self.weights)

    def pool(self, distinct: Distinct, slots: Ints, out: Floats) -> None:
        """Fills `out` with each bag's weighted sum. `slots` are those of the distinct ids."""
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
        groups = groups._replace(bounds=sorted_distinct(self.bounds))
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
