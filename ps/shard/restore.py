"""Fills a new shard with its share of a checkpoint that any number of shards wrote."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from ps.errors import LimitError, StorageError
from ps.layout import BUCKETS
from ps.protocol.catalog import ChunkEntry
from ps.protocol.codec import to_data
from ps.protocol.control import RestoreSource
from ps.shard.state import ShardState
from ps.storage.checkpoint.manifest import Checkpoint, Manifest
from ps.storage.chunks import WORTH_A_THREAD, Chunk
from ps.storage.fs.folder import Opener
from ps.tables.dense_slice import DenseSlice
from ps.tables.snapshot import sources_of


def restore(holdings: ShardState, source: RestoreSource, opener: Opener) -> None:
    checkpoint = Checkpoint.open(source.path, opener=opener)
    last, model = checkpoint.manifest, holdings.model
    if last.id != source.id:
        raise StorageError(f"the checkpoint {checkpoint.path} was replaced while being restored")
    context = model.context
    context.era = last.state.checkpoint_generation
    share = 1.02 * context.buckets / BUCKETS
    holdings.declare(
        {**to_data(saved), "home": source.homes[name], "rows": int(saved.rows * share)}
        for name, saved in last.state.parameters.items()
    )
    layouts = {c.manifest.id: c.manifest.state.layout for c in checkpoint.chain}
    sources = {id_: sources_of(layout, context.owned) for id_, layout in layouts.items()}

    def wanted(manifest: Manifest, entry: ChunkEntry) -> bool:
        store = model.stores.get(entry.name)
        if store is None or (entry.kind in ("range", "counts") and manifest.id != last.id):
            return False
        if isinstance(store, DenseSlice):
            home = last.state.parameters[entry.name].home
            start, stop = layouts[last.id].span(store.spec.rows, home, entry.shard)
            return start < store.span[1] and store.span[0] < stop
        return entry.shard in sources[manifest.id]

    def load(chunk: Chunk) -> None:
        model.stores[chunk.name].load(chunk)
        model.resized()
        if model.bytes > model.memory_limit:
            raise LimitError(
                f"its share of {checkpoint.path} is larger than its memory_limit of "
                f"{model.memory_limit:,} bytes; restore on more shards, or raise the limit"
            )

    chunks = checkpoint.chunks(wanted)
    if last.base:  # a chain also has rows that later links replace, which a snapshot must not
        for chunk in chunks:
            load(chunk)
    else:
        _load_and_keep(holdings, chunks, load)


def _load_and_keep(
    holdings: ShardState, chunks: Iterator[Chunk], load: Callable[[Chunk], None]
) -> None:
    """Each chunk goes into the shard's first snapshot while it is being loaded."""
    snapshot = holdings.journal.begin_snapshot()
    try:
        with ThreadPoolExecutor(1, "shardwell-write") as writer:
            for whole in chunks:
                if (chunk := holdings.model.stores[whole.name].share_of(whole)) is None:
                    continue
                if sum(tensor.nbytes for tensor in chunk.tensors.values()) < WORTH_A_THREAD:
                    load(chunk)
                    snapshot.write(chunk)
                else:
                    writing = writer.submit(snapshot.write, chunk)
                    load(chunk)
                    writing.result()
        snapshot.commit(holdings.to_json())
    except BaseException:
        snapshot.abort()
        raise
