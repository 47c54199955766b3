"""A shard's rows of a fixed-shape parameter."""

from collections.abc import Iterator

import numpy as np

from ps.arrays import Floats, Ints
from ps.kernels.backend import WEIGHTS
from ps.kernels.index.index_set import RowRange
from ps.layout import Layout
from ps.protocol.catalog import Entry
from ps.storage.chunks import Chunk
from ps.tables.context import StoreContext
from ps.tables.store import PreparedEdit, Store


class DenseSlice(Store):
    """Consecutive rows of a parameter. They all exist from the start, and their ids are their
    numbers in the whole parameter. A move that changes the span makes a new slice.
    """

    def __init__(
        self, context: StoreContext, entry: Entry, serial: int, span: tuple[int, int]
    ) -> None:
        super().__init__(context, entry, serial)
        self.span = span
        self.rows.resize(len(self))
        self.index = RowRange(span[0], len(self))
        self.has_hooks = bool(self.spec.averages)

    def __len__(self) -> int:
        return self.span[1] - self.span[0]

    @property
    def fixed_bytes(self) -> int:
        return len(self) * self.spec.row_bytes

    def growth(self, new: int) -> int:
        return 0

    def reserve(self, new: int) -> None:
        """Every row has had its memory from the start."""

    def before_update(self, ids: Ints, slots: Ints) -> None:
        """Every row exists, and the averages are never behind."""

    def after_update(self, ids: Ints) -> None:
        if optimizer := self.spec.state_optimizer:
            for column in optimizer.averages(bool(self.sparse)):
                keep = float(self.spec.keep(column, self.step, self.step, self.started))
                if keep != 1:
                    self.rows.blend(column, slice(0, len(self)), keep)

    def assign(self, ids: Ints, slots: Ints, values: Floats, reset_state: bool) -> None:
        self.rows.write(WEIGHTS, slots, values)
        self.check_finite(slots)
        if reset_state:
            self._reset_columns(slots, self.spec.columns)

    def edit(self, edit: PreparedEdit) -> None:
        super().edit(edit)
        self.has_hooks = bool(self.spec.averages)

    def fill(self, first: int, ids: Ints, values: Floats, last: bool) -> None:
        start = first - self.span[0]
        self._start_rows(slice(start, start + len(values)), values)
        self.check_finite(slice(start, start + len(values)))

    def read(self, column: str, ids: Ints, slots: Ints) -> Floats:
        return self.rows.read(column, slots)

    def fill_initial(self, ids: Ints, slots: Ints, out: Floats) -> None:
        """Every id has a slot."""

    def open_cursor(self) -> None:
        """A dense gradient writes every row, so copying on write would double the memory."""

    def fixed_chunks(self, rows: int) -> Iterator[Chunk]:
        start, stop = self.span
        for first in range(start, stop, rows):
            yield self._export(first, min(first + rows, stop))

    def share_of(self, chunk: Chunk) -> Chunk | None:
        first = int(chunk.tensors["start"][0])
        start, stop = max(first, self.span[0]), min(first + chunk.rows, self.span[1])
        if start >= stop:
            return None
        rows = slice(start - first, stop - first)
        tensors = {column: chunk.tensors[column][rows] for column in self.spec.columns}
        return Chunk(chunk.name, chunk.kind, {"start": np.array([start]), **tensors})

    def load(self, chunk: Chunk) -> None:
        if share := self.share_of(chunk):
            start = int(share.tensors["start"][0]) - self.span[0]
            self._load_rows(slice(start, start + share.rows), share.tensors)

    def leaving_chunk(
        self, target: Layout, home: int, to: int, position: int
    ) -> tuple[Chunk | None, int]:
        first, last = Entry(self.spec, home).span(target, to)
        start, stop = max(first, self.span[0], position), min(last, self.span[1])
        if start >= stop:
            return None, 0
        following = start + self._per_move()
        return self._export(start, min(following, stop)), following

    def _export(self, start: int, stop: int) -> Chunk:
        """`start` and `stop` are numbers of rows in the whole parameter."""
        tensors = self._read_all(slice(start - self.span[0], stop - self.span[0]))
        return Chunk(self.spec.qualified_name, "range", {"start": np.array([start]), **tensors})
