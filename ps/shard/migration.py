"""The steps of a move that take more than one command: freezing, and handing rows over.

`ps.coordinator.resharding` directs the move. Every step may be repeated.
"""

from ps.arrays import NO_BYTES, Bytes
from ps.errors import AuthError, UnavailableError
from ps.protocol.control import (
    Drain,
    ExportChunk,
    FetchChunk,
    Fetched,
    Freeze,
    Frozen,
    MoveCursor,
    Thaw,
)
from ps.protocol.messages import Message, Wait
from ps.protocol.peer import Peer
from ps.protocol.transport import Endpoint, Transport
from ps.protocol.v1.ps_pb2 import Reply, Request
from ps.shard import validation
from ps.shard.commands import FreezeWrites
from ps.shard.compaction import Compactor
from ps.shard.move import pack_chunk
from ps.shard.snapshot_task import SnapshotTask
from ps.shard.writer import Writer

_FETCH_SECONDS = 30.0


class Migration:
    """A shard's part in a move. Its methods run under the writer's lock."""

    def __init__(self, writer: Writer, compactor: Compactor) -> None:
        self._writer, self._state, self._compactor = writer, writer.state, compactor
        self._snapshot: SnapshotTask | None = None  # A freeze is waiting for this.

    def drain(self, message: Drain) -> Frozen:
        frozen = self._stop_writes(Freeze(message.version, message.attempt))
        self._state.drain(message.attempt, message.pushes)
        return frozen

    def freeze(self, message: Freeze) -> Frozen:
        frozen = self._stop_writes(message)
        self._state.end_drain(message.attempt)
        return frozen

    def thaw(self, message: Thaw) -> None:
        if command := validation.validate_control(message, self._state):
            self._writer.commit(command)
            self._snapshot = None

    def export(self, message: ExportChunk) -> Bytes:
        """Returns the next chunk of what another shard gains from this one, or nothing."""
        move, held = validation.check_prepared(self._state), self._state.parameters.stores
        assert move.target
        names = sorted(held.keys() & move.homes.keys())
        place, position = message.cursor
        while place < len(names):
            store, home = held[names[place]], move.homes[names[place]]
            chunk, position = store.leaving_chunk(move.target, home, message.to, position)
            place += position == 0
            if chunk:
                return pack_chunk(chunk, MoveCursor(place, position))
        return NO_BYTES

    def take(self, version: int, data: Bytes) -> Fetched:
        """Stores what `export` gave on another shard, under that version of the map."""
        if version != self._state.parameters.context.layout.version:
            return Fetched(trouble="the move is over")
        if not len(data):
            return Fetched()
        command = validation.validate_chunk(data, self._state)
        self._writer.commit(command)
        return Fetched(command.following)

    def _stop_writes(self, message: Freeze) -> Frozen:
        state = self._state
        command = validation.validate_control(message, state)
        if self._writer.has_unlogged:
            self._freeze_with_snapshot(message)
        else:
            self._writer.commit(command)
        progress = {name: store.progress for name, store in state.parameters.stores.items()}
        decisions = {name: group.decision for name, group in state.groups.items()}
        return Frozen(decisions, state.history, state.rollbacks, progress)

    def _freeze_with_snapshot(self, message: Freeze) -> None:
        """The move must not be replayed on older rows, since nobody would notice that loss."""
        if self._snapshot is None:
            task = self._compactor.begin()
            self._writer.commit(FreezeWrites(message))  # The log after the snapshot needs it.
            self._snapshot = task
        task = self._snapshot
        if not task.done:
            raise Wait("it is writing a snapshot before the move", task.snapshot.progress)
        self._snapshot = None
        if task.error:
            raise task.error
        self._writer.note_all_durable()


class ChunkFetcher:
    """Asks other shards for the rows that this one gains. It waits for them under no lock."""

    def __init__(self, transport: Transport, key: str, cluster: str, shard: int) -> None:
        self._transport, self._key, self._cluster, self._shard = transport, key, cluster, shard
        self._source: tuple[Endpoint, Peer] | None = None

    def fetch(self, message: FetchChunk) -> Bytes:
        """Returns what `Migration.export` gave there. Raises `UnavailableError` if it failed."""
        source = self._source
        if source is None or source[0] != message.endpoint:
            self.close()
            peer = Peer(self._transport, message.endpoint, "the source")
            source = self._source = message.endpoint, peer
        address = Request(cluster=self._cluster, shard=message.shard, epoch=message.epoch)
        export = ExportChunk(message.version, self._shard, message.cursor)
        request = Message(address.SerializeToString() + export.encode(self._key).body)
        try:
            answer = source[1].attempt(request, _FETCH_SECONDS)
        except AuthError as error:  # A stranger may have a dead source's port.
            raise UnavailableError(str(error)) from error
        if answer.reply.status != Reply.OK:
            raise UnavailableError(answer.reply.message)
        return export.read(answer)

    def close(self) -> None:
        if self._source:
            self._source[1].close()
