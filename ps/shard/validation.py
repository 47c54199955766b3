"""Turns a request into a command, or refuses it. Nothing here changes the state.

Each function returns None for a request that has nothing left to do, such as a repeat. It raises
`Wait` or `Retry` for one that cannot be taken yet, and an `Error` for one that is wrong. It runs
under the writer's lock, so pulls go on beside it.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from ps.arrays import Bytes
from ps.errors import InvalidError, NotFoundError, UnavailableError
from ps.protocol import control, moves
from ps.protocol.catalog import Entry
from ps.protocol.messages import Paused, Wait
from ps.protocol.namespaces import check_namespace
from ps.protocol.payloads import key_bytes
from ps.protocol.push_history import COORDINATOR
from ps.protocol.v1.ps_pb2 import Push, Request
from ps.shard import commands, move_commands
from ps.shard.command import Command
from ps.shard.move import Move, Transfer, keeps, pack_chunk
from ps.shard.phase import Phase
from ps.shard.requests import plan_of, read_deletion, read_keys, read_push
from ps.shard.state import ShardState
from ps.shard.sync.staging import square_sum_terms
from ps.storage.chunks import Chunk
from ps.storage.fs.failures import parsing
from ps.tables.batch import BatchPlan
from ps.tables.checks import check_gradients, check_kinds, check_weights
from ps.tables.parameter_store import NewRows
from ps.tables.store import Store

_CLIENT_LENGTH = 64


class Room(NamedTuple):
    """What a push will need, for a client that asks before it sends the push to any shard."""

    new_rows: NewRows
    log_bytes: int


class MissingSums(NamedTuple):
    """A round cannot be applied without sums over all shards. These are this shard's terms."""

    terms: dict[str, list[float]]


def validate_push(
    header: bytes, payload: Bytes, request: Request, state: ShardState
) -> Command | None:
    """Validates a push that writes, which is any but a CHECK or an AUDIT."""
    push = request.push
    plan, action = _plan_of_push(request.namespace, push, state), push.action
    if action == Push.STAGE:
        return _validate_stage(header, payload, request, state)
    if action == Push.DELETE:
        batch = read_deletion(plan, push.parts, payload)
    else:
        batch = read_push(plan, push, payload)
    if state.history.duplicate(push.client, push.number):
        return None
    _check_writable(state, plan.of_all.stores, push)
    if action == Push.APPLY:
        for name in plan.of_all.summed:
            if name not in batch.square_sums and name not in batch.resumed:
                raise InvalidError(f"a push to {name!r} needs its entry in square_sums")
        return commands.ApplyPush(header, payload, request, batch, state)
    if action == Push.ASSIGN:
        check_weights(batch)
        return commands.AssignRows(header, payload, push, batch, state)
    if action == Push.DELETE:
        return commands.DeleteRows(header, payload, push, batch, state)
    raise InvalidError(f"there is no push action {action}")


def may_commute(push: Push) -> bool:
    """Returns False where `Command.commutes` is sure to be, which saves validating a push twice."""
    return push.action in (Push.APPLY, Push.STAGE)


def validate_check(
    header: bytes, payload: Bytes, request: Request, state: ShardState
) -> Room | None:
    """Validates a CHECK, which has a push's ids without its values."""
    parameters, push = state.parameters, request.push
    plan = _plan_of_push(request.namespace, push, state)
    if state.history.duplicate(push.client, push.number):
        return None
    _check_writable(state, ())
    if push.deleting:
        read_deletion(plan, push.parts, payload)
        return Room({}, 2 * len(header) + len(payload))
    batch, shape = read_keys(plan, push.parts, payload, push.encoding)
    if not push.assigning:
        batch.dense_rows = push.dense_rows
        check_kinds(batch)
    new_rows = parameters.new_rows(batch, parameters.find(batch))
    if batch.bags:
        bagged = batch.of_bags([parameters.distinct_ids(p, keep=True).ids for p in batch.bags])
        new_rows |= parameters.new_rows(bagged, parameters.find(bagged))
    return Room(new_rows, 2 * len(header) + shape.push_bytes + key_bytes(push.then_pull.parts))


def validate_round(
    header: bytes, payload: Bytes, request: Request, state: ShardState
) -> Command | MissingSums | None:
    """Takes a round even from a frozen shard, because a move first finishes the decided one."""
    apply, staging = request.apply, state.stagings[check_namespace(request.namespace)]
    if apply.decision.round <= staging.round:
        return None
    if state.parameters.snapshots:
        stores = state.parameters.stores.values()
        _check_snapshots(state, [s for s in stores if s.spec.namespace == request.namespace])
    backend, totals = state.parameters.context.backend, dict(apply.square_sums)
    mean = staging.merge(backend, apply.decision)
    if not totals.keys() >= set(mean.plan.summed):
        return MissingSums(square_sum_terms(backend, mean))
    if not all(0 <= total < float("inf") for total in totals.values()):
        raise InvalidError(f"sums of squares cannot be {totals}")
    return commands.ApplyRound(header, payload, request, mean, state)


