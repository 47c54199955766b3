"""One incarnation of a shard: it recovers once, then answers requests until it is replaced.

Every write takes the same three steps: `validation` turns the request into a command, and `Writer`
logs the command and applies it to the `ShardState`. The reply is then read from the state, so a
repeated request, which has no command, gets the same one.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

import numpy as np

from ps.arrays import NO_BYTES, Bytes
from ps.errors import Error, FencedError, InvalidError, LimitError, UnavailableError
from ps.kernels.backend import Backend
from ps.protocol import control
from ps.protocol.clock import SYSTEM_CLOCK, Clock
from ps.protocol.control import MemoryShare, ProcessFacts, ShardAssignment
from ps.protocol.dropped import check_names, plain_version
from ps.protocol.messages import Answer, Retry, Wait, hold_seconds, reply_to_failure
from ps.protocol.stats import Stats
from ps.protocol.transport import Allocate, Transport
from ps.protocol.v1.ps_pb2 import Attend, Pull, Push, Reply, Request
from ps.protocol.view import LEADER
from ps.settings import Settings
from ps.shard import reads, validation
from ps.shard.changes import ChangeList
from ps.shard.commands import Command
from ps.shard.compaction import Compactor
from ps.shard.control import ControlHandler
from ps.shard.group_commit import GroupCommit
from ps.shard.leader import Leaders
from ps.shard.migration import ChunkFetcher
from ps.shard.phase import Phase
from ps.shard.recovery import recover
from ps.shard.requests import names_in, then_pull_keys
from ps.shard.state import ShardState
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

_RECHECK_SECONDS = 0.25  # A waiting request also has to notice timeouts, which wake nobody.
_NO_LOG_LIMIT = 1 << 62
_STOPPED, _REMOVED = Phase.STOPPED, Phase.REMOVED

_T = TypeVar("_T")
_Arguments = TypeVarTuple("_Arguments")

_log = logging.getLogger(__name__)


class Shard:
    """Answers the requests of workers and of the coordinator.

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
        facts: Callable[[], ProcessFacts] = ProcessFacts,
        usage: Callable[[], dict[str, Any]] = dict,
        clock: Clock = SYSTEM_CLOCK,
        opener: Opener = open_folder,
    ) -> None:
        """Recovers. `facts` and `usage` describe the process for the cluster's status."""
        self._key, self._clock, self._opener = settings.run, clock, opener
        self._identity = assignment.cluster, index, assignment.epoch
        self.has_work = threading.Event()
        self._stats = Stats(clock)
        self._context = StoreContext(backend, index, assignment.layout)
        self._parameters = ParameterStore(self._context, memory_limit)
        self._state = ShardState(self._parameters, settings.run, assignment.epoch)
        folder = opener(settings.state_dir).child(shard_folder(index))
        sync = settings.durability == "fsync"
        self._wal = WriteAheadLog(folder, assignment.epoch, sync=sync, fresh=assignment.fresh)
        self._writer = writer = Writer(self._state, self._wal, settings.durability != "checkpoint")
        self._group_commit = GroupCommit(writer) if sync else None
        self._compactor = Compactor(writer, settings.snapshot_every, clock, self.has_work.set)
        self._fetcher = ChunkFetcher(transport, settings.run, assignment.cluster, index)
        try:
            with writer.lock:
                recover(writer, assignment.restore, opener)
            if not self._wal.snapshot:
                self._snapshot_now()
        except BaseException:
            self._wal.close()
            raise
        # Its timers start now, because the time spent recovering is not the workers' silence.
        self._leaders = Leaders(writer, clock, settings.run, settings.worker_timeout)
        self._control_handler = ControlHandler(
            writer,
            self._compactor,
            self._leaders,
            clock,
            opener,
            facts,
            lambda: self._stats.figures() | usage(),
        )

    @property
    def finished(self) -> bool:
        """Whether it can acknowledge nothing more."""
        return self._state.phase is _STOPPED

    def handle(self, header: bytes, payload: Bytes, allocate: Allocate) -> tuple[bytes, Bytes]:
        started = self._clock.monotonic()
        kind = None
        try:
            request = Request.FromString(header)
            timed = kind = request.WhichOneof("body")
            out = NO_BYTES
            if kind == "pull":
                reply = Reply()
                out = self._pull(request, request.pull, payload, allocate, reply)
                self._wal.check_owner()
            elif kind == "push":
                reply, out = self._push(request, started, header, payload, allocate)
                if request.push.action in (Push.CHECK, Push.AUDIT):
                    timed = None
            elif kind == "apply":
                reply = self._locked(request, started, self._apply_round, request, header, payload)
                if reply.applied and request.apply.HasField("then_pull"):
                    reply, out = self._then_pull(
                        request, request.apply.then_pull, payload, allocate, reply
                    )
            elif kind == "attend":
                with self._writer.lock:  # Its arrival is the sign of life, however long it waits.
                    self._leaders[request.namespace].hear(request.attend.client)
                reply = self._locked(request, started, self._attend, request)
            elif kind in ("list_ids", "read_rows", "list_changes"):
                reply, out = self._scan(request, payload, allocate)
                self._wal.check_owner()
            elif kind == "control":
                reply, out = self._control(request, started, payload)
                self.has_work.set()
            else:
                self._check_addressee(request)
                self._check_map(request)
                raise InvalidError(f"a shard does not take {kind!r}; send it to the coordinator")
            self._stats.add(timed, started, len(header) + len(payload), len(out))
        except Exception as error:
            reply, out = self._refuse(error, kind), NO_BYTES
        return reply.SerializeToString(), out

    def accept_share(self, share: MemoryShare) -> None:
        self._control_handler.budget.accept(share)

    def note_report(self) -> None:
        """Notes that the coordinator has answered a report, and so can send workers here."""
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
        with self._writer.lock:
            self._control_handler.saver.watch()
        return self._compactor.work()

    def close(self, *, save: bool = False) -> None:
        """`save` first writes what a shard without a log would lose. `work` must have stopped."""
        with self._writer.lock:
            save = save and self._state.phase is Phase.SERVING and not self._writer.logs_pushes
            self._stop()
        try:
            if save:
                self._snapshot_now()
        finally:
            with self._writer.lock:
                self._wal.close()
            self._fetcher.close()

    def _snapshot_now(self) -> None:
        with self._writer.lock:
            task = self._compactor.begin()
        while not task.done:
            self._compactor.work()
        if task.error:
            raise task.error

    def _stop(self) -> None:
        with self._writer.lock:
            self._state.stop()
            self._writer.lock.notify_all()

    def _check_addressee(self, request: Request) -> None:
        if self._state.phase is _STOPPED:
            raise Retry("this shard has stopped")
        if (request.cluster, request.shard, request.epoch) != self._identity:
            raise Retry("another shard, or a later incarnation of it, has this address")

    def _check_map(self, request: Request) -> None:
        version, known = self._context.layout.version, request.map_version
        if known != version or self._state.phase is _REMOVED:
            if not (request.revision or request.namespace):
                check_names(names_in(request), self._state.dropped, known)
            if plain_version(known) != version or self._state.phase is _REMOVED:
                raise Retry("the cluster has been scaled or changed")

    def _locked(
        self,
        request: Request,
        started: float,
        serve: Callable[[*_Arguments], _T],
        *arguments: *_Arguments,
    ) -> _T:
        """Calls `serve` under the writer's lock, and again for a while if it raises `Wait`."""
        writer = self._writer
        with writer.lock:
            while True:
                self._check_addressee(request)
                records = writer.records
                try:
                    result = serve(*arguments)
                    break
                except Wait:
                    left = started + hold_seconds(request) - self._clock.monotonic()
                    if left <= 0:
                        raise
                    writer.lock.wait(min(left, _RECHECK_SECONDS))
            # Every answer needs a living owner, even that to a duplicate. Logging checks it too.
            if writer.records == records:
                self._wal.check_owner()
            if self._compactor.due():
                self.has_work.set()
        return result

    def _pull(
        self, request: Request, pull: Pull, keys: Bytes, allocate: Allocate, reply: Reply
    ) -> Bytes:
        lock = self._writer.state_lock
        lock.acquire_read()
        try:
            self._check_addressee(request)
            self._check_map(request)
            return reads.pull(self._parameters, request.namespace, pull, keys, allocate, reply)
        finally:
            lock.release_read()

    def _scan(self, request: Request, keys: Bytes, allocate: Allocate) -> tuple[Reply, Bytes]:
        namespace, parameters, listing = request.namespace, self._parameters, request.list_ids
        if request.HasField("read_rows"):
            with self._reading(request):
                rows = reads.read_rows(parameters, namespace, request.read_rows, keys, allocate)
            return Reply(), rows
        if request.HasField("list_changes"):
            with self._reading(request):
                changes = ChangeList(parameters, namespace, request.list_changes)
            return changes.answer(allocate)
        reading = partial(self._reading, request)
        with reading():  # Under one version of the map, a name always has the same store.
            table, owned = parameters.get(namespace, listing.name), self._context.owned
        table.spec.check_table("ListIds")
        assert isinstance(table, EmbeddingTable)
        ids, last = list_ids(table, reading, owned, listing.buckets[:], listing.first_hash)
        return Reply(last_hash=last), ids.view(np.uint8)

    @contextmanager
    def _reading(self, request: Request) -> Iterator[None]:
        """Keeps writers out."""
        with self._writer.state_lock.reading():
            self._check_addressee(request)
            self._check_map(request)
            yield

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
        push, reply = request.push, None
        if self._group_commit and validation.may_commute(push):
            validate = partial(self._validate_grouped, request, header, payload)
            reply = self._group_commit.submit(
                push.client, validate, partial(self._answer_grouped, request)
            )
        if reply is None:
            reply = self._locked(request, started, self._commit_push, request, header, payload)
        if push.HasField("then_pull") and push.action == Push.APPLY:
            keys = then_pull_keys(push, payload)
            return self._then_pull(request, push.then_pull, keys, allocate, reply)
        return reply, NO_BYTES

    def _commit_push(self, request: Request, header: bytes, payload: Bytes) -> Reply:
        self._check_map(request)
        push, writer = request.push, self._writer
        if push.action == Push.CHECK:
            if room := validation.validate_check(header, payload, request, self._state):
                writer.reserve(room.new_rows, budgeted=True)
                if writer.logs_pushes or push.deleting:
                    self._wal.reserve(room.log_bytes)
        elif push.action != Push.AUDIT:
            writer.commit(validation.validate_push(header, payload, request, self._state))
        return self._answer_push(request, push)

    def _validate_grouped(self, request: Request, header: bytes, payload: Bytes) -> Command | None:
        self._check_addressee(request)
        self._check_map(request)
        return validation.validate_push(header, payload, request, self._state)

    def _answer_grouped(self, request: Request) -> Reply:
        if self._compactor.due():
            self.has_work.set()
        return self._answer_push(request, request.push)

    def _answer_push(self, request: Request, push: Push) -> Reply:
        history, action, lost = self._state.history, push.action, 0
        if action == Push.AUDIT:
            lost = history.audit(push.client, push.acknowledged)
        elif action == Push.DELETE:
            lost = history.audit(push.client, push.acknowledged + 1)
        elif action not in (Push.CHECK, Push.STAGE):  # These two leave no receipt.
            lost = history.lost_before_last(push.client)
        reply = Reply()
        reply.spare_memory = self._parameters.spare_memory()
        reply.spare_log = self._wal.headroom() if self._writer.logs_pushes else _NO_LOG_LIMIT
        if lost or self._context.has_diverged:
            self._add_warnings(reply, request.namespace, push.client, lost)
        return reply

    def _apply_round(self, request: Request, header: bytes, payload: Bytes) -> Reply:
        self._check_map(request)
        apply, state, reply, lost = request.apply, self._state, Reply(), 0
        outcome = validation.validate_round(header, payload, request, state)
        staging = state.stagings[request.namespace]
        if isinstance(outcome, validation.MissingSums):
            terms = outcome.terms
        else:
            self._writer.commit(outcome)
            reply.applied = True
            terms = {name: [total] for name, total in staging.square_sums.items()}
            if apply.client:
                lost = state.history.audit(apply.client, apply.acknowledged)
            elif apply.decision.round == staging.round:  # This worker keeps no count.
                lost = staging.skipped
        for name, values in terms.items():
            reply.square_sums[name].terms.extend(values)
        self._add_warnings(reply, request.namespace, apply.client, lost)
        return reply

    def _add_warnings(self, reply: Reply, namespace: str, client: str, lost: int) -> None:
        if lost:
            reply.lost = lost
            self._stats.note_loss(client, lost)
        if self._context.has_diverged:
            reply.diverged.extend(self._parameters.diverged(namespace))

    def _attend(self, request: Request) -> Reply:
        if self._context.shard != LEADER:
            raise InvalidError(f"shard {LEADER} leads the group")
        stale = plain_version(request.map_version) != self._context.layout.version
        if request.attend.action == Attend.READY and (stale or self._state.phase is Phase.FROZEN):
            raise Retry("the cluster is being scaled or changed")
        return self._leaders[request.namespace].attend(request.attend)

    def _control(self, request: Request, started: float, payload: Bytes) -> Answer:
        self._check_addressee(request)
        control.authenticate(request.control, self._key)
        message = control.decode(request.control, payload)
        if isinstance(message, control.LoadChunk):
            chunk = read_chunk(self._opener(message.path), message.entry)
            self._locked(request, started, self._control_handler.load, message, chunk)
            return message.answer(int(chunk.tensors.get("start", [0])[0]))
        if not isinstance(message, control.FetchChunk):
            return self._locked(request, started, self._control_handler.handle, message)
        try:
            data = self._fetcher.fetch(message)
        except UnavailableError as error:
            return message.answer(control.Fetched(trouble=str(error)))
        take = self._control_handler.migration.take
        return message.answer(self._locked(request, started, take, message.version, data))

    def _refuse(self, error: Exception, kind: str | None) -> Reply:
        if isinstance(error, FencedError):
            self._stop()
        elif isinstance(error, MemoryError):
            error = LimitError(f"out of memory ({error}); add shards or make the call smaller")
        reply = reply_to_failure(error, _log)
        if kind == "push" and reply.status not in (Reply.WAIT, Reply.RETRY):
            self._stats.note_refused_push()
        return reply
