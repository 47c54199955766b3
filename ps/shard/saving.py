"""A shard's part in saving a user's checkpoint."""

import logging
from functools import cache, partial
from typing import NamedTuple

from ps.errors import Error, FencedError, LimitError, NotFoundError
from ps.protocol.clock import Clock
from ps.protocol.control import BeginSave, SaveBegun, SaveWritten
from ps.protocol.messages import Wait
from ps.shard.compaction import Compactor
from ps.shard.snapshot_task import SaveTask, SnapshotTask
from ps.shard.validation import validate_control
from ps.shard.writer import Writer
from ps.storage.checkpoint.manifest import Checkpoint
from ps.storage.fs.folder import Opener
from ps.tables.snapshot import BaseCheckpoint

_log = logging.getLogger(__name__)


class _Save(NamedTuple):
    """The latest save, which is kept so that repeats of its requests get the same answers."""

    id: str
    begun: SaveBegun
    task: SaveTask
    own: SnapshotTask | None  # A shard without a log takes a snapshot of its own too.
    position: int  # So do its backups, which must then have so many commands.


class Saver:
    """Starts, watches and cancels one save at a time. Its methods run under the writer's lock."""

    def __init__(self, writer: Writer, compactor: Compactor, clock: Clock, opener: Opener) -> None:
        self._writer, self._compactor, self._clock, self._opener = writer, compactor, clock, opener
        self._parameters = writer.state.parameters
        self._save: _Save | None = None

    def begin(self, message: BeginSave) -> SaveBegun:
        writer, parameters, base = self._writer, self._parameters, None
        if self._save and self._save.id == message.id:
            return self._save.begun
        writer.commit(validate_control(message, writer.state))
        self._cancel(Error("a later save took its place"))
        if message.base:
            opening = partial(Checkpoint.open, message.base, opener=self._opener)
            based = set(message.names[: message.based])
            base = BaseCheckpoint(cache(opening), message.base_generation, based)
        # Without a log, a shard falls back to its own snapshot, which should be no older than this.
        own = None if writer.logs_pushes else self._compactor.try_to_begin()
        held = parameters.stores
        stores = {name: held[name].describe() for name in message.names if name in held}
        snapshot = parameters.open_snapshot(stores, writer.lock, base)
        names = {name: record.spec.name for name, record in stores.items()}
        shard = parameters.context.shard
        task = SaveTask(snapshot, names, message.path, self._opener, message.id, shard)
        try:
            task.start(partial(self._advanced, task))
        except RuntimeError as error:
            snapshot.close()
            parameters.forget_snapshot(snapshot)
            raise LimitError(f"there is no thread for the save: {error}") from error
        begun = SaveBegun(writer.state.stagings[message.namespace].round, stores)
        self._save = _Save(message.id, begun, task, own, writer.state.lineage.position)
        return self._save.begun

    def poll(self, id_: str) -> SaveWritten:
        if not self._save or self._save.id != id_:
            raise NotFoundError("the shard restarted during the save")
        self.watch()
        task, own = self._save.task, self._save.own
        if task.error and (task.done or task.cancelled):
            raise task.error
        if not task.done or (own and not own.done):
            # A stall is bounded, so it counts as progress: the caller should learn how it ends.
            progress = task.snapshot.progress + int(task.waited)
            progress += self._compactor.progress if own else 0
            raise Wait("writing the checkpoint", progress)
        # The checkpoint is good even if the shard's own snapshot has failed, as on a full disk.
        kept = self._writer.logs_pushes or (own is not None and own.error is None)
        if not self._writer.logs_pushes and (backups := self._writer.backups):
            self._writer.settle(())
            kept = backups.are_durable(self._save.position) and kept
        return SaveWritten(task.entries, ahead_of_state=not kept)

    def cancel(self, id_: str) -> None:
        if self._save and self._save.id == id_:
            self._cancel(Error("the save was cancelled"))
            if not self._save.task.done and not self._save.task.stalled:
                raise Wait("removing the unfinished checkpoint")

    def abandon(self) -> None:
        """Gives up the save of a primary that has been deposed."""
        self._cancel(Error("another copy took over during the save"))
        self._save = None

    def watch(self) -> None:
        """Abandons a save that has stalled. To be called about once a second, or more often."""
        if self._save and not (self._save.task.done or self._save.task.cancelled):
            self._save.task.watch(self._clock)
            if self._save.task.cancelled:
                _log.warning("%s", self._save.task.error)
                self._let_go(self._save.task)

    def _advanced(self, task: SaveTask) -> None:
        """The save's thread calls this after each chunk."""
        with self._writer.lock:
            if self._writer.log.closed:
                task.cancel(FencedError("the shard stopped during the save"))
            self._let_go(task)

    def _cancel(self, error: Error) -> None:
        if self._save:
            self._save.task.cancel(error)
            self._let_go(self._save.task)

    def _let_go(self, task: SaveTask) -> None:
        """Wakes those who wait for a save, and forgets its snapshot if that has ended."""
        if task.done or task.cancelled:
            self._parameters.forget_snapshot(task.snapshot)
        self._writer.lock.notify_all()
