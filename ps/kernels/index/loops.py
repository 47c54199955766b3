"""The compiled loops of a table's index: open addressing with linear probing, from id to slot.

An *entry* is 12 bytes: an id, and its slot plus one, so that zeroed memory is empty. An id's *home*
is the entry at which its probe starts. A *record* is the id and the tag of the row in a slot; the
slots in use are always 0 to COUNT - 1. Each index is described by an array of int64, its
*descriptor*, so that one call can serve many indexes.

While an index grows it has two arrays of entries, and `move_entries` sweeps the old one from front
to back. Homes rise with the hash in both, so one comparison says which array holds an id, a lookup
probes only that one, and the new array's pages come into use as the old one's fall out of it.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Ints
from ps.kernels.hashing import bucket, hash_id, position
from ps.kernels.index.sizing import ENTRY_BYTES, RECORD_BYTES
from ps.kernels.index.tags import GENERATION_MASK, GENERATION_SHIFT, STEP_SHIFT, USES_MASK
from ps.kernels.jit import BOOL, I64, VOID, inline, kernel, reads, writes
from ps.kernels.unsafe.pointers import ints_at, prefetch, uint32s_at
from ps.layout import BUCKETS

# These are the fields of a descriptor.
ENTRIES = 0  # The address of the entries.
SIZE = 1  # Their number. It is 0 for a `RowRange`, which has only COUNT and START.
OLD_ENTRIES = 2  # The address of the entries that a growing index is leaving.
OLD_SIZE = 3  # Their number, or 0 if the index is not growing.
MOVED = 4  # The ids whose home is among the first MOVED old entries are in the new ones.
RECORDS = 5  # The address of the records.
COUNT = 6  # The number of rows.
START = 7  # The id of a `RowRange`'s first row.
FIELDS = 8

# A lookup compares this many entries at once, without wrapping, so each array is followed by as
# many more, which stay empty.
WINDOW = 5

# These stand in place of a slot, for an id that has no row and for one that may not have one yet.
MISSING, REJECTED = -1, -2

_AHEAD = 48  # Memory is prefetched this many ids before its use.

# This is a descriptor's fields up to MOVED, copied so that the compiler keeps them in registers.
_Arrays: TypeAlias = tuple[int, int, int, int, int]


@inline
def _arrays(index: Ints) -> _Arrays:
    return index[ENTRIES], index[SIZE], index[OLD_ENTRIES], index[OLD_SIZE], index[MOVED]


@inline
def _array_of(arrays: _Arrays, id_: int) -> tuple[int, int]:
    """The address and size of the array of entries in which the id belongs."""
    entries, size, old_entries, old_size, moved = arrays
    if old_size and position(hash_id(id_), old_size) >= moved:
        return old_entries, old_size
    return entries, size


@inline
def _home(entries: int, size: int, id_: int) -> int:
    return entries + position(hash_id(id_), size) * ENTRY_BYTES


@inline
def _next(entries: int, size: int, entry: int) -> int:
    return entry + ENTRY_BYTES if entry + ENTRY_BYTES < entries + size * ENTRY_BYTES else entries


@inline
def _slot(entry: int) -> int:
    return np.int64(uint32s_at(entry + 8)[0]) - 1  # type: ignore[return-value]


@inline
def _fill(entry: int, id_: int, slot: int) -> None:
    ints_at(entry)[0] = id_
    uint32s_at(entry + 8)[0] = slot + 1


@inline
def _probe_from(entries: int, size: int, entry: int, id_: int) -> int:
    """This ends because `HashIndex` never lets an array fill up."""
    while ints_at(entry)[0] != id_ and _slot(entry) != MISSING:
        entry = _next(entries, size, entry)
    return entry


@inline
def _probe(arrays: _Arrays, id_: int) -> int:
    """The address of the id's entry, or of the empty one where it would go."""
    entries, size = _array_of(arrays, id_)
    return _probe_from(entries, size, _home(entries, size, id_), id_)


