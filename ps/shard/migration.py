"""The steps of a move that take more than one command: freezing, and handing rows over.

`ps.coordinator.resharding` directs the move. Every step may be repeated.
"""

from ps.arrays import Bytes
from ps.errors import AuthError, LimitError, UnavailableError
from ps.protocol.clock import Clock
from ps.protocol.messages import Message, Retry, Wait
from ps.protocol.moves import (
    BeginPrecopy,
    CommitMove,
    Drain,
    ExportBatch,
    FetchBatch,
    Fetched,
    Freeze,
    Frozen,
    PrepareMove,
    RemoveShard,
    Thaw,
)
from ps.protocol.peer import Peer
from ps.protocol.transport import Endpoint, Transport
from ps.protocol.v1.ps_pb2 import Reply, Request
from ps.shard import validation
from ps.shard.compaction import Compactor
from ps.shard.exporting import Exporter
from ps.shard.move import ChunkBatch
from ps.shard.move_commands import BatchRecord, FreezeWrites, OpenStream, StreamRecord
from ps.shard.snapshot_task import SnapshotTask
from ps.shard.writer import Writer

_FETCH_SECONDS = 30.0


class Migration:
    """A shard's part in a move. Its methods run under the writer's lock."""

    def __init__(self, writer: Writer, compactor: Compactor, clock: Clock) -> None:
        self._writer, self._state, self._compactor = writer, writer.state, compactor
        self._clock = clock
        self._snapshot: SnapshotTask | None = None  # It makes the unlogged pushes durable.
        self._exporter: Exporter | None = None  # There is one from a transfer's first export on.

    def begin_precopy(self, message: BeginPrecopy) -> None:
        self._writer.commit(validation.validate_control(message, self._state))
        if not self._state.move:
            self._await_durable(None)

    def throttle(self) -> None:
        """Raises `Wait` if a push should let the pre-copy catch up first."""
        if self._exporter and not self._state.move:
            self._exporter.throttle()

    def drain(self, message: Drain) -> Frozen:
        frozen = self._stop_writes(Freeze(message.version, message.attempt))
        self._state.drain(message.attempt, message.pushes)
        return frozen

    def freeze(self, message: Freeze) -> Frozen:
        frozen = self._stop_writes(message)
        self._state.end_drain(message.attempt)
        return frozen

    def prepare(self, message: PrepareMove) -> None:
        if self._state.transfer and not self._writer.has_unlogged:
            self._compactor.make_way()
        self._writer.commit(validation.validate_control(message, self._state))

    def end(self, message: Thaw | CommitMove | RemoveShard) -> None:
        if command := validation.validate_control(message, self._state):
            self._writer.commit(command)
            self.abandon()

    def abandon(self) -> None:
        """Forgets all that a restart would, because the move or this copy's term is over."""
        if self._exporter:
            self._exporter.close()
        self._snapshot = self._exporter = None
        self._writer.lock.notify_all()

    def export(self, message: ExportBatch) -> Bytes:
        """Returns a batch of what another shard gains from this one."""
        state = self._state
        transfer = validation.current_transfer(message, state)
        if transfer is None:
            raise Retry("the move is over")
        move = validation.check_prepared(state) if message.final else None
        self._exporter = self._exporter or Exporter(state.parameters, transfer, self._clock)
        data = self._exporter.export(message.to, message.number, move)
        self._writer.lock.notify_all()  # Throttled pushes may go on.
        return data

    def next_batch(self, message: FetchBatch) -> int:
        """Returns the number of the batch to ask that source for, or raises `UnavailableError`."""
        state = self._state
        transfer = validation.current_transfer(message, state)
        if transfer is None:
            raise UnavailableError("the move is over")
        if self._writer.crowded_attempt == transfer.attempt and not message.final:
            raise LimitError(
                "no memory for moved rows beside the new rows of pushes: its memory_limit is "
                f"{state.parameters.memory_limit:,}; keep more shards, or raise the limit"
            )
        position = transfer.streams.get(message.shard)
        if position is None or position.epoch < message.epoch:
            self._writer.commit(OpenStream(StreamRecord(message.shard, message.epoch)))
            return 0
        if position.epoch > message.epoch:
            raise UnavailableError("the source has restarted")
        return position.number

    def take(self, message: FetchBatch, number: int, data: Bytes) -> Fetched:
        """Stores what `export` gave on another shard, unless the stream has moved on since."""
        transfer = validation.current_transfer(message, self._state)
        if transfer is None or transfer.streams.get(message.shard) != (message.epoch, number):
            return Fetched(trouble="a later request has overtaken this one")
        batch = ChunkBatch.unpack(data)
        if batch.chunks:
            record = BatchRecord(message.shard, message.epoch, number, data)
            self._writer.commit(validation.validate_batch(record, self._state))
        return Fetched(done=batch.last if message.final else batch.caught_up)

    def _stop_writes(self, message: Freeze) -> Frozen:
        state = self._state
        command = validation.validate_control(message, state)
        if self._writer.has_unlogged:
            self._await_durable(message)
        self._writer.commit(command)
        self._writer.lock.notify_all()  # The move may have to drain a push that was throttled.
        progress = {name: store.progress for name, store in state.parameters.stores.items()}
        decisions = {name: group.decision for name, group in state.groups.items()}
        return Frozen(decisions, state.history, state.rollbacks, progress)

    def _await_durable(self, freeze: Freeze | None) -> None:
        """Raises `Wait` until a snapshot has the unlogged pushes, and meanwhile keeps any `freeze`.

        The move must not be replayed on older rows, since nobody would notice that loss.
        """
        if not self._writer.has_unlogged:
            return
        if self._snapshot is None or self._snapshot.cancelled:
            self._snapshot = None
            task = self._compactor.begin()
            if freeze:
                self._writer.commit(FreezeWrites(freeze))  # The log after the snapshot needs it.
            self._snapshot = task
        task = self._snapshot
        if task.done and task.error:
            self._snapshot = None
            raise task.error
        raise Wait("it is writing a snapshot before the move", task.snapshot.progress)


class BatchFetcher:
    """Asks other shards for the rows that this one gains. It waits for them under no lock."""

    def __init__(self, transport: Transport, key: str, cluster: str, shard: int) -> None:
        self._transport, self._key, self._cluster, self._shard = transport, key, cluster, shard
        self._sources: dict[int, tuple[Endpoint, Peer]] = {}

    def fetch(self, message: FetchBatch, number: int) -> Bytes:
        """Returns what `Migration.export` gave there. Raises `UnavailableError` if it failed."""
        if not message.endpoint.address:
            raise UnavailableError("it is recovering, and has no address yet")
        source = self._sources.get(message.shard)
        if source is None or source[0] != message.endpoint:
            if source:
                source[1].close()
            peer = Peer(self._transport, message.endpoint, "the source")
            source = self._sources[message.shard] = message.endpoint, peer
        address = Request(cluster=self._cluster, shard=message.shard, epoch=message.epoch)
        export = ExportBatch(message.version, message.attempt, self._shard, number, message.final)
        request = Message(address.SerializeToString() + export.encode(self._key).body)
        try:
            answer = source[1].attempt(request, _FETCH_SECONDS)
        except AuthError as error:  # A stranger may have a dead source's port.
            raise UnavailableError(str(error)) from error
        if answer.reply.status != Reply.OK:
            raise UnavailableError(answer.reply.message)
        return export.read(answer)

    def close(self) -> None:
        """Closes its links, and so frees their buffers. A later `fetch` makes new ones."""
        sources, self._sources = self._sources, {}
        for _, peer in list(sources.values()):
            peer.close()
