"""A shard's state, and `apply`, through which every write changes it."""

import logging
from dataclasses import dataclass
from typing import Annotated

from cattrs import override

from ps.layout import Layout
from ps.protocol.catalog import StoreRecord
from ps.protocol.codec import CheckpointGeneration
from ps.protocol.control import CommitMove
from ps.protocol.push_history import COORDINATOR, PushHistory
from ps.protocol.view import LEADER
from ps.shard import commands
from ps.shard.move import Move
from ps.shard.phase import Phase
from ps.shard.sync.group import Group, StoredGroup
from ps.shard.sync.staging import Staging
from ps.tables import update
from ps.tables.parameter_store import ParameterStore

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredShard:
    """What a snapshot keeps of a shard's state, besides the chunks of rows and staged pushes."""

    layout: Layout
    checkpoint_generation: CheckpointGeneration
    stores: list[StoreRecord]
    history: Annotated[PushHistory, override(rename="ledger")]
    round: int
    square_sums: dict[str, float]
    group: StoredGroup
    rollbacks: int = 0


class ShardState:
    """Everything that a shard's snapshot and log amount to, and the phase of this incarnation.

    Others only read its fields. `Writer` has the two locks that guard them: `apply` needs both, and
    a read needs either. The phase may also change under the writer's lock alone.
    """

    def __init__(self, parameters: ParameterStore, run: str, epoch: int) -> None:
        self.phase = Phase.RECOVERING
        self.parameters = parameters
        self.history = PushHistory()
        self.staging = Staging()
        self.group = Group(run)
        self.move: Move | None = None
        self.frozen_attempt = -1  # The latest attempt to move that has frozen this shard.
        self.thawed_attempt = -1  # The latest attempt to move that has been given up.
        self.rollbacks = 0  # So many restarts have gone back to before an unlogged push.
        self.epoch = epoch
        self._rolled_back_epoch = 0  # An incarnation's loss counts once, however often it is noted.

    def apply(self, command: commands.Command) -> None:
        """Carries out a command whose new rows have been reserved. It cannot refuse.

        The same commands in the same order give the same bits, whether they come from requests or
        from the log.
        """
        parameters, history = self.parameters, self.history
        match command:
            case commands.ApplyPush():
                update.apply_gradients(parameters, command.work)
                history.record(*command.receipt, command.stepped)
            case commands.StagePush():
                self.staging.keep(command.client, command.staged)
            case commands.ApplyRound():
                update.apply_gradients(parameters, command.work)
                for client, staged in self.staging.of_round(command.decision):
                    history.record_merged(client, staged.number)
                self.staging.finish(command.decision.round, command.square_sums)
            case commands.DecideRound():
                self.group.decide(command.decision)
            case commands.AssignRows():
                update.assign(command.batch, command.found)
                history.record(*command.receipt, ())
            case commands.SetMembership():
                self.group.set_membership(command.membership)
            case commands.AddStore():
                parameters.add_store(command.store)
            case commands.FillRows():
                command.store.fill(command.first, command.ids, command.values, command.last)
                history.record(COORDINATOR, command.number, 0, ())
            case commands.DropStores():
                stores = parameters.stores.values()
                parameters.set_stores([store for store in stores if store.serial != command.serial])
            case commands.NoteUnlogged():
                self._note_unlogged(command.epoch)
            case commands.StartGeneration():
                parameters.context.set_checkpoint_generation(command.checkpoint_generation)
            case commands.FreezeWrites():
                self.frozen_attempt = max(command.attempt, self.frozen_attempt)
                self._set_move(self.move or Move())
            case commands.ThawWrites():
                self.thawed_attempt = command.attempt
                self._set_move(None)
            case commands.StartMove():
                for store in command.move.incoming.values():
                    store.begin_move(command.target)
                self._set_move(command.move)
            case commands.TakeChunk():
                command.store.load(command.chunk)
            case commands.FinishMove():
                self._finish_move(command.message)
            case _:
                raise TypeError(f"{type(command).__name__} has no case in ShardState.apply")

    def finish_recovery(self) -> None:
        self.phase = Phase.FROZEN if self.move else Phase.SERVING

    def remove(self) -> None:
        if self.phase is not Phase.STOPPED:
            self.phase = Phase.REMOVED

    def stop(self) -> None:
        self.phase = Phase.STOPPED

    def describe(self) -> StoredShard:
        """The result shares its history with the state, so it must be encoded under the lock."""
        context, staging = self.parameters.context, self.staging
        return StoredShard(
            context.layout,
            context.checkpoint_generation,
            [store.describe() for store in self.parameters.stores.values()],
            self.history,
            staging.round,
            staging.square_sums,
            self.group.describe(),
            self.rollbacks,
        )

    def load(self, stored: StoredShard) -> None:
        """The inverse of `describe`, for a recovering shard. The chunks follow."""
        self.parameters.context.set_layout(stored.layout)
        self.parameters.context.set_checkpoint_generation(stored.checkpoint_generation)
        self.parameters.declare(stored.stores)
        self.history = stored.history
        self.staging = Staging(stored.round, stored.square_sums)
        self.group.load(stored.group)
        self.rollbacks = stored.rollbacks

    def _set_move(self, move: Move | None) -> None:
        self.move = move
        if self.phase in (Phase.SERVING, Phase.FROZEN):
            self.phase = Phase.FROZEN if move else Phase.SERVING

    def _finish_move(self, message: CommitMove) -> None:
        parameters, context, move = self.parameters, self.parameters.context, self.move or Move()
        context.set_layout(message.layout)
        context.set_checkpoint_generation(message.checkpoint_generation)
        stores = parameters.stores if message.abandoned else move.incoming
        kept = {name: store for name, store in stores.items() if name in message.progress}
        for name, store in kept.items():
            store.resume(message.progress[name])
            store.end_move(store.entry.home if message.abandoned else move.homes[name])
        parameters.set_stores(kept.values())
        if context.shard == LEADER:
            self.rollbacks += message.rollbacks
        # Pushes and rounds that were under way start again under the new map.
        self.history = PushHistory()
        self.staging.restart(message.round)
        self._set_move(None)

    def _note_unlogged(self, epoch: int) -> None:
        """The unlogged pushes of any incarnation but this one are gone."""
        if epoch not in (self.epoch, self._rolled_back_epoch):
            self._rolled_back_epoch = epoch
            self.rollbacks += 1
            _log.warning(
                "shard %d has lost the pushes after its last snapshot; a higher durability would "
                "have kept them",
                self.parameters.context.shard,
            )
