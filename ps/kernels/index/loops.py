"""The loops of a table's index: open addressing with linear probing, from id to slot.

An index is described by the int64 words below, so that one call can serve many tables. An *entry*
is 12 bytes: an id, and its slot plus one, so that zeroed memory is empty. A *record* is the id and
the tag of the row in a slot; the slots in use are always 0 to COUNT - 1.
"""

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Ints
from ps.kernels.hashing import USES, bucket, hash_id, position
from ps.kernels.index.tags import GENERATION_MASK, GENERATION_SHIFT, STEP_SHIFT, USES_MASK
from ps.kernels.jit import BOOL, I64, VOID, inline, kernel, reads, writes
from ps.kernels.unsafe.pointers import ints_at, prefetch, uint32s_at
from ps.layout import BUCKETS

# SIZE is the number of entries. It is 0 for a piece of a parameter, which holds COUNT rows from
# row START on and needs no index.
ENTRIES, SIZE, RECORDS, COUNT, START = range(5)
WORDS = 5
ENTRY_BYTES, RECORD_BYTES = 12, 16

MISSING, REJECTED = -1, -2  # in place of a slot

_AHEAD = 48
_WINDOW = 5  # entries that a lookup compares at once; an index has more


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
    while ints_at(entry)[0] != id_ and _slot(entry) != MISSING:
        entry = _next(entries, size, entry)
    return entry


@inline
def _probe(entries: int, size: int, id_: int) -> int:
    """The id's entry, or the empty one where it would go."""
    return _probe_from(entries, size, _home(entries, size, id_), id_)


@inline
def _look_up(entries: int, size: int, home: int, id_: int) -> int:
    """The id's slot. It is nearly always close to home, but no branch could predict how close."""
    window, found = min(home, entries + (size - _WINDOW) * ENTRY_BYTES), 0
    for place in range(_WINDOW):
        entry = window + place * ENTRY_BYTES
        found |= (_slot(entry) + 1) & -int(ints_at(entry)[0] == id_)
    return found - 1 if found else _slot(_probe_from(entries, size, home, id_))


@inline
def _prefetch_window(home: int) -> None:
    prefetch(home)
    prefetch(home + _WINDOW * ENTRY_BYTES - 1)


@inline
def _prefetch_home(entries: int, size: int, id_: int) -> None:
    _prefetch_window(_home(entries, size, id_))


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


@kernel(I64(reads(I64), reads(I64), reads(I64), reads(BOOL), writes(I64), writes(I64)), uses=USES)
def find(
    indexes: Ints, counts: Ints, ids: Ints, owned: NDArray[np.bool_], slots: Ints, missing: Ints
) -> int:
    """Look up `counts[i]` ids in the index at address `indexes[i]`, and count those MISSING.

    Returns the sum of `missing`, or -1 - i if the i-th id does not belong on this shard.
    """
    _check_counts(indexes, counts, len(ids))
    if len(owned) != BUCKETS:
        raise ValueError("`owned` must have a flag for each bucket")
    start = total = 0
    for part in range(len(counts)):
        index, stop, absent = ints_at(indexes[part]), start + counts[part], 0
        entries, size = index[ENTRIES], index[SIZE]
        if size == 0:
            for i in range(start, stop):
                id_ = ids[i]
                if not index[START] <= id_ < index[START] + index[COUNT]:
                    return -1 - i
                slots[i] = id_ - index[START]
        else:
            wanted, places = ids[start:stop], slots[start:stop]
            for i in range(len(wanted)):  # by itself, hashing vectorises
                places[i] = _home(entries, size, wanted[i])
            for home in places[:_AHEAD]:
                _prefetch_window(home)
            for i in range(len(wanted)):
                _prefetch_window(places[min(i + _AHEAD, len(wanted) - 1)])
                places[i] = slot = _look_up(entries, size, places[i], wanted[i])
                if slot == MISSING:
                    if not owned[bucket(hash_id(wanted[i]))]:
                        return -1 - start - i
                    absent += 1
        missing[part] = absent
        total += absent
        start = stop
    return total


