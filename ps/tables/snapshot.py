"""Reads a shard's stores as they were at one instant, in bounded memory, while pushes go on.

A table's rows are copied on write: a push first sets aside those of its rows that have not been
read yet. Everything else is copied at once if it is small; otherwise it is read first, and those
who would write to it wait.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ps.arrays import NO_INTS, Ints, sorted_distinct
from ps.errors import Error
from ps.layout import Layout, buckets_of
from ps.protocol.spec import Spec
from ps.storage.checkpoint.manifest import Checkpoint
from ps.storage.chunks import Chunk, read_chunk
from ps.tables.context import StoreContext
from ps.tables.cursor import TableCursor
from ps.tables.eviction import evicts
from ps.tables.store import RECORD_BYTES, Store

_LEAST_COPY = 4 << 20  # However small the shard, a snapshot may copy this much at once.


class BaseCheckpoint(NamedTuple):
    """The checkpoint that an increment builds on."""

    open: Callable[[], Checkpoint]  # This may be slow, so it is not called under the lock.
    generation: int | None  # None if any row may differ from the base's, whatever its tag says.
    names: Container[str]  # The qualified names that build on it. All others are read whole.


class Snapshot:
    """The contents of some stores at the instant when it was made, as a stream of chunks.

    `lock` keeps writers out, and guards all the fields. The snapshot is made under it; `chunks`
    runs outside it and takes it for each piece of work.
    """

    def __init__(
        self,
        context: StoreContext,
        stores: Sequence[Store],
        lock: AbstractContextManager[object],
        base: BaseCheckpoint | None = None,
    ) -> None:
        self._context, self._lock, self._base = context, lock, base
        self._generation = context.checkpoint_generation
        self.progress = 0  # It rises with each chunk that is written, or read from the base.
        self._has_blocked = False
        self._closed = False
        size = sum(store.bytes for store in stores)
        self._chunk_bytes = min(max(size // 64, 256 << 10), 8 << 20)
        self._copied: list[Chunk] = []
        self._unread: dict[Store, None] = {}
        self._shrunk = {store.spec.qualified_name: store.shrunk for store in stores}
        self._cursors: list[TableCursor] = []
        room = max(size // 20, _LEAST_COPY)
        for store in sorted(stores, key=lambda store: store.fixed_bytes):
            room -= store.fixed_bytes
            if room >= 0:
                self._copied.extend(store.fixed_chunks(self._rows_per_chunk(store.spec)))
            else:
                self._unread[store] = None
        try:
            for store in stores:
                if cursor := store.open_cursor():
                    self._cursors.append(cursor)
        except MemoryError:
            self.close()
            raise

    @property
    def has_blocked(self) -> bool:
        """Whether it has held up a write since it last made progress."""
        return self._has_blocked

    def note_progress(self) -> None:
        self.progress += 1
        self._has_blocked = False

    def blocks(self, stores: Iterable[Store]) -> bool:
        """Returns whether a write to these stores must wait for the reader to catch up."""
        unread = self._unread and any(store in self._unread for store in stores)
        if unread or self._aside_bytes() > 3 * self._chunk_bytes:
            self._has_blocked = True
            return True
        return False

    def chunks(self) -> Iterator[Chunk]:
        for store in list(self._unread):
            source = store.fixed_chunks(self._rows_per_chunk(store.spec))
            while True:
                with self._reading():
                    chunk = next(source, None)
                if chunk is None:
                    break
                yield chunk
                yield from self._relieve()
            with self._reading():
                del self._unread[store]
        while self._copied:
            yield self._copied.pop()
            yield from self._relieve()
        for cursor in self._cursors:
            if (base := self._base) and (name := cursor.spec.qualified_name) in base.names:
                since = base.generation
                if evicts(cursor.spec) or since is None or self._shrunk[name] >= since:
                    yield from self._deleted(cursor, base.open())
                # Until here, a row that was removed had to be kept whatever its generation.
                if base.generation is not None:
                    cursor.only_written_in(base.generation, self._generation)
            yield from self._rows(cursor)

    def close(self) -> None:
        """May be called while another thread is in `chunks`, which then raises or ends early."""
        with self._lock:
            self._closed = True
            for cursor in self._cursors:
                cursor.close()
                cursor.take_aside()
            self._cursors, self._unread, self._copied = [], {}, []

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Once the snapshot is closed, rows change and move without its knowledge."""
        with self._lock:
            if self._closed:
                raise Error("the snapshot has been closed")
            yield

    def _rows(self, cursor: TableCursor) -> Iterator[Chunk]:
        count = self._rows_per_chunk(cursor.spec)
        for start in range(0, cursor.slots, count):
            yield from self._relieve()
            with self._reading():
                chunk = cursor.read_range(start, count)
            if chunk:
                yield chunk
        with self._reading():
            cursor.close()
        yield from self._flush(cursor)

    def _deleted(self, cursor: TableCursor, base: Checkpoint) -> Iterator[Chunk]:
        """Yields the base's ids that had gone at the instant. This needs no tombstones."""
        name, owned = cursor.spec.name, self._context.owned
        gone_before = NO_INTS  # A later link than the one at hand has listed these as deleted.
        for link in reversed(base.links_of(name)):
            sources = sources_of(link.manifest.state.layout, owned)
            entries = [e for e in link.manifest.chunks if e.name == name and e.shard in sources]
            listed = [gone_before]
            for entry in entries:
                if entry.kind == "counts":
                    continue
                ids = read_chunk(link.folder, entry).tensors["ids"]
                self.note_progress()
                ids = ids[owned[buckets_of(ids)]]
                if entry.kind == "deleted":
                    listed.append(ids)
                    continue
                ids = ids[~_contains(gone_before, ids)]
                with self._reading():
                    gone = cursor.absent(ids, owned)
                if len(gone):
                    yield Chunk(cursor.spec.qualified_name, "deleted", {"ids": gone})
                yield from self._relieve()
            gone_before = sorted_distinct(np.concatenate(listed))

    def _relieve(self) -> Iterator[Chunk]:
        """Yields rows that pushes have set aside, before these hold up further pushes."""
        while self._aside_bytes() > self._chunk_bytes:
            yield from self._flush(max(self._cursors, key=lambda cursor: cursor.aside_bytes))

    def _flush(self, cursor: TableCursor) -> Iterator[Chunk]:
        with self._reading():
            parts = [chunk.tensors for chunk in cursor.take_aside()]
        if parts:
            joined = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
            del parts
            # A large push sets aside many chunks' worth, and a slow store must still show progress.
            count = max(len(joined["ids"]) // self._rows_per_chunk(cursor.spec), 1)
            pieces = {key: np.array_split(tensor, count) for key, tensor in joined.items()}
            for number in range(count):
                tensors = {key: split[number] for key, split in pieces.items()}
                yield Chunk(cursor.spec.qualified_name, "rows", tensors)

    def _aside_bytes(self) -> int:
        return sum(cursor.aside_bytes for cursor in self._cursors)

    def _rows_per_chunk(self, spec: Spec) -> int:
        return max(self._chunk_bytes // (spec.row_bytes + RECORD_BYTES * spec.is_table), 1)


def sources_of(layout: Layout, owned: NDArray[np.bool_]) -> set[int]:
    """Returns the shards that held any of the `owned` buckets under another layout."""
    return set(layout.owner_array[owned].tolist())


def _contains(ordered: Ints, ids: Ints) -> NDArray[np.bool_]:
    if not len(ordered):
        return np.zeros(len(ids), np.bool_)
    found: NDArray[np.bool_] = ordered[np.searchsorted(ordered, ids) % len(ordered)] == ids
    return found
