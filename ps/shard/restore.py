"""Fills a new shard with its share of a checkpoint that any number of shards wrote."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ps.errors import LimitError, StorageError
from ps.layout import BUCKETS
from ps.protocol.catalog import ChunkEntry
from ps.protocol.codec import to_data
from ps.protocol.control import RestoreSource
from ps.shard.state import ShardState
from ps.storage.checkpoint.manifest import MANIFEST, Checkpoint, Manifest
from ps.storage.chunks import WORTH_A_THREAD, Chunk
from ps.storage.fs.failures import damaged
from ps.storage.fs.folder import Opener
from ps.storage.wal.log import WriteAheadLog
from ps.tables.snapshot import sources_of


def restore(state: ShardState, log: WriteAheadLog, source: RestoreSource, opener: Opener) -> None:
    checkpoint = Checkpoint.open(source.path, opener=opener)
    last, parameters = checkpoint.manifest, state.parameters
    if last.id != source.id:
        raise StorageError(f"the checkpoint {checkpoint.path} was replaced while being restored")
    context, saved = parameters.context, last.state.parameters
    share = 1.02 * context.buckets / BUCKETS  # Hashing gives a shard about this part of the rows.
    stores = [replace(r, home=source.homes[n], rows=int(r.rows * share)) for n, r in saved.items()]
    generation = last.state.checkpoint_generation
    state.load(replace(state.describe(), checkpoint_generation=generation, stores=stores))
    sources = {
        link.manifest.id: sources_of(link.manifest.state.layout, context.owned)
        for link in checkpoint.chain
    }

    def wanted(manifest: Manifest, entry: ChunkEntry) -> bool:
        store = parameters.stores.get(entry.name)
        if store is None:
            return False
        if store.spec.is_table:
            return entry.shard in sources[manifest.id]
        start, stop = saved[entry.name].entry.span(last.state.layout, entry.shard)
        return start < store.span[1] and store.span[0] < stop

    spans: dict[str, list[tuple[int, int]]] = defaultdict(list)  # These rows have been filled.

    def load(chunk: Chunk) -> None:
        store = parameters.stores[chunk.name]
        if chunk.kind == "range" and (own := store.share_of(chunk)):
            start = int(own.tensors["start"][0])
            spans[chunk.name].append((start, start + own.rows))
        store.load(chunk)
        if parameters.bytes > parameters.memory_limit:
            raise LimitError(
                f"its share of {checkpoint.path} is larger than its memory_limit of "
                f"{parameters.memory_limit:,} bytes; restore on more shards, or raise the limit"
            )

    def checked() -> Iterator[Chunk]:
        """Raises after the last chunk, and so before a snapshot is committed, if there is a gap."""
        yield from checkpoint.chunks(wanted)
        for name, store in parameters.stores.items():
            (first, stop), filled = store.span, sorted(spans[name])
            if [*(start for start, _ in filled), stop] != [first, *(end for _, end in filled)]:
                reason = f"its chunks do not hold each row of {name!r} once"
                raise damaged(f"{checkpoint.path}/{MANIFEST}", reason)

    chunks = checked()
    if last.base:  # A chain also has rows that later links replace, which a snapshot must not.
        for chunk in chunks:
            load(chunk)
    else:
        _load_and_keep(state, log, chunks, load)


def _load_and_keep(
    state: ShardState, log: WriteAheadLog, chunks: Iterator[Chunk], load: Callable[[Chunk], None]
) -> None:
    """Writes each chunk into the shard's first snapshot while it is being loaded.

    The snapshot cannot link to the checkpoint's files, because a shard overwrites its old chunks.
    """
    files = log.begin_snapshot()
    try:
        with ThreadPoolExecutor(1, "shardwell-write") as thread:
            for whole in chunks:
                if (chunk := state.parameters.stores[whole.name].share_of(whole)) is None:
                    continue
                if sum(tensor.nbytes for tensor in chunk.tensors.values()) < WORTH_A_THREAD:
                    load(chunk)
                    files.write(chunk)
                else:
                    writing = thread.submit(files.write, chunk)
                    load(chunk)
                    writing.result()
        files.commit(to_data(state.describe()))
    except BaseException:
        files.abort()
        raise
