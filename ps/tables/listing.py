"""Lists a table's ids by ranges of their hashes, while pushes go on.

The index is not ordered by those hashes, so each range takes a pass over all the ids. A pass is cut
into short pieces, between which writers get their turn.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np

from ps.arrays import NO_INTS, Ints
from ps.errors import InvalidError
from ps.layout import BUCKET_HASHES, BUCKETS
from ps.tables.embedding_table import EmbeddingTable
from ps.tables.store import Store

PAGE_IDS = 1 << 21  # A range is chosen to have so many ids, and never has twice as many.
PIECE_SLOTS = 1 << 19

# It keeps writers out and gives the table, or raises if that is no longer the same one.
Reading = Callable[[], AbstractContextManager[Store]]


def list_ids(reading: Reading, buckets: Sequence[int], first: int) -> tuple[Ints, int]:
    """Returns the ids in these buckets from the hash `first` up to another, and that hash."""
    with reading() as table:
        table.spec.check_table("ListIds")
        _check_range(table, buckets, first)
        hashes = PAGE_IDS * table.context.buckets * BUCKET_HASHES // max(len(table), 1)
    while True:
        place, rest = divmod(first % BUCKET_HASHES + max(hashes, 1) - 1, BUCKET_HASHES)
        if place >= len(buckets):
            place, rest = len(buckets) - 1, BUCKET_HASHES - 1
        last = buckets[place] * BUCKET_HASHES + rest
        if (ids := _pass(reading, buckets, first, last)) is not None:
            return ids, last
        hashes //= 2


def _pass(reading: Reading, buckets: Sequence[int], first: int, last: int) -> Ints | None:
    """Returns None if the range has too many ids.

    It goes from the last slot to the first, because a removal moves rows only that way. So it
    misses no row, but may meet one twice.
    """
    wanted, found, count = np.zeros(BUCKETS, np.bool_), [NO_INTS], 0
    wanted[buckets] = True
    with reading() as table:
        assert isinstance(table, EmbeddingTable)
        stop, removals = len(table), table.removals
    while stop > 0:
        start = max(stop - PIECE_SLOTS, 0)
        with reading():
            found.append(table.index.select(slice(start, stop), wanted, first, last))
        if (count := count + len(found[-1])) > 2 * PAGE_IDS:
            return None
        stop = start
    ids = np.concatenate(found[::-1])
    return ids if table.removals == removals else np.unique(ids)


def _check_range(table: Store, buckets: Sequence[int], first: int) -> None:
    rising = len(buckets) and buckets == sorted(set(buckets)) and buckets[-1] < BUCKETS
    if not (rising and table.context.owned[buckets].all() and first // BUCKET_HASHES == buckets[0]):
        raise InvalidError(
            "ListIds takes rising buckets of this shard, and a first_hash within the first of them"
        )
