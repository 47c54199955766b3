"""The weights of one name, ready to be pulled: in memory, or mapped from their files."""

import errno
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Floats, Ints
from ps.errors import InvalidError, LimitError
from ps.kernels.backend import WEIGHTS
from ps.kernels.index.interface import Index
from ps.kernels.index.static_index import MOST_ROWS, StaticIndex
from ps.kernels.initial import initial_rows
from ps.kernels.packing import PackedRows
from ps.kernels.stacking import StackedRows
from ps.kernels.unsafe.mapped_file import map_file
from ps.protocol.spec import Spec
from ps.storage import tensors
from ps.storage.checkpoint.weights import Piece, Weights
from ps.storage.fs.failures import failure, parsing
from ps.storage.fs.paths import is_url

_Placed = Iterator[tuple[Piece, slice]]  # A table's pieces, each with the slots of its rows.


class RowSource(Protocol):
    """A table's rows, by the slots of its index."""

    row_bytes: int

    def gather(self, slots: Ints, out: Floats) -> None:
        """Copies rows into flat `out`. The place of a negative slot may be left with anything."""


class LoadedTable:
    """One column of a table. Many threads may read it at once."""

    removals = 0  # It rises whenever rows are removed, and so others change their slots.

    def __init__(self, spec: Spec, index: Index, rows: RowSource) -> None:
        self.spec, self.index, self.rows = spec, index, rows

    def __len__(self) -> int:
        return len(self.index)

    @property
    def bytes(self) -> int:
        """The size of the rows, without their index."""
        return len(self) * self.rows.row_bytes

    def read(self, ids: Ints, out: Floats) -> None:
        """Fills flat `out`. An id that has no row reads as its initial one."""
        spec, slots = self.spec, self.index.find(ids)
        self.rows.gather(slots, out)
        if len(absent := (slots < 0).nonzero()[0]):
            initial = initial_rows(spec.init, spec.key, ids[absent], spec.width, spec.dtype)
            out.reshape(-1, spec.width)[absent] = initial


class LoadedParameter:
    """One column of a fixed-shape parameter. Many threads may read it at once."""

    def __init__(self, spec: Spec, blocks: Sequence[Floats]) -> None:
        """`blocks` has all the rows, in order."""
        self.spec, self.bytes = spec, 4 * spec.rows * spec.width
        self._rows = StackedRows(blocks, 4 * spec.width)

    def __len__(self) -> int:
        return self.spec.rows

    def read(self, ids: Ints, out: Floats) -> None:
        """Fills flat `out` with the rows that have these numbers."""
        spec = self.spec
        if (outside := ids[(ids < 0) | (ids >= spec.rows)]).size:
            raise InvalidError(
                f"index {outside[0]} is out of range for {spec.name!r}, which has {spec.rows} rows"
            )
        self._rows.gather(ids, out)

    def read_all(self, out: Floats) -> None:
        np.concatenate(self._rows.arrays, out=out.reshape(len(self), -1))


Loaded = LoadedTable | LoadedParameter


def load_weights(weights: Weights, *, mmap: bool = False, dtype: str = "float32") -> Loaded:
    """Reads and verifies all their files. With `mmap` it keeps only a table's ids in memory."""
    spec = weights.spec
    if spec.is_table:
        return _load_table(weights, mmap, dtype)
    if mmap:
        column = weights.column
        found = {int(piece.ids[0]): _map(piece)[column] for piece in weights.pieces([column])}
        return LoadedParameter(spec, [found[start] for start in sorted(found)])
    values = np.empty((spec.rows, spec.width), np.float32)
    for numbers, block in weights.blocks():
        values[numbers] = block
    return LoadedParameter(spec, [values])


def packed_rows(spec: Spec, dtype: str, column: str = WEIGHTS) -> PackedRows:
    """Returns empty rows of that type, or of a smaller one that holds the table's exactly."""
    exact = spec.dtype if column == WEIGHTS else "float32"
    return PackedRows(spec.width, exact if dtype == "float32" else dtype)


def check_mappable(path: str) -> None:
    if is_url(path):
        raise InvalidError(f"mmap=True needs a local folder, not the URL {path}; copy it here")


def _load_table(weights: Weights, mmap: bool, dtype: str) -> LoadedTable:
    spec, most, done = weights.spec, weights.saved_rows(), 0
    if most > MOST_ROWS:
        raise LimitError(f"{spec.name!r} has {most:,} rows, and one process can hold {MOST_ROWS:,}")
    ids = np.empty(most, np.int64)  # What stays unwritten takes no memory.

    def placed() -> _Placed:
        nonlocal done
        for piece in weights.pieces([weights.column]):
            slots = slice(done, done := done + len(piece.ids))
            ids[slots] = piece.ids
            yield piece, slots

    rows = _MappedRows(weights, placed()) if mmap else _in_memory(weights, placed(), dtype)
    return LoadedTable(spec, StaticIndex(ids[:done]), rows)


def _in_memory(weights: Weights, pieces: _Placed, dtype: str) -> PackedRows:
    rows = packed_rows(weights.spec, dtype, weights.column)
    rows.resize(weights.saved_rows())
    for piece, slots in pieces:
        rows.write(slots, rows.pack(piece.columns[0]))
    return rows


class _MappedRows:
    """A table's rows where they lie in its files."""

    def __init__(self, weights: Weights, pieces: _Placed) -> None:
        self._weights, self.row_bytes = weights, 4 * weights.spec.width
        # With increments, this has each slot's place among the files' rows, replaced ones included.
        places = np.empty(weights.saved_rows(), np.uint32) if weights.links[1:] else None
        mapped, count = [], 0
        for piece, slots in pieces:
            mapped.append(_map(piece))
            if places is not None:
                own = np.arange(piece.entry.rows)
                places[slots] = count + (own if piece.live is None else own[piece.live])
            count += piece.entry.rows
        self._places = places if count else None
        names = [WEIGHTS] if weights.column == WEIGHTS else [weights.column, WEIGHTS, "tags"]
        self._stacks: dict[str, StackedRows] = {}
        with parsing(weights.checkpoint.path):
            for name in names:
                size = 8 if name == "tags" else self.row_bytes
                self._stacks[name] = StackedRows([one[name] for one in mapped], size)

    def gather(self, slots: Ints, out: Floats) -> None:
        if self._places is not None:
            slots = np.where(slots < 0, slots, self._places[slots])
        if len(self._stacks) == 1:
            self._stacks[WEIGHTS].gather(slots, out)
            return
        weights, count = self._weights, len(slots)
        found: dict[str, NDArray[Any]] = {"tags": np.zeros(count, np.int64)}
        for name, stack in self._stacks.items():
            array = found.setdefault(name, np.zeros((count, weights.spec.width), np.float32))
            stack.gather(slots, array.reshape(-1))
        out[:] = weights.values_in(found, weights.column, count).reshape(-1)


def _map(piece: Piece) -> dict[str, NDArray[Any]]:
    """Maps the tensors of a chunk that has just been verified."""
    check_mappable(piece.link.path)
    path = f"{piece.link.path}/{piece.entry.file}"
    with piece.link.reading():
        try:
            data = map_file(path)
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise LimitError(f"cannot map {path}; raise the sysctl vm.max_map_count") from None
            raise failure(error, "map", path) from error
    with parsing(path):
        return tensors.views(data)
