"""Answers the writes of workers: their pushes, and the rounds that they apply."""

from functools import partial

from ps.arrays import Bytes
from ps.protocol.push_history import COORDINATOR
from ps.protocol.stats import Stats
from ps.protocol.v1.ps_pb2 import Push, Reply, Request
from ps.shard import validation
from ps.shard.command import Command
from ps.shard.gate import RequestGate
from ps.shard.group_commit import GroupCommit
from ps.shard.migration import Migration
from ps.shard.replication.shortage import Shortage
from ps.shard.requests import plan_of
from ps.shard.writer import Writer

_NO_LOG_LIMIT = 1 << 62


class PushHandler:
    """Validates a write, commits it, and reads its reply from the state. Any thread may use it.

    A repeated request has no command, and so gets the same reply.
    """

    def __init__(
        self,
        gate: RequestGate,
        writer: Writer,
        migration: Migration,
        shortage: Shortage,
        stats: Stats,
        shares_syncs: bool,
    ) -> None:
        self._gate, self._writer, self._migration = gate, writer, migration
        self._shortage, self._stats, self._wal = shortage, stats, writer.log
        self._state, self._parameters = writer.state, writer.state.parameters
        self._context = self._parameters.context
        self._group_commit = GroupCommit(writer) if shares_syncs else None

    def push(self, request: Request, started: float, header: bytes, payload: Bytes) -> Reply:
        if self._group_commit and validation.may_commute(request.push):
            validate = partial(self._validate_grouped, request, header, payload)
            answer = partial(self._answer_grouped, request)
            if (
                reply := self._group_commit.submit(request.push.client, validate, answer)
            ) is not None:
                return reply
        return self._gate.locked(request, started, self._commit_push, request, header, payload)

    def apply(self, request: Request, started: float, header: bytes, payload: Bytes) -> Reply:
        return self._gate.locked(request, started, self._apply_round, request, header, payload)

    def _commit_push(self, request: Request, header: bytes, payload: Bytes) -> Reply:
        self._gate.check_map(request)
        push, writer = request.push, self._writer
        if push.action == Push.CHECK:
            if room := validation.validate_check(header, payload, request, self._state):
                self._shortage.hold_back()
                writer.reserve(room.new_rows, budgeted=True)
                if writer.logs_next_push or push.deleting:
                    self._wal.reserve(room.log_bytes)
        elif push.action != Push.AUDIT:
            self._migration.throttle()
            if command := validation.validate_push(header, payload, request, self._state):
                self._shortage.hold_back()
                writer.commit(command)
            self._shortage.confirm()
        return self._answer_push(request, push)

    def _validate_grouped(self, request: Request, header: bytes, payload: Bytes) -> Command | None:
        self._gate.check_addressee(request)
        self._gate.check_map(request)
        self._migration.throttle()
        self._shortage.hold_back()
        return validation.validate_push(header, payload, request, self._state)

    def _answer_grouped(self, request: Request) -> Reply:
        self._shortage.confirm()
        self._gate.wake_if_due()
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
        reply.spare_log = self._wal.headroom() if self._writer.logs_next_push else _NO_LOG_LIMIT
        if push.report_step and action == Push.APPLY:
            stores = plan_of(self._parameters, request.namespace, push.parts).stores
            reply.step = min((store.step for store in stores), default=0)
        if lost or self._context.has_diverged or self._shortage.lasts:
            self._add_warnings(reply, request.namespace, push.client, lost)
        return reply

    def _apply_round(self, request: Request, header: bytes, payload: Bytes) -> Reply:
        self._gate.check_map(request)
        apply, state, reply, lost = request.apply, self._state, Reply(), 0
        outcome = validation.validate_round(header, payload, request, state)
        staging = state.stagings[request.namespace]
        if isinstance(outcome, validation.MissingSums):
            terms = outcome.terms
        else:
            # A decided round is never held back, and a move does not wait for copies to finish it.
            self._writer.commit(outcome)
            if apply.client not in ("", COORDINATOR):
                self._shortage.confirm()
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
        reply.short_of_copies = self._shortage.lasts
