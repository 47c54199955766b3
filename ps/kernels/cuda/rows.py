"""Rows on the GPU."""

import contextlib
import itertools
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ps.arrays import Floats, Ints
from ps.kernels.backend import WEIGHTS
from ps.kernels.columns import Columns
from ps.kernels.cuda.gpu import Gpu
from ps.kernels.cuda.staging import Staging

PAGE_BYTES = 32 << 20
_MOVE_BYTES = 4 << 20  # Rows that move pass through the host's memory, so many bytes at a time.


class Kernels(NamedTuple):
    """The compiled functions of kernels.cu, which do not depend on the rule."""

    read_rows: Any
    write_rows: Any
    blend_rows: Any
    sum_groups: Any
    pool_rows: Any
    square_sums: Any


class Pages:
    """Memory that grows by whole pages, as a GPU cannot remap it. Only the last may be short.

    `table` is the address of an array on the GPU that holds the address of each page.
    """

    def __init__(self, gpu: Gpu, page_bytes: int) -> None:
        self._gpu, self._page_bytes = gpu, page_bytes
        self._pages: list[int] = []
        self._size = self.table = 0

    def resize(self, size: int) -> None:
        gpu, whole = self._gpu, self._page_bytes
        if size <= self._size:
            kept = -(-size // whole)
            self._size = min(self._size, kept * whole)
            while len(self._pages) > kept:
                gpu.free(self._pages.pop())
            return
        full, rest = divmod(self._size, whole)
        pages = self._pages[:full]
        with contextlib.ExitStack() as undo:
            for start in range(full * whole, size, whole):
                pages.append(gpu.allocate(min(whole, size - start)))
                undo.callback(gpu.free, pages[-1])
            addresses = np.array(pages, np.int64)
            table = gpu.allocate(addresses.nbytes)
            undo.pop_all()
        gpu.copy(table, addresses.ctypes.data, addresses.nbytes)
        if rest:
            gpu.copy(pages[full], self._pages[full], rest)
        gpu.wait()
        self.release(full)
        self._pages, self._size, self.table = pages, size, table

    def release(self, first: int = 0) -> None:
        """Free the table, and the pages from `first` on."""
        for address in filter(None, [*self._pages[first:], self.table]):
            self._gpu.free(address)


class CudaRows(Columns):
    """`Rows` on the GPU. A row's columns lie side by side, so an update touches one place.

    The weights come first.
    """

    def __init__(
        self, gpu: Gpu, staging: Staging, kernels: Kernels, columns: Mapping[str, int], dtype: str
    ) -> None:
        super().__init__(columns, dtype)
        self._gpu, self._staging, self._kernels = gpu, staging, kernels
        sizes = [-(-self.column_bytes(column) // 4) * 4 for column in self.columns]
        *offsets, self.row_bytes = itertools.accumulate(sizes, initial=0)
        self.offsets = dict(zip(self.columns, offsets, strict=True))
        self._shift = max(PAGE_BYTES // max(self.row_bytes, 1), 1).bit_length() - 1
        self._pages = Pages(gpu, max(self.row_bytes, 1) << self._shift)
        weakref.finalize(self, self._pages.release).atexit = False
        with staging.call():
            staging.fit(max(self.columns.values()))

    @property
    def layout(self) -> tuple[int, int, int]:
        """The arguments that the kernels call ROWS."""
        return self._pages.table, self._shift, self.row_bytes

    def resize(self, capacity: int) -> None:
        with self._gpu.exclusive():
            self._pages.resize(capacity * self.row_bytes)
            self.capacity = capacity

    def read(self, column: str, slots: Ints | slice) -> Floats:
        listed = self.listed(slots)
        out = np.empty((len(listed), self.columns[column]), np.float32)
        with self._staging.call():
            self.fetch(column, listed, out)
        return out

    def fetch(self, column: str, slots: Ints, out: Floats) -> None:
        """Fills `out` by the end of the staging call that this is part of."""
        staging = self._staging
        for piece in staging.pieces(*out.shape):
            found = self.stage(column, staging.send(slots[piece]), 0, out[piece].size)
            staging.receive(found, out[piece])

    def stage(self, column: str, slots: int, first: int, count: int) -> int:
        """Copy `count` numbers into the staging buffer, and return their address."""
        found = self._staging.space(4 * count)
        where = self._column(column, self.holds_bfloat16(column))
        self._staging.launch(self._kernels.read_rows, count, *where, slots, first, count, found)
        return found

    def write(self, column: str, slots: Ints | slice, values: Floats | float) -> None:
        staging, listed, width = self._staging, self.listed(slots), self.columns[column]
        rows = np.broadcast_to(np.asarray(values, np.float32), (len(listed), width))
        fill = np.float32(0 if np.ndim(values) else values)
        with staging.call():
            for piece in staging.pieces(len(listed), width):
                count, sent = rows[piece].size, staging.send(rows[piece]) if np.ndim(values) else 0
                where = (
                    *self._column(column, self.holds_bfloat16(column)),
                    staging.send(listed[piece]),
                )
                staging.launch(self._kernels.write_rows, count, *where, count, sent, fill)

    def move(self, sources: Ints, targets: Ints) -> None:
        count = max(_MOVE_BYTES // max(self.row_bytes, 1), 1)
        for start in range(0, len(sources), count):
            piece = slice(start, start + count)
            for column in self.columns:
                self.write(column, targets[piece], self.read(column, sources[piece]))

    def blend(self, column: str, slots: Ints | slice, keep: Floats | float) -> None:
        staging, listed = self._staging, self.listed(slots)
        kept = np.broadcast_to(np.asarray(keep, np.float32).reshape(-1), listed.shape)
        with staging.call():
            for piece in staging.pieces(len(listed), 1):
                count, sent = len(kept[piece]) * self.width, staging.send(kept[piece])
                where = (
                    *self._column(column, self.holds_bfloat16(WEIGHTS)),
                    staging.send(listed[piece]),
                )
                staging.launch(self._kernels.blend_rows, count, *where, count, sent)

    def _column(self, column: str, is_bfloat16: bool) -> tuple[int, ...]:
        return *self.layout, self.offsets[column], self.columns[column], int(is_bfloat16)
