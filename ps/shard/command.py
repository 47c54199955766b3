"""What all commands have in common. `commands.py` explains them."""

from types import MappingProxyType
from typing import Any, Protocol

from ps.arrays import NO_BYTES, Bytes
from ps.protocol.control import ControlMessage
from ps.shard.move import Move
from ps.shard.sync.staging import Staging
from ps.tables.parameter_store import NewRows, ParameterStore


class StateView(Protocol):
    """The parts of a shard's state that building a command reads."""

    parameters: ParameterStore
    stagings: dict[str, Staging]
    move: Move | None


class Command:
    """One change to a shard's state, with its record for the log."""

    header: bytes  # The record is a serialised `Request` and its payload.
    payload: Bytes = NO_BYTES
    # With `durability="checkpoint"`, gradients, assignments and rounds are not logged. Everything
    # else is, since a shard must never forget a table, a deletion, a move or a decision.
    may_go_unlogged = False
    # Saving, or finishing what is under way, depends on this small record. It may therefore use
    # the room that the log keeps for a full disk.
    essential = False
    new_rows: NewRows = MappingProxyType({})  # The most rows that it adds to each table.
    # The rows that other workers' staged pushes will add in the same round.
    staged_rows: NewRows = MappingProxyType({})
    budgeted = True  # The memory limit may refuse its new rows.
    unpacked_bytes = 0  # The size of the rows that its bags stand for, which a replay must update.
    is_local = False  # It is about this copy's own files, so no backup gets it.

    @property
    def may_wait(self) -> bool:
        """Whether it may bring or change rows, and so have to wait for a snapshot to catch up."""
        return self.may_go_unlogged or not self.essential

    @property
    def commutes(self) -> bool:
        """Whether it can share a sync with the commuting commands of other clients.

        Those are all validated before any is applied, so none may make another invalid.
        """
        return False


class ControlCommand(Command):
    """A command whose record is a control message."""

    def __init__(self, message: ControlMessage[Any]) -> None:
        self.header, self.payload, _ = message.encode()