@kernel(VOID(writes(I64), reads(I64), I64, writes(I64)), uses=USES)
def insert(index: Ints, ids: Ints, tag: int, slots: Ints) -> None:
    """Give each MISSING id its slot, a new one if need be. There must be room."""
    entries, size, records = index[ENTRIES], index[SIZE], ints_at(index[RECORDS])
    for i in range(len(ids)):
        if i + _AHEAD < len(ids) and slots[i + _AHEAD] == MISSING:
            _prefetch_home(entries, size, ids[i + _AHEAD])
        if slots[i] != MISSING:
            continue
        entry = _probe(entries, size, ids[i])
        if _slot(entry) == MISSING:
            slot = index[COUNT]
            _fill(entry, ids[i], slot)
            records[2 * slot], records[2 * slot + 1] = ids[i], tag
            index[COUNT] += 1
        slots[i] = _slot(entry)


@kernel(VOID(reads(I64)), uses=USES)
def rebuild(index: Ints) -> None:
    """Fill empty entries from the records."""
    entries, size, records = index[ENTRIES], index[SIZE], ints_at(index[RECORDS])
    for slot in range(index[COUNT]):
        if slot + _AHEAD < index[COUNT]:
            _prefetch_home(entries, size, records[2 * (slot + _AHEAD)])
        _fill(_probe(entries, size, records[2 * slot]), records[2 * slot], slot)


@inline
def _erase(entries: int, size: int, hole: int) -> None:
    """Close the gap by shifting later entries back, so that no tombstones build up."""
    entry = _next(entries, size, hole)
    while _slot(entry) != MISSING:
        home = _home(entries, size, ints_at(entry)[0])
        stays = hole < home <= entry if hole < entry else home > hole or home <= entry
        if not stays:
            _fill(hole, ints_at(entry)[0], _slot(entry))
            hole = entry
        entry = _next(entries, size, entry)
    _fill(hole, 0, MISSING)


@kernel(VOID(writes(I64), reads(I64), reads(I64)), uses=USES)
def remove(index: Ints, slots: Ints, movers: Ints) -> None:
    """Forget the rows in `slots`, and renumber row `movers[i]` as `slots[i]`."""
    entries, size, records = index[ENTRIES], index[SIZE], ints_at(index[RECORDS])
    for i in range(len(slots)):
        if i + _AHEAD < len(slots):
            _prefetch_home(entries, size, records[2 * slots[i + _AHEAD]])
        _erase(entries, size, _probe(entries, size, records[2 * slots[i]]))
    for i in range(len(movers)):
        if i + _AHEAD < len(movers):
            _prefetch_home(entries, size, records[2 * movers[i + _AHEAD]])
        id_, slot = records[2 * movers[i]], slots[i]
        _fill(_probe(entries, size, id_), id_, slot)
        records[2 * slot], records[2 * slot + 1] = id_, records[2 * movers[i] + 1]
    index[COUNT] -= len(slots)


@kernel(VOID(reads(I64), reads(I64), reads(I64), reads(I64), I64), uses=(*USES, "index/tags.py"))
def touch(indexes: Ints, counts: Ints, slots: Ints, steps: Ints, era: int) -> None:
    """Note in their tags that these rows were written at `steps[i]`."""
    _check_counts(indexes, counts, len(slots))
    if len(steps) != len(indexes):
        raise ValueError("there must be one step for each index")
    start = 0
    for part in range(len(counts)):
        largest, own = -1, slots[start : start + counts[part]]
        for i in range(len(own)):
            largest = max(largest, own[i])
        if largest >= ints_at(indexes[part])[COUNT]:
            raise ValueError("a slot is beyond the last row of its index")
        start += counts[part]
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
                    tag[0] = step << STEP_SHIFT | (era & GENERATION_MASK) << GENERATION_SHIFT | uses
        start = stop