@inline
def _search_window(home: int, id_: int) -> int:
    """The id's slot if its entry is close to home, as nearly all are, and otherwise MISSING.

    No branch could predict how close, so there is none.
    """
    found = 0
    for place in range(WINDOW):
        entry = home + place * ENTRY_BYTES
        found |= (_slot(entry) + 1) & -int(ints_at(entry)[0] == id_)
    return found - 1


@inline
def _search_fully(arrays: _Arrays, home: int, id_: int) -> int:
    """The slot of an id that is not in its window, or MISSING."""
    entries, size, old_entries, old_size, _ = arrays
    if np.uint64(home - old_entries) < np.uint64(old_size * ENTRY_BYTES):
        entries, size = old_entries, old_size
    if home + WINDOW * ENTRY_BYTES >= entries + size * ENTRY_BYTES:
        return _slot(_probe_from(entries, size, home, id_))
    lowest = 0
    for place in range(WINDOW):
        lowest = min(lowest, _slot(home + place * ENTRY_BYTES))
    if lowest == MISSING:  # The probe would end inside the window.
        return MISSING
    return _slot(_probe_from(entries, size, home + WINDOW * ENTRY_BYTES, id_))


@inline
def _prefetch_window(home: int) -> None:
    prefetch(home)
    prefetch(home + WINDOW * ENTRY_BYTES - 1)


@inline
def _prefetch_home(arrays: _Arrays, id_: int) -> None:
    entries, size = _array_of(arrays, id_)
    _prefetch_window(_home(entries, size, id_))


@inline
def _find_homes(arrays: _Arrays, ids: Ints, homes: Ints) -> None:
    """Hashing vectorises in a loop of its own."""
    if arrays[OLD_SIZE]:
        for i in range(len(ids)):
            entries, size = _array_of(arrays, ids[i])
            homes[i] = _home(entries, size, ids[i])
    else:
        for i in range(len(ids)):
            homes[i] = _home(arrays[ENTRIES], arrays[SIZE], ids[i])


@inline
def _find_hashed(arrays: _Arrays, ids: Ints, owned: NDArray[np.bool_], slots: Ints) -> int:
    """As `find`, for one `HashIndex`. Until an id has its slot, its place holds its home.

    An id that is not in its window may need the next cache line. So it waits, while that line is
    prefetched, until the next such id comes or the ids end.
    """
    _find_homes(arrays, ids, slots)
    for home in slots[:_AHEAD]:
        _prefetch_window(home)
    count, absent, waiting = len(ids), 0, -1
    for i in range(count + 1):
        if i < count:
            _prefetch_window(slots[np.uint64(min(i + _AHEAD, count - 1))])
            slot = _search_window(slots[i], ids[i])
            if slot != MISSING:
                slots[i] = slot
                continue
            prefetch(slots[i] + 2 * WINDOW * ENTRY_BYTES)
        if waiting >= 0:
            slots[waiting] = slot = _search_fully(arrays, slots[waiting], ids[waiting])
            if slot == MISSING:
                if not owned[bucket(hash_id(ids[waiting]))]:
                    return -1 - waiting
                absent += 1
        waiting = i
    return absent


@inline
def _check_counts(indexes: Ints, counts: Ints, total: int) -> None:
    if len(counts) != len(indexes):
        raise ValueError("there must be one count for each index")
    for count in counts:
        if not 0 <= count <= total:
            raise ValueError("the counts do not add up to the number of rows")
        total -= count
    if total:
        raise ValueError("the counts do not add up to the number of rows")


@kernel(I64(reads(I64), reads(I64), reads(I64), reads(BOOL), writes(I64), writes(I64)))
def find(
    indexes: Ints, counts: Ints, ids: Ints, owned: NDArray[np.bool_], slots: Ints, missing: Ints
) -> int:
    """Look up `counts[i]` ids in the index whose descriptor is at the address `indexes[i]`.

    `missing[i]` becomes the number of them that are MISSING. Returns the sum of `missing`, or
    `-1 - i` if `ids[i]` does not belong on this shard.
    """
    _check_counts(indexes, counts, len(ids))
    if len(owned) != BUCKETS:
        raise ValueError("`owned` must have a flag for each bucket")
    start = total = 0
    for part in range(len(counts)):
        index, stop, absent = ints_at(indexes[part]), start + counts[part], 0
        if index[SIZE] == 0:
            for i in range(start, stop):
                id_ = ids[i]
                if not index[START] <= id_ < index[START] + index[COUNT]:
                    return -1 - i
                slots[i] = id_ - index[START]
        else:
            absent = _find_hashed(_arrays(index), ids[start:stop], owned, slots[start:stop])
            if absent < 0:
                return absent - start
        missing[part] = absent
        total += absent
        start = stop
    return total


