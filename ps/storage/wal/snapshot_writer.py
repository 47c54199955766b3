"""Writing a snapshot into a shard's folder, where it replaces the start of the log."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ps.errors import Error
from ps.storage.chunks import Chunk, ChunkWriter
from ps.storage.wal.inventory import Inventory
from ps.storage.wal.manifest import StoredSnapshot


class SnapshotWriter:
    """Writes the snapshot of the records before `position`. If it fails, it harms nothing.

    One thread uses it, while another may go on writing to the log.
    """

    def __init__(self, files: Inventory, position: int, committed: Callable[[], None]) -> None:
        self._files = files
        self.position = position
        self._committed = committed
        self._prefix = files.begin_snapshot()
        self._chunks = ChunkWriter(files.folder, self._prefix, 0, files.sync, files.recycle_chunk)
        self.bytes = 0  # This is the size of its chunks, once it is committed.
        # Once a manifest may name its files, only a sweep may remove them.
        self._offered = False

    def write(self, chunk: Chunk) -> None:
        self._files.owner.check()
        with self._files.blaming_successor():
            self._files.with_reserve(lambda: self._chunks.write(chunk), large=True)

    def commit(self, state: dict[str, Any]) -> None:
        """Makes this the snapshot, and retires the one before it and the log up to it."""
        files = self._files

        def install() -> None:
            if files.install(snapshot):
                self._committed()

        try:
            with files.blaming_successor():
                name, entries = f"snapshot-{self._prefix}.json", self._chunks.finish()
                snapshot = StoredSnapshot(files.folder, name, self.position, state, entries)
                files.with_reserve(lambda: snapshot.write(files.sync), large=True)
            self.bytes = sum(entry.bytes for entry in snapshot.entries)
            self._offered = True
            files.with_reserve(install)
        finally:
            self.abort()

    def abort(self) -> None:
        """Removes what was written. It never raises, and does no harm after `commit`."""
        if not self._offered:
            self._chunks.abort()
        self._files.end_snapshot(self._prefix)
        with suppress(Error):
            self._files.sweep()
