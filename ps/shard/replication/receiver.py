"""How a backup takes the primary's records."""

from collections.abc import Callable, Sequence

from ps.arrays import Bytes
from ps.errors import ConflictError
from ps.protocol.clock import Clock
from ps.protocol.messages import Retry, Wait
from ps.protocol.replication import ReadLog, unpack_records
from ps.protocol.v1.ps_pb2 import BackupState, Records, Reply
from ps.shard import commands, move_commands
from ps.shard.command import Command
from ps.shard.compaction import Compactor
from ps.shard.phase import Phase
from ps.shard.replication.promise import Promise
from ps.shard.replication.upstream import Upstream
from ps.shard.validation import wait_for_purge
from ps.shard.writer import Writer

_HOLD_SECONDS = 1.0
_RECHECK_SECONDS = 0.25
_ROOM_SECONDS = 0.1
_SNAPSHOT_AFTER = move_commands.StartPrecopy, commands.StartGeneration


class Receiver:
    """Logs and applies records, as a recovery would. Any thread may use it."""

    def __init__(
        self,
        writer: Writer,
        compactor: Compactor,
        promise: Promise,
        clock: Clock,
        wake: Callable[[], None],
        tidy: Callable[[], None],
    ) -> None:
        """`wake` rouses the thread that does the shard's background work.

        `tidy` ends, under the writer's lock, what the copy had begun as a primary.
        """
        self._tidy = tidy
        self._writer, self._state, self._compactor = writer, writer.state, compactor
        self._promise, self._clock, self._wake = promise, clock, wake

    def append(self, upstream: Upstream, packed: Records, payload: Bytes) -> Reply:
        """Takes the records that the primary has sent, after any that it lacks before them.

        It raises `ConflictError` if this copy has applied what the primary has not.
        """
        lineage = self._state.lineage
        while (tip := lineage.tip).term != upstream.term or tip.position < packed.position:
            self.fetch(upstream, packed.position)
            if lineage.position >= packed.position:
                break
        self._take(upstream.term, packed.position, unpack_records(packed, payload))
        return self._describe(_ROOM_SECONDS if not packed.headers else 0.0)

    def fetch(self, upstream: Upstream, stop: int | None = None) -> int:
        """Takes the next records from the primary's log. Returns how many are left after them."""
        answer = upstream.exchange(ReadLog(self._state.lineage.tip, stop))
        packed = answer.reply.records
        self._take(upstream.term, packed.position, unpack_records(packed, answer.payload))
        return packed.end - packed.position - len(packed.headers)

    def _describe(self, seconds: float) -> Reply:
        """Says if the next records would have to wait, after so long a wait for that to pass.

        A snapshot that is due begins here, so that the primary is warned before it sends them.
        """
        writer, compactor, until = self._writer, self._compactor, self._clock.monotonic() + seconds
        with writer.lock:
            compactor.begin_if_due()
            while (blocked := compactor.holds_writes) and (
                left := until - self._clock.monotonic()
            ) > 0:
                writer.lock.wait(left)
            state = BackupState(
                durable=writer.durable_position, compacting=not compactor.idle, blocked=blocked
            )
            return Reply(backup=state, progress=compactor.progress)

    def _take(self, term: int, position: int, records: Sequence[tuple[bytes, Bytes]]) -> None:
        writer, until = self._writer, self._clock.monotonic() + _HOLD_SECONDS
        with writer.lock:
            self._tidy()
            while True:
                self._promise.check(term)
                if self._state.phase is Phase.STOPPED:
                    raise Retry("this copy has stopped")
                try:
                    self._apply(position, records)
                    break
                except Wait:
                    if (left := until - self._clock.monotonic()) <= 0:
                        raise
                    writer.lock.wait(min(left, _RECHECK_SECONDS))
            if self._compactor.due() or self._state.parameters.has_leftovers:
                self._wake()

    def _apply(self, position: int, records: Sequence[tuple[bytes, Bytes]]) -> None:
        known = self._state.lineage.position - position
        if known < 0:
            raise ConflictError("records are missing before these")
        try:
            for header, payload in records[known:]:
                self._writer.follow(command := self._command(header, payload))
                # As on the primary, a scaling or a save makes the unlogged pushes durable.
                if self._writer.has_unlogged and isinstance(command, _SNAPSHOT_AFTER):
                    self._writer.flush_followed()
                    self._compactor.try_to_begin()
        finally:
            self._writer.flush_followed()

    def _command(self, header: bytes, payload: Bytes) -> Command:
        """The primary has waited for its own snapshots, and this copy's come at other times."""
        parameters = self._state.parameters
        command = commands.decode(header, payload, self._state)
        for snapshot in parameters.snapshots:
            if command.may_wait and snapshot.blocks(parameters.stores.values()):
                raise Wait("a snapshot is catching up", snapshot.progress)
        if isinstance(command, move_commands.TakeBatch):
            wait_for_purge(self._state)
        elif isinstance(command, move_commands.FreezeWrites):
            self._compactor.await_durable()
        elif isinstance(command, move_commands.StartMove | move_commands.FinishMove):
            self._compactor.make_way()
        return command
