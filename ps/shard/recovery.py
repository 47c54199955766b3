"""Brings a new incarnation of a shard to the state that the last one acknowledged."""

from ps.protocol.codec import from_data
from ps.protocol.control import RestoreSource
from ps.shard import commands
from ps.shard.restore import restore
from ps.shard.state import StoredShard
from ps.shard.sync.staging import STAGED, staged_record
from ps.shard.writer import Writer
from ps.storage.chunks import Chunk
from ps.storage.fs.failures import parsing
from ps.storage.fs.folder import Opener
from ps.storage.wal.log import Record


def recover(writer: Writer, source: RestoreSource | None, opener: Opener) -> None:
    """Loads the shard's snapshot, or else its share of a checkpoint, and replays its log."""
    state = writer.state
    if snapshot := writer.log.snapshot:
        with parsing(f"{snapshot.folder.path}/{snapshot.file}"):
            stored = from_data(snapshot.state, StoredShard)
        state.load(stored)
        for chunk in snapshot.chunks():
            load_chunk(writer, chunk)
    elif source:
        restore(state, writer.log, source, opener)
    for record in writer.log.replay():
        # A pre-copy logs pushes before it has a snapshot of the unlogged ones. Replayed without
        # those, they would bring the history up to date and hide the loss from their workers.
        baseless = state.lacks_pushes and state.transfer and not state.move
        if not (baseless and commands.may_go_unlogged(record.header)):
            replay_record(writer, record)
    if state.lacks_pushes:
        writer.note(commands.NoteRecovered())
    state.finish_recovery()


def load_chunk(writer: Writer, chunk: Chunk) -> None:
    """Loads a chunk of a snapshot whose description has been loaded."""
    if chunk.kind == STAGED:
        writer.replay(commands.decode(*staged_record(chunk), writer.state), logged=False)
    else:
        writer.state.parameters.stores[chunk.name].load(chunk)


def replay_record(writer: Writer, record: Record) -> None:
    writer.replay(commands.decode(record.header, record.payload, writer.state))
    writer.state.parameters.purge()  # Later records may need the memory.
