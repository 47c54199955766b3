"""The commands: every change that can be made to a shard's state, with those in `move_commands.py`.

A command is built from a request that has passed validation, or from a record of the log. Building
it changes nothing, and does all the work that can fail, such as merging duplicates and allocating.
It does not copy the request's payload, and so is applied before the request is answered.

To add a kind of write:

1. Give it a class here, with the attributes of `Command` that apply, and a case in `decode`.
2. Check its request in `validation.py`. Return None for a repeat, and call `_check_writable`, which
   holds it back during a move or while a snapshot catches up.
3. Give it a case in `ShardState.apply`. A worker's write must also be recorded in the history
   there, or its repeat would be applied again.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from ps.arrays import NO_BYTES, NO_FLOATS, Bytes, Floats, Ints, aligned_bytes
from ps.errors import StorageError
from ps.protocol import control, moves
from ps.protocol.catalog import Entry
from ps.protocol.codec import from_data, to_data
from ps.protocol.control import ControlMessage, RawRows
from ps.protocol.namespaces import STAGING
from ps.protocol.payloads import unpack_rows
from ps.protocol.v1.ps_pb2 import Decision, Push, Request
from ps.shard import move_commands
from ps.shard.command import Command, ControlCommand, StateView
from ps.shard.move import unpack_chunk
from ps.shard.requests import plan_of, read_deletion, read_push
from ps.shard.sync.group import Membership
from ps.shard.sync.staging import Staged
from ps.tables.batch import Batch, BatchPlan
from ps.tables.prepare import prepare, unpacked_bytes, without_bags
from ps.tables.store import Store


class PushCommand(Command):
    """A command that a worker's numbered push stands for. Its record is the request itself."""

    may_go_unlogged = True

    def __init__(self, header: bytes, payload: Bytes, push: Push) -> None:
        self.header, self.payload = header, payload
        self.receipt = push.client, push.number, push.acknowledged  # The history records these.
        self.budgeted = not push.checked


class ApplyPush(PushCommand):
    """Runs the optimizers on an asynchronous push."""

    def __init__(
        self, header: bytes, payload: Bytes, request: Request, batch: Batch, state: StateView
    ) -> None:
        super().__init__(header, payload, push := request.push)
        self.work, self.new_rows = prepare(state.parameters, batch)
        self._plan = batch.plan.of_all
        self.namespace, self.read_at = request.namespace, push.read_at
        self.stepped = self._plan.qualified_names  # It advances the step counts of these.
        if batch.resumed:
            specs = (store.spec for store in self._plan.stores)
            self.stepped = tuple(s.qualified_name for s in specs if s.name not in batch.resumed)
        if batch.bags:
            self.unpacked_bytes = unpacked_bytes(self.work)

    @property
    def commutes(self) -> bool:
        return _kinds_are_settled(self._plan)


class AssignRows(PushCommand):
    """Overwrites weights."""

    def __init__(
        self, header: bytes, payload: Bytes, push: Push, batch: Batch, state: StateView
    ) -> None:
        super().__init__(header, payload, push)
        self.batch, self.found = batch, state.parameters.find(batch)
        self.new_rows = state.parameters.new_rows(batch, self.found)
        self.reset_state = push.reset_state


class DeleteRows(PushCommand):
    """Removes rows, with their state and averages."""

    may_go_unlogged = False

    def __init__(
        self, header: bytes, payload: Bytes, push: Push, batch: Batch, state: StateView
    ) -> None:
        super().__init__(header, payload, push)
        self.batch, self.found = batch, state.parameters.find(batch)


class StagePush(PushCommand):
    """Keeps a worker's gradients until their round is decided.

    The gradients outlive the request, so this is the one command that copies its payload.
    """

    def __init__(self, header: bytes, payload: Bytes, request: Request, state: StateView) -> None:
        push, self.namespace = request.push, request.namespace
        kept, parameters = aligned_bytes(len(payload)), state.parameters
        kept[:] = payload
        super().__init__(header, kept, push)
        batch = read_push(plan_of(parameters, self.namespace, push.parts), push, kept)
        if batch.bags:
            batch = without_bags(parameters, batch)
            self.unpacked_bytes = batch.values.nbytes
        self.new_rows = parameters.new_rows(batch, parameters.find(batch))
        self.staged_rows = state.stagings[self.namespace].new_rows_of_others(push.client)
        self.client, self.budgeted = push.client, True
        self.staged = Staged(push.number, push.round, batch, self.new_rows, header, kept)

    @property
    def commutes(self) -> bool:
        return _kinds_are_settled(self.staged.batch.plan)


