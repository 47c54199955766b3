"""A shard's steps in scaling; `ps.coordinator.resharding` directs them. Each is logged and idempotent."""

from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.numpy

from ps.arrays import Bytes
from ps.errors import InvalidError
from ps.layout import BUCKETS, Layout, buckets_of
from ps.protocol.catalog import Entry
from ps.protocol.messages import Answer, Wait, control, from_payload, to_payload
from ps.protocol.push_history import PushHistory
from ps.protocol.v1.ps_pb2 import Reply
from ps.protocol.view import LEADER
from ps.shard.snapshot_task import Task
from ps.shard.state import ShardState
from ps.shard.sync.group import decision_to_json
from ps.storage.chunks import Chunk
from ps.storage.tensors import views
from ps.tables.dense_slice import DenseSlice
from ps.tables.embedding_table import EmbeddingTable, footprint
from ps.tables.store import Store

_CHUNK_BYTES = 8 << 20

Arguments = dict[str, Any]


class Migration:
    """No snapshot starts after the record of a freeze, so all of this is rebuilt from the log."""

    def __init__(
        self, holdings: ShardState, begin_snapshot: Callable[[], Task], wake: Callable[[], None]
    ) -> None:
        """`wake` rouses the thread that writes snapshots."""
        self._holdings, self._begin_snapshot, self._wake = holdings, begin_snapshot, wake
        self._snapshot: Task | None = None
        self._model = holdings.model
        self._context = holdings.model.context
        self.removed = False
        self._thawed = -1  # the latest attempt to move that was given up
        self._attempt = -1  # the latest that froze this shard
        self._target: Layout | None = None
        self._homes: dict[str, int] = {}
        self._incoming: dict[str, Store] = {}  # what this shard will hold under the target

    def freeze(self, arguments: Arguments, head: bytes, payload: Bytes) -> Answer:
        holdings, attempt = self._holdings, arguments.get("attempt", 0)
        if attempt <= self._thawed:
            raise InvalidError("that move has been given up")
        self._attempt = max(attempt, self._attempt)
        if holdings.has_unlogged:
            self._freeze_with_snapshot(head, payload)
        elif not holdings.frozen:
            with holdings.committing(head, payload, essential=True):
                holdings.frozen = True
        return Answer.of_json(
            {
                "decision": decision_to_json(holdings.group.decision),
                "ledger": holdings.ledger.to_json(),
                "rollbacks": holdings.rollbacks,
                "progress": {name: s.progress() for name, s in self._model.stores.items()},
            }
        )

    def _freeze_with_snapshot(self, head: bytes, payload: Bytes) -> None:
        """The move must not be replayed on older rows, since nobody would notice that loss."""
        holdings = self._holdings
        if self._snapshot is None:
            snapshot = self._begin_snapshot()
            self._wake()
            with holdings.committing(head, payload, essential=True):
                holdings.frozen, self._snapshot = True, snapshot
        snapshot = self._snapshot
        if not snapshot.done:
            raise Wait("it is writing a snapshot before the move", snapshot.capture.progress)
        self._snapshot = None
        if snapshot.error:
            raise snapshot.error
        holdings.has_unlogged = False

    def thaw(self, arguments: Arguments, head: bytes, payload: Bytes) -> None:
        """Go on under the same map, because some shard could not be frozen."""
        if (attempt := arguments["attempt"]) >= self._attempt:
            with self._holdings.committing(head, payload, essential=True):
                self._holdings.frozen, self._snapshot, self._thawed = False, None, attempt

    def prepare(self, arguments: Arguments, head: bytes, payload: Bytes) -> None:
        if self._target:
            return
        self._wait_for_captures()
        context, target = self._context, Layout.from_json(arguments["target"])
        incoming: dict[str, Store] = {}
        homes, growth = {}, 0
        for data in from_payload(payload):
            entry = Entry.from_json(data)
            name, held = entry.spec.name, self._model.stores.get(entry.spec.name)
            homes[name] = entry.home
            span = entry.span(target, context.shard)
            if entry.spec.is_table:
                incoming[name] = EmbeddingTable(context, entry, 0) if held is None else held
            elif isinstance(held, DenseSlice) and held.span == span:
                incoming[name] = held
            elif span[0] < span[1]:
                growth += (span[1] - span[0]) * entry.spec.row_bytes
                if not self._holdings.replaying:
                    self._model.check_budget(growth, f"the moved rows of {name!r}")
                incoming[name] = piece = DenseSlice(context, entry, 0, span)
                if isinstance(held, DenseSlice):
                    start, stop = max(span[0], held.span[0]), min(span[1], held.span[1])
                    for chunk in held.chunks(start, stop, _rows_per_chunk(held)):
                        piece.load(chunk)
        with self._holdings.committing(head, payload):
            self._holdings.frozen = True
            self._target, self._homes, self._incoming = target, homes, incoming
            for store in incoming.values():
                if isinstance(store, EmbeddingTable):
                    store.accepted = context.owned | (target.owner_array == context.shard)

    def export(self, arguments: Arguments, *_: object) -> Answer:
        """The next chunk for shard `to`. A cursor holds only until this shard restarts."""
        if self._target is None:
            raise InvalidError("no move has been prepared")
        stores = [s for name, s in sorted(self._model.stores.items()) if name in self._homes]
        item, position = arguments["cursor"]
        while item < len(stores):
            chunk, position = self._next_chunk(stores[item], arguments["to"], position)
            item += position == 0
            if chunk:
                label = to_payload([chunk.name, chunk.kind, [item, position]])
                data = safetensors.numpy.save({**chunk.tensors, "label": label})
                return Answer(Reply(), np.frombuffer(data, np.uint8))
        return Answer(Reply())

    def take(self, _: Arguments, head: bytes, payload: Bytes) -> list[int]:
        """Store what `export` gave, and return the cursor that came with it."""
        tensors = views(payload)
        name, kind, cursor = from_payload(tensors.pop("label"))
        store, chunk = self._incoming[name], Chunk(name, kind, tensors)
        if isinstance(store, EmbeddingTable):
            if not self._holdings.replaying:
                held = {*self._model.stores.values(), *self._incoming.values()}
                extra = sum(store.bytes for store in held) - self._model.bytes
                self._model.check_budget(extra + chunk.rows * footprint(store.spec), "moved rows")
            store.reserve(chunk.rows)
        with self._holdings.committing(head, payload):
            store.load(chunk)
            self._model.resized()
        return list(cursor)

    def commit(self, arguments: Arguments, head: bytes, payload: Bytes) -> None:
        """Take up the new map. For an abandoned move that is the old one under a new version."""
        self._wait_for_captures()
        holdings, context = self._holdings, self._context
        progress = from_payload(payload)
        with holdings.committing(head, payload, essential=True):
            context.set_layout(Layout.from_json(arguments["layout"]))
            context.era = arguments["era"]
            stores = self._model.stores if arguments["abandoned"] else self._incoming
            kept = [store for name, store in stores.items() if name in progress]
            for store in kept:
                store.resume(progress[store.spec.name])
                if not arguments["abandoned"]:
                    store.entry = store.entry._replace(home=self._homes[store.spec.name])
                if isinstance(store, EmbeddingTable):
                    store.drop_foreign()
            self._model.set_stores(kept)
            self._target, self._homes, self._incoming = None, {}, {}
            # Pushes and rounds that were under way start again under the new map.
            holdings.ledger = PushHistory()
            if context.shard == LEADER:
                holdings.rollbacks += arguments.get("rollbacks", 0)  # of the shards that go
            holdings.staging.clear()
            holdings.staging.round = max(holdings.staging.round, arguments["round"])
            holdings.group.forget_ready()
            holdings.frozen = False

    def remove(self, *_: object) -> None:
        """Until its process is stopped, a shard that the map has lost must not serve old rows."""
        self.removed = True

    def _next_chunk(self, store: Store, to: int, position: int) -> tuple[Chunk | None, int]:
        """A position of 0 means that the store is finished."""
        assert self._target
        count = _rows_per_chunk(store)
        if isinstance(store, DenseSlice):
            first, last = self._target.span(store.spec.rows, self._homes[store.spec.name], to)
            start, stop = max(first, store.span[0], position), min(last, store.span[1])
            if start >= stop:
                return None, 0
            return store.export(start, min(start + count, stop)), start + count
        assert isinstance(store, EmbeddingTable)
        leaving = self._context.owned & (self._target.owner_array == to)
        if position < BUCKETS:  # the buckets' counts come first, then the slots
            buckets = position + np.flatnonzero(leaving[position:])
            if not (store.admission and len(buckets)):
                return None, BUCKETS if leaving.any() else 0
            buckets = buckets[: max(_CHUNK_BYTES // store.admission.bucket_bytes, 1)]
            counts = store.admission.export(buckets)
            return Chunk(store.spec.name, "counts", counts), int(buckets[-1]) + 1
        start = position - BUCKETS
        stop = start + count * min(self._context.buckets // int(leaving.sum()), 16)
        slots = start + np.flatnonzero(leaving[buckets_of(store.index.ids[start:stop].copy())])
        chunk = store.export(slots) if len(slots) else None
        return chunk, BUCKETS + stop if stop < len(store) else 0

    def _wait_for_captures(self) -> None:
        if captures := self._holdings.captures:
            raise Wait("a snapshot is being written", captures[0].progress)


def take_record(version: int) -> bytes:
    """The head under which a fetched chunk is logged."""
    return control("", "take", version=version).body


def _rows_per_chunk(store: Store) -> int:
    return max(_CHUNK_BYTES // (store.spec.row_bytes + 16), 1)
