"""A shard's background writing: its own snapshots, and its part of users' checkpoints."""

import logging
import sys
import threading
from collections.abc import Callable
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

from ps.arrays import NO_BYTES, Bytes
from ps.errors import Error, FencedError, LimitError, NotFoundError, StorageError
from ps.protocol.clock import Clock
from ps.protocol.messages import Answer, Wait, from_payload
from ps.settings import Settings
from ps.shard.snapshot_task import SaveTask, Task
from ps.shard.state import ShardState, describe
from ps.storage.checkpoint.manifest import Checkpoint
from ps.storage.fs.folder import Opener
from ps.tables.snapshot import Base, Snapshot, disk_bytes

# The log is compacted once it is this many times the shard's size, and at least LEAST_LOG bytes.
# A higher ratio slows fewer pushes, but takes more disk and makes a recovery replay more.
LOG_RATIO = 1
LEAST_LOG = 64 << 20
# The same goes for the work of replaying it, as the bytes of plain rows that take as long. This
# much takes about as long as starting the process, so a small shard need not compact for less.
LEAST_REPLAY = 1 << 30
RECORD_COST = 32 << 10  # replaying a record, however small, takes as long as this many bytes
_RETRY_SECONDS = 10.0
_SURVEY_SECONDS = 1.0
_SHORTEST_LIMIT = 1 << 20

_log = logging.getLogger(__name__)


class _Save(NamedTuple):
    id: str
    state: dict[str, Any]
    task: SaveTask
    own: Task | None  # A shard without a log takes a snapshot of its own too.


