"""One incarnation of a shard's copy: it recovers once, then answers requests until it is replaced.

Every write takes the same three steps: `validation` turns the request into a command, and `Writer`
logs the command, sends it to any backups, and applies it to the `ShardState`.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ps.arrays import NO_BYTES, Bytes
from ps.errors import Error, FencedError, InvalidError, LimitError, UnavailableError
from ps.kernels.backend import Backend
from ps.protocol import control, moves
from ps.protocol.clock import SYSTEM_CLOCK, Clock
from ps.protocol.control import MemoryShare, ProcessFacts, ShardAssignment
from ps.protocol.copies import Incarnation
from ps.protocol.dropped import plain_version
from ps.protocol.messages import Answer, Retry, hold_seconds, reply_to_failure
from ps.protocol.namespaces import check_namespace
from ps.protocol.peer import Peer
from ps.protocol.replication import Addresser
from ps.protocol.stats import Stats
from ps.protocol.transport import Allocate, Endpoint, Transport
from ps.protocol.v1.ps_pb2 import Attend, Pull, Push, Reply, Request
from ps.protocol.view import LEADER
from ps.settings import Settings
from ps.shard import reads
from ps.shard.changes import ChangeList
from ps.shard.compaction import Compactor
from ps.shard.control import ControlHandler
from ps.shard.gate import RequestGate
from ps.shard.leader import Leaders
from ps.shard.migration import BatchFetcher
from ps.shard.phase import Phase
from ps.shard.purging import purge_some
from ps.shard.pushes import PushHandler
from ps.shard.recovery import recover
from ps.shard.replication.backups import Backups
from ps.shard.replication.coordinator_folder import through_coordinator
from ps.shard.replication.identity import Identity
from ps.shard.replication.replica import Replica
from ps.shard.replication.shortage import Shortage
from ps.shard.requests import then_pull_keys
from ps.shard.state import ShardState
from ps.shard.turns import Turns
from ps.shard.writer import Writer
from ps.storage.chunks import read_chunk
from ps.storage.fs.folder import Opener
from ps.storage.fs.opener import open_folder
from ps.storage.fs.paths import shard_folder
from ps.storage.wal.log import WriteAheadLog
from ps.tables.context import StoreContext
from ps.tables.embedding_table import EmbeddingTable
from ps.tables.listing import list_ids
from ps.tables.parameter_store import ParameterStore

# These begin a create, a restore, a scaling or an edit, or bring rows for one.
_NEED_COPIES = (
    control.CreateStore,
    control.FillStore,
    control.LoadChunk,
    moves.BeginPrecopy,
    moves.AwaitSnapshots,
)

_log = logging.getLogger(__name__)


class Shard:
    """Answers the requests of workers and of the coordinator, whenever its `replica` leads.

    `handle` may be called from many threads. One more thread calls `work`, and sleeps on
    `has_work` whenever that returns False.
    """

    def __init__(
        self,
        settings: Settings,
        index: int,
        assignment: ShardAssignment,
        backend: Backend,
        *,
        memory_limit: int,
        transport: Transport,
        endpoint: Endpoint,
        coordinator: Peer,
        wake: Callable[[], None],
        facts: Callable[[], ProcessFacts] = ProcessFacts,
        usage: Callable[[], dict[str, Any]] = dict,
        clock: Clock = SYSTEM_CLOCK,
        opener: Opener = open_folder,
    ) -> None:
        """Recovers, unless it is to be filled from the primary.

        `wake` makes the process report at once. `facts` and `usage` describe it for the status.
        """
        me = Incarnation(assignment.copy, assignment.epoch, endpoint)
        addresser = Addresser(settings.run, assignment.cluster, index)
        identity = Identity(me, addresser, transport, clock, coordinator)
        folder = opener(settings.state_dir).child(shard_folder(index, assignment.copy))
        if assignment.own_disk:
            opener = through_coordinator(identity, settings.state_dir, opener)
        self._key, self._clock, self._opener = settings.run, clock, opener
        self.has_work = threading.Event()
        self._stats = Stats(clock)
        self._context = StoreContext(backend, index, assignment.layout)
        self._parameters = ParameterStore(self._context, memory_limit)
        self._state = ShardState(self._parameters, settings.run, assignment.epoch)
        sync = settings.durability == "fsync"
        self._wal = WriteAheadLog(folder, assignment.epoch, sync=sync, fresh=assignment.fresh)
        self._writer = writer = Writer(self._state, self._wal, settings.durability != "checkpoint")
        self._compactor = Compactor(writer, settings.snapshot_every, clock, self.has_work.set)
        self._fetcher = BatchFetcher(transport, settings.run, assignment.cluster, index)
        if not assignment.blank:
            self._recover(assignment)
        self._shortage = Shortage(settings, clock)
        self._leaders = Leaders(writer, clock, settings.run, settings.worker_timeout)
        self._turns: dict[str, Turns] = {}  # The keys are the namespaces.
        self._control_handler = ControlHandler(
            writer,
            self._compactor,
            self._leaders,
            clock,
            opener,
            facts,
            lambda: self._stats.figures() | usage(),
        )
        self._migration = self._control_handler.migration
        self._gate = gate = RequestGate(
            assignment.cluster, writer, self._compactor, clock, self.has_work.set
        )
        self._pushes = PushHandler(gate, writer, self._migration, self._shortage, self._stats, sync)
        self.replica = Replica(
            identity, writer, self._compactor, self, wake, usage, assignment.fresh
        )

    @property
    def finished(self) -> bool:
        """Whether it can acknowledge nothing more."""
        return self._state.phase is Phase.STOPPED

    def handle(self, header: bytes, payload: Bytes, allocate: Allocate) -> tuple[bytes, Bytes]:
        started = self._clock.monotonic()
        kind = None
        try:
            request = Request.FromString(header)
            timed = kind = request.WhichOneof("body")
            out = NO_BYTES
            backups = self._shortage.backups
            if backups and backups.lease_until <= started and not request.term:
                self._gate.check_addressee(request)
                backups.renew(started)
            if request.term:
                reply, out = self._from_peer(request, started, payload, allocate)
                timed = None
            elif kind == "pull":
                reply = Reply()
                out = self._pull(request, request.pull, payload, allocate, reply)
                self._wal.check_owner()
            elif kind == "push":
                reply, out = self._push(request, started, header, payload, allocate)
                if request.push.action in (Push.CHECK, Push.AUDIT):
                    timed = None
            elif kind == "apply":
                reply = self._pushes.apply(request, started, header, payload)
                if reply.applied and request.apply.HasField("then_pull"):
                    reply, out = self._then_pull(
                        request, request.apply.then_pull, payload, allocate, reply
                    )
            elif kind == "attend":
                with self._writer.lock:  # Its arrival is the sign of life, however long it waits.
                    self._gate.check_addressee(request)
                    self._leaders[request.namespace].hear(request.attend.client)
                reply = self._gate.locked(request, started, self._attend, request)
            elif kind == "turn":
                reply = self._turn(request)
            elif kind in ("list_ids", "read_rows", "list_changes"):
                reply, out = self._scan(request, payload, allocate)
                self._wal.check_owner()
            elif kind == "control":
                reply, out = self._control(request, started, payload)
                self.has_work.set()
            else:
                self._gate.check_addressee(request)
                self._gate.check_map(request)
                raise InvalidError(f"a shard does not take {kind!r}; send it to the coordinator")
            self._stats.add(timed, started, len(header) + len(payload), len(out))
        except Exception as error:
            reply, out = self._refuse(error, kind), NO_BYTES
        return reply.SerializeToString(), out

    def note_report(self, share: MemoryShare | None) -> None:
        """Notes that the coordinator has answered a report, and so can send workers here."""
        if share:
            self._control_handler.budget.accept(share)
        for leader in list(self._leaders.values()):
            leader.note_report()

    def summary(self) -> str:
        """Says what the shard holds, for the log of its recovery."""
        with self._writer.lock:
            stores, size = self._parameters.stores, self._parameters.bytes
            return (
                f"{len(stores):,} tables and parameters with "
                f"{sum(map(len, stores.values())):,} rows in {size:,} bytes, "
                f"after replaying {self._writer.records:,} records"
            )

    def work(self) -> bool:
        """Does a little of the background work, or returns False if there is none."""
        if self._state.phase is Phase.RECOVERING:
            return False
        self._shortage.watch()
        with self._writer.lock:
            self._control_handler.saver.watch()
            self.replica.tidy()
        purged = False
        with suppress(FencedError):  # The shard has stopped.
            purged = purge_some(self._writer, self._clock)
        return self._compactor.work() or purged

    def close(self, *, save: bool = False) -> None:
        """`save` first writes what a shard without a log would lose. `work` must have stopped."""
        self.replica.close()
        with self._writer.lock:
            self.replica.tidy()
            save = save and self._state.phase is Phase.SERVING and not self._writer.logs_pushes
            self.stop()
        try:
            if save:
                self._snapshot_now()
        finally:
            with self._writer.lock:
                self._wal.close()
            self._fetcher.close()

    def begin_serving(self, backups: Backups) -> None:
        self._leaders.restart()
        self._shortage.backups = backups
        self._gate.lead(backups.term)

    def end_serving(self) -> None:
        self._gate.lead(None)

    def abandon_tasks(self) -> None:
        self._control_handler.saver.abandon()
        self._migration.abandon()
        self._state.forget_drain()
        self._fetcher.close()

    def stop(self) -> None:
        self.replica.close()
        with self._writer.lock:
            self._state.stop()
            self._writer.lock.notify_all()

    def _recover(self, assignment: ShardAssignment) -> None:
        try:
            with self._writer.lock:
                recover(self._writer, assignment.restore, self._opener)
            if not self._wal.snapshot:
                self._snapshot_now()
        except BaseException:
            self._wal.close()
            raise

    def _snapshot_now(self) -> None:
        with self._writer.lock:
            task = self._compactor.begin()
        while not task.done:
            self._compactor.work()
        if task.error:
            raise task.error

    def _from_peer(
        self, request: Request, started: float, payload: Bytes, allocate: Allocate
    ) -> Answer:
        """Answers a request that is for this copy, whether or not it leads."""
        self._gate.check_addressee(request)
        if request.HasField("records"):
            control.authenticate(request.records, self._key)
            return Answer(self.replica.append(request, payload))
        control.authenticate(request.control, self._key)
        message = control.decode(request.control, payload)
        if isinstance(message, control.EraseFiles):
            self._gate.locked(request, started, self._control_handler.eraser.erase, message, False)
            return message.answer(None)
        return self.replica.handle(request.term, message, allocate)

    def _pull(
        self, request: Request, pull: Pull, keys: Bytes, allocate: Allocate, reply: Reply
    ) -> Bytes:
        lock = self._writer.state_lock
        lock.acquire_read()
        try:
            self._gate.check_addressee(request)
            self._gate.check_map(request)
            reply.version = self._state.staleness.version(request.namespace)
            return reads.pull(self._parameters, request.namespace, pull, keys, allocate, reply)
        finally:
            lock.release_read()

    def _scan(self, request: Request, keys: Bytes, allocate: Allocate) -> tuple[Reply, Bytes]:
        namespace, parameters, listing = request.namespace, self._parameters, request.list_ids
        if request.HasField("read_rows"):
            with self._gate.reading(request):
                rows = reads.read_rows(parameters, namespace, request.read_rows, keys, allocate)
            return Reply(), rows
        if request.HasField("list_changes"):
            with self._gate.reading(request):
                changes = ChangeList(parameters, namespace, request.list_changes)
            return changes.answer(allocate)
        reading = partial(self._gate.reading, request)
        with reading():  # Under one version of the map, a name always has the same store.
            table, owned = parameters.get(namespace, listing.name), self._context.owned
        table.spec.check_table("ListIds")
        assert isinstance(table, EmbeddingTable)
        ids, last = list_ids(table, reading, owned, listing.buckets[:], listing.first_hash)
        return Reply(last_hash=last), ids.view(np.uint8)

    def _then_pull(
        self, request: Request, pull: Pull, keys: Bytes, allocate: Allocate, reply: Reply
    ) -> tuple[Reply, Bytes]:
        """The write before it has been applied, so nothing here may look like a refusal."""
        try:
            return reply, self._pull(request, pull, keys, allocate, reply)
        except Retry as error:
            return Reply(status=Reply.RETRY, message=str(error), unsure=True), NO_BYTES
        except (Error, MemoryError) as error:
            reply.message = f"the pull failed: {error}"
            return reply, NO_BYTES

    def _push(
        self, request: Request, started: float, header: bytes, payload: Bytes, allocate: Allocate
    ) -> tuple[Reply, Bytes]:
        push, reply = request.push, self._pushes.push(request, started, header, payload)
        if push.HasField("then_pull") and push.action == Push.APPLY:
            keys = then_pull_keys(push, payload)
            return self._then_pull(request, push.then_pull, keys, allocate, reply)
        return reply, NO_BYTES

    def _attend(self, request: Request) -> Reply:
        if self._context.shard != LEADER:
            raise InvalidError(f"shard {LEADER} leads the group")
        stale = plain_version(request.map_version) != self._context.layout.version
        if request.attend.action == Attend.READY and (stale or self._state.phase is Phase.FROZEN):
            raise Retry("the cluster is being scaled or changed")
        return self._leaders[request.namespace].attend(request.attend)

    def _turn(self, request: Request) -> Reply:
        self._gate.check_addressee(request)
        if self._context.shard != LEADER:
            raise InvalidError(f"shard {LEADER} gives the turns")
        turns = self._turns.setdefault(check_namespace(request.namespace), Turns(self._clock))
        turns.serve(request.turn, hold_seconds(request))
        return Reply()

    def _control(self, request: Request, started: float, payload: Bytes) -> Answer:
        self._gate.check_addressee(request)
        control.authenticate(request.control, self._key)
        message = control.decode(request.control, payload)
        if isinstance(message, _NEED_COPIES):
            self._gate.locked(request, started, self._shortage.hold_back)
        if isinstance(message, moves.PrepareMove | moves.CommitMove):
            self._gate.locked(request, started, self._end_rebuilds, message)
        if isinstance(message, control.LoadChunk):
            chunk = read_chunk(self._opener(message.path), message.entry)
            self._gate.locked(request, started, self._control_handler.load, message, chunk)
            return message.answer(int(chunk.tensors.get("start", [0])[0]))
        if isinstance(message, moves.FetchBatch):
            return message.answer(self._fetch(request, started, message))
        answer = self._gate.locked(request, started, self._control_handler.handle, message)
        if isinstance(message, moves.Thaw | moves.CommitMove):
            self._fetcher.close()
        return answer

    def _end_rebuilds(self, message: control.MapStep[None]) -> None:
        if self.replica.primary and message.version == self._context.layout.version:
            self.replica.primary.end_rebuilds()

    def _fetch(self, request: Request, started: float, message: moves.FetchBatch) -> moves.Fetched:
        try:
            number = self._gate.locked(request, started, self._migration.next_batch, message)
            data = self._fetcher.fetch(message, number)
        except UnavailableError as error:
            return moves.Fetched(trouble=str(error))
        return self._gate.locked(request, started, self._migration.take, message, number, data)

    def _refuse(self, error: Exception, kind: str | None) -> Reply:
        if isinstance(error, FencedError):
            self.stop()
        elif isinstance(error, MemoryError):
            error = LimitError(f"out of memory ({error}); add shards or make the call smaller")
        reply = reply_to_failure(error, _log)
        if kind == "push" and reply.status not in (Reply.WAIT, Reply.RETRY):
            self._stats.note_refused_push()
        return reply
