"""Compacts a shard's log into snapshots of its own, and keeps the log within the disk."""

import logging
import sys
from collections.abc import Callable
from itertools import chain

from ps.errors import Error, FencedError, LimitError, StorageError
from ps.protocol.clock import Clock
from ps.protocol.codec import to_data
from ps.protocol.messages import Wait
from ps.shard.phase import Phase
from ps.shard.snapshot_task import SnapshotTask
from ps.shard.writer import Writer

# The log is compacted once it is this many times the shard's size, and at least LEAST_LOG bytes.
# A higher ratio slows fewer pushes, but takes more disk and makes a recovery replay more.
LOG_RATIO = 1
LEAST_LOG = 64 << 20
# The same goes for the work of replaying it, as the bytes of plain rows that take as long. This
# much takes about as long as starting the process, so a small shard need not compact for less.
LEAST_REPLAY = 1 << 30
RECORD_COST = 32 << 10  # Replaying a record, however small, takes as long as this many bytes.
_RETRY_SECONDS = 10.0
_SURVEY_SECONDS = 1.0
_SHORTEST_LIMIT = 1 << 20

_log = logging.getLogger(__name__)


class Compactor:
    """Decides when the shard takes a snapshot of its own, and writes it.

    The log has a *bound*, which follows from the shard's size, and a *limit*, which is lower on a
    small disk. At the limit, and on a full disk, writes wait for a compaction. If that fails, they
    are refused at the bound, or when the disk has no room for them.

    All methods but `work` run under the writer's lock, which guards the fields. Only the thread
    in `work` changes `_disk` and the figures of the last snapshot, so it needs no lock for that.
    """

    def __init__(
        self, writer: Writer, snapshot_every: float, clock: Clock, wake: Callable[[], None]
    ) -> None:
        """`wake` rouses the thread that calls `work`."""
        self._writer, self._state, self._wal = writer, writer.state, writer.log
        self._parameters, self._lock = writer.state.parameters, writer.lock
        self._snapshot_every, self._clock, self._wake = snapshot_every, clock, wake
        self._tasks: list[SnapshotTask] = []  # These have not ended.
        self.progress = 0  # It rises with each chunk of any of them.
        # The time, the writer's count of writes, and the log's surcharge at the last snapshot.
        self.taken_at = clock.monotonic()
        self._writes = self._surcharge = 0
        self._failure: Exception | None = None  # Why the last one failed, until the next begins.
        self._retry_at = 0.0
        self._pressed = False  # A write has met the limit or a full disk.
        self._excused = 0  # The bound is so much higher from a scaling to the next snapshot.
        self._disk = sys.maxsize  # The last survey of the disk found this much room for the log.
        self._surveyed = (-1, 0)  # The shard then had so many bytes and stores,
        self._snapshot_bytes = 0  # and a snapshot of it would have been this large.
        # The next survey is due at that time, or once the shard or its log is that large.
        self._survey_at = 0.0
        self._survey_bytes = self._survey_log = 0
        self._limit = self._log_limit()
        self._wal.on_shortage = self._on_shortage

    @property
    def idle(self) -> bool:
        """Whether every snapshot that it began has been committed or removed."""
        return not self._tasks

    @property
    def holds_writes(self) -> bool:
        """Whether a write to any of the stores would have to wait for a snapshot."""
        if not self._tasks:
            return False
        stores = self._parameters.stores.values()
        is_long = self._wal.log_bytes >= self._limit
        return is_long or any(task.snapshot.blocks(stores) for task in self._tasks)

    def due(self) -> bool:
        """Returns whether `work` has something to start."""
        return not self._tasks and (self._has_outgrown_survey() or self._snapshot_due())

    def work(self) -> bool:
        """Writes one chunk of each snapshot, or returns False if none is under way or due."""
        self._survey()
        with self._lock:
            self.begin_if_due()
            tasks = list(self._tasks)
        for task in tasks:
            task.advance()
            with self._lock:
                self.progress += 1
                if task.done:
                    self._tasks.remove(task)
                    self._parameters.forget_snapshot(task.snapshot)
                    self._survey_at = 0.0
                    if task.error and not task.cancelled:
                        self._failed(task.error)
                self._lock.notify_all()
        return bool(tasks)

    def begin(self) -> SnapshotTask:
        """Starts a snapshot of the state as it is now."""
        writer, parameters = self._writer, self._parameters
        description = to_data(self._state.describe())
        files = writer.begin_snapshot()
        taken = self._clock.monotonic(), writer.writes, self._total_surcharge()
        log_bytes, position = self._wal.log_bytes, self._state.lineage.position
        self._pressed, self._failure, self._retry_at = False, None, 0.0

        def commit() -> None:
            files.commit(description)
            writer.note_durable(taken[1], position)
            self._excused = 0
            self.taken_at, self._writes, self._surcharge = max(
                taken, (self.taken_at, self._writes, self._surcharge)
            )
            _log.info(
                "shard %d compacted %s bytes of log into a snapshot of %s bytes in %.2f s",
                parameters.context.shard,
                f"{log_bytes:,}",
                f"{files.bytes:,}",
                self._clock.monotonic() - taken[0],
            )

        try:
            snapshot = parameters.open_snapshot(parameters.stores, self._lock)
        except MemoryError:
            files.abort()
            raise
        for earlier in self._tasks:  # The disk need not have room for more than two snapshots.
            earlier.cancel(Error("a later snapshot took its place"))
        staged = [staging.chunks() for staging in self._state.stagings.values()]
        chunks = chain(snapshot.chunks(), *staged)
        task = SnapshotTask(snapshot, chunks, files.write, commit, files.abort)
        self._tasks.append(task)
        self._wake()
        return task

    def try_to_begin(self) -> SnapshotTask | None:
        """Like `begin`, but a failure is logged and the attempt repeated later."""
        try:
            return self.begin()
        except Exception as error:
            self._failed(error)
            return None

    def begin_if_due(self) -> None:
        if not self._tasks and self._snapshot_due():
            self.try_to_begin()

    def make_way(self) -> None:
        """Cancels its snapshots for a scaling, which then need not wait with writes frozen.

        The scaling may lengthen the log and shrink the shard. Pushes should not wait for that.
        """
        for task in self._tasks:
            task.cancel(Error("a scaling took its place"))
            self._parameters.forget_snapshot(task.snapshot)
        self._excused, self._survey_at = self._wal.log_bytes, 0.0

    def await_durable(self) -> None:
        """Raises `Wait` until a snapshot has the unlogged pushes, or else why none can."""
        if self._writer.has_unlogged:
            if not self._tasks:
                if self._failure and self._clock.monotonic() < self._retry_at:
                    raise StorageError(f"it cannot write a snapshot: {self._failure}")
                self.begin()
            raise Wait("it is writing a snapshot before the move", self.progress)

    def _snapshot_due(self) -> bool:
        writer = self._writer
        if self._state.phase is not Phase.SERVING:
            return False
        if self._parameters.has_leftovers and not self._pressed:
            return False
        wanted = self._pressed or (writer.writes != self._writes and self._log_is_long())
        if not wanted and (writer.logs_pushes or writer.writes == self._writes):
            return False
        now = self._clock.monotonic()
        old = now - self.taken_at >= self._snapshot_every
        return (wanted or old) and now >= self._retry_at

    def _log_is_long(self) -> bool:
        size = self._wal.log_bytes
        if size > self._limit // 2:
            return True
        replay = size + self._total_surcharge() - self._surcharge
        if size <= LEAST_LOG and replay <= LEAST_REPLAY:
            return False
        limit = LOG_RATIO * self._parameters.bytes
        return size > max(LEAST_LOG, limit) or replay > max(LEAST_REPLAY, limit)

    def _total_surcharge(self) -> int:
        """Returns what replaying the records costs beyond their size, as bytes of equal cost."""
        return RECORD_COST * self._writer.records + self._writer.unpacked_bytes

    def _log_bound(self) -> int:
        """The bound leaves room for what is pushed while a snapshot is being written."""
        return int(max(2 * LOG_RATIO * self._parameters.bytes, 4 * LEAST_LOG)) + self._excused

    def _log_limit(self) -> int:
        """With what it allocates ahead, the log leaves as much of the disk free as it takes.

        That rule shares a disk fairly among any number of shards. It stops where compacting so
        often would cost much more than the pushes themselves.
        """
        least = max(self._parameters.bytes // 4, _SHORTEST_LIMIT)
        return min(self._log_bound(), max(self._disk // 3, least))

    def _on_shortage(self, size: int, full: LimitError | None) -> None:
        """Decides on a record that has met the log's limit, or with `full` a full disk."""
        log_bytes, serving = self._wal.log_bytes, self._state.phase is Phase.SERVING
        if not serving or not log_bytes or (not full and log_bytes < self._log_limit()):
            return
        if not self._tasks:
            self._pressed = True
            self._wake()
        if self._failure:
            cause = f"the log cannot be compacted: {self._failure}"
            if full:
                raise LimitError(f"{full} (and {cause})") from full
            if log_bytes >= self._log_bound():
                kind = StorageError if isinstance(self._failure, StorageError) else LimitError
                raise kind(f"the log has reached its bound with {log_bytes:,} bytes, and {cause}")
        # Rewriting the whole shard is worth a wait only if it frees room for some time to come.
        elif not full or log_bytes >= max(size // 2, self._parameters.bytes // 16):
            reason = "the disk is full" if full else "the log has reached its limit"
            raise Wait(f"{reason}, and a compaction is making room", self.progress)

    def _has_outgrown_survey(self) -> bool:
        return self._parameters.bytes > self._survey_bytes or self._wal.log_bytes > self._survey_log

    def _survey(self) -> None:
        """Sets room aside for the next snapshot, and fits the log to what is left of the disk."""
        parameters, log = self._parameters, self._wal
        with self._lock:
            now = self._clock.monotonic()
            if self._tasks or (now < self._survey_at and not self._has_outgrown_survey()):
                return
            if self._surveyed != (size := (parameters.bytes, len(parameters.stores))):
                self._surveyed = size
                self._snapshot_bytes = sum(store.disk_bytes for store in parameters.stores.values())
            # The margin covers the growth at which the next survey is due.
            wanted = self._snapshot_bytes + self._snapshot_bytes // 8
            wanted += sum(staging.bytes for staging in self._state.stagings.values())
            self._survey_bytes = parameters.bytes + parameters.bytes // 16
            self._survey_at = now + _SURVEY_SECONDS
        if log.closed:
            return
        self._disk = log.set_aside(wanted)
        with self._lock:
            limit = self._limit = self._log_limit()
            self._survey_log = log.log_bytes + max(self._disk, limit) // 16
        log.set_limit(limit)

    def _failed(self, error: Exception) -> None:
        self._failure, self._retry_at = error, self._clock.monotonic() + _RETRY_SECONDS
        self._lock.notify_all()
        if not isinstance(error, FencedError):
            shard = self._parameters.context.shard
            _log.warning("shard %d could not compact its log into a snapshot: %s", shard, error)
