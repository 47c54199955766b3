"""The commands of a move: a scaling, or an edit of the catalog."""

from collections import Counter
from dataclasses import dataclass, field, replace

from ps.arrays import NO_BYTES
from ps.protocol import control, moves
from ps.protocol.control import ControlMessage, RawRows
from ps.shard.command import ControlCommand, StateView
from ps.shard.move import ChunkBatch, Move, StreamPosition, Transfer, unpack_chunk
from ps.tables.embedding_table import EmbeddingTable
from ps.tables.store import Store

_SMALL_RECORD = 256 << 10  # A record with a larger payload is never essential.


class StartPrecopy(ControlCommand):
    """Begins the transfer of a scaling, and gives a new shard its tables."""

    def __init__(self, message: moves.BeginPrecopy, state: StateView) -> None:
        super().__init__(message)
        self.transfer = Transfer.of(message.attempt, message.target, message.entries)
        held, context = state.parameters.stores, state.parameters.context
        lacking = (entry for entry in message.entries if entry.spec.qualified_name not in held)
        self.tables = [EmbeddingTable(context, entry, 0) for entry in lacking]


class FreezeWrites(ControlCommand):
    """Stops taking writes, for a move."""

    essential = True

    def __init__(self, message: moves.Freeze) -> None:
        super().__init__(message)
        self.attempt = message.attempt


class ThawWrites(ControlCommand):
    """Takes writes again under the same map, because the move was given up."""

    essential = True

    def __init__(self, message: moves.Thaw) -> None:
        super().__init__(message)
        self.attempt = message.attempt


class StartEdits(ControlCommand):
    """Gets ready to give stores other specs when the move ends."""

    def __init__(self, message: moves.PrepareEdits, state: StateView) -> None:
        super().__init__(message)
        assert state.move
        self.essential = len(self.payload) <= _SMALL_RECORD
        held = state.move.incoming
        edits = {
            edit.name: held[edit.name].prepare_edit(edit.spec, edit.reset_state)
            for edit in message.edits
            if edit.name in held
        }
        self.move = replace(state.move, edits=edits)


class StartMove(ControlCommand):
    """Gets ready to take rows from other shards."""

    def __init__(self, message: moves.PrepareMove, state: StateView) -> None:
        super().__init__(message)
        self.target, self.entries = message.target, message.entries
        # An edit of the catalog, such as a drop, may be what is to make room on a full disk.
        edits = self.target.owners == state.parameters.context.layout.owners
        self.essential = edits and len(self.payload) <= _SMALL_RECORD
        self.move = Move.prepare(state.parameters, message.target, message.entries)


@dataclass(frozen=True)
class StreamRecord(ControlMessage[None], action="stream"):
    """The record of an `OpenStream`."""

    source: int
    epoch: int


class OpenStream(ControlCommand):
    """Turns to an incarnation of a source. What came from an earlier one is left over."""

    essential = True

    def __init__(self, record: StreamRecord) -> None:
        super().__init__(record)
        self.source, self.position = record.source, StreamPosition(record.epoch, 0)


@dataclass(frozen=True)
class BatchRecord(ControlMessage[None], action="batch"):
    """The record of a `TakeBatch`."""

    source: int
    epoch: int
    number: int
    data: RawRows = field(default_factory=lambda: NO_BYTES)


class TakeBatch(ControlCommand):
    """Stores the chunks that another shard has handed over."""

    budgeted = False  # Validation checks the limit, since it must count the incoming stores too.

    def __init__(self, record: BatchRecord, state: StateView) -> None:
        super().__init__(record)
        self.source, self.position = record.source, StreamPosition(record.epoch, record.number + 1)
        move = state.move
        stores = move.incoming if move and move.target else state.parameters.stores
        self.loads = [(stores[one.name], one) for one in ChunkBatch.unpack(record.data).chunks]
        new_rows: Counter[Store] = Counter()
        for store, chunk in self.loads:
            if chunk.kind == "rows":
                assert isinstance(store, EmbeddingTable)
                new_rows[store] += int((store.index.find(chunk.tensors["ids"]) < 0).sum())
        self.new_rows = new_rows


@dataclass(frozen=True)
class TakeRecord(control.MapStep[None], action="take"):
    """The record of a `TakeChunk`."""

    data: RawRows = field(default_factory=lambda: NO_BYTES)


class TakeChunk(ControlCommand):
    """Stores one chunk from a frozen shard. Only logs up to version 4 have this."""

    def __init__(self, record: TakeRecord, state: StateView) -> None:
        assert state.move
        super().__init__(record)
        self.chunk = unpack_chunk(record.data)
        self.store = state.move.incoming[self.chunk.name]
        self.new_rows = {self.store: self.chunk.rows}


class FinishMove(ControlCommand):
    """Takes up the new map and the edited specs. The rows that this shard loses are left over."""

    essential = True

    def __init__(self, message: moves.CommitMove) -> None:
        super().__init__(message)
        self.message = message


class Retire(ControlCommand):
    """Stops answering pulls for good, because the new map lacks this shard."""

    essential = True
