"""A snapshot on its way from the primary to a newcomer."""

import threading
from itertools import chain

from ps.arrays import NO_BYTES, Bytes
from ps.errors import ConflictError
from ps.protocol.clock import Clock
from ps.protocol.codec import to_data
from ps.shard.move import pack_chunk
from ps.shard.replication.link import BackupLink
from ps.shard.writer import Writer
from ps.storage.chunks import Chunk

# Pushes wait for a snapshot that is read too slowly, so a newcomer that stops reading is given up.
_STALL_SECONDS = 10.0


class Rebuild:
    """The shard as it was when the newcomer began to get its records. Make it under the lock."""

    def __init__(self, writer: Writer, clock: Clock) -> None:
        self._writer, self._clock = writer, clock
        state = writer.state
        self.description = to_data(state.describe())
        self._snapshot = state.parameters.open_snapshot(state.parameters.stores, writer.lock)
        staged = [staging.chunks() for staging in state.stagings.values()]
        self._chunks = chain(self._snapshot.chunks(), *staged)
        self._lock = threading.Lock()  # It guards the chunks, and the latest with its number.
        self._latest: tuple[int, Bytes] = -1, NO_BYTES
        self._asked_at = clock.monotonic()
        self.is_open = True  # The writer's lock guards this.
        self.link: BackupLink | None = None

    @property
    def has_stalled(self) -> bool:
        return self.is_open and self._clock.monotonic() - self._asked_at > _STALL_SECONDS

    def chunk(self, number: int) -> Bytes:
        """Returns the next chunk, or the latest one again."""
        with self._lock:
            if number == self._latest[0] + 1:
                with self._writer.overtaking():
                    chunk = self._next_chunk()
                self._latest = number, NO_BYTES if chunk is None else pack_chunk(chunk)
                self._asked_at = self._clock.monotonic()
            if number != self._latest[0]:
                raise ConflictError(f"chunk {number} has been asked for out of turn")
            return self._latest[1]

    def _next_chunk(self) -> Chunk | None:
        chunk = next(self._chunks, None)
        with self._writer.lock:
            if not self.is_open:  # A closed snapshot may have ended early.
                raise ConflictError("the snapshot has been given up")
            self._snapshot.note_progress()
            if chunk is None:
                self.close()
            self._writer.lock.notify_all()
        return chunk

    def close(self) -> None:
        """Stops holding up pushes. It runs under the writer's lock."""
        self.is_open = False
        self._snapshot.close()
        self._writer.state.parameters.forget_snapshot(self._snapshot)
        self._writer.lock.notify_all()
