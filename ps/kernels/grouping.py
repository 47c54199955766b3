"""Finds which ids of a list are the same, with a scratch hash table of first occurrences.

Nothing here keeps any state, so any number of threads may call it at once. Arrays that do not fit
one another raise `ValueError`, and those of the wrong type raise `TypeError`.
"""

from typing import NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from ps.arrays import NO_FLOATS, Floats, Ints
from ps.kernels import checks
from ps.kernels.backend import Groups
from ps.kernels.hashing import hash_id, position
from ps.kernels.jit import F32, I64, VOID, inline, kernel, reads, writes
from ps.kernels.unsafe.pointers import address_of, prefetch

Words = NDArray[np.int32]
I32 = types.int32

MOST_IDS = 2**30 - 1  # A place in the scratch table has to fit in 32 bits.

_AHEAD = 16


class Distinct(NamedTuple):
    """The distinct ids of a list in order of first occurrence. The list is `ids[places]`."""

    ids: Ints
    places: Ints


def distinct(ids: Ints) -> Distinct:
    """Returns the distinct ones of at most `MOST_IDS` ids, which must not change meanwhile."""
    if len(ids) > MOST_IDS:
        raise ValueError(f"cannot look for duplicates among {len(ids):,} ids")
    found, places = np.empty_like(ids), np.empty_like(ids)
    count = _number(ids, np.empty(table_size(len(ids)), np.int32), found, places)
    return Distinct(found[:count], places)


def transposed(groups: Groups, count: int) -> Groups:
    """Returns, for each member from 0 up to `count`, the groups that have it.

    They are listed in order, and once for each time that they have the member.
    """
    checks.check_groups(groups.bounds, len(groups.members), groups.weights)
    checks.check_indices(groups.members, count)
    bounds, members = np.zeros(count + 2, np.int64), np.empty_like(groups.members)
    weights = NO_FLOATS if groups.weights is None else groups.weights
    moved = np.empty_like(weights)
    _transpose(groups.bounds, groups.members, weights, bounds, members, moved)
    return Groups(bounds[:-1], members, None if groups.weights is None else moved)


def occurrences(ids: Ints) -> Groups:
    """Returns a group for each distinct id, whose members are its positions, in order."""
    found, places = distinct(ids)
    return transposed(Groups(np.arange(len(ids) + 1), places), len(found))


def table_size(ids: int) -> int:
    """Returns the length of the scratch table for lists of up to this many ids."""
    return 4 * ids + 1


_table_size = inline(table_size)


@inline
def _first_occurrence(ids: Ints, i: int, hashed: np.uint64, table: Words, size: int) -> int:
    """Returns where `ids[i]` first occurs, and enters it in the table if that is at `i`.

    Repeats come at random, so only a collision is allowed to cost a branch.
    """
    place = np.uint64(position(hashed, size))
    while True:
        first = min(np.uint32(table[place]), np.uint32(i))  # An empty place holds all ones.
        if ids[first] == ids[np.uint64(i)]:
            table[place] = first
            return np.int64(first)  # type: ignore[return-value]
        place = np.uint64(place + np.uint64(1) if place + np.uint64(1) < size else 0)


@inline
def find_firsts(ids: Ints, hashes: Ints, table: Words, firsts: Ints | Words) -> None:
    """Writes to `firsts`, which may be `hashes` itself, where each id first occurs."""
    size = _table_size(len(ids))
    table[:size] = -1
    for i in range(len(ids)):
        ahead = np.uint64(hashes[min(i + _AHEAD, len(ids) - 1)])
        prefetch(address_of(table) + 4 * position(ahead, size))
        firsts[i] = _first_occurrence(ids, i, np.uint64(hashes[i]), table, size)


@inline
def check_parts(ids: int, counts: Ints, table: Words) -> int:
    """Raises unless the parts fit in so many ids, and each in the table. Returns their total."""
    if ids > MOST_IDS:
        raise ValueError("there are too many ids to look for duplicates")
    total = 0
    for count in counts:
        if not 0 <= count <= ids - total:
            raise ValueError("the parts' counts do not fit the number of ids")
        if _table_size(count) > len(table):
            raise ValueError("the scratch table is too short")
        total += count
    return total


@kernel(I64(reads(I64), reads(I64), writes(I32)))
def first_repeat(ids: Ints, counts: Ints, table: Words) -> int:
    """Returns the position of the first id that its part has had before, or -1.

    The parts lie end to end in `ids`, and `counts` gives their lengths. `table` is scratch memory
    of at least the `table_size` of the longest. Threads that call at once each need their own.
    """
    check_parts(len(ids), counts, table)
    start = 0
    for count in counts:
        size = _table_size(count)
        table[:size] = -1
        for i in range(start, start + count):
            if _first_occurrence(ids, i, hash_id(ids[i]), table, size) != i:
                return i
        start += count
    return -1


@kernel(I64(reads(I64), writes(I32), writes(I64), writes(I64)))
def _number(ids: Ints, table: Words, found: Ints, places: Ints) -> int:
    """Fills in the arrays of a `Distinct`, and returns the number of distinct ids."""
    for i in range(len(ids)):
        places[i] = hash_id(ids[i])
    find_firsts(ids, places, table, places)
    count = 0
    for i in range(len(ids)):
        # An unsigned index spares numba's test for indices that count from the end.
        first = np.uint64(places[i])
        places[i] = count
        places[i] = places[first]
        found[np.uint64(count)] = ids[i]
        count += first == np.uint64(i)
    return count


@kernel(VOID(reads(I64), reads(I64), reads(F32), writes(I64), writes(I64), writes(F32)))
def _transpose(
    bounds: Ints, members: Ints, weights: Floats, starts: Ints, owners: Ints, moved: Floats
) -> None:
    """A counting sort. `starts[m + 1]` is member m's cursor, and ends as the next one's start."""
    for member in members:
        starts[np.uint64(member + 2)] += 1
    total = 0
    for i in range(len(starts)):
        total += starts[i]
        starts[i] = total
    for group in range(len(bounds) - 1):
        for i in range(np.uint64(bounds[group]), np.uint64(bounds[group + 1])):
            cursor = np.uint64(members[i] + 1)
            place = np.uint64(starts[cursor])
            starts[cursor] += 1
            owners[place] = group
            if len(weights):
                moved[place] = weights[i]
