"""Takes a validated command through the log and the backups, and into the state."""

import logging
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from ps.arrays import Bytes
from ps.errors import FencedError, LimitError
from ps.protocol.locks import ReadWriteLock
from ps.protocol.messages import Retry, Wait
from ps.shard.command import Command
from ps.shard.commands import NoteUnlogged
from ps.shard.phase import Phase
from ps.shard.state import ShardState
from ps.storage.wal.log import WriteAheadLog
from ps.storage.wal.snapshot_writer import SnapshotWriter
from ps.tables.parameter_store import NewRows

_OVERTAKE_SECONDS = 0.005

_log = logging.getLogger(__name__)


class Followers(Protocol):
    """A primary's backups, as `ps.shard.replication.backups` implements them."""

    @property
    def links(self) -> Sequence[Any]: ...

    @property
    def closed(self) -> bool: ...

    @property
    def are_prompt(self) -> bool: ...

    def check_room(self, position: int) -> None: ...

    def are_durable(self, position: int) -> bool: ...

    def send(self, position: int, records: Sequence[tuple[bytes, Bytes]]) -> Sequence[Any]: ...

    def await_acknowledgements(self, links: Sequence[Any]) -> None: ...


class Writer:
    """The only caller of `ShardState.apply`, and the owner of a shard's two locks.

    `lock` puts writes in order. It is held from a request's validation to its reply, and guards
    the log and all the fields here. Every method must be called under it. Requests that have to
    wait, for a round or a snapshot, wait on it.

    `state_lock` is all that a pull takes. A write takes it only to move or change rows, so its
    checks, its record and its sync hold up no pull. A command is applied whole under it, and only
    once it is durable, so a pull sees neither part of a push nor one that a crash could undo.
    A push is applied while the backups work on it, so there the lock is kept until they have it.
    """

    def __init__(self, state: ShardState, log: WriteAheadLog, logs_pushes: bool) -> None:
        self.lock = threading.Condition()
        self.state_lock = ReadWriteLock()
        self.state, self.log, self.logs_pushes = state, log, logs_pushes
        self.backups: Followers | None = None  # Those of this copy's latest term as the primary.
        self._urgent: list[None] = []  # It has an item for each thread that is `overtaking`.
        self.writes = 0  # The commands that this incarnation has applied, logged or not.
        self.records = 0  # Those of them that are in the log.
        self.unpacked_bytes = 0  # The size of the rows that the bags in those records stand for.
        # These are `writes` as of the last unlogged push, and of the last committed snapshot.
        self._unlogged_at = self._durable_at = 0
        self._durable_position = 0  # It holds while there are unlogged pushes.
        self._log_says_unlogged = False  # The log after the latest snapshot has a `NoteUnlogged`.
        # Incoming rows have left no memory for a push in this attempt to move, which must give way.
        self.crowded_attempt: int | None = None

    @property
    def has_unlogged(self) -> bool:
        """Whether it has applied pushes that a restart would lose."""
        return self._unlogged_at > self._durable_at

    @property
    def durable_position(self) -> int:
        """A restart would keep the commands up to this position of the lineage."""
        return self._durable_position if self.has_unlogged else self.state.lineage.position

    @property
    def logs_next_push(self) -> bool:
        """Pushes are always logged during a move, because other shards copy their rows."""
        state = self.state
        return self.logs_pushes or state.transfer is not None or state.phase is not Phase.SERVING

    @contextmanager
    def overtaking(self) -> Iterator[None]:
        """Makes queued writes stand back, so that the lock comes soon. This alone needs no lock.

        Otherwise a newcomer would wait behind every worker for each chunk of its snapshot.
        """
        self._urgent.append(None)
        try:
            yield
        finally:
            self._urgent.pop()

    def stand_back(self) -> None:
        """Lets go of the lock for as long as another thread is `overtaking`."""
        while self._urgent:
            self.lock.wait(_OVERTAKE_SECONDS)

    def commit(self, command: Command | None) -> None:
        """Logs and applies a command. Unless it raises `FencedError`, that is all or nothing."""
        if command is None:
            return
        self.check_backups(command)
        if command.new_rows:
            self.make_room(command)
        self.settle((command,), logged=self._write(command))

    def check_backups(self, command: Command) -> None:
        """Raises `Retry` if this copy has been deposed, or `Wait` if a backup has to catch up."""
        if backups := self.backups:
            if backups.closed:
                raise Retry("another copy has taken this one's place")
            if backups.links and command.may_wait:
                backups.check_room(self.state.lineage.position)

    def settle(self, commands: Sequence[Command], *, logged: bool = True) -> None:
        """Makes durable the commands whose records have just been written, and applies them."""
        backups = self.backups
        if backups and (backups.links or backups.closed):
            self._replicate(backups, commands, logged)
            return
        if logged:
            self.log.flush()
        for command in commands:
            self.apply(command, logged=logged)

    def follow(self, command: Command) -> None:
        """Takes a command of the primary, which no limit refuses. `flush_followed` must follow."""
        self.reserve(command.new_rows, budgeted=False)
        self.apply(command, logged=self._write(command))

    def flush_followed(self) -> None:
        try:
            self.log.flush()
        except Exception as error:
            raise self._fail("logging the primary's records", error) from error

    def note(self, command: Command) -> None:
        """Logs and applies a command that is about this copy alone."""
        self.log.append(command.header, command.payload, essential=command.essential)
        self.apply(command)

    def make_room(self, command: Command, unapplied: NewRows | None = None) -> None:
        """Reserves a command's new rows, beside those of commands that wait for their sync."""
        rows = command.new_rows
        if unapplied or command.staged_rows:
            rows = Counter(rows)
            rows.update(command.staged_rows)
            rows.update(unapplied)
        self.reserve(rows, command.budgeted)

    def reserve(self, rows: NewRows, budgeted: bool) -> None:
        """Raises `LimitError` or `MemoryError` if there is no room for so many new rows.

        It raises `Wait` if the end of a move will make room.
        """
        parameters = self.state.parameters
        if rows and budgeted:
            try:
                parameters.check_new_rows(rows)
            except LimitError:
                self._wait_for_foreign_rows(rows)
                raise
        if not all(store.has_room(new) for store, new in rows.items()):
            with self.state_lock.writing():
                parameters.reserve(rows)

    def apply(self, command: Command, *, logged: bool = True) -> None:
        """Applies a command that is as durable as it is going to be."""
        self.state_lock.acquire_write()
        try:
            self.state.apply(command)
        except Exception as error:
            raise self._fail("a logged request", error) from error
        finally:
            self.state_lock.release_write()
        self._count(command, logged)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Keeps pulls out during a change that needs no command, since no request can see it."""
        with self.state_lock.writing():
            try:
                yield
            except Exception as error:
                raise self._fail("a change in the background", error) from error

    def replay(self, command: Command, *, logged: bool = True) -> None:
        """Applies a command during recovery. It was accepted once, so no limit refuses it now."""
        self.state.parameters.reserve(command.new_rows)
        self.state.apply(command)
        if logged:  # Any other comes from a snapshot, which has counted it.
            self._count(command, logged)

    def begin_snapshot(self) -> SnapshotWriter:
        """The log that follows a snapshot must say afresh if it lacks pushes."""
        files, self._log_says_unlogged = self.log.begin_snapshot(), False
        return files

    def note_durable(self, writes: int, position: int) -> None:
        """A snapshot of the first so many writes has been committed. This needs no lock."""
        self._durable_position = max(self._durable_position, position)
        self._durable_at = max(self._durable_at, writes)

    def _write(self, command: Command) -> bool:
        """Writes a command's record, or returns False if it is to go unlogged."""
        if not command.may_go_unlogged or self.logs_next_push:
            self.log.write(command.header, command.payload, essential=command.essential)
            return True
        if not self._log_says_unlogged:
            self.note(NoteUnlogged(self.state.epoch))
            self._log_says_unlogged = True
        return False

    def _replicate(self, backups: Followers, commands: Sequence[Command], logged: bool) -> None:
        """Once a backup may have the records, nothing here can refuse them any more."""
        are_pushes = bool(commands) and all(command.may_go_unlogged for command in commands)
        overlaps = are_pushes and backups.are_prompt
        try:
            records = [(command.header, command.payload) for command in commands]
            links = backups.send(self.state.lineage.position, records)
            if logged:
                self.log.flush()
            if not overlaps:  # A backup may take long, and pulls should go on.
                backups.await_acknowledgements(links)
        except Exception as error:
            raise self._fail("sending a request to the backups", error) from error
        with self.state_lock.writing():
            try:
                for command in commands:
                    self.state.apply(command)
                    self._count(command, logged)
                if overlaps:
                    backups.await_acknowledgements(links)
            except Exception as error:
                raise self._fail("a logged request", error) from error

    def _wait_for_foreign_rows(self, rows: NewRows) -> None:
        parameters, transfer = self.state.parameters, self.state.transfer
        if parameters.has_leftovers:
            raise Wait("it is freeing the rows that a move left behind", parameters.slots_version)
        if transfer and not self.state.move:
            growth = sum(table.growth(new) for table, new in rows.items())
            if parameters.bytes - parameters.foreign_bytes + growth <= parameters.memory_limit:
                self.crowded_attempt = transfer.attempt
                raise Wait("the rows of a move that is being given up take its memory")

    def _fail(self, what: str, error: Exception) -> FencedError:
        self.state.stop()  # No pull may see the rows as they are now.
        if isinstance(error, FencedError):
            return FencedError(str(error))
        _log.error("%s failed; the shard will reload itself", what, exc_info=error)
        return FencedError("the shard is reloading after an internal error")

    def _count(self, command: Command, logged: bool) -> None:
        if not (logged or self.has_unlogged):
            self._durable_position = self.state.lineage.position
        self.writes += 1
        if not command.is_local:
            self.state.lineage.position += 1
        if logged:
            self.records += 1
            self.unpacked_bytes += command.unpacked_bytes
        else:
            self._unlogged_at = self.writes
