"""A served table whose rows come and go."""

import contextlib

import numpy as np

from ps import limits
from ps.arrays import Floats, Ints
from ps.errors import LimitError
from ps.kernels.index.hash_index import HashIndex, stored_slots
from ps.kernels.packing import PackedRows
from ps.protocol.locks import ReadWriteLock
from ps.protocol.spec import Spec
from ps.storage.checkpoint.loaded import LoadedTable, packed_rows

_LEAST_ROWS = 16


class LiveTable(LoadedTable):
    """One thread changes it. That keeps readers out with `lock`, but only to copy rows in."""

    index: HashIndex
    rows: PackedRows

    def __init__(self, spec: Spec, dtype: str, lock: ReadWriteLock) -> None:
        super().__init__(spec, HashIndex(), packed_rows(spec, dtype))
        self._lock = lock

    def write(self, ids: Ints, values: Floats) -> None:
        """Adds or overwrites the rows of distinct ids. After `MemoryError` nothing has changed."""
        slots, packed = self.index.find(ids), self.rows.pack(values)
        needed = len(self) + int(np.count_nonzero(slots < 0))
        if needed > limits.TABLE_ROWS:
            raise LimitError(
                f"{self.spec.name!r} has more than the {limits.TABLE_ROWS:,} rows that a follower "
                "can hold"
            )
        with self._lock.writing():
            if needed > len(self):
                if needed > self.rows.capacity:
                    self.rows.resize(needed + needed // 4 + _LEAST_ROWS)
                self.index.reserve(needed)
                self.index.insert(ids, slots, 0)
            self.rows.write(slots, packed)

    def remove(self, ids: Ints) -> None:
        """Removes the rows of those ids that have any. The last rows move into the gaps."""
        if not len(slots := stored_slots(self.index.find(ids))):
            return
        movers = self.index.movers(slots)
        with self._lock.writing():
            self.rows.move(movers, slots[: len(movers)])
            self.index.remove(slots, movers)
            self.removals += 1
            if (kept := len(self) + len(self) // 4 + _LEAST_ROWS) < self.rows.capacity // 2:
                with contextlib.suppress(MemoryError):
                    self.rows.resize(kept)
                    self.index.resize(kept)
