"""Reading a log from a position while it is being written."""

import threading
import time
from contextlib import suppress

from ps.errors import Error, StorageError
from ps.storage.wal.inventory import Inventory
from ps.storage.wal.segments import Record, Segment, SegmentReader


class CompactedError(Error):
    """A snapshot has replaced what was to be read, so the reader must start from that snapshot."""


class FlushedEnd:
    """The position after a log's last flushed record, which followers wait on.

    So that a flush takes no lock while nobody waits, the writer sets `position` first and then
    calls `wake` if there are `waiters`. A waiter counts itself before it looks at `position`, so
    one of the two always sees the other.
    """

    def __init__(self) -> None:
        self.position = 0
        self.waiters = 0  # It is changed only under `_changed`.
        self._closed = False  # It is guarded by `_changed`.
        self._changed = threading.Condition()

    def wait_beyond(self, position: int, timeout: float | None) -> None:
        """Waits until the record at `position` is flushed, the log is closed or the time is up."""
        start, left = time.perf_counter(), timeout
        with self._changed:
            self.waiters += 1
            try:
                while self.position <= position and not self._closed and self._changed.wait(left):
                    if timeout is not None:
                        left = max(start + timeout - time.perf_counter(), 0)
            finally:
                self.waiters -= 1

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        """Ends every wait, now and in future."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()


class Follower:
    """Hands out a log's flushed records in order. One thread uses it, and must `close` it.

    It reads the log's files, so it holds up neither the writer nor compaction. A file that is
    recycled under it cannot mislead it, because the new records there have another salt.
    """

    def __init__(self, files: Inventory, flushed: FlushedEnd, position: int) -> None:
        self.position = position  # The record with this position is returned next.
        self._files = files
        self._flushed = flushed
        self._reader: SegmentReader | None = None
        self._locate()

    def next(self, timeout: float | None = None) -> Record | None:
        """Returns the next record, or None if none is flushed within `timeout` seconds.

        The payload is the caller's to keep. Raises `CompactedError` if a snapshot has replaced
        the record, and `FencedError` at the end of a log that is closed or known to be replaced.
        """
        flushed, owner = self._flushed, self._files.owner
        if flushed.position <= self.position and owner.held:
            flushed.wait_beyond(self.position, timeout)
        held = owner.held  # It is read first, so that a flush just before the close is not missed.
        if flushed.position <= self.position:
            if not held:
                raise owner.give_up()
            return None
        try:
            return self._read()
        except StorageError:
            # The file is not damaged if compaction or a successor has just taken it away.
            self.close()
            self._locate()
            with suppress(StorageError):
                owner.check()
            raise

    def close(self) -> None:
        """Closes the file that is being read."""
        if self._reader:
            self._reader.close()
            self._reader = None

    def _read(self) -> Record:
        # The segment is looked up for every record, because the open one may hold a withdrawn
        # record at this position.
        segment = self._locate()
        if self._reader is None or self._reader.segment is not segment:
            self.close()
            self._reader = SegmentReader.open(self._files.folder, segment)
        self._reader.skip_to(self.position)
        record = self._reader.next(keep=True)
        if record is None:
            raise self._reader.damage()
        self.position += 1
        return record

    def _locate(self) -> Segment:
        """Returns the segment that holds the next record, or raises `CompactedError`."""
        segments = self._files.manifest.segments
        for segment in reversed(segments):
            if segment.first <= self.position:
                return segment
        self.close()
        raise CompactedError(
            f"record {self.position} of the log in {self._files.folder.path} has been compacted "
            f"into a snapshot; load that snapshot, and read on from position {segments[0].first}"
        )
