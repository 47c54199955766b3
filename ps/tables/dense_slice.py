"""A shard's rows of a fixed-shape parameter."""

from collections.abc import Iterator

import numpy as np

from ps.arrays import Floats, Ints
from ps.kernels.backend import WEIGHTS
from ps.kernels.index.index_set import RowRange
from ps.protocol.catalog import Entry
from ps.storage.chunks import Chunk
from ps.tables.store import Context, Store


class DenseSlice(Store):
    def __init__(self, context: Context, entry: Entry, serial: int, span: tuple[int, int]) -> None:
        super().__init__(context, entry, serial)
        self.span = span
        self.size = len(self) * self.spec.width
        self.rows.resize(len(self))
        self.index = RowRange(span[0], len(self))
        self.hooks = bool(self.spec.averages)

    def __len__(self) -> int:
        return self.span[1] - self.span[0]

    @property
    def bytes(self) -> int:
        return len(self) * self.spec.row_bytes

    @property
    def fixed_bytes(self) -> int:
        return self.bytes

    def fill(self, first: int, values: Floats) -> None:
        """Give their first values to the rows from that number in the whole parameter."""
        start, rows = first - self.span[0], values.reshape(-1, self.spec.width)
        self._start_rows(slice(start, start + len(rows)), rows)
        self.check_finite(slice(start, start + len(rows)))

    def before_update(self, ids: Ints, slots: Ints) -> None:
        """Every row exists, and the averages are never behind."""

    def after_update(self, ids: Ints) -> None:
        if optimizer := self.spec.optimizer:
            for column in optimizer.averages(bool(self.sparse)):
                keep = float(optimizer.keep(column, self.step, self.step))
                if keep != 1:
                    self.rows.blend(column, slice(0, len(self)), keep)

    def assign(self, ids: Ints, slots: Ints | slice, values: Floats) -> None:
        self.rows.write(WEIGHTS, slots, values)
        self.check_finite(slots)

    def read(self, column: str, ids: Ints, slots: Ints | slice) -> Floats:
        return self.rows.read(column, slots)

    def export(self, start: int, stop: int) -> Chunk:
        """By row number in the whole parameter."""
        tensors = self._read_all(slice(start - self.span[0], stop - self.span[0]))
        return Chunk(self.spec.name, "range", {"start": np.array([start]), **tensors})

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

    def fixed_chunks(self, rows: int) -> Iterator[Chunk]:
        return self.chunks(*self.span, rows)

    def chunks(self, start: int, stop: int, rows: int) -> Iterator[Chunk]:
        for first in range(start, stop, rows):
            yield self.export(first, min(first + rows, stop))