def validate_control(message: control.ControlMessage[Any], state: ShardState) -> Command | None:
    """Validates a write that the coordinator asks for."""
    stores = state.parameters.stores
    match message:
        case control.CreateStore():
            return _validate_create(message, state)
        case control.FillStore():
            return _validate_fill(message, state)
        case control.DropStore():
            command = commands.DropStores(message)
            return command if any(map(command.drops, stores.values())) else None
        case control.BeginSave():
            generation = state.parameters.context.checkpoint_generation
            if message.checkpoint_generation <= generation or state.move or state.transfer:
                raise NotFoundError("the shard restarted during the save")
            wait_for_purge(state)
            return commands.StartGeneration(message)
        case moves.BeginPrecopy():
            if message.attempt <= state.thawed_attempt:
                raise InvalidError("that move has been given up")
            return (
                None if state.transfer or state.move else move_commands.StartPrecopy(message, state)
            )
        case moves.Freeze():
            if message.attempt <= state.thawed_attempt:
                raise InvalidError("that move has been given up")
            repeat = state.move and message.attempt <= state.frozen_attempt
            return None if repeat else move_commands.FreezeWrites(message)
        case moves.Thaw():
            begun = state.transfer.attempt if state.transfer else -1
            late = message.attempt < max(begun, state.frozen_attempt, state.thawed_attempt)
            return None if late else move_commands.ThawWrites(message)
        case moves.PrepareMove():
            return _validate_prepare(message, state)
        case moves.PrepareEdits():
            return _validate_edits(message, state)
        case moves.CommitMove():
            wait_for_snapshots(state)
            if not message.abandoned:
                check_prepared(state)
            return move_commands.FinishMove(message)
        case moves.RemoveShard():
            return None if state.phase is Phase.REMOVED else move_commands.Retire(message)
    raise InvalidError(f"a shard does not take the control action {message.action!r}")


def validate_batch(record: move_commands.BatchRecord, state: ShardState) -> Command:
    """Validates the next batch of a stream, which this shard has fetched from another."""
    wait_for_purge(state)
    _check_snapshots(state, ())
    command = move_commands.TakeBatch(record, state)
    if growth := sum(new * store.row_footprint for store, new in command.new_rows.items()):
        state.parameters.check_budget(_incoming_bytes(state) + growth, "moved rows")
    return command


def validate_restored(
    message: control.LoadChunk, chunk: Chunk, state: ShardState
) -> Command | None:
    """Validates a chunk that this shard has read from a checkpoint."""
    if state.history.duplicate(COORDINATOR, commands.piece_number(message)):
        return None
    parameters = state.parameters
    store = parameters.stores.get(message.name)
    if store is None or store.serial != message.serial:
        raise UnavailableError("the shard no longer has what the restore had loaded; repeat it")
    _check_writable(state, [store])
    with parsing(f"{message.path}/{message.entry.file}"):
        store.check_chunk(chunk)
    if (share := store.share_of(replace(chunk, name=message.name))) is None:
        return None
    record = commands.RestoredRecord(message.serial, message.piece, pack_chunk(share))
    command = commands.RestoreChunk(record, state)
    # Nothing is evicted from it yet, so its `max_rows` does not limit what it takes.
    growth = command.new_rows.get(store, 0) * store.row_footprint
    parameters.check_budget(growth, f"the restored rows of {store.spec.name!r}")
    return command


def failed_attempt(message: control.CreateStore, state: ShardState) -> Command | None:
    """Drops what an earlier attempt left under that name, since there may not be room for both."""
    existing = state.parameters.stores.get(message.spec.qualified_name)
    if existing is None or existing.serial >= message.serial:
        return None
    return commands.DropStores(control.DropStore(existing.serial))


def check_prepared(state: ShardState) -> Move:
    if state.move is None or state.move.target is None:
        raise InvalidError("no move has been prepared")
    return state.move


def current_transfer(
    message: moves.FetchBatch | moves.ExportBatch, state: ShardState
) -> Transfer | None:
    """Returns None for a late message, whose attempt to move is over."""
    transfer = state.transfer
    if message.version != state.parameters.context.layout.version or not transfer:
        return None
    # Only a map's last attempt gets as far as final batches. It may have had no pre-copy.
    return transfer if message.final or message.attempt == transfer.attempt else None


