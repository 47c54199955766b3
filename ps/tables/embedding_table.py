"""A shard's rows of an embedding table."""

import contextlib
import time
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ps import limits
from ps.arrays import NO_INTS, Floats, Ints, sorted_distinct
from ps.errors import LimitError
from ps.kernels.backend import WEIGHTS
from ps.kernels.index.hash_index import BYTES_PER_ROW, MISSING, HashIndex, stored_slots
from ps.kernels.index.tags import STEP_SHIFT
from ps.layout import BUCKETS, Layout, buckets_of
from ps.protocol.catalog import Entry
from ps.protocol.spec import Spec
from ps.storage.chunks import Chunk
from ps.tables import eviction
from ps.tables.admission import Admission, bucket_bytes
from ps.tables.context import StoreContext
from ps.tables.cursor import TableCursor
from ps.tables.duplicates import last_of_each
from ps.tables.journal import Change
from ps.tables.outgoing import OutgoingRows
from ps.tables.store import COPY_BYTES, RECORD_BYTES, PreparedEdit, Store

_IDLE_BYTES = 8 << 20  # Less unused memory than this is not worth giving back.
PURGE_SLOTS = 1 << 16  # One step of a purge looks at so many slots, or at `_PURGE_BYTES` of rows,
_PURGE_BYTES = 16 << 20
_PURGE_ENTRIES = 1 << 19  # or moves so many entries of the index.
_COUNTED_SLOTS = 1 << 19


