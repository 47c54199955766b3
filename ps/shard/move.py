"""What a shard holds on the side while rows move to it, and the form in which they travel."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Bytes
from ps.layout import Layout
from ps.protocol.catalog import Entry
from ps.protocol.messages import from_payload, to_payload
from ps.storage import tensors
from ps.storage.chunks import Chunk
from ps.tables.parameter_store import ParameterStore
from ps.tables.store import PreparedEdit, Store


class StreamPosition(NamedTuple):
    """How far a taker has got with one source."""

    epoch: int  # That of the source.
    number: int  # That of the next batch.


@dataclass(frozen=True)
class Transfer:
    """The copying of rows for a move, from the pre-copy to the commit. Snapshots include it."""

    attempt: int
    target: Layout
    tables: list[str]  # Their qualified names.
    streams: dict[int, StreamPosition] = field(default_factory=dict)  # The keys are sources.

    @classmethod
    def of(cls, attempt: int, target: Layout, entries: list[Entry]) -> "Transfer":
        return cls(attempt, target, [e.spec.qualified_name for e in entries if e.spec.is_table])

    def gained(self, layout: Layout, shard: int) -> NDArray[np.bool_]:
        """Returns the buckets that come from sources whose current stream has brought a batch."""
        sources = [source for source, position in self.streams.items() if position.number]
        gained: NDArray[np.bool_] = self.target.owner_array == shard
        return gained & np.isin(layout.owner_array, sources)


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


class ChunkBatch(NamedTuple):
    """What a source hands over at once. The taker loads the chunks in order."""

    chunks: list[Chunk]
    caught_up: bool  # The source has so little left to send that writes can be frozen.
    last: bool  # Writes are frozen, and nothing follows.

    def pack(self) -> Bytes:
        """Returns a safetensors file."""
        heads = [[chunk.name, chunk.kind, list(chunk.tensors)] for chunk in self.chunks]
        arrays = {
            f"{place}/{key}": tensor
            for place, chunk in enumerate(self.chunks)
            for key, tensor in chunk.tensors.items()
        }
        return tensors.serialize({**arrays, "label": to_payload([heads, *self[1:]])})

    @classmethod
    def unpack(cls, data: Bytes) -> "ChunkBatch":
        """The inverse of `pack`. The chunks are views of `data`."""
        arrays = tensors.views(data)
        heads, caught_up, last = from_payload(arrays["label"])
        chunks = [
            Chunk(name, kind, {key: arrays[f"{place}/{key}"] for key in keys})
            for place, (name, kind, keys) in enumerate(heads)
        ]
        return cls(chunks, caught_up, last)


def pack_chunk(chunk: Chunk) -> Bytes:
    """Packs one chunk as a safetensors file."""
    return tensors.serialize({**chunk.tensors, "label": to_payload([chunk.name, chunk.kind])})


def unpack_chunk(data: Bytes) -> Chunk:
    """The inverse of `pack_chunk`. The chunk is a view of `data`."""
    arrays = tensors.views(data)
    name, kind, *_ = from_payload(arrays.pop("label"))  # Up to version 4, a cursor follows.
    return Chunk(name, kind, arrays)
