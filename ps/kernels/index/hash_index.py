"""Finds a table's rows by id."""

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Ints, sorted_distinct
from ps.kernels.index import listing, loops
from ps.kernels.index.loops import (
    COUNT,
    ENTRIES,
    MOVED,
    OLD_ENTRIES,
    OLD_SIZE,
    RECORDS,
    SIZE,
)
from ps.kernels.index.loops import MISSING as MISSING
from ps.kernels.index.sizing import BYTES_PER_ROW as BYTES_PER_ROW
from ps.kernels.index.sizing import ENTRY_BYTES, GROWTH, MAX_LOAD, RECORD_BYTES
from ps.kernels.unsafe.arena import Arena
from ps.layout import ALL_BUCKETS

_MAX_CAPACITY = 2**31  # Slots and the numbers of entries must fit 32 bits.
# Each new id moves this many old entries. The old array thus takes new ids for at most a sixteenth
# of its size before it is gone, and cannot fill up.
_MOVES_PER_ID = 16
_MOVES_PER_RELEASE = 1 << 17  # In a long move, memory is given back after this many entries.


def stored_slots(slots: Ints) -> Ints:
    """Return the slots that are not negative, sorted and each once."""
    ordered = np.sort(slots)
    return ordered[: loops.keep_distinct(ordered)]


