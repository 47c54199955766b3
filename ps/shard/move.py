"""What a shard holds on the side while rows move to it, and the form in which they travel."""

from dataclasses import dataclass, field

from ps.arrays import Bytes
from ps.layout import Layout
from ps.protocol.catalog import Entry
from ps.protocol.control import MoveCursor
from ps.protocol.messages import from_payload, to_payload
from ps.storage import tensors
from ps.storage.chunks import Chunk
from ps.tables.parameter_store import ParameterStore
from ps.tables.store import PreparedEdit, Store


@dataclass(frozen=True)
class Move:
    """A move that has frozen this shard. It has a target once it has been prepared.

    No snapshot includes it, because none starts after that. A restart rebuilds it from the log.
    """

    target: Layout | None = None
    homes: dict[str, int] = field(default_factory=dict)  # Where each name lives under the target.
    # What this shard will hold under the target. It includes the stores that it simply keeps.
    incoming: dict[str, Store] = field(default_factory=dict)
    edits: dict[str, PreparedEdit] | None = None  # Those of `incoming` take these up at the end.

    @classmethod
    def prepare(cls, parameters: ParameterStore, target: Layout, entries: list[Entry]) -> "Move":
        """Makes the stores that the target needs, and copies into them what is here already."""
        incoming, shard = {}, parameters.context.shard
        for entry in entries:
            name = entry.spec.qualified_name
            held = parameters.stores.get(name)
            if held is not None and keeps(held, entry, target):
                incoming[name] = held
            elif (store := parameters.new_store(entry, 0, target)) is not None:
                incoming[name], position = store, 0
                while held is not None:
                    chunk, position = held.leaving_chunk(target, entry.home, shard, position)
                    if chunk is None:
                        break
                    store.load(chunk)
        return cls(target, {entry.spec.qualified_name: entry.home for entry in entries}, incoming)


def keeps(store: Store, entry: Entry, target: Layout) -> bool:
    """Returns whether a store can stay as it is. A dense slice cannot change its span."""
    return store.span == entry.span(target, store.context.shard)


def pack_chunk(chunk: Chunk, following: MoveCursor) -> Bytes:
    """Packs a chunk, with the cursor of the one that follows it, as a safetensors file."""
    label = to_payload([chunk.name, chunk.kind, following])
    return tensors.serialize({**chunk.tensors, "label": label})


def unpack_chunk(data: Bytes) -> tuple[Chunk, MoveCursor]:
    """The inverse of `pack_chunk`. The chunk is a view of `data`."""
    arrays = tensors.views(data)
    name, kind, following = from_payload(arrays.pop("label"))
    return Chunk(name, kind, arrays), MoveCursor(*following)
