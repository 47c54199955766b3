"""All the tables and dense slices of a shard: finding rows, reading them, and making room."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Floats, Ints
from ps.errors import InvalidError, LimitError, NotFoundError
from ps.kernels import grouping
from ps.kernels.grouping import Distinct
from ps.layout import Layout, buckets_of
from ps.protocol.catalog import Entry, StoreRecord
from ps.protocol.namespaces import check_namespace, qualify
from ps.protocol.parts import check_roles
from ps.tables.bags import BagPart
from ps.tables.batch import Batch, BatchPlan
from ps.tables.context import StoreContext
from ps.tables.dense_slice import DenseSlice
from ps.tables.embedding_table import EmbeddingTable
from ps.tables.recent import RecentLists
from ps.tables.snapshot import BaseCheckpoint, Snapshot
from ps.tables.store import Store

_PLANS = 256
_WORTH_KEEPING = range(1 << 10, 1 << 17)  # The slots of a pull with so many ids are kept.

Names = tuple[str, ...]
NewRows = Mapping[Store, int]


class Found(NamedTuple):
    """The result of looking up a batch's ids."""

    slots: Ints
    missing: Ints  # How many ids of each listed store have no row.
    any_missing: bool
    slots_version: int  # It holds for as long as `ParameterStore.slots_version` is this.


