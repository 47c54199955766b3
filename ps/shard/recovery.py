"""Brings a new incarnation of a shard to the state that the last one acknowledged."""

from ps.protocol.codec import from_data
from ps.protocol.control import RestoreSource
from ps.shard import commands
from ps.shard.restore import restore
from ps.shard.state import StoredShard
from ps.shard.sync.staging import STAGED, staged_record
from ps.shard.writer import Writer
from ps.storage.fs.failures import parsing
from ps.storage.fs.folder import Opener


def recover(writer: Writer, source: RestoreSource | None, opener: Opener) -> None:
    """Loads the shard's snapshot, or else its share of a checkpoint, and replays its log."""
    state = writer.state
    if snapshot := writer.log.snapshot:
        with parsing(f"{snapshot.folder.path}/{snapshot.file}"):
            stored = from_data(snapshot.state, StoredShard)
        state.load(stored)
        for chunk in snapshot.chunks():
            if chunk.kind == STAGED:
                writer.replay(commands.decode(*staged_record(chunk), state), logged=False)
            else:
                state.parameters.stores[chunk.name].load(chunk)
    elif source:
        restore(state, writer.log, source, opener)
    for record in writer.log.replay():
        writer.replay(commands.decode(record.header, record.payload, state))
    state.finish_recovery()