class Snapshots:
    """The log has a bound, which follows from the shard's size, and a limit, which is lower on a
    small disk. At the limit, and on a full disk, writes wait for a compaction. If that fails, they
    are refused at the bound, or when the disk has no room for them.
    """

    def __init__(
        self,
        settings: Settings,
        holdings: ShardState,
        lock: threading.Condition,
        clock: Clock,
        opener: Opener,
        wake: Callable[[], None],
    ) -> None:
        """`wake` rouses the thread that calls `work`."""
        self._settings, self._holdings, self._lock = settings, holdings, lock
        self._clock, self._opener, self._wake = clock, opener, wake
        self._tasks: list[Task] = []  # The shard's own snapshots that have not ended.
        self._save: _Save | None = None
        self.taken_at = clock.monotonic()
        self._writes = self._surcharge = 0  # when the last snapshot was taken
        self._progress = 0  # It rises with each chunk of any of the shard's own snapshots.
        self._failure: Exception | None = None  # Of the last snapshot, until the next begins.
        self._retry_at = 0.0
        self._pressed = False  # A write has met the limit or a full disk.
        # The last survey found this much room for the log, and made room for this shard.
        self._disk = sys.maxsize
        self._surveyed = (-1, 0)  # The shard's bytes and its number of stores.
        self._snapshot_bytes = 0
        # The next survey is due at that time, or once the shard or its log is that large.
        self._survey_at = 0.0
        self._survey_bytes = self._survey_log = 0
        self._limit = self._log_limit()
        holdings.journal.on_shortage = self._on_shortage

    def due(self) -> bool:
        """Whether `work` has something to start."""
        return not self._tasks and (self._has_outgrown_survey() or self._snapshot_due())

    def work(self) -> bool:
        """Write one chunk of each snapshot. Called without the lock; False if there is none."""
        self._survey()
        with self._lock:
            self._watch_save()
            if not self._tasks and self._snapshot_due():
                self._try_own()
            tasks = list(self._tasks)
        for task in tasks:
            task.advance()
            with self._lock:
                self._progress += 1
                if task.done:
                    self._tasks.remove(task)
                    self._holdings.captures.remove(task.capture)
                    self._survey_at = 0.0
                    if task.error and not task.cancelled:
                        self._failed(task.error)
                self._lock.notify_all()
        return bool(tasks)

    def begin_own(self) -> Task:
        holdings, journal = self._holdings, self._holdings.journal
        state = holdings.to_json()
        writer = holdings.begin_snapshot()
        taken = self._clock.monotonic(), holdings.writes, _surcharge(holdings)
        log_bytes, shard = journal.log_bytes, holdings.model.context.shard
        self._pressed, self._failure, self._retry_at = False, None, 0.0

        def commit() -> None:
            writer.commit(state)
            self.taken_at, self._writes, self._surcharge = max(
                taken, (self.taken_at, self._writes, self._surcharge)
            )
            _log.info(
                "shard %d compacted %s bytes of log into a snapshot of %s bytes in %.2f s",
                shard,
                f"{log_bytes:,}",
                f"{writer.bytes:,}",
                self._clock.monotonic() - taken[0],
            )

        try:
            capture = self._capture(list(holdings.model.stores), None)
        except MemoryError:
            writer.abort()
            raise
        for earlier in self._tasks:  # The disk need not have room for more than two snapshots.
            earlier.cancel(Error("a later snapshot took its place"))
        chunks = chain(capture.chunks(), holdings.staging.chunks())
        task = Task(capture, chunks, writer.write, commit, writer.abort)
        self._tasks.append(task)
        holdings.captures.append(capture)
        return task

    def begin_save(self, arguments: dict[str, Any], head: bytes, payload: Bytes) -> Answer | None:
        holdings, context = self._holdings, self._holdings.model.context
        era, base = arguments["era"], None
        if self._save and self._save.id == arguments["id"]:
            return Answer.of_json(self._save.state)
        if era <= context.era or holdings.frozen:
            raise NotFoundError("the shard restarted during the save")
        with holdings.committing(head, NO_BYTES, essential=True):
            context.era = era  # rows that are written from now on belong to the next increment
        if holdings.replaying:
            return None
        self._cancel_save(Error("a later save took its place"))
        if arguments["base"]:
            opening = partial(Checkpoint.open, arguments["base"], opener=self._opener)
            base = Base(cache(opening), arguments["base_era"])
        # Without a log, a shard falls back to its own snapshot, which should be no older than this.
        own = None if holdings.logs_pushes else self._try_own()
        names, stores = from_payload(payload), holdings.model.stores
        state = {
            "round": holdings.staging.round,
            "stores": {name: describe(stores[name]) for name in names if name in stores},
        }
        capture = self._capture(names, base)
        task = SaveTask(capture, arguments["path"], self._opener, arguments["id"], context.shard)
        try:
            task.start(partial(self._save_advanced, task))
        except RuntimeError as error:
            capture.close()
            raise LimitError(f"there is no thread for the save: {error}") from error
        holdings.captures.append(capture)
        self._save = _Save(arguments["id"], state, task, own)
        return Answer.of_json(state)

    def poll_save(self, arguments: dict[str, Any], *_: object) -> Answer:
        if not self._save or self._save.id != arguments["id"]:
            raise NotFoundError("the shard restarted during the save")
        self._watch_save()
        task, own = self._save.task, self._save.own
        if task.error and (task.done or task.cancelled):
            raise task.error
        if not task.done or (own and not own.done):
            # A stall is bounded, so it counts as progress: the caller should learn how it ends.
            progress = task.capture.progress + int(task.waited) + (self._progress if own else 0)
            raise Wait("writing the checkpoint", progress)
        # The checkpoint is good even if the shard's own snapshot has failed, as on a full disk.
        kept = self._holdings.logs_pushes or (own is not None and own.error is None)
        return Answer.of_json({"chunks": task.result, "ahead_of_state": not kept})

    def cancel_save(self, arguments: dict[str, Any], *_: object) -> None:
        if self._save and self._save.id == arguments["id"]:
            self._cancel_save(Error("the save was cancelled"))
            if not self._save.task.done and not self._save.task.stalled:
                raise Wait("removing the unfinished checkpoint")

    def _save_advanced(self, task: SaveTask) -> None:
        with self._lock:
            if self._holdings.journal.closed:
                task.cancel(FencedError("the shard stopped during the save"))
            self._let_go(task)

    def _watch_save(self) -> None:
        if self._save and not (self._save.task.done or self._save.task.cancelled):
            self._save.task.watch(self._clock)
            if self._save.task.cancelled:
                _log.warning("%s", self._save.task.error)
                self._let_go(self._save.task)

    def _cancel_save(self, error: Error) -> None:
        if self._save:
            self._save.task.cancel(error)
            self._let_go(self._save.task)

    def _let_go(self, task: SaveTask) -> None:
        """Wakes those who wait for a save, and forgets its capture if that has ended."""
        if (task.done or task.cancelled) and task.capture in self._holdings.captures:
            self._holdings.captures.remove(task.capture)
        self._lock.notify_all()

    def _snapshot_due(self) -> bool:
        holdings = self._holdings
        if holdings.frozen:
            return False
        wanted = self._pressed or (holdings.writes != self._writes and self._log_is_long())
        if not wanted and (holdings.logs_pushes or holdings.writes == self._writes):
            return False
        now = self._clock.monotonic()
        old = now - self.taken_at >= self._settings.snapshot_every
        return (wanted or old) and now >= self._retry_at

    def _log_is_long(self) -> bool:
        size = self._holdings.journal.log_bytes
        if size > self._limit // 2:
            return True
        replay = size + _surcharge(self._holdings) - self._surcharge
        if size <= LEAST_LOG and replay <= LEAST_REPLAY:
            return False
        limit = LOG_RATIO * self._holdings.model.bytes
        return size > max(LEAST_LOG, limit) or replay > max(LEAST_REPLAY, limit)

    def _log_bound(self) -> int:
        """Leaves room for what is pushed while a snapshot is being written."""
        return int(max(2 * LOG_RATIO * self._holdings.model.bytes, 4 * LEAST_LOG))

    def _log_limit(self) -> int:
        """With what it allocates ahead, the log leaves as much of the disk free as it takes.

        That rule shares a disk fairly among any number of shards. It stops where compacting so
        often would cost much more than the pushes themselves.
        """
        least = max(self._holdings.model.bytes // 4, _SHORTEST_LIMIT)
        return min(self._log_bound(), max(self._disk // 3, least))

    def _on_shortage(self, size: int, full: LimitError | None) -> None:
        """Decides on a record that has met the log's limit, or with `full` a full disk."""
        holdings = self._holdings
        log_bytes = holdings.journal.log_bytes
        if holdings.frozen or not log_bytes or (not full and log_bytes < self._log_limit()):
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
        elif not full or log_bytes >= max(size // 2, holdings.model.bytes // 16):
            reason = "the disk is full" if full else "the log has reached its limit"
            raise Wait(f"{reason}, and a compaction is making room", self._progress)

    def _has_outgrown_survey(self) -> bool:
        holdings = self._holdings
        return (
            holdings.model.bytes > self._survey_bytes
            or holdings.journal.log_bytes > self._survey_log
        )

    def _survey(self) -> None:
        """Sets room aside for the next snapshot, and fits the log to what is left of the disk."""
        holdings, journal = self._holdings, self._holdings.journal
        with self._lock:
            now, model = self._clock.monotonic(), holdings.model
            if self._tasks or (now < self._survey_at and not self._has_outgrown_survey()):
                return
            if self._surveyed != (size := (model.bytes, len(model.stores))):
                self._surveyed = size
                self._snapshot_bytes = sum(map(disk_bytes, model.stores.values()))
            staged = sum(len(chunk.tensors["data"]) for chunk in holdings.staging.chunks())
            # The margin covers the growth at which the next survey is due.
            wanted = self._snapshot_bytes + self._snapshot_bytes // 8 + staged
            self._survey_bytes = model.bytes + model.bytes // 16
            self._survey_at = now + _SURVEY_SECONDS
        if journal.closed:
            return
        self._disk = journal.set_aside(wanted)
        with self._lock:
            limit = self._limit = self._log_limit()
            self._survey_log = journal.log_bytes + max(self._disk, limit) // 16
        journal.set_limit(limit)

    def _capture(self, names: list[str], base: Base | None) -> Snapshot:
        model = self._holdings.model
        stores = [model.stores[name] for name in names if name in model.stores]
        return Snapshot(model.context, stores, self._lock, base)

    def _try_own(self) -> Task | None:
        try:
            return self.begin_own()
        except Exception as error:
            self._failed(error)
            return None

    def _failed(self, error: Exception) -> None:
        self._failure, self._retry_at = error, self._clock.monotonic() + _RETRY_SECONDS
        self._lock.notify_all()
        if not isinstance(error, FencedError):
            shard = self._holdings.model.context.shard
            _log.warning("shard %d could not compact its log into a snapshot: %s", shard, error)


def _surcharge(holdings: ShardState) -> int:
    """What replaying all records so far takes beyond their size, in bytes that take as long."""
    return RECORD_COST * holdings.records + holdings.unpacked
