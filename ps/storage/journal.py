"""One shard's write-ahead log and snapshots."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ps.arrays import Bytes
from ps.errors import Error, LimitError, StorageError
from ps.storage.chunks import Chunk, ChunkWriter
from ps.storage.folder import Folder
from ps.storage.head import Snapshot
from ps.storage.inventory import Inventory
from ps.storage.segments import OVERHEAD, SegmentWriter, read_segment, record_bytes

__all__ = ["Journal", "Snapshot", "SnapshotWriter"]

_LEAST_ROOM = 256 << 10
_RECORDS_AHEAD = 4  # room is kept for this many more records of the latest size,
_MOST_AHEAD = 256 << 20  # but for no more bytes than this


class Journal:
    """Open it, load `snapshot`, exhaust `replay()`, then append.

    Every incarnation needs a higher `epoch` than any before it in this folder, even with `fresh`.
    One thread calls at a time, except for `check_owner`, `headroom`, `log_bytes` and the methods
    of a `SnapshotWriter`.
    """

    def __init__(
        self, folder: Folder, epoch: int, *, sync: bool, fresh: bool, segment_bytes: int = 64 << 20
    ) -> None:
        self._segment_bytes = segment_bytes
        self._least_room = min(_LEAST_ROOM, segment_bytes)
        self._writer: SegmentWriter | None = None
        self._spoiled = False  # a failed append may have left a whole record behind
        self._logged = self._compacted = 0  # bytes
        self._files = Inventory(folder, epoch, sync)
        self._owner = self._files.owner
        if fresh:
            self._start(0)
        else:
            self._files.load()

    @property
    def snapshot(self) -> Snapshot | None:
        snapshot = self._files.head.snapshot
        return snapshot and replace(snapshot, reading=self._files.blaming_successor)

    @property
    def log_bytes(self) -> int:
        """Of the records after the last committed snapshot."""
        return self._logged - self._compacted

    def check_owner(self) -> None:
        """Raises only `FencedError`: a record may be in the log, so nothing may imply a refusal."""
        try:
            self._owner.check()
        except (LimitError, StorageError) as error:
            raise self._owner.give_up() from error

    def replay(self) -> Iterator[tuple[bytes, Bytes]]:
        """The records after the snapshot. Each payload is valid until the next is asked for."""
        if self._writer:
            return
        files, segments = self._files, self._files.head.segments
        number, self._logged = segments[0].first, 0
        with files.blaming_successor():
            for segment, end in files.head.spans():
                for head, payload in read_segment(files.folder, segment, end):
                    number += 1
                    self._logged += record_bytes(len(head), len(payload))
                    yield head, payload
            # The last record may never have been acknowledged. Its retry will be, as a duplicate,
            # so from here on it must be as safe as the others.
            if files.sync:
                files.folder.sync([segment.file for segment in segments])
        self._start(number)

    def headroom(self) -> int:
        """The size (head plus payload) up to which the next append cannot lack disk space."""
        writer = self._writer
        return 0 if writer is None or self._must_roll() else max(0, writer.room - OVERHEAD)

    def reserve(self, nbytes: int) -> None:
        """Raises `headroom()` to `nbytes`, or raises `LimitError`."""
        if not self._owner.held:
            raise self._owner.give_up()
        if self._must_roll():
            self._roll()
        writer = self._current()
        if writer.room < nbytes + OVERHEAD:
            self._files.with_space(lambda: writer.allocate(nbytes + OVERHEAD, self._least_room))

    def append(self, head: bytes, payload: Bytes) -> None:
        """After `LimitError` or `StorageError`, the log is as it was before.

        After `FencedError` the record may or may not be in it: only the next epoch can tell.
        """
        if self._current().used >= self._segment_bytes:
            with suppress(LimitError):  # the room that was promised is still in this segment
                self._roll()
        self.reserve(len(head) + len(payload))
        writer, size = self._current(), record_bytes(len(head), len(payload))
        ahead = size + max(min(_RECORDS_AHEAD * size, _MOST_AHEAD), self._least_room // 2)
        if writer.room < ahead:
            writer.allocate(0, ahead + min(writer.used, self._segment_bytes // 4))
        try:
            writer.append(head, payload)
        except Error:
            self._withdraw(writer)
            raise
        self._logged += size
        self.check_owner()

    def begin_snapshot(self) -> "SnapshotWriter":
        """The snapshot must hold the effect of exactly the records appended so far."""
        self._owner.check()
        if self._current().used:
            self._roll()
        logged = self._logged

        def committed() -> None:
            self._compacted = max(self._compacted, logged)

        return SnapshotWriter(self._files, self._current().next, committed)

    def close(self) -> None:
        """Notes where the log ends, so that even damage to its last record will be noticed."""
        if self._writer:
            with suppress(Error):
                self._owner.check()
                self._files.seal(self._writer.next)
                self._files.sweep(spares=True)
            self._writer.close()
        self._owner.give_up()

    def _current(self) -> SegmentWriter:
        if self._writer is None:
            raise RuntimeError("the log must be replayed to its end before it is written")
        return self._writer

    def _start(self, first: int) -> None:
        self._writer = self._files.start_segment(first, 0, self._least_room)
        self._files.sweep()

    def _must_roll(self) -> bool:
        """Whether the head on disk may end the open segment before its next record."""
        return self._spoiled or self._files.in_doubt

    def _roll(self) -> None:
        old = self._current()
        promised = 0 if self._must_roll() else old.room

        def start() -> None:
            self._writer = self._files.start_segment(old.next, promised, self._least_room)

        self._files.with_space(start)
        self._spoiled = False
        old.close()

    def _withdraw(self, writer: SegmentWriter) -> None:
        """Makes sure that no replay sees a refused record, or raises `FencedError`."""
        self._spoiled = True
        try:
            self._files.seal(writer.next)
        except (LimitError, StorageError) as error:
            self.check_owner()
            if not writer.erase():
                raise self._owner.give_up() from error
            self.check_owner()


class SnapshotWriter:
    """Used from one thread, while appends go on in another. A failed one harms nothing."""

    def __init__(self, files: Inventory, first: int, committed: Callable[[], None]) -> None:
        self._files = files
        self._first = first
        self._committed = committed
        self._prefix = files.begin_snapshot()
        self._chunks = ChunkWriter(files.folder, self._prefix, 0, files.sync, files.recycle_chunk)
        self._offered = False  # to a head, after which only a sweep may remove its files

    def write(self, chunk: Chunk) -> None:
        self._files.owner.check()
        with self._files.blaming_successor():
            self._files.with_space(lambda: self._chunks.write(chunk))

    def commit(self, state: dict[str, Any]) -> None:
        """Makes this the snapshot, and retires the one before it and the log up to it."""
        files = self._files
        try:
            with files.blaming_successor():
                name = f"snapshot-{self._prefix}.json"
                snapshot = Snapshot(files.folder, name, state, self._chunks.finish())
                files.with_space(lambda: snapshot.write(files.sync))
            self._offered = True
            if files.install(snapshot, self._first):
                self._committed()
        finally:
            self.abort()

    def abort(self) -> None:
        """Never raises, and does no harm after `commit`."""
        if not self._offered:
            self._chunks.abort()
        self._files.end_snapshot(self._prefix)
        with suppress(Error):
            self._files.sweep()