class ApplyRound(Command):
    """Runs the optimizers on the mean of the gradients that the leader has decided on."""

    may_go_unlogged = True
    budgeted = False  # The limit was checked at staging, and a decided round cannot be refused.

    def __init__(
        self, header: bytes, payload: Bytes, request: Request, mean: Batch, state: StateView
    ) -> None:
        self.header, self.payload, self.essential = header, payload, not len(payload)
        self.namespace, self.decision = request.namespace, request.apply.decision
        mean.square_sums = self.square_sums = dict(request.apply.square_sums)
        self.work, self.new_rows = prepare(state.parameters, mean)


class AddStore(ControlCommand):
    """Adds a table or a dense slice, which building the command has given its first value."""

    def __init__(self, message: control.CreateStore, store: Store) -> None:
        super().__init__(message)
        self.store = store
        if len(message.data):
            rows = message.rows if store.spec.is_table else len(store)
            ids, values = _unpack(store, message.data, rows)
            store.reserve(rows)
            store.fill(store.span[0], ids, values, last=True)


class FillRows(ControlCommand):
    """Writes one piece of a large first value."""

    def __init__(self, message: control.FillStore, state: StateView) -> None:
        super().__init__(message)
        parameters = state.parameters
        self.store, self.first = parameters.stores[message.name], message.first
        self.number, self.last = piece_number(message), message.last
        self.ids, self.values = _unpack(self.store, message.data, message.rows)
        batch = Batch.of([(self.store, self.ids, self.values[:0])], [])
        self.new_rows = parameters.new_rows(batch, parameters.find(batch))


@dataclass(frozen=True)
class RestoredRecord(ControlMessage[None], action="restored"):
    """The record of a `RestoreChunk`. It has the rows, so a replay needs no checkpoint."""

    serial: int
    piece: int
    data: RawRows = field(default_factory=lambda: NO_BYTES)


class RestoreChunk(ControlCommand):
    """Stores this shard's share of a checkpoint's chunk, where no worker sees it yet."""

    def __init__(self, record: RestoredRecord, state: StateView) -> None:
        super().__init__(record)
        self.chunk, self.number = unpack_chunk(record.data), piece_number(record)
        self.store = state.parameters.stores[self.chunk.name]
        if self.chunk.kind == "rows":
            ids = self.chunk.tensors["ids"]
            batch = Batch.of([(self.store, ids, NO_FLOATS)], [])
            self.new_rows = state.parameters.new_rows(batch, state.parameters.find(batch))


class DropStores(ControlCommand):
    """Frees what failed attempts to create or restore have left."""

    essential = True

    def __init__(self, message: control.DropStore) -> None:
        super().__init__(message)
        self._serial = message.serial

    def drops(self, store: Store) -> bool:
        staged = store.spec.namespace == STAGING
        return store.serial <= self._serial if staged else store.serial == self._serial


@dataclass(frozen=True)
class _GroupRecord(ControlMessage[None], action="group"):
    """The record of a `SetMembership` ("roll") or a `DecideRound` ("decision")."""

    event: Literal["roll", "decision"]
    data: dict[str, Any]
    namespace: str = ""


class SetMembership(ControlCommand):
    """Changes who belongs to the workers' group."""

    essential = True

    def __init__(self, namespace: str, membership: Membership) -> None:
        super().__init__(_GroupRecord("roll", to_data(membership), namespace))
        self.namespace, self.membership = namespace, membership


class DecideRound(ControlCommand):
    """Fixes whose gradients make up a round."""

    essential = True

    def __init__(self, namespace: str, decision: Decision) -> None:
        super().__init__(_GroupRecord("decision", to_data(decision), namespace))
        self.namespace, self.decision = namespace, decision


@dataclass(frozen=True)
class _UnloggedRecord(ControlMessage[None], action="unlogged"):
    """The record of a `NoteUnlogged`."""

    epoch: int


class NoteUnlogged(ControlCommand):
    """Says that the incarnation with this epoch takes pushes that the log will not have."""

    essential = is_local = True

    def __init__(self, epoch: int) -> None:
        super().__init__(_UnloggedRecord(epoch))
        self.epoch = epoch


@dataclass(frozen=True)
class _RecoveredRecord(ControlMessage[None], action="recovered"):
    """The record of a `NoteRecovered`."""


class NoteRecovered(ControlCommand):
    """Says that the records from here on do not build on the pushes of a `NoteUnlogged`."""

    essential = is_local = True

    def __init__(self) -> None:
        super().__init__(_RecoveredRecord())