class EmbeddingTable(Store):
    """The rows whose ids fall into the shard's buckets. A row is made by its first write.

    Rows stay packed: the last one moves into a removed row's slot. Moving averages are lazy. A
    row's averages include all the steps before the one in its tag, and catch up when it is used.

    Around a move it also has *foreign* rows, of buckets that the shard does not own. They are
    *incoming* if the shard accepts their bucket, and otherwise *leftovers*, which a purge removes.
    No foreign row has any effect on the others.
    """

    index: HashIndex

    def __init__(self, context: StoreContext, entry: Entry, serial: int) -> None:
        super().__init__(context, entry, serial)
        spec = self.spec
        self.index = HashIndex()
        self.row_footprint = spec.row_bytes + BYTES_PER_ROW
        self._admission = Admission(spec) if spec.min_count > 1 else None
        self._evicts = eviction.evicts(spec)
        self.removals = 0  # It rises whenever rows are removed, and so others change their slots.
        self._peak = 0  # The most rows that it has had since it last gave memory back.
        self._set_cursors([])
        self._foreign: int | None = 0  # The number of foreign rows, if they have been counted.
        self._unpurged = 0  # Only so many of the first slots can hold leftovers.

    def __len__(self) -> int:
        return len(self.index)

    @property
    def own_rows(self) -> int:
        if self._foreign is None:
            others, starts = ~self.context.owned, range(0, len(self), _COUNTED_SLOTS)
            pieces = (slice(start, start + _COUNTED_SLOTS) for start in starts)
            self._foreign = sum(len(self.index.select(p, others, 0, 2**64 - 1)) for p in pieces)
        return len(self) - self._foreign

    @property
    def fixed_bytes(self) -> int:
        return self._admission.bucket_bytes * self.context.buckets if self._admission else 0

    @property
    def disk_bytes(self) -> int:
        return super().disk_bytes + len(self) * RECORD_BYTES + self.fixed_bytes

    def growth(self, new: int) -> int:
        cap = eviction.row_cap(self.spec, self.context.buckets)
        return (new if cap is None else min(new, max(cap - self.own_rows, 0))) * self.row_footprint

    def has_room(self, new: int) -> bool:
        return len(self) + new <= min(self.rows.capacity, self.index.capacity)

    def reserve(self, new: int) -> None:
        if self.has_room(new):
            return
        needed, capacity = len(self) + new, self.rows.capacity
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
        self.longest_growth = max(self.longest_growth, time.perf_counter() - started)

    def before_update(self, ids: Ints, slots: Ints) -> None:
        if self._admission:
            self._admission.screen(ids, slots)
        self._open(ids, slots, self.step)

    def after_update(self, ids: Ints) -> None:
        if self._evicts:
            spec, before = self.spec, len(self)
            owned = self.context.owned if self.own_rows < before else None
            self._remove(eviction.too_old(spec, self.index, self.step, owned))
            if count := eviction.excess_rows(spec, self.own_rows, self.context.buckets):
                self._remove(eviction.least_worth(spec, self.index, count, self.step, ids, owned))
            self.evicted += before - len(self)
            self._release(before)

    def assign(self, ids: Ints, slots: Ints, values: Floats, reset_state: bool) -> None:
        self._overwrite(ids, slots, values, slots == MISSING)
        if reset_state:
            self._reset_columns(slots, self.spec.columns)
        self.after_update(ids)

    def delete(self, slots: Ints) -> None:
        slots, before = stored_slots(slots), len(self)
        if len(slots):
            self.shrunk = self.context.checkpoint_generation
            self._remove(slots)
            self._release(before)

    def edit_bytes(self, spec: Spec) -> int:
        counts = 0 if bucket_bytes(spec) == bucket_bytes(self.spec) else bucket_bytes(spec)
        return super().edit_bytes(spec) + counts * self.context.buckets

    def prepare_edit(self, spec: Spec, reset_state: bool) -> PreparedEdit:
        admission = Admission(spec, self._admission) if spec.min_count > 1 else None
        return super().prepare_edit(spec, reset_state)._replace(admission=admission)

    def edit(self, edit: PreparedEdit) -> None:
        spec = edit.spec
        if not edit.reset_state and spec.averages_otherwise_than(self.spec):
            for block in self._blocks():
                for column in self.spec.averages:
                    self.rows.blend(column, block, self._keep(column, block, self.step))
            self.averaged = self.step
        if self._evicts:  # The next increment must list what was evicted, whatever the new spec.
            self.shrunk = self.context.checkpoint_generation
        capped = (spec.max_age, spec.max_rows) != (self.spec.max_age, self.spec.max_rows)
        super().edit(edit)
        self.row_footprint = spec.row_bytes + BYTES_PER_ROW
        self._admission, self._evicts = edit.admission, eviction.evicts(spec)
        self._set_cursors(self._cursors)
        if capped:
            self.after_update(NO_INTS)

    def fill(self, first: int, ids: Ints, values: Floats, last: bool) -> None:
        """Nothing is evicted before the last piece, so the pieces' size does not show."""
        winners = last_of_each(ids)
        ids, values = ids[winners], values[winners]
        self._overwrite(ids, self.index.find(ids, self.context.owned), values, slice(None))
        if last:
            self.after_update(NO_INTS)

    def read(self, column: str, ids: Ints, slots: Ints) -> Floats:
        initial = self.spec.initial_state.get(column, 0.0)
        out = np.full((len(ids), self.spec.columns[column]), initial, np.float32)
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

    def fill_initial(self, ids: Ints, slots: Ints, out: Floats) -> None:
        absent, most = np.flatnonzero(slots < 0), max(COPY_BYTES // (4 * self.spec.width), 1)
        for start in range(0, len(absent), most):
            part = absent[start : start + most]
            out[part] = self.initial(ids[part])

    def open_cursor(self) -> TableCursor:
        cursor = TableCursor(self.spec, self.index, self._export, self._forget_cursor)
        self._set_cursors([*self._cursors, cursor])
        return cursor

    def fixed_chunks(self, rows: int) -> Iterator[Chunk]:
        if self._admission:
            owned = np.flatnonzero(self.context.owned)
            count = max(rows * self.spec.row_bytes // self._admission.bucket_bytes, 1)
            for start in range(0, len(owned), count):
                counts = self._admission.export(owned[start : start + count])
                yield Chunk(self.spec.qualified_name, "counts", counts)

    def share_of(self, chunk: Chunk) -> Chunk | None:
        tensors = chunk.tensors
        buckets = tensors["buckets"] if chunk.kind == "counts" else buckets_of(tensors["ids"])
        mine = self.context.accepted[buckets]
        if not mine.all():
            tensors = {key: tensor[mine] for key, tensor in tensors.items()}
        return Chunk(chunk.name, chunk.kind, tensors) if mine.any() else None

    def check_chunk(self, chunk: Chunk) -> None:
        if chunk.kind != "counts" or not self._admission:
            super().check_chunk(chunk)
            return
        buckets = chunk.tensors.get("buckets", NO_INTS)
        shapes = {
            "buckets": ("int64", (buckets.size,)),
            "sketches": ("uint8", (buckets.size, self._admission.bucket_bytes)),
        }
        found = {key: (t.dtype.name, t.shape) for key, t in chunk.tensors.items()}
        if found != shapes or ((buckets < 0) | (buckets >= BUCKETS)).any():
            raise ValueError(f"its counts are not those of {self.spec.name!r}")

    def load(self, chunk: Chunk) -> None:
        if (share := self.share_of(chunk)) is None:
            return
        tensors = share.tensors
        if chunk.kind == "counts":
            assert self._admission
            self._admission.load(tensors["buckets"], tensors["sketches"])
            return
        ids = tensors["ids"]
        slots = self.index.find(ids, self.context.accepted)
        if chunk.kind == "deleted":
            self._discard(stored_slots(slots))
            return
        for cursor in self._cursors:
            cursor.before_write(slots)
        before = len(self)
        self.reserve(int(np.count_nonzero(slots == MISSING)))
        self.index.insert(ids, slots, 0)
        if self.context.is_gaining:
            self._count_foreign(self.index.ids[before:].copy(), 1)
        self._on_slots_changed()
        target = slice(before, len(self)) if len(self) - before == len(ids) else slots
        self.index.tags[target] = tensors["tags"]
        self._load_rows(target, tensors)

    def track_outgoing(self, target: Layout) -> OutgoingRows:
        """Starts to follow the rows that leave under the target map, until that is closed."""
        owned, shard = self.context.owned, self.context.shard
        outgoing = OutgoingRows(
            self.spec, self.index, owned, target, shard, self._export, self._forget_cursor
        )
        self._set_cursors([*self._cursors, outgoing])
        return outgoing

    def leaving_chunk(
        self, target: Layout, home: int, to: int, position: int
    ) -> tuple[Chunk | None, int]:
        """Returns admission counts, whose positions are buckets. `track_outgoing` has the rows."""
        if not self._admission:
            return None, 0
        leaving = self.context.owned & (target.owner_array == to)
        buckets = position + np.flatnonzero(leaving[position:])
        buckets = buckets[: self._per_move(self._admission.bucket_bytes)]
        if not len(buckets):
            return None, 0
        chunk = Chunk(self.spec.qualified_name, "counts", self._admission.export(buckets))
        return chunk, int(buckets[-1]) + 1

    def note_buckets(self, *, leftovers: bool) -> None:
        """The shard owns or accepts other buckets now. With `leftovers`, a purge must follow."""
        if leftovers:
            self._unpurged = len(self)
        self._foreign = None if self._unpurged or self.context.is_gaining else 0

    def purge_some(self) -> bool:
        """Removes a block of leftovers, or gives back their memory. Returns whether more follows.

        It goes from the last slot to the first, because a removal moves rows only that way.
        """
        if stop := min(self._unpurged, len(self)):
            start = max(stop - min(PURGE_SLOTS, _PURGE_BYTES // self.row_footprint + 1), 0)
            kept = self.context.accepted[buckets_of(self.index.ids[start:stop].copy())]
            self._discard(start + np.flatnonzero(~kept))
            self._unpurged, self._peak = start, len(self)
            if not kept.all():
                with contextlib.suppress(MemoryError):
                    self.rows.resize(max(len(self), 16))
            if start:
                return True
        self._unpurged = 0
        if not self.context.is_gaining:
            self._foreign = 0
        try:
            return self.index.shrink_gradually(len(self) + len(self) // 4 + 16, _PURGE_ENTRIES)
        except MemoryError:
            return False

    def _set_cursors(self, cursors: list[TableCursor | OutgoingRows]) -> None:
        self._cursors = cursors
        self.has_hooks = bool(self._evicts or cursors or self.spec.averages)

    def _forget_cursor(self, cursor: TableCursor | OutgoingRows) -> None:
        self._set_cursors([other for other in self._cursors if other is not cursor])

    def _count_foreign(self, ids: Ints, sign: int) -> None:
        if self._foreign is not None:
            self._foreign += sign * int(np.count_nonzero(~self.context.owned[buckets_of(ids)]))

    def _discard(self, slots: Ints) -> None:
        """Removes rows that no follower has seen here, and which may be foreign."""
        self._count_foreign(self.index.ids[slots], -1)
        self._remove(slots, noted=False)

    def _export(self, slots: Ints | slice) -> Chunk:
        records = {"ids": self.index.ids[slots].copy(), "tags": self.index.tags[slots].copy()}
        return Chunk(self.spec.qualified_name, "rows", records | self._read_all(slots))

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
        self.index.touch(slots, self.step + 1, self.context.checkpoint_generation)

    def _open(self, ids: Ints, slots: Ints, step: int) -> None:
        """Makes these rows ready to be written at `step`, and gives a slot to each MISSING one."""
        for cursor in self._cursors:
            cursor.before_write(slots)
        if self.spec.averages:
            stored = sorted_distinct(slots[slots >= 0])
            for column in self.spec.averages:
                self.rows.blend(column, stored, self._keep(column, stored, step - 1))
        before, started = len(self), time.perf_counter()
        self.index.insert(ids, slots, step << STEP_SHIFT)  # This also does the index's growing.
        if len(self) > before:
            self.longest_growth = max(self.longest_growth, time.perf_counter() - started)
            self._on_slots_changed()
            new = slice(before, len(self))
            self._start_rows(new, self.initial(self.index.ids[new].copy()))

    def _remove(self, slots: Ints, *, noted: bool = True) -> None:
        """Removes sorted, distinct slots. The last rows move into the gaps."""
        if not len(slots):
            return
        if (journal := self.context.journal).is_open and noted:
            spec, ids = self.spec, self.index.ids[slots]
            journal.note(Change(spec.namespace, (spec.name,), [len(ids)], ids))
        movers = self.index.movers(slots)
        self.removals += 1
        for cursor in self._cursors:
            cursor.before_removal(slots, movers)
        self.index.remove(slots, movers)
        self.nonfinite.remove(slots, movers)
        self._on_slots_changed()
        self.rows.move(movers, slots[: len(movers)])

    def _release(self, before: int) -> None:
        """The budget counts only live rows, so a table that has shrunk must free its pages."""
        self._peak = max(self._peak, before)
        idle = self._peak - len(self)
        if idle > self._peak // 4 and idle * self.row_footprint > _IDLE_BYTES:
            self._shrink()

    def _shrink(self) -> None:
        self._peak = len(self)
        with contextlib.suppress(MemoryError):
            self.rows.resize(max(len(self), 16))
            if len(self) < self.index.capacity // 2:
                self.index.resize(len(self) + len(self) // 4 + 16)

    def _keep(self, column: str, slots: Ints | slice, last: int) -> Floats:
        """Returns how much of each row's average is left after the steps up to `last`."""
        first = np.maximum(self.index.tags[slots] >> STEP_SHIFT, self.averaged + 1)
        return np.asarray(self.spec.keep(column, first, last, self.started), np.float32)
