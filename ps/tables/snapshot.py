"""Reads a shard as it was at one instant, in bounded memory, while pushes go on.

A table's rows are copied on write: a push first sets aside those of its rows that have not been
read yet. Everything else is copied at once if it is small; otherwise it is read first, and those
who would write to it wait.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import numpy as np

from ps.arrays import NO_INTS, Ints
from ps.errors import Error
from ps.kernels.index.tags import GENERATION_MASK, GENERATION_SHIFT
from ps.layout import Layout, buckets_of
from ps.storage.checkpoint.manifest import Checkpoint
from ps.storage.chunks import Chunk, read_chunk
from ps.tables.embedding_table import EmbeddingTable
from ps.tables.store import Context, Store

_LEAST_COPY = 4 << 20
_RECORD_BYTES = 16  # A table's row is stored with its id and its tag.
_FILE_BYTES = 8 << 10  # This covers a store's description, and the rounding up to a disk block.
_ABSENT, _PENDING, _READ = range(3)  # what has become of the row that is now in a slot


class Base(NamedTuple):
    """The checkpoint that an increment builds on."""

    open: Callable[[], Checkpoint]  # may be slow, so not for use under the lock
    era: int | None  # None if any row may differ from the base's, whatever its tag says.


class TableCursor:
    """The progress through one table."""

    def __init__(self, table: EmbeddingTable) -> None:
        self.table = table
        self.states = np.full(len(table), _PENDING, np.uint8)
        self.eras: tuple[int, int] | None = None  # if set, rows of other eras are left out
        self.aside: list[Chunk] = []
        self.aside_bytes = 0

    def writing(self, slots: Ints) -> None:
        slots = slots[(slots >= 0) & (slots < len(self.states))]
        pending = slots[self.states.take(slots) == _PENDING]
        if not len(pending):
            return
        pending.sort()  # This and the next line are many times quicker than `np.unique`.
        if chunk := self.read(pending[np.diff(pending, prepend=-1) > 0]):
            self.aside.append(chunk)
            self.aside_bytes += chunk.rows * self.table.spec.row_bytes

    def removing(self, slots: Ints, movers: Ints) -> None:
        self.writing(np.concatenate([slots, movers]))
        gaps = slots[: len(movers)]
        known = gaps < len(self.states)
        self.states[gaps[known]] = self.state_of(movers[known])
        self.states[len(self.table) - len(slots) :] = _ABSENT

    def state_of(self, slots: Ints) -> np.ndarray:
        states = np.full(len(slots), _ABSENT, np.uint8)
        known = (slots >= 0) & (slots < len(self.states))
        states[known] = self.states[slots[known]]
        return states

    def read(self, slots: Ints) -> Chunk | None:
        self.states[slots] = _READ
        if self.eras:
            first, last = self.eras
            age = ((self.table.index.tags[slots] >> GENERATION_SHIFT) - first) & GENERATION_MASK
            slots = slots[age <= last - first]
        if not len(slots):
            return None
        in_a_row = slots[-1] - slots[0] == len(slots) - 1 and (np.diff(slots) == 1).all()
        return self.table.export(slice(slots[0], slots[-1] + 1) if in_a_row else slots)

    def take_aside(self) -> list[Chunk]:
        chunks, self.aside, self.aside_bytes = self.aside, [], 0
        return chunks


class Snapshot:
    """Made under the shard's lock; `chunks` runs outside it and takes it for each piece of work."""

    def __init__(
        self,
        context: Context,
        stores: Sequence[Store],
        lock: AbstractContextManager[object],
        base: Base | None = None,
    ) -> None:
        self._context, self._lock, self._base = context, lock, base
        self._era = context.era
        self.progress = 0  # It rises with each chunk that is written, or read from the base.
        self.has_blocked = False  # Set whenever `blocks` holds up a write.
        self._closed = False
        size = sum(store.bytes for store in stores)
        self._chunk_bytes = min(max(size // 64, 256 << 10), 8 << 20)
        self._walks = [TableCursor(store) for store in stores if isinstance(store, EmbeddingTable)]
        self._copied: list[Chunk] = []
        self._unread: dict[Store, None] = {}
        room = max(size // 20, _LEAST_COPY)
        for store in sorted(stores, key=lambda store: store.fixed_bytes):
            room -= store.fixed_bytes
            if room >= 0:
                self._copied.extend(store.fixed_chunks(self._rows_per_chunk(store)))
            else:
                self._unread[store] = None
        for walk in self._walks:
            walk.table.watchers.append(walk)

    def blocks(self, stores: Iterable[Store]) -> bool:
        """Whether a write to these must wait for the reader to catch up."""
        unread = self._unread and any(store in self._unread for store in stores)
        if unread or self._aside_bytes() > 3 * self._chunk_bytes:
            self.has_blocked = True
            return True
        return False

    def chunks(self) -> Iterator[Chunk]:
        for store in list(self._unread):
            source = store.fixed_chunks(self._rows_per_chunk(store))
            while True:
                with self._reading():
                    chunk = next(source, None)
                if chunk is None:
                    break
                yield chunk
                yield from self._relieve()
            del self._unread[store]
        while self._copied:
            yield self._copied.pop()
            yield from self._relieve()
        for walk in self._walks:
            if self._base:
                if walk.table.evicts or self._base.era is None:
                    yield from self._deleted(walk, self._base.open())
                # Only now: until here, a row that was evicted had to be kept whatever its era.
                if self._base.era is not None:
                    walk.eras = self._base.era, self._era
            yield from self._rows(walk)

    def close(self) -> None:
        """May be called while another thread is in `chunks`, which then raises or ends early."""
        with self._lock:
            self._closed = True
            for walk in self._walks:
                if walk in walk.table.watchers:
                    walk.table.watchers.remove(walk)
                walk.take_aside()
            self._walks, self._unread, self._copied = [], {}, []

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Once the capture is closed, rows change and move without its knowledge."""
        with self._lock:
            if self._closed:
                raise Error("the capture has been closed")
            yield

    def _rows(self, walk: TableCursor) -> Iterator[Chunk]:
        count = self._rows_per_chunk(walk.table)
        for start in range(0, len(walk.states), count):
            yield from self._relieve()
            with self._reading():
                pending = start + np.flatnonzero(walk.states[start : start + count] == _PENDING)
                chunk = walk.read(pending)
            if chunk:
                yield chunk
        with self._reading():
            walk.table.watchers.remove(walk)
        yield from self._flush(walk)

    def _deleted(self, walk: TableCursor, base: Checkpoint) -> Iterator[Chunk]:
        """The base's ids that had gone at the instant. Finding them needs no tombstones."""
        name, owned = walk.table.spec.name, self._context.owned
        gone_before = NO_INTS  # since the link at hand, and so listed already
        for link in reversed(base.chain):
            sources = sources_of(link.manifest.state.layout, owned)
            entries = [e for e in link.manifest.chunks if e.name == name and e.shard in sources]
            listed = [gone_before]
            for entry in entries:
                if entry.kind == "counts":
                    continue
                ids = read_chunk(link.folder, entry).tensors["ids"]
                self.progress += 1
                ids = ids[owned[buckets_of(ids)]]
                if entry.kind == "deleted":
                    listed.append(ids)
                    continue
                ids = ids[~_contains(gone_before, ids)]
                with self._reading():
                    gone = ids[walk.state_of(walk.table.index.find(ids, owned)) == _ABSENT]
                if len(gone):
                    yield Chunk(name, "deleted", {"ids": gone})
                yield from self._relieve()
            gone_before = np.unique(np.concatenate(listed))

    def _relieve(self) -> Iterator[Chunk]:
        while self._aside_bytes() > self._chunk_bytes:
            yield from self._flush(max(self._walks, key=lambda walk: walk.aside_bytes))

    def _flush(self, walk: TableCursor) -> Iterator[Chunk]:
        with self._reading():
            parts = [chunk.tensors for chunk in walk.take_aside()]
        if parts:
            joined = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
            del parts
            # A large push sets aside many chunks' worth, and a slow store must still show progress.
            count = max(len(joined["ids"]) // self._rows_per_chunk(walk.table), 1)
            pieces = {key: np.array_split(tensor, count) for key, tensor in joined.items()}
            for number in range(count):
                tensors = {key: split[number] for key, split in pieces.items()}
                yield Chunk(walk.table.spec.name, "rows", tensors)

    def _aside_bytes(self) -> int:
        return sum(walk.aside_bytes for walk in self._walks)

    def _rows_per_chunk(self, store: Store) -> int:
        return max(self._chunk_bytes // (store.spec.row_bytes + 16 * store.spec.is_table), 1)


def disk_bytes(store: Store) -> int:
    """About the most that a store's chunks take. On disk, bfloat16 is widened to float32."""
    row = 4 * sum(store.spec.columns.values())
    if isinstance(store, EmbeddingTable):
        return len(store) * (row + _RECORD_BYTES) + store.fixed_bytes + _FILE_BYTES
    return len(store) * row + _FILE_BYTES


def sources_of(layout: Layout, owned: np.ndarray) -> set[int]:
    """The shards that held any of these buckets under another layout."""
    return set(layout.owner_array[owned].tolist())


def _contains(ordered: Ints, ids: Ints) -> np.ndarray:
    if not len(ordered):
        return np.zeros(len(ids), np.bool_)
    found: np.ndarray = ordered[np.searchsorted(ordered, ids) % len(ordered)] == ids
    return found
