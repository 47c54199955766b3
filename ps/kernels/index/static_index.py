"""Finds the rows of a table that never changes, in less than half the memory of a `HashIndex`."""

import numpy as np
from numba import types
from numpy.typing import NDArray

from ps.arrays import Ints
from ps.kernels.hashing import hash_id
from ps.kernels.index import listing
from ps.kernels.index.loops import MISSING
from ps.kernels.jit import I64, VOID, inline, kernel, reads, writes
from ps.kernels.unsafe.pointers import address_of, prefetch

MOST_ROWS = 2**32 - 2  # An entry is a slot plus one, in 32 bits, so that zeroed memory is empty.
_AHEAD = 16  # Memory is prefetched this many ids before its use.

Entries = NDArray[np.uint32]


class StaticIndex:
    """Gives each of some distinct ids its place among them as its slot. Any thread may read it.

    It is open addressing with linear probing, and its entries hold slots but no ids.
    """

    def __init__(self, ids: Ints) -> None:
        if len(ids) > MOST_ROWS:
            raise ValueError(f"an index cannot have {len(ids):,} rows")
        self._ids = ids
        self._entries = np.zeros(len(ids) * 3 // 2 + 1, np.uint32)
        _insert(ids, self._entries)

    def __len__(self) -> int:
        return len(self._ids)

    def find(self, ids: Ints) -> Ints:
        """Return the slot of each id, or MISSING."""
        slots = np.empty(len(ids), np.int64)
        _find(self._ids, self._entries, ids, slots)
        return slots

    def select(self, slots: slice, buckets: NDArray[np.bool_], first: int, last: int) -> Ints:
        """As `HashIndex.select`."""
        return listing.select(self._ids[slots], 1, buckets, first, last)


@inline
def _home(entries: Entries, id_: int) -> int:
    return np.int64(hash_id(id_) % np.uint64(len(entries)))  # type: ignore[return-value]


@kernel(VOID(reads(I64), writes(types.uint32)))
def _insert(ids: Ints, entries: Entries) -> None:
    for slot in range(len(ids)):
        prefetch(address_of(entries) + 4 * _home(entries, ids[min(slot + _AHEAD, len(ids) - 1)]))
        place = _home(entries, ids[slot])
        while entries[place]:
            place = place + 1 if place + 1 < len(entries) else 0
        entries[place] = slot + 1


@kernel(VOID(reads(I64), reads(types.uint32), reads(I64), writes(I64)))
def _find(known: Ints, entries: Entries, ids: Ints, slots: Ints) -> None:
    """Each id passes three stages, so that neither of its two cache misses is waited for."""
    for i in range(-2 * _AHEAD, len(ids)):
        first, second = i + 2 * _AHEAD, i + _AHEAD
        if first < len(ids):
            slots[first] = _home(entries, ids[first])
            prefetch(address_of(entries) + 4 * slots[first])
        if 0 <= second < len(ids):
            for place in range(slots[second], min(slots[second] + 3, len(entries))):
                prefetch(address_of(known) + 8 * (np.int64(entries[place]) - 1))
        if i >= 0:
            place = slots[i]
            while entries[place] and known[np.int64(entries[place]) - 1] != ids[i]:
                place = place + 1 if place + 1 < len(entries) else 0
            slots[i] = np.int64(entries[place]) - 1 if entries[place] else MISSING
