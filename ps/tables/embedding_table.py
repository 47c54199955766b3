"""A shard's rows of a table."""

import contextlib
import time
from collections.abc import Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ps import limits
from ps.arrays import Floats, Ints
from ps.errors import LimitError
from ps.kernels.backend import WEIGHTS
from ps.kernels.index.hash_index import BYTES_PER_ROW, HashIndex
from ps.kernels.index.loops import MISSING
from ps.kernels.index.tags import STEP_SHIFT
from ps.kernels.initial import initial_rows
from ps.layout import buckets_of
from ps.protocol.catalog import Entry
from ps.protocol.spec import Spec
from ps.storage.chunks import Chunk
from ps.tables import retention
from ps.tables.store import Context, Store

_MOVE_BYTES = 4 << 20
_IDLE_BYTES = 8 << 20


class Watcher(Protocol):
    """Told of rows just before they change."""

    def writing(self, slots: Ints) -> None:
        """Slots may repeat, and are negative for rows that do not exist."""

    def removing(self, slots: Ints, movers: Ints) -> None: ...


class EmbeddingTable(Store):
    """Averages are lazy: a row's cover the steps before the one in its tag, and catch up on use."""

    index: HashIndex

    def __init__(self, context: Context, entry: Entry, serial: int) -> None:
        super().__init__(context, entry, serial)
        spec = self.spec
        self.index = HashIndex()
        self.admission = retention.Admission(spec) if spec.min_count > 1 else None
        self.evicts = spec.max_age is not None or spec.max_rows is not None
        self._peak = 0  # the most rows since memory was last given back
        self.watchers: list[Watcher] = []
        # The buckets whose rows `load` takes; while rows move here, more than the shard owns.
        self.accepted: NDArray[np.bool_] = context.owned

    @property
    def hooks(self) -> bool:  # type: ignore[override]
        return bool(self.evicts or self.watchers or self.spec.averages)

    def __len__(self) -> int:
        return len(self.index)

    @property
    def bytes(self) -> int:
        return len(self) * footprint(self.spec) + self.fixed_bytes

    @property
    def fixed_bytes(self) -> int:
        return self.admission.bucket_bytes * self.context.buckets if self.admission else 0

    def growth(self, new: int) -> int:
        """The lasting memory that so many new rows would take."""
        cap = retention.row_cap(self.spec, self.context.buckets)
        return (new if cap is None else min(new, max(cap - len(self), 0))) * footprint(self.spec)

    def reserve(self, new: int) -> None:
        """Raises `MemoryError`."""
        needed, capacity = len(self) + new, self.rows.capacity
        if needed <= capacity and needed <= self.index.capacity:
            return
        if needed > limits.TABLE_ROWS:
            raise LimitError(
                f"{self.spec.name!r} would have more than {limits.TABLE_ROWS:,} rows on one shard; "
                "add shards"
            )
        started = time.perf_counter()
        if needed > capacity:
            try:
                self.rows.resize(max(needed, capacity + capacity // 4, 16))
            except MemoryError:
                self.rows.resize(needed)
        self.index.reserve(needed)
        pause = time.perf_counter() - started
        self.context.longest_growth = max(self.context.longest_growth, pause)

    def before_update(self, ids: Ints, slots: Ints) -> None:
        if self.admission:
            self.admission.screen(ids, slots)
        self._open(ids, slots, self.step)

    def after_update(self, ids: Ints) -> None:
        if self.evicts:
            before, buckets = len(self), self.context.buckets
            self.remove(retention.too_old(self.spec, self.index, self.step))
            self.remove(retention.too_many(self.spec, self.index, buckets, self.step, ids))
            self.context.evicted += before - len(self)
            # The budget counts only live rows, so a table that has shrunk must free its pages.
            self._peak = max(self._peak, before)
            idle = self._peak - len(self)
            if idle > self._peak // 4 and idle * footprint(self.spec) > _IDLE_BYTES:
                self._shrink()

    def assign(self, ids: Ints, slots: Ints, values: Floats) -> None:
        self._overwrite(ids, slots, values, slots == MISSING)
        self.after_update(ids)

    def fill(self, ids: Ints, slots: Ints, values: Floats) -> None:
        """Give distinct rows their first values. Nothing is evicted until `after_update`."""
        self._overwrite(ids, slots, values, slice(None))

    def _overwrite(
        self, ids: Ints, slots: Ints, values: Floats, new: NDArray[np.bool_] | slice
    ) -> None:
        """The averages of the `new` rows start from these values."""
        # An assignment comes after its step's averaging, so the row counts as of the next step.
        self._open(ids, slots, self.step + 1)
        self.rows.write(WEIGHTS, slots, values)
        self.check_finite(slots)
        for column in self.spec.averages:
            self.rows.blend(column, slots[new], 0.0)
        self.index.touch(slots, self.step + 1, self.context.era)

    def initial(self, ids: Ints) -> Floats:
        spec = self.spec
        return initial_rows(spec.init, spec.key, ids, spec.width, spec.dtype)

    def fill_initial(self, ids: Ints, slots: Ints, out: Floats) -> None:
        """Put the initial row into `out` for each id that has no slot."""
        absent, most = np.flatnonzero(slots < 0), max(_MOVE_BYTES // (4 * self.spec.width), 1)
        for start in range(0, len(absent), most):
            part = absent[start : start + most]
            out[part] = self.initial(ids[part])

    def read(self, column: str, ids: Ints, slots: Ints) -> Floats:
        out = np.zeros((len(ids), self.spec.columns[column]), np.float32)
        if column == WEIGHTS or column in self.spec.averages:
            self.fill_initial(ids, slots, out)
        stored = slots >= 0
        slots = slots[stored]
        values = self.rows.read(column, slots)
        if column in self.spec.averages:
            keep = self._keep(column, slots, self.step)[:, None]
            values = keep * values + (1 - keep) * self.rows.read(WEIGHTS, slots)
        out[stored] = values
        return out

    def export(self, slots: Ints | slice) -> Chunk:
        records = {"ids": self.index.ids[slots].copy(), "tags": self.index.tags[slots].copy()}
        return Chunk(self.spec.name, "rows", records | self._read_all(slots))

    def fixed_chunks(self, rows: int) -> Iterator[Chunk]:
        if self.admission:
            owned = np.flatnonzero(self.context.owned)
            count = max(rows * self.spec.row_bytes // self.admission.bucket_bytes, 1)
            for start in range(0, len(owned), count):
                counts = self.admission.export(owned[start : start + count])
                yield Chunk(self.spec.name, "counts", counts)

    def share_of(self, chunk: Chunk) -> Chunk | None:
        tensors = chunk.tensors
        buckets = tensors["buckets"] if chunk.kind == "counts" else buckets_of(tensors["ids"])
        mine = self.accepted[buckets]
        if not mine.all():
            tensors = {key: tensor[mine] for key, tensor in tensors.items()}
        return Chunk(chunk.name, chunk.kind, tensors) if mine.any() else None

    def load(self, chunk: Chunk) -> None:
        if (share := self.share_of(chunk)) is None:
            return
        tensors = share.tensors
        if chunk.kind == "counts":
            assert self.admission
            self.admission.sketches[tensors["buckets"]] = tensors["sketches"]
            return
        ids = tensors["ids"]
        slots = self.index.find(ids, self.accepted)
        if chunk.kind == "deleted":
            self.remove(np.unique(slots[slots >= 0]))
            return
        before = len(self)
        self.reserve(int(np.count_nonzero(slots == MISSING)))
        self.index.insert(ids, slots, 0)
        self.context.generation += 1
        target = slice(before, len(self)) if len(self) - before == len(ids) else slots
        self.index.tags[target] = tensors["tags"]
        self._load_rows(target, tensors)

    def remove(self, slots: Ints) -> None:
        """Remove sorted, distinct slots. The last rows move into the gaps."""
        if not len(slots):
            return
        movers = self.index.movers(slots)
        for watcher in self.watchers:
            watcher.removing(slots, movers)
        self.index.remove(slots, movers)
        self.nonfinite.remove(slots, movers)
        self.context.generation += 1
        count = max(_MOVE_BYTES // self.spec.row_bytes, 1)
        for start in range(0, len(movers), count):
            sources = movers[start : start + count]
            for column, values in self._read_all(sources).items():
                self.rows.write(column, slots[start : start + len(sources)], values)

    def drop_foreign(self) -> None:
        """Give up what the shard no longer owns, and its memory."""
        self.accepted = owned = self.context.owned
        self.remove(np.flatnonzero(~owned[buckets_of(self.index.ids.copy())]))
        self._shrink()

    def _shrink(self) -> None:
        self._peak = len(self)
        with contextlib.suppress(MemoryError):
            self.rows.resize(max(len(self), 16))
            if len(self) < self.index.capacity // 2:
                self.index.resize(len(self) + len(self) // 4 + 16)

    def _open(self, ids: Ints, slots: Ints, step: int) -> None:
        """Make these rows ready to be written at `step`."""
        for watcher in self.watchers:
            watcher.writing(slots)
        if self.spec.averages:
            stored = np.unique(slots[slots >= 0])
            for column in self.spec.averages:
                self.rows.blend(column, stored, self._keep(column, stored, step - 1))
        before = len(self)
        self.index.insert(ids, slots, step << STEP_SHIFT)
        if len(self) > before:
            self.context.generation += 1
            new = slice(before, len(self))
            self._start_rows(new, self.initial(self.index.ids[new].copy()))

    def _keep(self, column: str, slots: Ints, last: int) -> Floats:
        assert self.spec.optimizer
        keep = self.spec.optimizer.keep(column, self.index.tags[slots] >> STEP_SHIFT, last)
        return np.asarray(keep, np.float32)


def footprint(spec: Spec) -> int:
    """The memory of one row, with its share of the index."""
    return spec.row_bytes + BYTES_PER_ROW