@dataclass(frozen=True)
class _TermRecord(ControlMessage[None], action="term"):
    """The record of a `BeginTerm`."""

    term: int
    position: int


class BeginTerm(ControlCommand):
    """Says that the commands from this position on come from the primary of this term."""

    essential = True

    def __init__(self, term: int, position: int) -> None:
        super().__init__(_TermRecord(term, position))
        self.term, self.position = term, position


class StartGeneration(ControlCommand):
    """Marks the instant of a checkpoint. Later writes belong to the next increment."""

    essential = True

    def __init__(self, message: control.BeginSave) -> None:
        super().__init__(control.BeginSave(message.id, message.checkpoint_generation, message.path))
        self.checkpoint_generation = message.checkpoint_generation


def decode(header: bytes, payload: Bytes, state: StateView) -> Command:
    """Rebuilds the command that a record stands for, on the state that the earlier ones left."""
    request, parameters = Request.FromString(header), state.parameters
    if request.HasField("push"):
        push = request.push
        if push.action == Push.STAGE:
            return StagePush(header, payload, request, state)
        plan = plan_of(parameters, request.namespace, push.parts)
        if push.action == Push.DELETE:
            return DeleteRows(
                header, payload, push, read_deletion(plan, push.parts, payload), state
            )
        batch = read_push(plan, push, payload)
        if push.action == Push.APPLY:
            return ApplyPush(header, payload, request, batch, state)
        if push.action == Push.ASSIGN:
            return AssignRows(header, payload, push, batch, state)
        raise StorageError(f"the log has a push with the unknown action {push.action}")
    if request.HasField("apply"):
        staging = state.stagings[request.namespace]
        mean = staging.merge(parameters.context.backend, request.apply.decision)
        return ApplyRound(header, payload, request, mean, state)
    match message := control.decode(request.control, payload):
        case control.CreateStore():
            store = parameters.new_store(Entry(message.spec, message.home), message.serial)
            assert store is not None
            return AddStore(message, store)
        case control.FillStore():
            return FillRows(message, state)
        case RestoredRecord():
            return RestoreChunk(message, state)
        case control.DropStore():
            return DropStores(message)
        case _GroupRecord(event="roll"):
            return SetMembership(message.namespace, from_data(message.data, Membership))
        case _GroupRecord():
            return DecideRound(message.namespace, from_data(message.data, Decision))
        case _UnloggedRecord():
            return NoteUnlogged(message.epoch)
        case _RecoveredRecord():
            return NoteRecovered()
        case _TermRecord():
            return BeginTerm(message.term, message.position)
        case moves.BeginPrecopy():
            return move_commands.StartPrecopy(message, state)
        case control.BeginSave():
            return StartGeneration(message)
        case moves.Freeze():
            return move_commands.FreezeWrites(message)
        case moves.Thaw():
            return move_commands.ThawWrites(message)
        case moves.PrepareMove():
            return move_commands.StartMove(message, state)
        case moves.PrepareEdits():
            return move_commands.StartEdits(message, state)
        case move_commands.StreamRecord():
            return move_commands.OpenStream(message)
        case move_commands.BatchRecord():
            return move_commands.TakeBatch(message, state)
        case move_commands.TakeRecord():
            return move_commands.TakeChunk(message, state)
        case moves.CommitMove():
            return move_commands.FinishMove(message)
        case moves.RemoveShard():
            return move_commands.Retire(message)
    raise StorageError(f"the log has a record of {message.action!r}, which is not a write")


def may_go_unlogged(header: bytes) -> bool:
    """Returns `Command.may_go_unlogged` for a record, without building its command."""
    request = Request.FromString(header)
    if request.HasField("push"):
        return request.push.action != Push.DELETE
    return request.HasField("apply")


def piece_number(message: control.FillStore | control.LoadChunk | RestoredRecord) -> int:
    """Numbers the pieces of all first values and restores in order, to tell them from repeats."""
    return (message.serial << 32) + message.piece


def _unpack(store: Store, data: Bytes, rows: int) -> tuple[Ints, Floats]:
    spec = store.spec
    values, ids = unpack_rows(data, rows * spec.width, rows * spec.is_table)
    return ids, values.reshape(-1, spec.width)


def _kinds_are_settled(plan: BatchPlan) -> bool:
    """Returns False if the push could fix a parameter's kind of gradient by being its first."""
    return all(
        store.spec.is_table or store.sparse is not None for store, _ in plan.restricts_gradient_kind
    )
