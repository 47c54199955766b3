"""Chooses the shard on which a parameter lives."""

from collections.abc import Iterable

from ps.layout import SPREAD
from ps.protocol.catalog import Entry
from ps.protocol.spec import Spec

SPLIT_BYTES = 1 << 20


class Loads:
    """The bytes of the parameters that each shard holds whole."""

    def __init__(self, shards: int, entries: Iterable[Entry] = ()) -> None:
        self._bytes = [0] * shards
        for entry in entries:
            self.add(entry)

    def add(self, entry: Entry) -> Entry:
        if 0 <= entry.home < len(self._bytes):
            self._bytes[entry.home] += entry.spec.rows * entry.spec.row_bytes
        return entry

    def place(self, spec: Spec, split_bytes: int = SPLIT_BYTES) -> Entry:
        """Spread what is large, and put the rest on the shard with the least load."""
        large = 4 * spec.rows * spec.width >= split_bytes and spec.rows >= len(self._bytes)
        if spec.is_table or (large and spec.may_split):
            return Entry(spec, SPREAD)
        return Entry(spec, self._bytes.index(min(self._bytes)))