def wait_for_purge(state: ShardState) -> None:
    if state.parameters.has_leftovers:
        raise Wait("it is freeing the rows that a move left behind", state.parameters.slots_version)


def wait_for_snapshots(state: ShardState) -> None:
    """A move replaces stores and changes the map, which no snapshot could follow."""
    if snapshots := state.parameters.snapshots:
        raise Wait("a snapshot is being written", snapshots[0].progress)


def _plan_of_push(namespace: str, push: Push, state: ShardState) -> BatchPlan:
    if not 0 < len(push.client) <= _CLIENT_LENGTH or not push.number:
        raise InvalidError(f"a push needs a client of 1 to {_CLIENT_LENGTH} bytes and a number")
    plan = plan_of(state.parameters, namespace, push.parts)
    if plan.bagged:
        if push.action == Push.ASSIGN or push.assigning:
            raise InvalidError("bags carry gradients, so they cannot be assigned")
        name, times = Counter(plan.of_all.names).most_common(1)[0]
        if times > 1:
            raise InvalidError(f"{name!r} is named twice")
    return plan


def _validate_stage(
    header: bytes, payload: Bytes, request: Request, state: ShardState
) -> Command | None:
    push, staging = request.push, state.stagings[request.namespace]
    if not staging.is_news(push.client, push.number, push.round):
        return None
    _check_writable(state, ())
    if push.dense_rows or push.resumed:
        raise InvalidError("a staged push cannot be resumed")
    command = commands.StagePush(header, payload, request, state)
    check_gradients(command.staged.batch)
    staging.check_kinds(push.client, command.staged.batch)
    return command


def _validate_create(message: control.CreateStore, state: ShardState) -> Command | None:
    parameters, name = state.parameters, message.spec.name
    held = parameters.stores.get(message.spec.qualified_name)
    if held is not None and held.serial >= message.serial:
        return None
    store = parameters.new_store(Entry(message.spec, message.home), message.serial)
    if store is None:
        raise InvalidError(f"this shard is to hold nothing of {name!r}")
    parameters.check_budget(store.bytes + store.growth(message.rows), repr(name))
    return commands.AddStore(message, store)


def _validate_fill(message: control.FillStore, state: ShardState) -> Command | None:
    """A late repeat of a piece must not overwrite rows that have been trained since."""
    store = state.parameters.stores.get(message.name)
    if store is None or store.serial != message.serial:
        return None
    if state.history.duplicate(COORDINATOR, commands.piece_number(message)):
        return None
    _check_writable(state, [store])
    return commands.FillRows(message, state)


def _validate_prepare(message: moves.PrepareMove, state: ShardState) -> Command | None:
    if state.move and state.move.target:
        return None
    wait_for_purge(state)
    wait_for_snapshots(state)
    parameters, growth = state.parameters, 0
    for entry in message.entries:
        held = parameters.stores.get(entry.spec.qualified_name)
        start, stop = entry.span(message.target, parameters.context.shard)
        if start < stop and (held is None or not keeps(held, entry, message.target)):
            growth += (stop - start) * entry.spec.row_bytes
            parameters.check_budget(growth, f"the moved rows of {entry.spec.name!r}")
    return move_commands.StartMove(message, state)


def _validate_edits(message: moves.PrepareEdits, state: ShardState) -> Command | None:
    move, growth = check_prepared(state), 0
    if move.edits is not None:
        return None
    for edit in message.edits:
        if (store := move.incoming.get(edit.name)) is not None and (
            more := store.edit_bytes(edit.spec)
        ):
            growth += more
            what = f"{edit.spec.name!r} with its new state, beside the old"
            state.parameters.check_budget(_incoming_bytes(state) + growth, what)
    return move_commands.StartEdits(message, state)


def _incoming_bytes(state: ShardState) -> int:
    """Returns the memory of the stores that a move has made, which the shard does not count yet."""
    held = {*state.parameters.stores.values(), *(state.move or Move()).incoming.values()}
    return sum(store.bytes for store in held) - state.parameters.bytes


def _check_writable(state: ShardState, stores: Iterable[Store], push: Push | None = None) -> None:
    if state.phase is Phase.FROZEN and not (
        push and state.draining.get(push.client) == push.number
    ):
        raise Paused("the cluster is being scaled or changed")
    if state.parameters.snapshots:
        _check_snapshots(state, stores)


def _check_snapshots(state: ShardState, stores: Iterable[Store]) -> None:
    for snapshot in state.parameters.snapshots:
        if snapshot.blocks(stores):
            raise Wait("a snapshot is catching up", snapshot.progress)
