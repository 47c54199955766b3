"""One incarnation of a shard: it recovers once, then answers requests until it is replaced."""

import hmac
import json
import logging
import threading
from collections.abc import Callable
from typing import Any

from google.protobuf.message import DecodeError

from ps.arrays import NO_BYTES, Bytes
from ps.errors import AuthError, Error, FencedError, InvalidError, LimitError, UnavailableError
from ps.kernels.backend import Backend
from ps.protocol.clock import SYSTEM_CLOCK, Clock
from ps.protocol.control import (
    GetStatus,
    MemoryShare,
    ProcessFacts,
    ShardAssignment,
    ShardStatus,
    StoreStatus,
)
from ps.protocol.messages import Answer, Message, Retry, Wait, control, hold_seconds, reply_to
from ps.protocol.peer import Peer
from ps.protocol.transport import Allocate, Endpoint, Transport
from ps.protocol.v1.ps_pb2 import Attend, Pull, Push, Reply, Request
from ps.protocol.view import LEADER
from ps.settings import Settings
from ps.shard import creation, reads
from ps.shard import validation as writes
from ps.shard.budget import Budget
from ps.shard.compaction import Snapshots
from ps.shard.migration import Migration, take_record
from ps.shard.restore import restore
from ps.shard.state import ShardState
from ps.shard.stats import Stats
from ps.shard.sync.group import decision_to_json
from ps.storage.fs.folder import Opener
from ps.storage.fs.opener import open_folder
from ps.storage.fs.paths import shard_folder
from ps.storage.wal.log import WriteAheadLog
from ps.tables.parameter_store import ParameterStore
from ps.tables.store import Context

_RECHECK_SECONDS = 0.25  # a waiting request also has to notice timeouts, which wake nobody
_FETCH_SECONDS = 30.0

_log = logging.getLogger(__name__)

Action = Callable[[dict[str, Any], bytes, Bytes], Any]


