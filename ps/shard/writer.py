"""Takes a validated command through the log and into the state."""

import logging
import threading
from collections import Counter

from ps.errors import FencedError
from ps.protocol.locks import ReadWriteLock
from ps.shard.commands import Command, NoteUnlogged
from ps.shard.phase import Phase
from ps.shard.state import ShardState
from ps.storage.wal.log import WriteAheadLog
from ps.storage.wal.snapshot_writer import SnapshotWriter
from ps.tables.parameter_store import NewRows

_log = logging.getLogger(__name__)


class Writer:
    """The only caller of `ShardState.apply`, and the owner of a shard's two locks.

    `lock` puts writes in order. It is held from a request's validation to its reply, and guards
    the log and all the fields here. Every method must be called under it. Requests that have to
    wait, for a round or a snapshot, wait on it.

    `state_lock` is all that a pull takes. A write takes it only to move or change rows, so its
    checks, its record and its sync hold up no pull. A command is applied whole under it, and only
    once it is durable, so a pull sees neither part of a push nor one that a crash could undo.
    """

    def __init__(self, state: ShardState, log: WriteAheadLog, logs_pushes: bool) -> None:
        self.lock = threading.Condition()
        self.state_lock = ReadWriteLock()
        self.state, self.log, self.logs_pushes = state, log, logs_pushes
        self.writes = 0  # The commands that this incarnation has applied, logged or not.
        self.records = 0  # Those of them that are in the log.
        self.unpacked_bytes = 0  # The size of the rows that the bags in those records stand for.
        self.has_unlogged = False  # It has applied pushes that a restart might lose.
        self._log_says_unlogged = False  # The log after the latest snapshot has a `NoteUnlogged`.

    def commit(self, command: Command | None) -> None:
        """Logs and applies a command. Unless it raises `FencedError`, that is all or nothing."""
        if command is None:
            return
        if command.new_rows:
            self.make_room(command)
        # The round that a move finishes is always logged, because other shards copy its rows.
        if self.logs_pushes or not command.may_go_unlogged or self.state.phase is not Phase.SERVING:
            self.log.append(command.header, command.payload, essential=command.essential)
            self.apply(command)
            return
        if not self._log_says_unlogged:
            self.commit(NoteUnlogged(self.state.epoch))
            self._log_says_unlogged = self.has_unlogged = True
        self.apply(command, logged=False)

    def make_room(self, command: Command, unapplied: NewRows | None = None) -> None:
        """Reserves a command's new rows, beside those of commands that wait for their sync."""
        rows = command.new_rows
        if unapplied or command.staged_rows:
            rows = Counter(rows)
            rows.update(command.staged_rows)
            rows.update(unapplied)
        self.reserve(rows, command.budgeted)

    def reserve(self, rows: NewRows, budgeted: bool) -> None:
        """Raises `LimitError` or `MemoryError` if there is no room for so many new rows."""
        parameters = self.state.parameters
        if rows and budgeted:
            parameters.check_new_rows(rows)
        if not all(store.has_room(new) for store, new in rows.items()):
            with self.state_lock.writing():
                parameters.reserve(rows)

    def apply(self, command: Command, *, logged: bool = True) -> None:
        """Applies a command that is as durable as it is going to be."""
        self.state_lock.acquire_write()
        try:
            self.state.apply(command)
        except Exception as error:
            _log.exception("a logged request failed; the shard will reload itself")
            self.state.stop()  # No pull may see the rows as they are now.
            raise FencedError("the shard is reloading after an internal error") from error
        finally:
            self.state_lock.release_write()
        self._count(command, logged)

    def replay(self, command: Command, *, logged: bool = True) -> None:
        """Applies a command during recovery. It was accepted once, so no limit refuses it now."""
        self.state.parameters.reserve(command.new_rows)
        self.state.apply(command)
        self._count(command, logged)

    def begin_snapshot(self) -> SnapshotWriter:
        """The log that follows a snapshot must say afresh if it lacks pushes."""
        files, self._log_says_unlogged = self.log.begin_snapshot(), False
        return files

    def note_all_durable(self) -> None:
        """A snapshot that began after the last unlogged push has been committed."""
        self.has_unlogged = False

    def _count(self, command: Command, logged: bool) -> None:
        self.writes += 1
        if logged:
            self.records += 1
            self.unpacked_bytes += command.unpacked_bytes
