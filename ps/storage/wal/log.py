"""One shard's write-ahead log and snapshots."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

from ps.arrays import Bytes
from ps.errors import Error, InvalidError, LimitError, StorageError
from ps.storage.fs.folder import Folder
from ps.storage.fs.reserve import Reserve
from ps.storage.wal.follower import CompactedError, FlushedEnd, Follower
from ps.storage.wal.inventory import Inventory
from ps.storage.wal.manifest import StoredSnapshot
from ps.storage.wal.segments import OVERHEAD, Record, SegmentWriter, read_segment, record_bytes
from ps.storage.wal.snapshot_writer import SnapshotWriter

__all__ = [
    "CompactedError",
    "Follower",
    "Record",
    "SnapshotWriter",
    "StoredSnapshot",
    "WriteAheadLog",
]

_LEAST_ROOM = 256 << 10  # A segment is allocated at least this far ahead, if the disk allows.
_LEAST_RESERVE = 1 << 20  # This is for essential records, manifests and an incarnation's start.
# Room is kept for this many more records of the latest size, but for no more than so many bytes.
_RECORDS_AHEAD = 4
_MOST_AHEAD = 256 << 20


class WriteAheadLog:
    """A shard's durable state: a snapshot, and the numbered records that follow it.

    Open it, load `snapshot`, exhaust `replay()`, and then write. Every incarnation needs a higher
    `epoch` than any before it in this folder, even with `fresh`, which empties the folder and
    counts positions from 0 again.

    One thread calls at a time. The exceptions are `check_owner`, `headroom`, `set_aside`,
    `set_limit`, `read`, `follow`, the properties, and the methods of a `SnapshotWriter`.

    The records written between two flushes are a *group*, which is kept or withdrawn as a whole.
    A group lies in one segment, because a manifest that starts a new segment promises all records
    of the old one, and a power cut could still take the unsynced ones.

    An *essential* record is a small one that saving, or finishing what is under way, depends on.
    It is exempt from the limit, and on a full disk it draws on the reserve.
    """

    def __init__(
        self, folder: Folder, epoch: int, *, sync: bool, fresh: bool, segment_bytes: int = 64 << 20
    ) -> None:
        self.syncs = 0  # This counts the fsyncs that have made records durable.
        # This is called before a record of that size is taken beyond the limit, or is refused with
        # that error for lack of room. It may raise something else, which leaves the log as it was.
        self.on_shortage: Callable[[int, LimitError | None], None] = lambda size, error: None
        self._sync = sync
        self._segment_bytes = segment_bytes
        self._least_room = min(_LEAST_ROOM, segment_bytes)
        self._limit = sys.maxsize
        self._writer: SegmentWriter | None = None
        self._flushed = FlushedEnd()
        self._flushed_offset = 0  # The flushed records of the open segment end at this byte.
        # A write or sync has failed with this error, so the open segment takes no more records.
        self._segment_failure: Error | None = None
        # The group was withdrawn because its sync failed with this error, which `flush` will raise.
        self._group_failure: Error | None = None
        # These are the bytes of all records that this incarnation has replayed or written, and of
        # those among them that a snapshot has replaced.
        self._logged_bytes = self._compacted_bytes = 0
        reserve = Reserve(folder, min(_LEAST_RESERVE, segment_bytes))
        self._files = Inventory(folder, epoch, sync, reserve)
        self._owner = self._files.owner
        if fresh:
            self._start(0)
        else:
            self._files.load()

    @property
    def snapshot(self) -> StoredSnapshot | None:
        """The last committed snapshot. Once it is replaced, reading may raise `CompactedError`."""
        snapshot = self._files.manifest.snapshot
        return snapshot and replace(snapshot, reading=partial(self._reading, snapshot))

    @property
    def start(self) -> int:
        """The position of the first record that is still in the log."""
        return self._files.manifest.segments[0].first

    @property
    def end(self) -> int:
        """The position that the next record will get. It is known once the log is replayed."""
        return self._current().end

    @property
    def log_bytes(self) -> int:
        """The size of the records after the last committed snapshot."""
        return self._logged_bytes - self._compacted_bytes

    @property
    def closed(self) -> bool:
        """Whether the log has been closed, or is known to have a new owner."""
        return not self._owner.held

    def set_aside(self, snapshot_bytes: int) -> int:
        """Holds room for a snapshot of that size, if the disk has it. Never raises.

        Returns how much of the disk is left for the log, including what the log takes already. No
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

    def replay(self) -> Iterator[Record]:
        """Yields the records after the snapshot. A payload is valid until the next is asked for."""
        if self._writer:
            return
        files, manifest = self._files, self._files.manifest
        end, self._logged_bytes = self.start, 0
        used = {}
        with files.blaming_successor():
            for segment, segment_end in manifest.spans():
                before = self._logged_bytes
                for record in read_segment(files.folder, segment, segment_end):
                    end += 1
                    self._logged_bytes += record_bytes(len(record.header), len(record.payload))
                    yield record
                used[segment.file] = self._logged_bytes - before
            # The last records may never have been acknowledged. Their retries will be, as
            # duplicates, so from here on they must be as safe as the others.
            if self._sync:
                files.folder.sync([segment.file for segment in manifest.segments])
        self._start(end)
        for file, size in used.items():
            files.end_segment(file, size)

    def read(self, position: int) -> Iterator[Record]:
        """Yields the records from `position` that are flushed at the time of this call.

        The payloads and the errors are those of `follow`.
        """
        follower, end = self.follow(position), self._flushed.position

        def records() -> Iterator[Record]:
            with closing(follower):
                while follower.position < end and (record := follower.next()):
                    yield record

        return records()

    def follow(self, position: int) -> Follower:
        """Returns a follower whose first record is the one at `position`.

        Raises `CompactedError` if that is before `start`, and `InvalidError` if it is after `end`.
        """
        end = self.end
        if not 0 <= position <= end:
            raise InvalidError(
                f"the log in {self._files.folder.path} has no position {position}; it ends at {end}"
            )
        return Follower(self._files, self._flushed, position)

    def headroom(self) -> int:
        """Returns the size (header plus payload) up to which the next write meets no shortage."""
        writer = self._writer
        if writer is None or self._must_roll():
            return 0
        below_limit = self._limit - self._logged_bytes + self._compacted_bytes
        return max(0, min(writer.room - OVERHEAD, below_limit))

    def reserve(self, nbytes: int, *, essential: bool = False) -> None:
        """Makes sure that the next write of that size has disk space, or raises `LimitError`."""
        if not self._owner.held:
            raise self._owner.give_up()
        if self._logged_bytes - self._compacted_bytes >= self._limit and not essential:
            self.on_shortage(nbytes, None)
        writer, needed = self._writer or self._current(), nbytes + OVERHEAD
        if writer.end == self._flushed.position:
            if writer.used >= self._segment_bytes and not self._must_roll():
                with suppress(LimitError):  # The room that was promised is still in this segment.
                    self._roll(min(needed, writer.room), self._least_room)
                writer = self._current()
            if writer.room >= needed and not self._must_roll():
                return
        elif failure := self._segment_failure:
            # The record would need a new segment, which must wait until the group is settled.
            raise type(failure)(*failure.args)
        elif writer.room >= needed:
            return
        if essential:
            self._files.with_reserve(partial(self._make_room, needed, 0))
            return
        try:
            self._files.with_space(partial(self._make_room, needed, self._least_room))
        except LimitError as error:
            self.on_shortage(nbytes, error)
            raise

    def write(self, header: bytes, payload: Bytes, *, essential: bool = False) -> int:
        """Adds a record to the group without syncing it, and returns its position.

        After `LimitError`, `StorageError` or an error from `on_shortage`, the record is not in the
        log, and the group's earlier records still await their `flush`. If the file system failed
        the write itself, further writes are refused in the same way until that flush.
        """
        nbytes = len(header) + len(payload)
        self.reserve(nbytes, essential=essential)
        writer, size = self._writer or self._current(), nbytes + OVERHEAD
        ahead = size + max(min(_RECORDS_AHEAD * size, _MOST_AHEAD), self._least_room // 2)
        position, offset = writer.end, writer.used
        if writer.allocated - offset < ahead and not essential:
            self._files.extend(writer, 0, ahead + min(offset, self._segment_bytes // 4))
        try:
            writer.write(header, payload)
        except Error as error:
            # The manifest that withdraws this record promises those before it, so they are synced
            # first. If that fails, this record is withdrawn along with them.
            if self._sync_group(writer):
                self._withdraw(writer, position, offset, error)
            raise
        self._logged_bytes += writer.used - offset
        return position

    def flush(self) -> None:
        """Makes the group durable, checks that the log is still ours, and shows it to followers.

        After `LimitError` or `StorageError`, none of the group's records will ever be replayed.
        After `FencedError` any of them may or may not be in the log: only the next epoch can tell.
        """
        writer, flushed = self._writer or self._current(), self._flushed
        if self._sync and (self._group_failure or not self._sync_group(writer)):
            raise self._drop_group(writer)
        self.check_owner()
        self._flushed_offset, flushed.position = writer.used, writer.end
        if flushed.waiters:
            flushed.wake()

    def append(self, header: bytes, payload: Bytes, *, essential: bool = False) -> int:
        """Writes a record and flushes it. Returns its position."""
        position = self.write(header, payload, essential=essential)
        self.flush()
        return position

    def begin_snapshot(self) -> SnapshotWriter:
        """Starts a snapshot, which must hold the effect of exactly the records before `end`."""
        self._owner.check()
        if self._has_group():
            raise RuntimeError("the log must be flushed before a snapshot begins")
        if self._current().used:
            self._files.with_reserve(lambda: self._roll(0, self._current().room))
        logged = self._logged_bytes

        def committed() -> None:
            self._compacted_bytes = max(self._compacted_bytes, logged)

        return SnapshotWriter(self._files, self.end, committed)

    def begin_erasing(self) -> None:
        """Stops recycling files, and moves on to a segment that holds no earlier data.

        Commit a snapshot that begins after this, and then call `end_erasing`.
        """
        self._owner.check()
        self._files.set_recycling(False)
        self._files.sweep()
        self._files.with_reserve(lambda: self._roll(0, self._current().room))

    def end_erasing(self, *, purge: bool) -> None:
        """Goes back to recycling. With `purge` it first removes all older files, or raises."""
        try:
            if purge:
                self._files.purge()
        finally:
            self._files.set_recycling(True)

    def close(self) -> None:
        """Notes where the flushed records end, so that even damage to the last will be noticed."""
        if self._writer:
            with suppress(Error):
                self._owner.check()
                self._files.reserve.hold(0)
                self._files.with_reserve(partial(self._files.seal, self._flushed.position))
                self._files.sweep(spares=True)
            self._writer.close()
        self._owner.give_up()
        self._flushed.close()

    def _current(self) -> SegmentWriter:
        if self._writer is None:
            raise RuntimeError("the log must be replayed to its end before it is written")
        return self._writer

    def _start(self, position: int) -> None:
        """Opens this incarnation's first segment."""

        def start() -> None:
            self._writer = self._files.start_segment(position, 0, 0)

        self._flushed.position = position
        self._files.with_reserve(start)
        self._files.sweep()
        self._files.reserve.keep()
        self._files.extend(self._current(), 0, self._least_room)

    def _has_group(self) -> bool:
        return self.end != self._flushed.position

    def _must_roll(self) -> bool:
        """Whether the manifest on disk may end the open segment before its next record."""
        return self._segment_failure is not None or self._files.in_doubt

    def _make_room(self, needed: int, wanted: int) -> None:
        # A doubt that arises during a group can wait. It comes from a snapshot's manifest, which
        # leaves the last segment open whether it reached the disk or not.
        if self._must_roll() and not self._has_group():
            self._roll(0, wanted)
        self._files.extend(self._current(), needed, wanted)

    def _roll(self, needed: int, wanted: int) -> None:
        """Moves on to a new segment. All records must have been flushed.

        The old segment keeps its room until something lacks it, so room that `headroom` has
        promised is still to be had afterwards.
        """
        old = self._current()
        self._writer = self._files.start_segment(old.end, needed, 0)
        self._segment_failure, self._flushed_offset = None, 0
        old.close()
        self._files.end_segment(old.segment.file, old.used)
        with suppress(StorageError):
            self._files.extend(self._writer, 0, wanted)

    def _sync_group(self, writer: SegmentWriter) -> bool:
        """Syncs the group, or withdraws it and returns False.

        A failed sync is never tried again, because the kernel may have dropped the pages that it
        could not write, and would then report success.
        """
        try:
            self.syncs += writer.sync()
        except Error as error:
            self._withdraw(writer, self._flushed.position, self._flushed_offset, error)
            self._group_failure = error
            return False
        return True

    def _drop_group(self, writer: SegmentWriter) -> Error:
        """Takes a withdrawn group out of `end` and `log_bytes`, and returns why it failed."""
        failure, self._group_failure = self._group_failure, None
        assert failure is not None
        self._logged_bytes -= writer.used - self._flushed_offset
        writer.rewind(self._flushed.position, self._flushed_offset)
        return failure

    def _withdraw(self, writer: SegmentWriter, position: int, offset: int, cause: Error) -> None:
        """Makes sure that no replay sees the records from `position`, or raises `FencedError`."""
        self._segment_failure = type(cause)(*cause.args)  # Its traceback would keep payloads alive.
        try:
            self._files.seal(position)
        except (LimitError, StorageError) as error:
            self.check_owner()
            if not writer.erase(position, offset):
                raise self._owner.give_up() from error
            self.check_owner()

    @contextmanager
    def _reading(self, snapshot: StoredSnapshot) -> Iterator[None]:
        """Tells damage to a snapshot from a later snapshot or owner having taken its files."""
        with self._files.blaming_successor():
            try:
                yield
            except StorageError as error:
                if self._files.manifest.snapshot is snapshot:
                    raise
                raise CompactedError(
                    f"{snapshot.folder.path}/{snapshot.file} has been replaced by a later "
                    "snapshot; load that one"
                ) from error
