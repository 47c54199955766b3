"""Lists a table's ids by ranges of their hashes, while pushes go on.

The index is not ordered by those hashes, so each range takes a pass over all the ids. A pass is cut
into short pieces, between which writers get their turn.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ps.arrays import NO_INTS, Ints, sorted_distinct
from ps.errors import InvalidError
from ps.kernels.index.interface import Index
from ps.layout import BUCKET_HASHES, BUCKETS

PAGE_IDS = 1 << 21  # A range is chosen to have so many ids, and never has twice as many.
PIECE_SLOTS = 1 << 19

# It keeps writers out, or raises if the table is no longer the one that was asked for.
Reading = Callable[[], AbstractContextManager[object]]


class Listable(Protocol):
    """A table of a shard, or of a model server."""

    removals: int

    @property
    def index(self) -> Index: ...


def list_ids(
    table: Listable, reading: Reading, owned: NDArray[np.bool_], buckets: Sequence[int], first: int
) -> tuple[Ints, int]:
    """Returns the ids in these buckets from the hash `first` up to another, and that hash."""
    rising = len(buckets) and buckets == sorted(set(buckets)) and buckets[-1] < BUCKETS
    if not (rising and owned[buckets].all() and first // BUCKET_HASHES == buckets[0]):
        raise InvalidError(
            "ListIds takes rising buckets of this shard, and a first_hash within the first of them"
        )
    hashes = PAGE_IDS * int(owned.sum()) * BUCKET_HASHES // max(len(table.index), 1)
    while True:
        place, rest = divmod(first % BUCKET_HASHES + max(hashes, 1) - 1, BUCKET_HASHES)
        if place >= len(buckets):
            place, rest = len(buckets) - 1, BUCKET_HASHES - 1
        last = buckets[place] * BUCKET_HASHES + rest
        found, count, removals = [NO_INTS], 0, table.removals
        for ids in pieces(table, reading, buckets, first, last):
            found.append(ids)
            if (count := count + len(ids)) > 2 * PAGE_IDS:
                break
        else:
            ids = np.concatenate(found[::-1])
            return ids if table.removals == removals else sorted_distinct(ids), last
        hashes //= 2


def pieces(
    table: Listable, reading: Reading, buckets: Sequence[int], first: int, last: int
) -> Iterator[Ints]:
    """Yields the ids in these buckets and this range of hashes, in one pass.

    It goes from the last slot to the first, because a removal moves rows only that way. So it
    misses no row, but may meet one twice.
    """
    wanted = np.zeros(BUCKETS, np.bool_)
    wanted[buckets] = True
    with reading():
        stop = len(table.index)
    while stop > 0:
        start = max(stop - PIECE_SLOTS, 0)
        with reading():
            ids = table.index.select(slice(start, stop), wanted, first, last)
        yield ids
        stop = start
