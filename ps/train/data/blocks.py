"""Reads any block of consecutive rows, wherever in the files it lies.

Blocks are cut at multiples of a number of rows, counted through all files, so they are the same
however the rows are stored.
"""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ps.arrays import Ints
from ps.errors import LimitError
from ps.train.data.reader import FileReader, Selection
from ps.train.data.records import Rows


@dataclass(frozen=True)
class BlockIndex:
    """Where one file's pieces start. A piece is the part of a block that is in this file."""

    first: int
    """The number of rows in the files before this one."""
    rows: int
    block_rows: int
    offsets: Ints
    """The byte at which each piece of a seekable file starts, and then the file's size."""
    lines: Ints
    """The line on which each piece of a seekable file starts."""

    @property
    def cuts(self) -> Ints:
        """The row of the file at which each piece starts, and the number of rows."""
        return np.append(piece_starts(self.first, 0, self.rows, self.block_rows), self.rows)

    def pieces(self, blocks: Ints) -> Ints:
        """The numbers of this file's pieces that belong to these blocks."""
        first, last = self.first // self.block_rows, (self.first + self.rows - 1) // self.block_rows
        return blocks[(first <= blocks) & (blocks <= last)] - first if self.rows else blocks[:0]


def piece_starts(first: int, row: int, count: int, block_rows: int) -> Ints:
    """Which of `count` rows, from row `row` of a file that follows `first` rows, start a piece."""
    starts = np.arange(-(first + row) % block_rows, count, block_rows)
    return np.union1d([0], starts) if row == 0 and count else starts


def read_pieces(reader: FileReader, index: BlockIndex, pieces: Ints) -> Iterator[Rows]:
    """Read these pieces straight from a seekable file."""
    sizes = np.diff(index.cuts)
    for piece in pieces:
        start, stop = index.offsets[piece : piece + 2].tolist()
        rows = reader.rows_between(start, stop, int(index.lines[piece]))
        if len(rows) != sizes[piece]:
            raise reader.file.changed()
        yield rows


class Spool:
    """Compressed pieces of files that can only be read from the start.

    They lie in a temporary file that has no name, so it goes with the process however that ends.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # `_lock` guards writes to these two. A copy maps to its Arrow schema and, for each piece,
        # its offset in `_file`, its compressed size and its plain size.
        self._file: Any = None
        self._copies: dict[tuple[str, Selection], tuple[Any, Ints]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool, ()  # Each process that unpickles it makes its own copies.

    def read_pieces(
        self, reader: FileReader, index: BlockIndex, pieces: Ints, selection: Selection
    ) -> Iterator[Rows]:
        """Read these pieces from the file's copy, which the first call makes."""
        key = reader.file.path, selection
        with self._lock:
            if key not in self._copies:
                self._copies[key] = self._copy(reader, index, selection)
        layout, places = self._copies[key]
        for start, stored, size in places[pieces].tolist():
            packed = os.pread(self._file.fileno(), stored, start)
            yield pa.ipc.read_record_batch(pa.decompress(packed, size, "lz4"), layout)

    def _copy(
        self, reader: FileReader, index: BlockIndex, selection: Selection
    ) -> tuple[Any, Ints]:
        layout, places = None, np.empty((len(index.cuts) - 1, 3), np.int64)
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            for piece, rows in enumerate(_cut(reader, index, selection)):
                layout, plain = rows.schema, rows.serialize()
                packed = pa.compress(plain, "lz4")
                places[piece] = self._file.tell(), len(packed), len(plain)
                self._file.write(packed)
            self._file.flush()
        except OSError as error:
            raise LimitError(
                f"{reader.file.name}: shuffling it needs a copy in {tempfile.gettempdir()} "
                f"({error.strerror}); set TMPDIR to a folder with room, or use plain UTF-8 text"
            ) from None
        return layout, places


def _cut(reader: FileReader, index: BlockIndex, selection: Selection) -> Iterator[Rows]:
    """All rows of the file, one piece at a time."""
    sizes = iter(np.diff(index.cuts))
    missing, held = next(sizes, 0), []
    for rows in reader.rows(selection):
        while len(rows):
            if not missing:
                raise reader.file.changed()
            held.append(rows[:missing])
            rows, missing = rows[len(held[-1]) :], missing - len(held[-1])
            if not missing:
                yield concatenate(held)
                missing, held = next(sizes, 0), []
    if missing:
        raise reader.file.changed()


def concatenate(parts: list[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    return pa.Table.from_batches(parts).combine_chunks().to_batches()[0]