class ParameterStore:
    """A shard's stores by qualified name, with the caches that span them, which it keeps valid.

    `plan`, `find`, `gather` and `pool` may run on many threads at once, beside one thread that
    calls anything else that changes no store. Whatever changes a store must run alone.
    """

    def __init__(self, context: StoreContext, memory_limit: int) -> None:
        self.context = context
        self.slots_version = 0  # It rises whenever any row gets, changes or loses its slot.
        self.snapshots: tuple[Snapshot, ...] = ()  # These are being written.
        self._stores: dict[str, Store] = {}
        self._unpurged: list[EmbeddingTable] = []  # These may have leftovers of a move.
        self._memory_limit = memory_limit
        self._bytes: int | None = None
        self._plans: dict[tuple[str, Names, Names, Names], BatchPlan] = {}
        self._pulled_slots: RecentLists[Found] = RecentLists(8, 1 << 20)
        self._pulled_bags: RecentLists[Distinct] = RecentLists(256, 1 << 21)
        self._scratch = np.empty(0, np.int32)

    @property
    def stores(self) -> Mapping[str, Store]:
        return self._stores

    @property
    def bytes(self) -> int:
        if self._bytes is None:
            self._bytes = sum(store.bytes for store in self._stores.values())
        return self._bytes

    @property
    def memory_limit(self) -> int:
        return self._memory_limit

    def set_memory_limit(self, limit: int) -> None:
        """Any thread may call this. Rows beyond a lower limit stay where they are."""
        self._memory_limit = limit

    def new_store(self, entry: Entry, serial: int, layout: Layout | None = None) -> Store | None:
        """Returns an unfilled store, or None if this shard holds nothing of it under the layout."""
        context = self.context
        if entry.spec.is_table:
            return EmbeddingTable(context, entry, serial)
        span = entry.span(layout or context.layout, context.shard)
        return DenseSlice(context, entry, serial, span) if span[0] < span[1] else None

    def declare(self, records: Iterable[StoreRecord]) -> None:
        """Makes the stores that the records describe, with room for their rows."""
        stores = []
        for record in records:
            if (store := self.new_store(record.entry, record.serial)) is not None:
                store.resume(record.progress)
                store.reserve(record.rows)
                stores.append(store)
        self.set_stores(stores)

    def set_stores(self, stores: Iterable[Store]) -> None:
        self._stores = {store.spec.qualified_name: store for store in stores}
        for store in self._stores.values():
            store.notify(self._on_slots_changed)
        kept = set(self._stores.values())
        self._unpurged = [table for table in self._unpurged if table in kept]
        self._plans.clear()
        self._on_slots_changed()

    def add_store(self, store: Store) -> None:
        """Replaces any store of the same name. A new name takes the same time in any catalog."""
        if (name := store.spec.qualified_name) in self._stores:
            self.set_stores({**self._stores, name: store}.values())
        else:
            self._bytes = self.bytes + store.bytes
            self._stores[name] = store
            store.notify(self._on_slots_changed)

    def set_buckets(self, layout: Layout, gained: NDArray[np.bool_] | None = None) -> None:
        """Takes up a map, and lets tables also keep the rows of the `gained` buckets.

        The rows of all other buckets are leftovers from now on.
        """
        context = self.context
        before, accepted = context.accepted, layout.owner_array == context.shard
        if gained is not None:
            accepted |= gained
        if (accepted & ~before).any():  # Stale rows must not pass for incoming ones.
            self.purge()
        remapped, lost = layout.owners != context.layout.owners, bool((before & ~accepted).any())
        context.set_layout(layout)
        context.set_accepted(accepted)
        if remapped or lost:
            tables = [one for one in self._stores.values() if isinstance(one, EmbeddingTable)]
            for table in tables:
                table.note_buckets(leftovers=lost)
            if lost:
                self._unpurged = tables

    @property
    def has_leftovers(self) -> bool:
        """Whether `purge_some` has work to do."""
        return bool(self._unpurged)

    @property
    def foreign_bytes(self) -> int:
        """The part of `bytes` that is incoming rows and leftovers."""
        return sum((len(one) - one.own_rows) * one.row_footprint for one in self._stores.values())

    def purge_some(self) -> None:
        """Does a few milliseconds of `purge`."""
        if not self._unpurged[-1].purge_some():
            self._unpurged.pop()

    def purge(self) -> None:
        """Removes all leftovers, and gives their memory back."""
        while self._unpurged:
            self.purge_some()

    def get(self, namespace: str, name: str) -> Store:
        """Returns the store that a request names, or raises `NotFoundError`."""
        store = self._stores.get(qualify(check_namespace(namespace), name))
        if store is None or store.spec.namespace != namespace:
            raise NotFoundError(f"this shard holds nothing called {name!r}")
        return store

    def diverged(self, namespace: str) -> list[str]:
        """Returns the names in a namespace whose weights hold NaN or infinity."""
        specs = (store.spec for store in self._stores.values() if store.nonfinite.count)
        return [spec.name for spec in specs if spec.namespace == namespace]

    def open_snapshot(
        self,
        names: Iterable[str],
        lock: AbstractContextManager[object],
        base: BaseCheckpoint | None = None,
    ) -> Snapshot:
        """Takes a snapshot of those of the names that are here. See `Snapshot` for `lock`."""
        stores = [self._stores[name] for name in names if name in self._stores]
        snapshot = Snapshot(self.context, stores, lock, base)
        self.snapshots = (*self.snapshots, snapshot)
        return snapshot

    def forget_snapshot(self, snapshot: Snapshot) -> None:
        self.snapshots = tuple(other for other in self.snapshots if other is not snapshot)

    def plan(self, namespace: str, listed: Names, whole: Names, bagged: Names) -> BatchPlan:
        key = namespace, listed, whole, bagged
        if plan := self._plans.get(key):
            return plan
        check_namespace(namespace)
        stores = [[self.get(namespace, name) for name in names] for names in key[1:]]
        check_roles(*([store.spec for store in some] for some in stores))
        if len(self._plans) >= _PLANS:
            self._plans.clear()
        plan = self._plans[key] = BatchPlan(*stores)
        return plan

    def find(self, batch: Batch) -> Found:
        plan = batch.plan
        slots, missing, total = plan.indexes.find(batch.counts, batch.ids, self.context.owned)
        if total >= 0 and (self._unpurged or self.context.is_gaining):
            total = self._refuse_foreign(batch, total)
        if total < 0:
            part = int(np.searchsorted(np.cumsum(batch.counts), -1 - total, "right"))
            raise InvalidError(
                f"id {batch.ids[-1 - total]} of {plan.names[part]!r} is out of range or belongs "
                "to another shard"
            )
        return Found(slots, missing, total > 0, self.slots_version)

    def find_again(self, batch: Batch) -> Found:
        """`find` for a push, which takes over the slots of a recent pull with the same ids."""
        if len(batch.ids) in _WORTH_KEEPING:
            found = self._pulled_slots.take(batch.ids, _label(batch))
            if found and found.slots_version == self.slots_version:
                return found
        return self.find(batch)

    def distinct_ids(self, bags: BagPart, *, keep: bool) -> Distinct:
        """A pull or a check asks to `keep` the result, and the push that follows takes it over."""
        distinct = self._pulled_bags.take(bags.ids) or grouping.distinct(bags.ids)
        if keep:
            self._pulled_bags.keep(bags.ids, distinct)
        return distinct

    def has_repeats(self, batch: Batch) -> bool:
        """Returns whether any store has an id twice. It is for one thread at a time."""
        size = grouping.table_size(len(batch.ids))
        scratch = self._scratch if size <= len(self._scratch) else np.empty(size, np.int32)
        if size <= 1 << 22:
            self._scratch = scratch
        return grouping.first_repeat(batch.ids, batch.counts, scratch) >= 0

    def gather(self, batch: Batch, out: Floats) -> None:
        """Fills flat `out` with the weights of the listed rows, and then of the whole slices."""
        plan, backend = batch.plan, self.context.backend
        if len(batch.ids):
            slots, missing, any_missing, _ = self._find_and_keep(batch)
            backend.gather(plan.rows, batch.counts, slots, out[: batch.size])
            if any_missing:
                for (store, ids, values), absent in zip(batch.spans(), missing, strict=True):
                    if absent:
                        rows = out[values].reshape(-1, store.spec.width)
                        store.fill_initial(batch.ids[ids], slots[ids], rows)
        if plan.whole:
            start = batch.size
            for store, size in zip(plan.whole, plan.whole_sizes, strict=True):
                backend.gather_all(store.rows, out[start : start + size])
                start += size

    def pool(self, batch: Batch, out: Floats) -> None:
        """Fills flat `out` with a row for each of the batch's bags."""
        groups = [self.distinct_ids(part, keep=True) for part in batch.bags]
        slots = self._find_and_keep(batch.of_bags([group.ids for group in groups])).slots
        for part, group in zip(batch.bags, groups, strict=True):
            count, width = len(part.bounds) - 1, part.table.spec.width
            part.pool(group, slots[: len(group.ids)], out[: count * width].reshape(count, width))
            slots, out = slots[len(group.ids) :], out[count * width :]

    def new_rows(self, batch: Batch, found: Found) -> dict[Store, int]:
        """Returns the most rows that writing the batch can add to each table."""
        if not found.any_missing:
            return {}
        pairs = zip(batch.plan.listed, found.missing.tolist(), strict=True)
        return {store: new for store, new in pairs if new}

    def check_new_rows(self, new_rows: NewRows) -> None:
        """Raises `LimitError` if so many new rows would take the shard over its memory limit."""
        largest = max(new_rows, key=lambda table: table.growth(new_rows[table]))
        growth = sum(table.growth(new) for table, new in new_rows.items())
        self.check_budget(growth, f"new rows of {largest.spec.name!r}")

    def reserve(self, new_rows: NewRows) -> None:
        """Afterwards, adding so many rows cannot run out of memory. It may move the arrays."""
        for table, new in new_rows.items():
            table.reserve(new)

    def check_budget(self, growth: int, what: str) -> None:
        if growth and self.bytes + growth > self._memory_limit:
            raise LimitError(
                f"no memory for {what}: it holds {self.bytes:,} bytes, needs {growth:,} more, and "
                f"its memory_limit is {self._memory_limit:,}; add shards, raise the limit, or "
                "free memory with client.alter(name, max_rows=...), client.delete or client.drop"
            )

    def spare_memory(self) -> int:
        """A GPU can run out whatever the limit says, so there every push has to ask first."""
        if self.context.backend.name == "cuda":
            return 0
        return max(self._memory_limit - self.bytes, 1)

    def _refuse_foreign(self, batch: Batch, total: int) -> int:
        """Returns `total`, or `-1 - i` if id `i` is another shard's, though its row may be here."""
        in_table = np.repeat([store.spec.is_table for store in batch.plan.listed], batch.counts)
        foreign = np.flatnonzero(
            np.logical_and(in_table, ~self.context.owned[buckets_of(batch.ids)])
        )
        return -1 - int(foreign[0]) if len(foreign) else total

    def _find_and_keep(self, batch: Batch) -> Found:
        found = self.find(batch)
        if len(batch.ids) in _WORTH_KEEPING:
            self._pulled_slots.keep(batch.ids, found, _label(batch))
        return found

    def _on_slots_changed(self) -> None:
        self.slots_version += 1
        self._bytes = None


def _label(batch: Batch) -> object:
    """Returns what decides a batch's slots, besides its ids and the slots' version."""
    return batch.plan.qualified_names[: len(batch.counts)], batch.counts.tobytes()
