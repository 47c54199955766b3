"""Finds a table's rows by id."""

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Ints
from ps.kernels.index import loops
from ps.kernels.index.loops import COUNT, ENTRIES, ENTRY_BYTES, RECORD_BYTES, RECORDS, SIZE, WORDS
from ps.kernels.unsafe.arena import Arena

_MAX_LOAD = 0.7
_GROWTH = 1.5
BYTES_PER_ROW = round(RECORD_BYTES + ENTRY_BYTES * _GROWTH / _MAX_LOAD)  # just after growing


class HashIndex:
    """Rows fill slots 0 to `len(self) - 1`. See `ps.kernels.index.loops` for the layout."""

    def __init__(self) -> None:
        self._words = np.zeros(WORDS, np.int64)
        self._addresses = np.array([self._words.ctypes.data])
        self._records = Arena()
        self.capacity = 0
        self.resize(16)

    def __len__(self) -> int:
        return int(self._words[COUNT])

    @property
    def ids(self) -> Ints:
        """By slot. Like `tags`, a view that must not be kept."""
        return self._records.bytes.view(np.int64)[: 2 * len(self) : 2]

    @property
    def tags(self) -> Ints:
        return self._records.bytes.view(np.int64)[1 : 2 * len(self) : 2]

    def reserve(self, rows: int) -> None:
        if rows > self.capacity:
            self.resize(max(rows, int(self.capacity * _GROWTH)))

    def resize(self, capacity: int) -> None:
        """The old entries are freed before the new ones are touched, so memory never doubles."""
        size = int(capacity / _MAX_LOAD) + 2
        entries = Arena(size * ENTRY_BYTES)
        self._records.resize(capacity * RECORD_BYTES)
        self._entries, self.capacity = entries, capacity
        self._words[[ENTRIES, SIZE, RECORDS]] = entries.address, size, self._records.address
        loops.rebuild(self._words)

    def find(self, ids: Ints, owned: NDArray[np.bool_]) -> Ints:
        """The slot of each id, or MISSING. All must lie in `owned` buckets."""
        slots = np.empty(len(ids), np.int64)
        counts = np.array([len(ids)])
        missing = loops.find(self._addresses, counts, ids, owned, slots, np.empty(1, np.int64))
        assert missing >= 0
        return slots

    def insert(self, ids: Ints, slots: Ints, tag: int) -> None:
        """Replace each MISSING in `slots`. Room must have been reserved."""
        loops.insert(self._words, ids, tag, slots)

    def touch(self, slots: Ints, step: int, checkpoint_generation: int) -> None:
        counts, steps = np.array([len(slots)]), np.array([step])
        loops.touch(self._addresses, counts, slots, steps, checkpoint_generation)

    def movers(self, slots: Ints) -> Ints:
        """The last rows, which will fill the gaps that removing the sorted `slots` leaves."""
        left = len(self) - len(slots)
        staying = np.ones(len(slots), np.bool_)
        staying[slots[slots >= left] - left] = False
        return left + np.flatnonzero(staying)

    def remove(self, slots: Ints, movers: Ints) -> None:
        loops.remove(self._words, slots, movers)