class HashIndex:
    """Maps ids to slots, and keeps a tag for each row. Rows fill slots 0 to `len(self) - 1`.

    It grows a little at a time: `reserve` only maps memory, and each `insert` then moves a number
    of entries in proportion to its new ids. `ps.kernels.index.loops` describes the layout.

    Many threads may read it and `find` at once; a call that changes it must run alone. A call with
    bad arguments raises `ValueError` and changes nothing.
    """

    def __init__(self) -> None:
        self._descriptor = np.zeros(loops.FIELDS, np.int64)
        self._addresses = np.array([self._descriptor.ctypes.data])
        self._records, self._entries = Arena(), Arena()
        self._old_entries: Arena | None = None
        self._released = 0  # The old entries' memory has been given back up to this byte.
        self._capacity = 0
        self.resize(16)

    def __len__(self) -> int:
        return int(self._descriptor[COUNT])

    @property
    def capacity(self) -> int:
        """The number of rows that there is room for."""
        return self._capacity

    @property
    def ids(self) -> Ints:
        """The id in each slot, as a read-only view that must not be kept across a change."""
        ids = self._records.bytes.view(np.int64)[: 2 * len(self) : 2]
        ids.flags.writeable = False
        return ids

    @property
    def tags(self) -> Ints:
        """The tag of each slot, as a writable view that must not be kept across a change."""
        return self._records.bytes.view(np.int64)[1 : 2 * len(self) : 2]

    def reserve(self, rows: int) -> None:
        """Make room for `rows` rows in all, so that inserting them cannot run out of memory.

        On `MemoryError` nothing has changed.
        """
        if rows > self._capacity:
            self._begin_resize(max(rows, min(int(self._capacity * GROWTH), _MAX_CAPACITY)))

    def resize(self, capacity: int) -> None:
        """Change the capacity and move every entry now, which is how an index gives memory back.

        On `MemoryError` nothing has changed.
        """
        self._begin_resize(capacity)
        self._finish_resize()

    def shrink_gradually(self, capacity: int, entries: int) -> bool:
        """Take one step of `resize`, which moves about so many entries. Return whether more follow.

        An index whose capacity is at most half as much again is left as it is.
        """
        if self._old_entries is None and self._capacity > GROWTH * capacity:
            self._begin_resize(capacity)
        self._move_entries(entries)
        return self._old_entries is not None or self._capacity > GROWTH * capacity

    def find(self, ids: Ints, owned: NDArray[np.bool_] = ALL_BUCKETS) -> Ints:
        """Return the slot of each id, or MISSING. An id with no row must be in an owned bucket."""
        slots, counts = np.empty(len(ids), np.int64), np.array([len(ids)])
        total = loops.find(self._addresses, counts, ids, owned, slots, np.empty(1, np.int64))
        if total < 0:
            raise ValueError(f"id {ids[-1 - total]} belongs to another shard")
        return slots

    def select(self, slots: slice, buckets: NDArray[np.bool_], first: int, last: int) -> Ints:
        """Return the ids in these slots and buckets whose hash is from `first` to `last`."""
        start, stop, _ = slots.indices(len(self))
        records = self._records.bytes.view(np.int64)[2 * start : 2 * stop]
        return listing.select(records, 2, buckets, first, last)

    def insert(self, ids: Ints, slots: Ints, tag: int) -> None:
        """Replace each MISSING in `slots`, in order. New rows take the next slots, and this tag.

        Ids may repeat. Room must have been reserved.
        """
        if len(ids) != len(slots):
            raise ValueError(f"{len(ids):,} ids cannot have {len(slots):,} slots")
        missing = slots == MISSING
        if not (new := int(np.count_nonzero(missing))):
            return
        if len(self) + new > self._capacity:
            self._check_room(ids[missing])
        self._move_entries(_MOVES_PER_ID * new)
        loops.insert(self._descriptor, ids, tag, slots)

    def touch(self, slots: Ints, step: int, checkpoint_generation: int) -> None:
        """Note in their tags that these rows were written at `step`. Negative slots are skipped."""
        counts, steps = np.array([len(slots)]), np.array([step])
        loops.touch(self._addresses, counts, slots, steps, checkpoint_generation)

    def movers(self, slots: Ints) -> Ints:
        """Return the last rows, which will fill the gaps left by removing the sorted `slots`."""
        movers = np.empty(len(slots), np.int64)
        if (count := loops.find_movers(len(self), slots, movers)) < 0:
            raise ValueError(f"slots to remove must be sorted, distinct and below {len(self):,}")
        return movers[:count]

    def remove(self, slots: Ints, movers: Ints) -> None:
        """Forget the rows in the sorted `slots`, and renumber row `movers[i]` as `slots[i]`."""
        if movers.tobytes() != self.movers(slots).tobytes():
            raise ValueError("these are not the rows that `movers` gives for these slots")
        loops.remove(self._descriptor, slots, movers, np.empty(len(slots), np.int64))

    def _check_room(self, ids: Ints) -> None:
        """Count exactly, since an id may repeat or have got its row after it was looked up."""
        slots = self.find(sorted_distinct(ids))
        needed = len(self) + int(np.count_nonzero(slots == MISSING))
        if needed > self._capacity:
            raise ValueError(
                f"the index has room for {self._capacity:,} rows and would hold {needed:,}; "
                "reserve room first"
            )

    def _begin_resize(self, capacity: int) -> None:
        """Map new entries, which take no memory until they are written, and make the others old."""
        if not len(self) <= capacity <= _MAX_CAPACITY:
            raise ValueError(
                f"an index of {len(self):,} rows cannot have a capacity of {capacity:,}; "
                f"the most is {_MAX_CAPACITY:,}"
            )
        # Ordinary growth has finished long before this. Only a batch that is a large part of the
        # whole index can find entries left to move.
        self._finish_resize()
        size, descriptor = int(capacity / MAX_LOAD) + 2, self._descriptor
        entries = Arena((size + loops.WINDOW) * ENTRY_BYTES)
        self._records.resize(capacity * RECORD_BYTES)
        if len(self):
            self._old_entries, self._released = self._entries, 0
            descriptor[[OLD_ENTRIES, OLD_SIZE, MOVED]] = descriptor[ENTRIES], descriptor[SIZE], 0
        descriptor[[ENTRIES, SIZE, RECORDS]] = entries.address, size, self._records.address
        self._entries, self._capacity = entries, capacity

    def _finish_resize(self) -> None:
        self._move_entries(int(self._descriptor[OLD_SIZE]))

    def _move_entries(self, count: int) -> None:
        """Move at least `count` old entries, if any are left, and give their memory back."""
        descriptor = self._descriptor
        while self._old_entries is not None and count > 0:
            wrapped = loops.move_entries(descriptor, min(count, _MOVES_PER_RELEASE))
            count -= _MOVES_PER_RELEASE
            if descriptor[MOVED] == descriptor[OLD_SIZE]:
                descriptor[OLD_SIZE], self._old_entries = 0, None
            else:
                start = max(self._released, wrapped * ENTRY_BYTES)
                stop = int(descriptor[MOVED]) * ENTRY_BYTES
                self._released = self._old_entries.release(start, stop)
