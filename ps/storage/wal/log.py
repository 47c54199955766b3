"""One shard's write-ahead log and snapshots."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ps.arrays import Bytes
from ps.errors import Error, LimitError, StorageError
from ps.storage.chunks import Chunk, ChunkWriter
from ps.storage.fs.folder import Folder
from ps.storage.fs.reserve import Reserve
from ps.storage.wal.inventory import Inventory
from ps.storage.wal.manifest import StoredSnapshot
from ps.storage.wal.segments import OVERHEAD, SegmentWriter, read_segment, record_bytes

__all__ = ["SnapshotWriter", "StoredSnapshot", "WriteAheadLog"]

_LEAST_ROOM = 256 << 10
_LEAST_RESERVE = 1 << 20  # This is for essential records, heads, and the start of an incarnation.
_RECORDS_AHEAD = 4  # room is kept for this many more records of the latest size,
_MOST_AHEAD = 256 << 20  # but for no more bytes than this


class WriteAheadLog:
    """Open it, load `snapshot`, exhaust `replay()`, then append.

    Every incarnation needs a higher `epoch` than any before it in this folder, even with `fresh`.
    One thread calls at a time, except for `check_owner`, `headroom`, `log_bytes`, `set_aside`,
    `set_limit` and the methods of a `SnapshotWriter`.

    An *essential* record is a small one that saving, or finishing what is under way, depends on.
    It is exempt from the limit, and on a full disk it draws on the reserve.
    """

    def __init__(
        self, folder: Folder, epoch: int, *, sync: bool, fresh: bool, segment_bytes: int = 64 << 20
    ) -> None:
        self._segment_bytes = segment_bytes
        self._least_room = min(_LEAST_ROOM, segment_bytes)
        self._writer: SegmentWriter | None = None
        self._spoiled = False  # a failed append may have left a whole record behind
        self._logged = self._compacted = 0  # bytes
        self._limit = sys.maxsize
        # Called before a record of that size is taken beyond the limit, or is refused with that
        # error for lack of room. It may raise something else, which leaves the log as it was.
        self.on_shortage: Callable[[int, LimitError | None], None] = lambda size, error: None
        reserve = Reserve(folder, min(_LEAST_RESERVE, segment_bytes))
        self._files = Inventory(folder, epoch, sync, reserve)
        self._owner = self._files.owner
        if fresh:
            self._start(0)
        else:
            self._files.load()

    @property
    def snapshot(self) -> StoredSnapshot | None:
        snapshot = self._files.head.snapshot
        return snapshot and replace(snapshot, reading=self._files.blaming_successor)

    @property
    def log_bytes(self) -> int:
        """Of the records after the last committed snapshot."""
        return self._logged - self._compacted

    @property
    def closed(self) -> bool:
        """Whether it has been closed, or is known to have been replaced."""
        return not self._owner.held

    def set_aside(self, snapshot_bytes: int) -> int:
        """Holds room for a snapshot of that size, if the disk has it. Never raises.

        Returns how much of the disk is left for the log, with what that takes already. No
        snapshot may be under way.
        """
        files = self._files
        files.reserve.hold(max(snapshot_bytes - files.spare_chunk_bytes, 0))
        return max(files.folder.free_bytes() + files.log_footprint - files.reserve.lacking, 0)

    def set_limit(self, limit: int) -> None:
        """Sets the `log_bytes` from which `on_shortage` is called for every record.

        The log's files get half as much again, and at most two segments, to allocate ahead.
        """
        self._limit = limit
        self._files.log_budget = limit + min(limit // 2, 2 * self._segment_bytes)
        self._files.trim_log()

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
        used = {}
        with files.blaming_successor():
            for segment, end in files.head.spans():
                before = self._logged
                for head, payload in read_segment(files.folder, segment, end):
                    number += 1
                    self._logged += record_bytes(len(head), len(payload))
                    yield head, payload
                used[segment.file] = self._logged - before
            # The last record may never have been acknowledged. Its retry will be, as a duplicate,
            # so from here on it must be as safe as the others.
            if files.sync:
                files.folder.sync([segment.file for segment in segments])
        self._start(number)
        for file, size in used.items():
            files.end_segment(file, size)

    def headroom(self) -> int:
        """The size (head plus payload) up to which the next append meets no shortage."""
        writer = self._writer
        if writer is None or self._must_roll():
            return 0
        return max(0, min(writer.room - OVERHEAD, self._limit - self._logged + self._compacted))

    def reserve(self, nbytes: int, *, essential: bool = False) -> None:
        """Makes sure that the next append of that size has disk space, or raises `LimitError`."""
        if not self._owner.held:
            raise self._owner.give_up()
        if self._logged - self._compacted >= self._limit and not essential:
            self.on_shortage(nbytes, None)
        writer, needed = self._current(), nbytes + OVERHEAD
        if writer.used >= self._segment_bytes and not self._must_roll():
            with suppress(LimitError):  # the room that was promised is still in this segment
                self._roll(min(needed, writer.room), self._least_room)
        if self._current().room >= needed and not self._must_roll():
            return
        if essential:
            self._files.with_reserve(partial(self._make_room, needed, 0))
            return
        try:
            self._files.with_space(partial(self._make_room, needed, self._least_room))
        except LimitError as error:
            self.on_shortage(nbytes, error)
            raise

    def append(self, head: bytes, payload: Bytes, *, essential: bool = False) -> None:
        """After `LimitError` or `StorageError`, the log is as it was before.

        After `FencedError` the record may or may not be in it: only the next epoch can tell.
        """
        self.reserve(len(head) + len(payload), essential=essential)
        writer, size = self._current(), record_bytes(len(head), len(payload))
        ahead = size + max(min(_RECORDS_AHEAD * size, _MOST_AHEAD), self._least_room // 2)
        if writer.room < ahead and not essential:
            self._files.extend(writer, 0, ahead + min(writer.used, self._segment_bytes // 4))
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
            self._files.with_reserve(lambda: self._roll(0, self._current().room))
        logged = self._logged

        def committed() -> None:
            self._compacted = max(self._compacted, logged)

        return SnapshotWriter(self._files, self._current().next, committed)

    def close(self) -> None:
        """Notes where the log ends, so that even damage to its last record will be noticed."""
        if self._writer:
            with suppress(Error):
                self._owner.check()
                self._files.reserve.hold(0)
                self._files.with_reserve(partial(self._files.seal, self._writer.next))
                self._files.sweep(spares=True)
            self._writer.close()
        self._owner.give_up()

    def _current(self) -> SegmentWriter:
        if self._writer is None:
            raise RuntimeError("the log must be replayed to its end before it is written")
        return self._writer

    def _start(self, first: int) -> None:
        def start() -> None:
            self._writer = self._files.start_segment(first, 0, 0)

        self._files.with_reserve(start)
        self._files.sweep()
        self._files.reserve.keep()
        self._files.extend(self._current(), 0, self._least_room)

    def _must_roll(self) -> bool:
        """Whether the head on disk may end the open segment before its next record."""
        return self._spoiled or self._files.in_doubt

    def _make_room(self, needed: int, wanted: int) -> None:
        if self._must_roll():
            self._roll(0, wanted)
        self._files.extend(self._current(), needed, wanted)

    def _roll(self, needed: int, wanted: int) -> None:
        """The old segment keeps its room until something lacks it, so a promise outlives this."""
        old = self._current()
        self._writer = self._files.start_segment(old.next, needed, 0)
        self._spoiled = False
        old.close()
        self._files.end_segment(old.segment.file, old.used)
        with suppress(StorageError):
            self._files.extend(self._writer, 0, wanted)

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
        self.bytes = 0  # Of its chunks, once it is committed.
        self._offered = False  # to a head, after which only a sweep may remove its files

    def write(self, chunk: Chunk) -> None:
        self._files.owner.check()
        with self._files.blaming_successor():
            self._files.with_reserve(lambda: self._chunks.write(chunk), large=True)

    def commit(self, state: dict[str, Any]) -> None:
        """Makes this the snapshot, and retires the one before it and the log up to it."""
        files = self._files

        def install() -> None:
            if files.install(snapshot, self._first):
                self._committed()

        try:
            with files.blaming_successor():
                name = f"snapshot-{self._prefix}.json"
                snapshot = StoredSnapshot(files.folder, name, state, self._chunks.finish())
                files.with_reserve(lambda: snapshot.write(files.sync), large=True)
            self.bytes = sum(entry.bytes for entry in snapshot.entries)
            self._offered = True
            files.with_reserve(install)
        finally:
            self.abort()

    def abort(self) -> None:
        """Never raises, and does no harm after `commit`."""
        if not self._offered:
            self._chunks.abort()
        self._files.end_snapshot(self._prefix)
        with suppress(Error):
            self._files.sweep()
