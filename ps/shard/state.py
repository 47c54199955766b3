"""A shard's state, and `apply`, through which every write changes it."""

import logging
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Annotated

from cattrs import override

from ps.layout import Layout
from ps.protocol.catalog import StoreRecord
from ps.protocol.codec import CheckpointGeneration
from ps.protocol.copies import Lineage
from ps.protocol.moves import CommitMove
from ps.protocol.push_history import COORDINATOR, PushHistory
from ps.protocol.view import LEADER
from ps.shard import commands, move_commands
from ps.shard.command import Command
from ps.shard.move import Move, StreamPosition, Transfer
from ps.shard.phase import Phase
from ps.shard.staleness import Staleness
from ps.shard.sync.group import Group, StoredGroup
from ps.shard.sync.staging import Staging
from ps.tables import update
from ps.tables.parameter_store import ParameterStore

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredRounds:
    """What a snapshot keeps of one namespace's rounds."""

    round: int
    square_sums: dict[str, float]
    group: StoredGroup


@dataclass(frozen=True)
class StoredShard:
    """What a snapshot keeps of a shard's state, besides the chunks of rows and staged pushes."""

    layout: Layout
    checkpoint_generation: CheckpointGeneration
    stores: list[StoreRecord]
    history: Annotated[PushHistory, override(rename="ledger")]
    # The next three are the default namespace's `StoredRounds`, and `namespaces` has the others'.
    round: int
    square_sums: dict[str, float]
    group: StoredGroup
    rollbacks: int = 0
    namespaces: dict[str, StoredRounds] = field(default_factory=dict)
    dropped: dict[str, int] = field(default_factory=dict)
    transfer: Transfer | None = None
    lineage: Lineage | None = None  # Only a shard that has had backups keeps it.


