"""Chooses whether a parameter is spread over all shards, or on which one it lives."""

from collections.abc import Iterable

from ps.layout import SPREAD
from ps.protocol.catalog import Entry
from ps.protocol.spec import Spec

SPLIT_BYTES = 1 << 20  # By default, a parameter whose weights take this much is spread.


class Placer:
    """Places parameters so as to balance the bytes of those that shards hold whole."""

    def __init__(self, shards: int, entries: Iterable[Entry] = ()) -> None:
        """`entries` are in place already. Those whose home is beyond `shards` do not count."""
        self._bytes = [0] * shards
        for entry in entries:
            self.add(entry)

    def add(self, entry: Entry) -> Entry:
        """Counts an entry towards the load of its home, and returns it."""
        if 0 <= entry.home < len(self._bytes):
            self._bytes[entry.home] += entry.spec.rows * entry.spec.row_bytes
        return entry

    def fits(self, entry: Entry) -> bool:
        """Returns whether its home exists or, if it is spread, every shard gets some of it."""
        if entry.home == SPREAD:
            return entry.spec.is_table or entry.spec.rows >= len(self._bytes)
        return entry.home < len(self._bytes)

    def place(self, spec: Spec, split_bytes: int = SPLIT_BYTES) -> Entry:
        """Spreads tables and what is large, and puts the rest on the shard with the least load."""
        spread, large = Entry(spec, SPREAD), 4 * spec.rows * spec.width >= split_bytes
        if spec.is_table or (large and spec.may_split and self.fits(spread)):
            return spread
        return Entry(spec, self._bytes.index(min(self._bytes)))

    def keep_or_place(self, spec: Spec, home: int) -> Entry:
        """Leaves it at that home, unless its optimizer needs it whole on one shard."""
        if home == SPREAD and not (spec.is_table or spec.may_split):
            return self.add(self.place(spec))
        return Entry(spec, home)

    def place_restored(self, spec: Spec, saved_home: int) -> Entry:
        """What was spread when it was saved is spread again, if there are rows for all shards."""
        return self.add(self.place(spec, 0 if saved_home == SPREAD else SPLIT_BYTES))
