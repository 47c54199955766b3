"""All that a shard holds: finding rows, reading them, and making room for more."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ps.arrays import Floats, Ints
from ps.errors import InvalidError, LimitError, NotFoundError
from ps.kernels.routing import grouping
from ps.protocol.catalog import Entry
from ps.protocol.v1.ps_pb2 import Parts
from ps.tables.bags import RecentBags
from ps.tables.batch import Batch, BatchPlan
from ps.tables.dense_slice import DenseSlice
from ps.tables.embedding_table import EmbeddingTable
from ps.tables.store import Context, Store

_PLANS = 256
_PULLS = 8
_WORTH_KEEPING = range(1 << 10, 1 << 17)  # ids in a pull


class Found(NamedTuple):
    slots: Ints
    missing: Ints  # how many ids of each part have no row
    any_missing: bool


class ParameterStore:
    def __init__(self, context: Context, memory_limit: int) -> None:
        self.context = context
        self.memory_limit = memory_limit
        self.stores: dict[str, Store] = {}
        self._plans: dict[tuple[tuple[str, ...], ...], BatchPlan] = {}
        self.recent_bags = RecentBags()
        self._pulled: deque[tuple[tuple[object, ...], Found]] = deque(maxlen=_PULLS)
        self._bytes: int | None = None
        self._scratch = np.empty(0, np.int32)

    @property
    def bytes(self) -> int:
        if self._bytes is None:
            self._bytes = sum(store.bytes for store in self.stores.values())
        return self._bytes

    def resized(self) -> None:
        """To be called when rows have come or gone."""
        self._bytes = None

    def tables(self) -> list[EmbeddingTable]:
        return [store for store in self.stores.values() if isinstance(store, EmbeddingTable)]

    def new_store(self, entry: Entry, serial: int) -> Store | None:
        """An unfilled store, or None if this shard holds nothing of it."""
        context = self.context
        if entry.spec.is_table:
            return EmbeddingTable(context, entry, serial)
        span = entry.span(context.layout, context.shard)
        return DenseSlice(context, entry, serial, span) if span[0] < span[1] else None

    def set_stores(self, stores: Iterable[Store]) -> None:
        self.stores = {store.spec.name: store for store in stores}
        self._plans.clear()
        self._pulled.clear()
        self.resized()

    def add_store(self, store: Store) -> None:
        """Takes the same time however many stores there are. Its name must be new."""
        self._bytes = self.bytes + store.bytes
        self.stores[store.spec.name] = store

    def diverged(self) -> list[str]:
        """The names whose weights hold NaN or infinity."""
        return [name for name, store in self.stores.items() if store.nonfinite.count]

    def plan(self, parts: Parts) -> BatchPlan:
        bagged = tuple([bags.name for bags in parts.bags]) if parts.bags else ()
        key = names, whole, _ = tuple(parts.names[:]), tuple(parts.whole[:]), bagged
        if plan := self._plans.get(key):
            return plan
        seen = set()
        for name in names + whole + bagged:
            if name not in self.stores:
                raise NotFoundError(f"this shard holds nothing called {name!r}")
        for name in names + whole:
            if name in seen:
                raise InvalidError(f"{name!r} is named twice")
            seen.add(name)
        pieces = []
        for name in whole:
            if not isinstance(store := self.stores[name], DenseSlice):
                raise InvalidError(f"{name!r} is a table, so it needs ids")
            pieces.append(store)
        tables = []
        for name in bagged:
            if not isinstance(store := self.stores[name], EmbeddingTable):
                raise InvalidError(f"{name!r} is not a table, so it takes no bags")
            tables.append(store)
        if len(self._plans) >= _PLANS:
            self._plans.clear()
        plan = self._plans[key] = BatchPlan([self.stores[name] for name in names], pieces, tables)
        return plan

    def find_again(self, batch: Batch) -> Found:
        """A push usually has the ids of a recent pull, whose slots it then takes over."""
        if len(batch.ids) in _WORTH_KEEPING:
            key = self._key(batch)
            for place, (known, found) in enumerate(self._pulled):
                if known == key:
                    del self._pulled[place]
                    return found
        return self.find(batch)

    def _find_and_keep(self, batch: Batch) -> Found:
        found = self.find(batch)
        if len(batch.ids) in _WORTH_KEEPING:
            self._pulled.appendleft((self._key(batch), found))
        return found

    def _key(self, batch: Batch) -> tuple[object, ...]:
        data = batch.ids.tobytes(), batch.counts.tobytes(), tuple(batch.plan.listed)
        return self.context.generation, *data

    def find(self, batch: Batch) -> Found:
        plan, owned = batch.plan, self.context.owned
        slots, missing, total = plan.indexes.find(batch.counts, batch.ids, owned)
        if total < 0:
            part = int(np.searchsorted(np.cumsum(batch.counts), -1 - total, "right"))
            raise InvalidError(
                f"id {batch.ids[-1 - total]} of {plan.names[part]!r} is out of range or belongs "
                "to another shard"
            )
        return Found(slots, missing, total > 0)

    def has_repeats(self, batch: Batch) -> bool:
        size = grouping.table_size(len(batch.ids))
        scratch = self._scratch if size <= len(self._scratch) else np.empty(size, np.int32)
        if size <= 1 << 22:
            self._scratch = scratch
        return grouping.first_repeat(batch.ids, batch.counts, scratch) >= 0

    def gather(self, batch: Batch, out: Floats) -> None:
        plan, backend = batch.plan, self.context.backend
        if len(batch.ids):
            slots, missing, any_missing = self._find_and_keep(batch)
            backend.gather(plan.rows, batch.counts, slots, out[: batch.size])
            if any_missing:
                for (store, ids, values), absent in zip(batch.spans(), missing, strict=True):
                    if absent:
                        assert isinstance(store, EmbeddingTable)
                        rows = out[values].reshape(-1, store.spec.width)
                        store.fill_initial(batch.ids[ids], slots[ids], rows)
        start = batch.size
        for piece in plan.whole:
            backend.gather_all(piece.rows, out[start : start + piece.size])
            start += piece.size

    def pool(self, batch: Batch, out: Floats) -> None:
        """Fill flat `out` with a row for each of the batch's bags."""
        groups = [self.recent_bags.seen(part) for part in batch.bags]
        slots = self._find_and_keep(batch.of_bags([group.ids for group in groups])).slots
        for part, group in zip(batch.bags, groups, strict=True):
            count, width = len(part.bounds) - 1, part.table.spec.width
            part.pool(group, slots[: len(group.ids)], out[: count * width].reshape(count, width))
            slots, out = slots[len(group.ids) :], out[count * width :]

    def new_rows(self, batch: Batch, found: Found) -> dict[EmbeddingTable, int]:
        if not found.any_missing:
            return {}
        pairs = zip(batch.plan.listed, found.missing.tolist(), strict=True)
        return {store: new for store, new in pairs if new and isinstance(store, EmbeddingTable)}

    def reserve(self, new_rows: Mapping[EmbeddingTable, int], limited: bool) -> None:
        """Afterwards, adding so many rows cannot run out of memory."""
        if new_rows and limited:
            largest = max(new_rows, key=lambda table: table.growth(new_rows[table]))
            growth = sum(table.growth(new) for table, new in new_rows.items())
            self.check_budget(growth, f"new rows of {largest.spec.name!r}")
        for table, new in new_rows.items():
            table.reserve(new)

    def check_budget(self, growth: int, what: str) -> None:
        if growth and self.bytes + growth > self.memory_limit:
            raise LimitError(
                f"no memory for {what}: it holds {self.bytes:,} bytes, needs {growth:,} more, and "
                f"its memory_limit is {self.memory_limit:,}; add shards, raise the limit, or bound "
                "tables with max_rows"
            )

    def spare_memory(self) -> int:
        """A GPU can run out whatever the limit says, so there every push has to ask first."""
        if self.context.backend.name == "cuda":
            return 0
        return max(self.memory_limit - self.bytes, 1)
