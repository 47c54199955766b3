"""Pushes and rounds. Check, log, apply and record are one critical section."""

from collections import Counter

from ps.arrays import NO_BYTES, Bytes, aligned_bytes
from ps.errors import InvalidError
from ps.protocol.payloads import key_bytes
from ps.protocol.v1.ps_pb2 import Apply, Push, Reply
from ps.shard.state import ShardState
from ps.shard.sync.staging import Staged, shares
from ps.tables import update
from ps.tables.batch import (
    Batch,
    BatchPlan,
    check_gradients,
    check_kinds,
    check_weights,
    read_keys,
    read_push,
)

_CLIENT_LENGTH = 64


def push(holdings: ShardState, request: Push, head: bytes, payload: Bytes, reply: Reply) -> Bytes:
    """Returns the part of the payload that is for `then_pull`."""
    client, number, action = request.client, request.number, request.action
    if action == Push.AUDIT:
        reply.lost = holdings.ledger.audit(client, request.acknowledged)
        return NO_BYTES
    if not 0 < len(client) <= _CLIENT_LENGTH or not number:
        raise InvalidError(f"a push needs a client of 1 to {_CLIENT_LENGTH} bytes and a number")
    plan = holdings.model.plan(request.parts)
    if plan.bagged:
        _check_bags(request, plan)
    if action == Push.CHECK:
        _check(holdings, request, plan, head, payload)
        return NO_BYTES
    if action == Push.STAGE:
        _stage(holdings, request, head, payload)
        return NO_BYTES
    batch, rest = read_push(plan, request, payload)
    receipt = holdings.ledger.duplicate(client, number)
    if receipt is None:
        holdings.check_writable(plan.of_all.stores)
        limited = not (request.checked or holdings.replaying)
        if action == Push.APPLY:
            stepped = _apply(holdings, batch, head, payload, limited)
        elif action == Push.ASSIGN:
            stepped = _assign(holdings, batch, head, payload, limited)
        else:
            raise InvalidError(f"there is no push action {action}")
        receipt = holdings.ledger.record(client, number, request.acknowledged, stepped)
    if receipt.lost:
        reply.lost = receipt.lost
    return rest


def apply_round(
    holdings: ShardState, request: Apply, head: bytes, payload: Bytes, reply: Reply
) -> None:
    staging, model, decision = holdings.staging, holdings.model, request.decision
    if decision.round > staging.round:
        # Even when frozen, because a move first finishes the decided round.
        holdings.check_captures(model.stores.values())
        batch = staging.merge(model, decision)
        batch.square_sums = totals = dict(request.square_sums)
        if not totals.keys() >= set(batch.plan.summed):
            for name, terms in shares(model, batch).items():
                reply.square_sums[name].terms.extend(terms)
            return
        if not all(0 <= total < float("inf") for total in totals.values()):
            raise InvalidError(f"sums of squares cannot be {totals}")
        prepared = update.prepare(model, batch, limited=False)
        with holdings.committing(head, payload, push=True, essential=not len(payload)):
            update.apply_gradients(model, prepared)
            for client, staged in staging.of_round(decision):
                holdings.ledger.record_merged(client, staged.number)
            staging.skipped = decision.round - staging.round - 1
            staging.finish(decision.round, totals)
    reply.applied = True
    if request.client:
        reply.lost = holdings.ledger.audit(request.client, request.acknowledged)
    elif decision.round == staging.round:  # a worker that keeps no count
        reply.lost = staging.skipped
    for name, total in staging.square_sums.items():
        reply.square_sums[name].terms.append(total)


def _apply(
    holdings: ShardState, batch: Batch, head: bytes, payload: Bytes, limited: bool
) -> tuple[str, ...]:
    for name in batch.plan.of_all.summed:
        if name not in batch.square_sums and name not in batch.resumed:
            raise InvalidError(f"a push to {name!r} needs its entry in square_sums")
    prepared = update.prepare(holdings.model, batch, limited)
    unpacked = update.unpacked_bytes(prepared) if batch.bags else 0
    with holdings.committing(head, payload, push=True, unpacked=unpacked):
        update.apply_gradients(holdings.model, prepared)
    names = batch.plan.of_all.names
    return tuple(name for name in names if name not in batch.resumed) if batch.resumed else names


def _assign(
    holdings: ShardState, batch: Batch, head: bytes, payload: Bytes, limited: bool
) -> tuple[str, ...]:
    model = holdings.model
    check_weights(batch)
    found = model.find(batch)
    model.reserve(model.new_rows(batch, found), limited)
    with holdings.committing(head, payload, push=True):
        update.assign(model, batch, found)
    return ()


def _check(
    holdings: ShardState, request: Push, plan: BatchPlan, head: bytes, payload: Bytes
) -> None:
    model = holdings.model
    batch, shape = read_keys(plan, request.parts, payload, request.encoding)
    if holdings.ledger.duplicate(request.client, request.number):
        return
    holdings.check_writable()
    if not request.assigning:
        batch.dense_rows = request.dense_rows
        check_kinds(batch)
    new_rows = model.new_rows(batch, model.find(batch))
    if batch.bags:
        bagged = batch.of_bags([model.recent_bags.seen(part).ids for part in batch.bags])
        new_rows |= model.new_rows(bagged, model.find(bagged))
    model.reserve(new_rows, limited=True)
    if holdings.logs_pushes:
        pulled = key_bytes(request.then_pull.parts)
        holdings.journal.reserve(2 * len(head) + shape.push_bytes + pulled)


def _check_bags(request: Push, plan: BatchPlan) -> None:
    if request.action == Push.ASSIGN or request.assigning:
        raise InvalidError("bags carry gradients, so they cannot be assigned")
    name, times = Counter(plan.of_all.names).most_common(1)[0]
    if times > 1:
        raise InvalidError(f"{name!r} is named twice")


def _stage(holdings: ShardState, request: Push, head: bytes, payload: Bytes) -> None:
    model, staging = holdings.model, holdings.staging
    if not staging.is_news(request.client, request.number, request.round):
        return
    if not holdings.replaying:
        holdings.check_writable()
    if request.dense_rows or request.resumed:
        raise InvalidError("a staged push cannot be resumed")
    kept = aligned_bytes(len(payload))
    kept[:] = payload
    batch, _ = read_push(model.plan(request.parts), request, kept)
    unpacked = 0
    if batch.bags:
        batch = update.without_bags(model, batch)
        unpacked = batch.values.nbytes
    check_gradients(batch)
    staging.check_kinds(request.client, batch)
    new_rows = model.new_rows(batch, model.find(batch))
    model.reserve(staging.new_rows(request.client, new_rows), not holdings.replaying)
    with holdings.committing(head, kept, push=True, unpacked=unpacked):
        staged = Staged(request.number, request.round, batch, new_rows, head, kept)
        staging.keep(request.client, staged)