@kernel(VOID(writes(I64), reads(I64), I64, writes(I64)))
def insert(index: Ints, ids: Ints, tag: int, slots: Ints) -> None:
    """Give each MISSING id its slot, a new one if need be. There must be room."""
    arrays, records = _arrays(index), ints_at(index[RECORDS])
    for i in range(len(ids)):
        if i + _AHEAD < len(ids) and slots[i + _AHEAD] == MISSING:
            _prefetch_home(arrays, ids[i + _AHEAD])
        if slots[i] != MISSING:
            continue
        entry = _probe(arrays, ids[i])
        if _slot(entry) == MISSING:
            slot = index[COUNT]
            _fill(entry, ids[i], slot)
            records[2 * slot], records[2 * slot + 1] = ids[i], tag
            index[COUNT] += 1
        slots[i] = _slot(entry)


@inline
def _first_empty(entries: int, size: int, place: int) -> int:
    """The number of the first empty entry from `place` on, or `size` if there is none."""
    while place < size and _slot(entries + place * ENTRY_BYTES) != MISSING:
        place += 1
    return min(place, size)


@inline
def _reinsert(arrays: _Arrays, start: int, stop: int) -> None:
    """Empty the old entries from `start` up to `stop`, and put each id where it now belongs."""
    for place in range(start, stop):
        entry = arrays[OLD_ENTRIES] + place * ENTRY_BYTES
        id_, slot = ints_at(entry)[0], _slot(entry)
        if slot != MISSING:
            _fill(entry, 0, MISSING)
            _fill(_probe(arrays, id_), id_, slot)


@kernel(I64(writes(I64), I64))
def move_entries(index: Ints, count: int) -> int:
    """Advance MOVED by at least `count` old entries, or to their end.

    The sweep stops only at an empty entry, so that it cuts no id off from its home. Ids whose probe
    wrapped around the end stay at the front of the old array until the last call. Returns how many
    entries those take; the rest, up to MOVED, are empty.
    """
    old_entries, old_size, start = index[OLD_ENTRIES], index[OLD_SIZE], index[MOVED]
    index[MOVED] = stop = _first_empty(old_entries, old_size, start + count)
    if stop == old_size:
        _reinsert(_arrays(index), 0, _first_empty(old_entries, start, 0))
    _reinsert(_arrays(index), start, stop)
    return _first_empty(old_entries, old_size, 0)


@inline
def _entry_of(arrays: _Arrays, id_: int) -> int:
    """As `_probe`, for an id that has a row. It takes no branch if the entry is close to home."""
    entries, size = _array_of(arrays, id_)
    home, found = _home(entries, size, id_), 0
    for place in range(WINDOW):
        entry = home + place * ENTRY_BYTES
        found |= entry & -int((ints_at(entry)[0] == id_) & (_slot(entry) != MISSING))
    return found or _probe_from(entries, size, home, id_)


@inline
def _prefetch_cluster(arrays: _Arrays, id_: int) -> None:
    """Erasing reads on to the next empty entry, which often lies beyond the window."""
    entries, size = _array_of(arrays, id_)
    home = _home(entries, size, id_)
    for offset in (0, 64, 128):
        prefetch(home + offset)


@inline
def _erase(arrays: _Arrays, id_: int) -> None:
    """Empty the id's entry, and shift later ones back so that no tombstones build up."""
    entries, size = _array_of(arrays, id_)
    hole = _entry_of(arrays, id_)
    entry = _next(entries, size, hole)
    while _slot(entry) != MISSING:
        home = _home(entries, size, ints_at(entry)[0])
        # It may move unless its home lies after the hole. No branch could predict which, so it is
        # copied either way: what stays a hole is overwritten later.
        stays = np.uint64(entry - home) < np.uint64(entry - hole)
        _fill(hole, ints_at(entry)[0], _slot(entry))
        hole = hole if stays else entry
        entry = _next(entries, size, entry)
    _fill(hole, 0, MISSING)


