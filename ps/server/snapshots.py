"""A shard's background writing: its own snapshots, and its part of users' checkpoints."""

import logging
import threading
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import chain
from typing import Any

from ps.arrays import Bytes
from ps.errors import Error, FencedError, NotFoundError
from ps.protocol.clock import Clock
from ps.protocol.messages import Answer, Wait, from_payload
from ps.server.capture import Base, Capture
from ps.server.holdings import Holdings, describe
from ps.settings import Settings
from ps.storage.checkpoint import Checkpoint, Opener
from ps.storage.chunks import Chunk, ChunkWriter

# The log is compacted once it is this many times the shard's size, and at least LEAST_LOG bytes.
# A higher ratio slows fewer pushes, but takes more disk and makes a recovery replay more.
LOG_RATIO = 1
LEAST_LOG = 64 << 20
# The same goes for the work of replaying it, as the bytes of plain rows that take as long. This
# much takes about as long as starting the process, so a small shard need not compact for less.
LEAST_REPLAY = 1 << 30
RECORD_COST = 32 << 10  # replaying a record, however small, takes as long as this many bytes
_RETRY_SECONDS = 10.0

_log = logging.getLogger(__name__)


class Task:
    """One capture on its way to disk."""

    def __init__(
        self,
        capture: Capture,
        chunks: Iterator[Chunk],
        write: Callable[[Chunk], None],
        finish: Callable[[], Any],
        abort: Callable[[], None],
    ) -> None:
        self.capture, self._chunks = capture, chunks
        self._write, self._finish, self._abort = write, finish, abort
        self.done = self.cancelled = False
        self.result: Any = None
        self.error: Exception | None = None

    def advance(self) -> None:
        try:
            if self.cancelled:
                raise Error("a later save took its place")
            if (chunk := next(self._chunks, None)) is not None:
                self._write(chunk)
                self.capture.progress += 1
                return
            self.capture.close()
            self.result = self._finish()
        except Exception as error:
            self.error = error
            self.capture.close()
            self._abort()
        self.done = True


class Snapshots:
    def __init__(
        self,
        settings: Settings,
        holdings: Holdings,
        lock: threading.Condition,
        clock: Clock,
        opener: Opener,
    ) -> None:
        self._settings, self._holdings, self._lock = settings, holdings, lock
        self._clock, self._opener = clock, opener
        self._tasks: list[Task] = []
        self._own: Task | None = None
        self._save: tuple[str, dict[str, Any], list[Task]] | None = None
        self.taken_at = clock.monotonic()
        self._writes = self._surcharge = 0  # when the last snapshot was taken
        self._retry_at = 0.0
        self.disk_was_full = False

    def due(self) -> bool:
        holdings = self._holdings
        if holdings.frozen or holdings.writes == self._writes or (self._own and not self._own.done):
            return False
        long = self._log_is_long()
        if not (long or self.disk_was_full) and holdings.logs_pushes:
            return False
        now = self._clock.monotonic()
        old = now - self.taken_at >= self._settings.snapshot_every
        return (long or old or self.disk_was_full) and now >= self._retry_at

    def work(self) -> bool:
        """Write one chunk of each task. Called without the lock; False if there is none."""
        with self._lock:
            if self.due():
                try:
                    self.begin_own()
                except Exception as error:
                    self._failed(error)
            tasks = list(self._tasks)
        for task in tasks:
            task.advance()
            with self._lock:
                if task.done:
                    self._tasks.remove(task)
                    self._holdings.captures.remove(task.capture)
                    if task.error and task is self._own:
                        self._failed(task.error)
                self._lock.notify_all()
        return bool(tasks)

    def begin_own(self) -> Task:
        holdings = self._holdings
        state = holdings.to_json()
        writer = holdings.journal.begin_snapshot()
        taken = self._clock.monotonic(), holdings.writes, _surcharge(holdings)
        self.disk_was_full = False

        def commit() -> None:
            writer.commit(state)
            self.taken_at, self._writes, self._surcharge = max(
                taken, (self.taken_at, self._writes, self._surcharge)
            )

        try:
            capture = self._capture(list(holdings.model.stores), None)
        except MemoryError:
            writer.abort()
            raise
        chunks = chain(capture.chunks(), holdings.staging.chunks())
        self._own = self._start(Task(capture, chunks, writer.write, commit, writer.abort))
        return self._own

    def begin_save(self, arguments: dict[str, Any], head: bytes, payload: Bytes) -> Answer | None:
        holdings, context = self._holdings, self._holdings.model.context
        era, base = arguments["era"], None
        if self._save and self._save[0] == arguments["id"]:
            return Answer.of_json(self._save[1])
        if era <= context.era or holdings.frozen:
            raise NotFoundError("the shard restarted during the save")
        if arguments["base"]:
            opening = partial(Checkpoint.open, arguments["base"], opener=self._opener)
            base = Base(cache(opening), arguments["base_era"])
        with holdings.committing(head, payload):
            context.era = era  # rows that are written from now on belong to the next increment
        if holdings.replaying:
            return None
        if self._save:
            self._save[2][0].cancelled = True
        # Without a log, a shard falls back to its own snapshot, which must be no older than this.
        tasks = [] if holdings.logs_pushes else [self.begin_own()]
        names = from_payload(payload)
        writer = ChunkWriter(self._opener(arguments["path"]), arguments["id"], context.shard, True)
        capture = self._capture(names, base)
        task = Task(capture, capture.chunks(), writer.write, writer.finish, writer.abort)
        stores = holdings.model.stores
        state = {
            "round": holdings.staging.round,
            "stores": {name: describe(stores[name]) for name in names if name in stores},
        }
        self._save = arguments["id"], state, [self._start(task), *tasks]
        return Answer.of_json(state)

    def poll_save(self, arguments: dict[str, Any], *_: object) -> Answer:
        if not self._save or self._save[0] != arguments["id"]:
            raise NotFoundError("the shard restarted during the save")
        tasks = self._save[2]
        if not all(task.done for task in tasks):
            raise Wait("writing the checkpoint", sum(task.capture.progress for task in tasks))
        for task in tasks:
            if task.error:
                raise task.error
        return Answer.of_json([entry.to_json() for entry in tasks[0].result])

    def cancel_save(self, arguments: dict[str, Any], *_: object) -> None:
        if self._save and self._save[0] == arguments["id"]:
            task = self._save[2][0]
            task.cancelled = True
            if not task.done:
                raise Wait("removing the unfinished checkpoint")

    def _log_is_long(self) -> bool:
        size = self._holdings.journal.log_bytes
        replay = size + _surcharge(self._holdings) - self._surcharge
        if size <= LEAST_LOG and replay <= LEAST_REPLAY:
            return False
        limit = LOG_RATIO * self._holdings.model.bytes
        return size > max(LEAST_LOG, limit) or replay > max(LEAST_REPLAY, limit)

    def _capture(self, names: list[str], base: Base | None) -> Capture:
        model = self._holdings.model
        stores = [model.stores[name] for name in names if name in model.stores]
        return Capture(model.context, stores, self._lock, base)

    def _start(self, task: Task) -> Task:
        self._tasks.append(task)
        self._holdings.captures.append(task.capture)
        return task

    def _failed(self, error: Exception) -> None:
        self._retry_at = self._clock.monotonic() + _RETRY_SECONDS
        if not isinstance(error, FencedError):
            _log.warning("no snapshot could be written, so the log keeps growing: %s", error)


def _surcharge(holdings: Holdings) -> int:
    """What replaying all records so far takes beyond their size, in bytes that take as long."""
    return RECORD_COST * holdings.records + holdings.unpacked