class Shard:
    """`handle` may be called from many threads. One more thread calls `work`, and sleeps on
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
        """Recovers, on the `assignment` that the coordinator gave this incarnation."""
        self._key, self._transport, self._clock = settings.run, transport, clock
        self._facts, self._usage = facts, usage
        self._identity = assignment.cluster, index, assignment.epoch
        self._lock = threading.Condition()
        self.has_work = threading.Event()
        self.stats = Stats(clock)
        self._fenced = False
        self._source: tuple[Endpoint, Peer] | None = None
        folder = opener(settings.state_dir).child(shard_folder(index))
        sync = settings.durability == "fsync"
        journal = WriteAheadLog(folder, assignment.epoch, sync=sync, fresh=assignment.fresh)
        self._context = Context(backend, index, assignment.layout)
        self._model = ParameterStore(self._context, memory_limit)
        self._holdings = ShardState(
            settings, self._model, journal, assignment.epoch, clock, self._lock.notify_all
        )
        self._budget = Budget(self._model)
        self._snapshots = Snapshots(
            settings, self._holdings, self._lock, clock, opener, self.has_work.set
        )
        self._mover = Migration(self._holdings, self._snapshots.begin_own, self.has_work.set)
        self._actions = self._list_actions()
        try:
            self._recover(assignment, opener)
        except BaseException:
            journal.close()
            raise

    @property
    def finished(self) -> bool:
        """It can acknowledge nothing more."""
        return self._fenced or self._holdings.broken

    def handle(self, head: bytes, payload: Bytes, allocate: Allocate) -> tuple[bytes, Bytes]:
        started = self._clock.monotonic()
        kind = None
        try:
            request = Request.FromString(head)
            kind = request.WhichOneof("body")
            if kind == "control" and request.control.action == "fetch":
                reply, out = self._fetch(request)
            else:
                with self._lock:
                    reply, out = self._serve(request, kind, head, payload, allocate, started)
        except Exception as error:
            reply, out = self._refuse(error, kind), NO_BYTES
        return reply.SerializeToString(), out

    def summary(self) -> str:
        """Says what the shard holds, for the log of its recovery."""
        with self._lock:
            model, holdings = self._model, self._holdings
            return (
                f"{len(model.stores):,} tables and parameters with "
                f"{sum(map(len, model.stores.values())):,} rows in {model.bytes:,} bytes, "
                f"after replaying {holdings.records:,} records"
            )

    def accept_share(self, share: MemoryShare) -> None:
        self._budget.accept(share)

    def work(self) -> bool:
        return self._snapshots.work()

    def close(self, *, save: bool = False) -> None:
        """`save` first writes what a shard without a log would lose. `work` must have stopped."""
        holdings = self._holdings
        with self._lock:
            save = save and not (self.finished or holdings.logs_pushes or holdings.frozen)
            self._fenced = True
            self._lock.notify_all()
        try:
            if save:
                self._snapshot_now()
        finally:
            with self._lock:
                holdings.journal.close()
            if self._source:
                self._source[1].close()

    def _recover(self, assignment: ShardAssignment, opener: Opener) -> None:
        holdings, journal = self._holdings, self._holdings.journal
        with self._lock:
            if snapshot := journal.snapshot:
                holdings.load(snapshot.state)
                for chunk in snapshot.chunks():
                    if chunk.kind == "staged":
                        self._replay(chunk.tensors["head"].tobytes(), chunk.tensors["data"])
                    else:
                        self._model.stores[chunk.name].load(chunk)
            elif assignment.restore:
                restore(holdings, assignment.restore, opener)
            self._model.resized()
            for _, head, payload in journal.replay():
                self._replay(head, payload)
                holdings.records += 1
            holdings.replaying = False
            holdings.group.restart_timers()
        if not journal.snapshot:
            self._snapshot_now()

    def _replay(self, head: bytes, payload: Bytes) -> None:
        request, holdings = Request.FromString(head), self._holdings
        if request.HasField("push"):
            writes.push(holdings, request.push, head, payload, Reply())
        elif request.HasField("apply"):
            writes.apply_round(holdings, request.apply, head, payload, Reply())
        else:
            action = self._actions[request.control.action]
            action(json.loads(request.control.arguments), head, payload)

    def _snapshot_now(self) -> None:
        with self._lock:
            task = self._snapshots.begin_own()
        while not task.done:
            self.work()
        if task.error:
            raise task.error

    def _serve(
        self,
        request: Request,
        kind: str | None,
        head: bytes,
        payload: Bytes,
        allocate: Allocate,
        started: float,
    ) -> tuple[Reply, Bytes]:
        if kind == "attend":  # only its arrival is a sign of life, however long it then waits
            self._holdings.group.hear(request.attend.client)
        while True:
            self._check_addressee(request)
            try:
                reply, out = self._dispatch(request, kind, head, payload, allocate)
                break
            except Wait:
                left = started + hold_seconds(request) - self._clock.monotonic()
                if left <= 0:
                    raise
                self._lock.wait(min(left, _RECHECK_SECONDS))
        # Even an answer that wrote nothing, such as that to a duplicate, needs a living owner.
        self._holdings.journal.check_owner()
        stats = self.stats
        if kind == "pull":
            stats.pulls.add(started, self._clock.monotonic())
        else:
            if kind == "push" and request.push.action not in (Push.CHECK, Push.AUDIT):
                stats.pushes.add(started, self._clock.monotonic())
            if self._context.diverged and kind in ("push", "apply"):
                reply.diverged.extend(self._model.diverged())
            if reply.lost:
                stats.note_loss(request.push.client or request.apply.client, reply.lost)
            if kind == "control" or self._snapshots.due():
                self.has_work.set()
        stats.bytes_in += len(head) + len(payload)
        stats.bytes_out += len(out)
        return reply, out

    def _check_addressee(self, request: Request) -> None:
        if self._fenced or self._holdings.broken:
            raise Retry("this shard has stopped")
        if (request.cluster, request.shard, request.epoch) != self._identity:
            raise Retry("another shard, or a later incarnation of it, has this address")

    def _dispatch(
        self, request: Request, kind: str | None, head: bytes, payload: Bytes, allocate: Allocate
    ) -> tuple[Reply, Bytes]:
        holdings, reply = self._holdings, Reply()
        if kind == "control":
            return self._control(request, head, payload)
        if kind == "attend":
            return self._attend(request), NO_BYTES
        if request.map_version != self._context.layout.version or self._mover.removed:
            raise Retry("the cluster has been scaled")
        if kind == "pull":
            return reply, reads.pull(self._model, request.pull, payload, allocate, reply)
        if kind == "push":
            push = request.push
            rest = writes.push(holdings, push, head, payload, reply)
            reply.spare_memory = self._model.spare_memory()
            reply.spare_log = holdings.journal.headroom() if holdings.logs_pushes else 1 << 62
            if push.HasField("then_pull") and push.action == Push.APPLY:
                return reply, self._then_pull(push.then_pull, rest, allocate, reply)
        elif kind == "apply":
            writes.apply_round(holdings, request.apply, head, payload, reply)
            if reply.applied and request.apply.HasField("then_pull"):
                return reply, self._then_pull(request.apply.then_pull, payload, allocate, reply)
        else:
            raise InvalidError(f"a shard does not take {kind!r}; send it to the coordinator")
        return reply, NO_BYTES

    def _then_pull(self, pull: Pull, ids: Bytes, allocate: Allocate, reply: Reply) -> Bytes:
        try:
            return reads.pull(self._model, pull, ids, allocate, reply)
        except (Error, MemoryError) as error:
            reply.message = f"the pull failed: {error}"
            return NO_BYTES

    def _attend(self, request: Request) -> Reply:
        if self._context.shard != LEADER:
            raise InvalidError(f"shard {LEADER} leads the group")
        stale = request.map_version != self._context.layout.version
        if request.attend.action == Attend.READY and (stale or self._holdings.frozen):
            raise Retry("the cluster is being scaled")
        return self._holdings.group.attend(request.attend)

    def _control(self, request: Request, head: bytes, payload: Bytes) -> Answer:
        arguments = self._arguments(request)
        result = None
        # A step that names an earlier map is a late repeat of one that is done.
        if arguments.get("version") in (None, self._context.layout.version):
            result = self._actions[request.control.action](arguments, head, payload)
        elif request.control.action == "export":  # whose answer would be taken for a chunk
            raise Retry("the move is over")
        return result if isinstance(result, Answer) else Answer.of_json(result)

    def _arguments(self, request: Request) -> dict[str, Any]:
        if not hmac.compare_digest(request.control.key.encode(), self._key.encode()):
            raise InvalidError("Control is for the cluster's own processes")
        return dict(json.loads(request.control.arguments))

    def _list_actions(self) -> dict[str, Action]:
        holdings, mover, snapshots = self._holdings, self._mover, self._snapshots

        def hold(arguments: dict[str, Any], *_: object) -> dict[str, Any]:
            holdings.group.hold(arguments["seconds"])
            return decision_to_json(holdings.group.decision)

        return {
            "create": lambda *given: creation.create(holdings, *given),
            "fill": lambda *given: creation.fill(holdings, *given),
            "undo": lambda *given: creation.undo(holdings, *given),
            "group": lambda given, *_: holdings.group.replay(given["event"], given["data"]),
            "unlogged": lambda given, *_: holdings.note_rollback(given["epoch"]),
            "hold": hold,
            "save": snapshots.begin_save,
            "poll": snapshots.poll_save,
            "cancel": snapshots.cancel_save,
            "freeze": mover.freeze,
            "thaw": mover.thaw,
            "prepare": mover.prepare,
            "export": mover.export,
            "take": mover.take,
            "commit": mover.commit,
            "remove": mover.remove,
            "share": lambda given, *_: self.accept_share(MemoryShare(*given["share"])),
            "status": lambda *_: GetStatus().answer(self._status()),
        }

    def _fetch(self, request: Request) -> Answer:
        """Take one chunk straight from another shard. Waits for it without the lock."""
        arguments = self._arguments(request)
        version, endpoint = arguments["version"], Endpoint(*arguments["endpoint"])
        if self._source is None or self._source[0] != endpoint:
            if self._source:
                self._source[1].close()
            self._source = endpoint, Peer(self._transport, endpoint, "the source")
        cluster, to, _ = self._identity
        header = Request(cluster=cluster, shard=arguments["shard"], epoch=arguments["epoch"])
        ask = control(self._key, "export", version=version, to=to, cursor=arguments["cursor"])
        try:
            message = Message(header.SerializeToString() + ask.body)
            reply, chunk = self._source[1].attempt(message, _FETCH_SECONDS)
        except (UnavailableError, AuthError) as error:  # A stranger may have a dead source's port.
            return Answer.of_json({"trouble": str(error)})
        with self._lock:
            self._check_addressee(request)
            if reply.status != Reply.OK or version != self._context.layout.version:
                return Answer.of_json({"trouble": reply.message})
            cursor = self._mover.take({}, take_record(version), chunk) if len(chunk) else None
            self._holdings.journal.check_owner()
        return Answer.of_json({"cursor": cursor})

    def _status(self) -> ShardStatus:
        model, context = self._model, self._context
        figures = {
            "rows": sum(len(table) for table in model.tables()),
            "bytes": model.bytes,
            "memory_limit": model.memory_limit,
            "buckets": context.buckets,
            "log_bytes": self._holdings.journal.log_bytes,
            "snapshot_age_seconds": self._clock.monotonic() - self._snapshots.taken_at,
            "nonfinite_rows": sum(store.nonfinite.count for store in model.stores.values()),
            "rollbacks": self._holdings.rollbacks,
            "evicted_rows": context.evicted,
            "longest_growth_seconds": context.longest_growth,
            **self.stats.to_json(),
            **self._usage(),
        }
        stores = {
            name: StoreStatus(s.step, len(s), s.bytes, s.nonfinite.count)
            for name, s in model.stores.items()
        }
        return ShardStatus(self._facts(), stores, figures, self._holdings.group.status())

    def _refuse(self, error: Exception, kind: str | None) -> Reply:
        if isinstance(error, FencedError):
            self._fenced = True
        elif isinstance(error, DecodeError):
            error = InvalidError("the request is not a valid ps.v1.Request")
        elif isinstance(error, MemoryError):
            error = LimitError(f"out of memory ({error}); add shards or make the call smaller")
        elif not isinstance(error, Error | Wait | Retry):
            _log.error("a request failed", exc_info=error)
        reply = reply_to(error)
        if kind == "push" and reply.status not in (Reply.WAIT, Reply.RETRY):
            self.stats.refused_pushes += 1
        return reply
