"""A snapshot on its way to disk, as a shard's own or as its part of a checkpoint."""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from ps.errors import Error, StorageError
from ps.protocol.catalog import ChunkEntry
from ps.protocol.clock import Clock
from ps.storage.chunks import Chunk, ChunkWriter
from ps.storage.fs.folder import Opener
from ps.tables.snapshot import Snapshot

# A save is abandoned once it has made no progress for so many seconds, and sooner if pushes are
# waiting for it. Both are well within a client's default timeout.
STALL_SECONDS = 30.0
BLOCKING_STALL_SECONDS = 10.0
_LONGEST_TICK = 1.5  # A longer gap between two looks is a pause of this process, not of the store.


class SnapshotTask:
    """Writes a snapshot one chunk at a time. One thread calls `advance`, under no lock."""

    def __init__(
        self,
        snapshot: Snapshot,
        chunks: Iterator[Chunk],
        write: Callable[[Chunk], None],
        finish: Callable[[], None],
        abort: Callable[[], None],
    ) -> None:
        self.snapshot, self._chunks = snapshot, chunks
        self._write, self._finish, self._abort = write, finish, abort
        self.done = False  # It has finished, or has removed what it wrote.
        self.cancelled = False
        self.error: Exception | None = None

    def cancel(self, error: Error) -> None:
        """Stops holding up pushes at once. The next `advance` removes what was written."""
        if not (self.done or self.cancelled):
            self.error, self.cancelled = error, True
            self.snapshot.close()

    def advance(self) -> None:
        try:
            if self.error:
                raise self.error
            if (chunk := next(self._chunks, None)) is not None:
                self._write(chunk)
                self.snapshot.note_progress()
                return
            self.snapshot.close()
            if self.error:  # A cancelled snapshot may have ended early.
                raise self.error
            self._finish()
        except Exception as error:
            self.error = self.error or error
            self.snapshot.close()
            self._abort()
        self.done = True


class SaveTask(SnapshotTask):
    """Writes a shard's part of a checkpoint.

    It has a thread of its own, because a call to a store that has stopped answering cannot be
    interrupted, and neither the shard's own snapshots nor the next save may wait behind it.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        names: Mapping[str, str],
        path: str,
        opener: Opener,
        id_: str,
        shard: int,
    ) -> None:
        """`names` gives the name that the checkpoint has for each qualified one."""
        super().__init__(snapshot, snapshot.chunks(), self._write_chunk, self._sync, self._remove)
        self._names, self._path = names, path
        self._open: Callable[[], ChunkWriter] = lambda: ChunkWriter(opener(path), id_, shard, True)
        self._files: ChunkWriter | None = None
        self.entries: list[ChunkEntry] = []  # The files that it has written, once it is done.
        self._seen = 0  # The snapshot's progress at the last look.
        self._looked_at: float | None = None
        self._still = 0.0  # For so many seconds, the progress has not changed.
        self.waited = 0.0  # The sum of all such seconds.
        self.stalled = False  # It was abandoned, and its thread may never come back.

    def start(self, advanced: Callable[[], None]) -> None:
        def run() -> None:
            while not self.done:
                self.advance()
                advanced()

        threading.Thread(target=run, name="shardwell-save", daemon=True).start()

    def watch(self, clock: Clock) -> None:
        """Cancels the save if it has stalled. To be called about once a second, or more often."""
        now, snapshot = clock.monotonic(), self.snapshot
        last, self._looked_at = self._looked_at, now
        if last is None or snapshot.progress != self._seen:
            self._seen, self._still = snapshot.progress, 0.0
            return
        tick = min(now - last, _LONGEST_TICK)
        self._still, self.waited = self._still + tick, self.waited + tick
        seconds = BLOCKING_STALL_SECONDS if snapshot.has_blocked else STALL_SECONDS
        if self._still >= seconds:
            self.stalled = True
            waiting = " while pushes were waiting for it" if snapshot.has_blocked else ""
            self.cancel(
                StorageError(
                    f"the save was abandoned because the storage at {self._path} did not answer "
                    f"for {seconds:g} s{waiting}; save again, or to another place"
                )
            )

    def _write_chunk(self, chunk: Chunk) -> None:
        self._files = self._files or self._open()
        self._files.write(replace(chunk, name=self._names[chunk.name]))

    def _sync(self) -> None:
        if self._files:
            self.entries = self._files.finish(self.snapshot.note_progress)

    def _remove(self) -> None:
        if self._files:
            self._files.abort()