class ShardState:
    """Everything that a shard's snapshot and log amount to, and the phase of this incarnation.

    Others only read its fields. `Writer` has the two locks that guard them: `apply` needs both, and
    a read needs either. The phase may also change under the writer's lock alone.
    """

    def __init__(self, parameters: ParameterStore, run: str, epoch: int) -> None:
        self.phase = Phase.RECOVERING
        self.parameters = parameters
        self.history = PushHistory()
        self.lineage = Lineage()  # `Writer` advances it, and any thread may read it.
        # Each namespace has one of both from when it is first looked up, under the writer's lock.
        self.stagings: dict[str, Staging] = defaultdict(Staging)
        self.groups: dict[str, Group] = defaultdict(lambda: Group(run))
        self.dropped: dict[str, int] = {}  # See `ps.protocol.dropped`.
        self.transfer: Transfer | None = None  # Every prepared move has one.
        self.move: Move | None = None
        self.frozen_attempt = -1  # The latest attempt to move that has frozen this shard.
        self.thawed_attempt = -1  # The latest attempt to move that has been given up.
        # A frozen shard still takes these pushes, by client. The coordinator names them again after
        # a restart, so the log does not have them.
        self.draining: dict[str, int] = {}
        self._drained_attempt = -1
        self._is_retired = False
        self.rollbacks = 0  # So many restarts have gone back to before an unlogged push.
        self.lacks_pushes = False  # The records being replayed followed pushes that are gone.
        self.epoch = epoch
        self.staleness = Staleness(epoch)
        self._rolled_back_epoch = 0  # An incarnation's loss counts once, however often it is noted.

    def apply(self, command: Command) -> None:
        """Carries out a command whose new rows have been reserved. It cannot refuse.

        The same commands in the same order give the same bits, whether they come from requests or
        from the log.
        """
        parameters, history = self.parameters, self.history
        match command:
            case commands.ApplyPush():
                update.apply_gradients(parameters, command.work)
                history.record(*command.receipt, command.stepped)
                self.staleness.note_update(command.namespace, command.read_at)
            case commands.StagePush():
                self.stagings[command.namespace].keep(command.client, command.staged)
            case commands.ApplyRound():
                update.apply_gradients(parameters, command.work)
                staging = self.stagings[command.namespace]
                for client, staged in staging.of_round(command.decision):
                    history.count(client, staged.number)
                self.staleness.note_update(command.namespace)
                staging.finish(command.decision.round, command.square_sums)
            case commands.DecideRound():
                self.groups[command.namespace].decide(command.decision)
            case commands.AssignRows():
                update.assign(parameters.context, command.batch, command.found, command.reset_state)
                history.record(*command.receipt, ())
            case commands.DeleteRows():
                update.delete(command.batch, command.found)
                # It may be replayed after pushes that were lost, and must not hide that loss.
                history.count(*command.receipt[:2])
            case commands.SetMembership():
                self.groups[command.namespace].set_membership(command.membership)
            case commands.AddStore():
                parameters.add_store(command.store)
            case commands.FillRows():
                command.store.fill(command.first, command.ids, command.values, command.last)
                history.record(COORDINATOR, command.number, 0, ())
            case commands.RestoreChunk():
                command.store.load(command.chunk)
                history.record(COORDINATOR, command.number, 0, ())
            case commands.DropStores():
                stores = parameters.stores.values()
                parameters.set_stores([store for store in stores if not command.drops(store)])
            case commands.NoteUnlogged():
                self._note_unlogged(command.epoch)
            case commands.NoteRecovered():
                self.lacks_pushes, self.lineage.terms = False, []
            case commands.BeginTerm():
                self.lineage.begin(command.term, command.position)
            case commands.StartGeneration():
                parameters.context.set_checkpoint_generation(command.checkpoint_generation)
            case move_commands.StartPrecopy():
                for table in command.tables:
                    parameters.add_store(table)
                self._set_transfer(command.transfer)
            case move_commands.OpenStream():
                self._advance_stream(command.source, command.position)
            case move_commands.TakeBatch():
                self._advance_stream(command.source, command.position)
                for store, chunk in command.loads:
                    store.load(chunk)
            case move_commands.FreezeWrites():
                self.frozen_attempt = max(command.attempt, self.frozen_attempt)
                self._set_move(self.move or Move())
            case move_commands.ThawWrites():
                self.thawed_attempt = command.attempt
                self._set_transfer(None)
                self._set_move(None)
            case move_commands.StartMove():
                parameters.purge()  # No row may go between the preparation of an edit and its end.
                if self.transfer is None:
                    attempt = self.frozen_attempt
                    self._set_transfer(Transfer.of(attempt, command.target, command.entries))
                self._set_move(command.move)
            case move_commands.StartEdits():
                self._set_move(command.move)
            case move_commands.TakeChunk():
                assert self.transfer
                gained = self.transfer.target.owner_array == parameters.context.shard
                parameters.set_buckets(parameters.context.layout, gained)
                command.store.load(command.chunk)
            case move_commands.FinishMove():
                self._finish_move(command.message)
            case move_commands.Retire():
                self._is_retired = True
                if self.phase is Phase.FROZEN:
                    self.phase = Phase.REMOVED
            case _:
                raise TypeError(f"{type(command).__name__} has no case in ShardState.apply")

    def finish_recovery(self) -> None:
        self.phase = Phase.FROZEN if self.move else Phase.SERVING
        if self._is_retired:
            self.phase = Phase.REMOVED

    def drain(self, attempt: int, pushes: dict[str, int]) -> None:
        if attempt > self._drained_attempt:
            self.draining |= pushes

    def end_drain(self, attempt: int) -> None:
        """From here on the coordinator relies on the history, so a late `drain` does nothing."""
        if attempt > self._drained_attempt:
            self.draining, self._drained_attempt = {}, attempt

    def forget_drain(self) -> None:
        """A primary that is deposed would not hear of the drain's end."""
        self.draining, self._drained_attempt = {}, -1

    def stop(self) -> None:
        self.phase = Phase.STOPPED

    def describe(self) -> StoredShard:
        """The result shares its history with the state, so it must be encoded under the lock."""
        context = self.parameters.context
        rounds = {
            name: StoredRounds(staging.round, staging.square_sums, self.groups[name].describe())
            for name in sorted({"", *self.stagings, *self.groups})
            for staging in [self.stagings[name]]
        }
        default = rounds.pop("")
        return StoredShard(
            context.layout,
            context.checkpoint_generation,
            [store.describe() for store in self.parameters.stores.values()],
            self.history,
            default.round,
            default.square_sums,
            default.group,
            self.rollbacks,
            rounds,
            self.dropped,
            self.transfer,
            self.lineage if self.lineage.terms else None,
        )

    def load(self, stored: StoredShard) -> None:
        """The inverse of `describe`, for a recovering shard. The chunks follow."""
        self.parameters.context.set_layout(stored.layout)
        self.parameters.context.set_checkpoint_generation(stored.checkpoint_generation)
        self.parameters.declare(stored.stores)
        self.history = stored.history
        default = StoredRounds(stored.round, stored.square_sums, stored.group)
        for name, rounds in {"": default, **stored.namespaces}.items():
            self.stagings[name] = Staging(rounds.round, rounds.square_sums)
            self.groups[name].load(rounds.group)
        self.rollbacks, self.dropped = stored.rollbacks, stored.dropped
        self._set_transfer(stored.transfer)
        if stored.lineage:
            self.lineage.position, self.lineage.terms = (
                stored.lineage.position,
                stored.lineage.terms,
            )

    def _set_transfer(self, transfer: Transfer | None) -> None:
        self.transfer, context = transfer, self.parameters.context
        gained = transfer.gained(context.layout, context.shard) if transfer else None
        self.parameters.set_buckets(context.layout, gained)

    def _advance_stream(self, source: int, position: StreamPosition) -> None:
        assert self.transfer
        streams = self.transfer.streams | {source: position}
        self._set_transfer(replace(self.transfer, streams=streams))

    def _set_move(self, move: Move | None) -> None:
        self.move = move
        if move is None:
            self.draining = {}
        if self.phase in (Phase.SERVING, Phase.FROZEN):
            self.phase = Phase.FROZEN if move else Phase.SERVING

    def _finish_move(self, message: CommitMove) -> None:
        parameters, context, move = self.parameters, self.parameters.context, self.move or Move()
        context.set_checkpoint_generation(message.checkpoint_generation)
        stores = parameters.stores if message.abandoned else move.incoming
        kept = {name: store for name, store in stores.items() if name in message.progress}
        for name, store in kept.items():
            store.resume(message.progress[name])
            store.end_move(store.entry.home if message.abandoned else move.homes[name])
            if not message.abandoned and move.edits and name in move.edits:
                store.edit(move.edits[name])
        parameters.set_stores(kept.values())
        parameters.set_buckets(message.layout)
        self.transfer = None
        if context.shard == LEADER:
            self.rollbacks += message.rollbacks
        # Pushes and rounds that were under way start again under the new map.
        self.history = PushHistory()
        rounds = {"": message.round, **message.rounds}
        for name in sorted({*rounds, *self.stagings}):
            self.stagings[name].restart(rounds.get(name, 0))
        self.dropped = message.dropped
        self._set_move(None)

    def _note_unlogged(self, epoch: int) -> None:
        """The unlogged pushes of any incarnation but this one are gone."""
        self.lacks_pushes = epoch != self.epoch
        if epoch not in (self.epoch, self._rolled_back_epoch):
            self._rolled_back_epoch = epoch
            self.rollbacks += 1
            _log.warning(
                "shard %d has lost the pushes after its last snapshot; a higher durability would "
                "have kept them",
                self.parameters.context.shard,
            )