@kernel(I64(I64, reads(I64), writes(I64)))
def find_movers(rows: int, slots: Ints, movers: Ints) -> int:
    """List the last rows that stay when the sorted `slots` go. Returns their number, or -1."""
    left, before, count = rows - len(slots), -1, 0
    following = left
    for slot in slots:
        if not before < slot < rows or len(movers) < len(slots):
            return -1
        before = slot
    for slot in slots:
        while following < slot:
            movers[count], count, following = following, count + 1, following + 1
        following += following == slot
    while following < rows:
        movers[count], count, following = following, count + 1, following + 1
    return count


@kernel(I64(writes(I64)))
def keep_distinct(slots: Ints) -> int:
    """Move one of each of the sorted slots to the front, but no negative one, and count them."""
    count, before = 0, -1
    for i in range(len(slots)):
        slots[count] = slot = slots[i]
        count += slot > before
        before = max(slot, before)
    return count


@kernel(VOID(writes(I64), reads(I64), reads(I64), writes(I64)))
def remove(index: Ints, slots: Ints, movers: Ints, ids: Ints) -> None:
    """Forget the rows in `slots`, and renumber row `movers[i]` as `slots[i]`. `ids` is scratch."""
    arrays, records = _arrays(index), ints_at(index[RECORDS])
    for i in range(len(slots)):
        ids[i] = records[2 * slots[i]]  # In a loop of their own, these misses overlap.
    for i in range(-_AHEAD, len(slots)):
        if i + _AHEAD < len(slots):
            _prefetch_cluster(arrays, ids[i + _AHEAD])
        if i >= 0:
            _erase(arrays, ids[i])
    for i in range(-_AHEAD, len(movers)):
        if i + _AHEAD < len(movers):
            _prefetch_home(arrays, records[2 * movers[i + _AHEAD]])
            prefetch(index[RECORDS] + slots[i + _AHEAD] * RECORD_BYTES)
        if i < 0:
            continue
        id_, slot = records[2 * movers[i]], slots[i]
        _fill(_entry_of(arrays, id_), id_, slot)
        records[2 * slot], records[2 * slot + 1] = id_, records[2 * movers[i] + 1]
    index[COUNT] -= len(slots)


@inline
def _check_slots(indexes: Ints, counts: Ints, slots: Ints) -> None:
    _check_counts(indexes, counts, len(slots))
    start = 0
    for part in range(len(counts)):
        own, rows, beyond = slots[start : start + counts[part]], ints_at(indexes[part])[COUNT], 0
        for i in range(len(own)):
            beyond |= own[i] >= rows
        if beyond:
            raise ValueError("a slot is beyond the last row of its index")
        start += counts[part]


@kernel(VOID(reads(I64), reads(I64), reads(I64), reads(I64), I64))
def touch(
    indexes: Ints, counts: Ints, slots: Ints, steps: Ints, checkpoint_generation: int
) -> None:
    """Note in their tags that `counts[i]` rows of the i-th index were written at `steps[i]`."""
    _check_slots(indexes, counts, slots)
    if len(steps) != len(indexes):
        raise ValueError("there must be one step for each index")
    generation = (checkpoint_generation & GENERATION_MASK) << GENERATION_SHIFT
    start = 0
    for part in range(len(counts)):
        index, stop = ints_at(indexes[part]), start + counts[part]
        if index[SIZE]:
            tags = index[RECORDS] + 8
            for i in range(start, stop):
                if i + _AHEAD < stop:
                    prefetch(tags + slots[i + _AHEAD] * RECORD_BYTES)
                if slots[i] >= 0:
                    tag = ints_at(tags + slots[i] * RECORD_BYTES)
                    step = max(steps[part], tag[0] >> STEP_SHIFT)
                    uses = min((tag[0] & USES_MASK) + 1, USES_MASK)
                    tag[0] = step << STEP_SHIFT | generation | uses
        start = stop
