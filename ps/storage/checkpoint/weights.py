"""The rows that a chain of checkpoints amounts to, read as a stream."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ps.arrays import NO_INTS, Floats, Ints, sorted_distinct
from ps.kernels.backend import WEIGHTS
from ps.kernels.index.tags import STEP_SHIFT
from ps.protocol.catalog import ChunkEntry, StoreRecord
from ps.protocol.spec import Spec
from ps.storage.checkpoint.manifest import MANIFEST, Checkpoint
from ps.storage.chunks import read_chunk
from ps.storage.fs.documents import field
from ps.storage.fs.failures import damaged, parsing
from ps.storage.fs.folder import Folder, Opener
from ps.storage.fs.opener import open_folder
from ps.storage.fs.paths import join, resolve

_MODEL = "model.json"


def find_checkpoint(path: str, root: str | None = None, opener: Opener = open_folder) -> Checkpoint:
    """Opens the checkpoint at `path`, or the one in the trainer's output folder there."""
    folder = opener(path if root is None else resolve(path, root))
    return Checkpoint.open(checkpoint_in(folder) or path, root, opener)


def checkpoint_in(folder: Folder) -> str | None:
    """Returns the path of the checkpoint that a folder is, or that the trainer has put in it."""
    if folder.exists(MANIFEST):
        return folder.path
    if (model := folder.read(_MODEL)) is None:
        return None
    with parsing(f"{folder.path}/{_MODEL}"):
        return join(folder.path, field(json.loads(model), "checkpoint", str))


class Piece(NamedTuple):
    """The rows of one chunk that no later link has replaced or deleted."""

    link: Checkpoint
    entry: ChunkEntry
    ids: Ints
    columns: list[Floats]
    live: NDArray[np.bool_] | None = None  # Which of the chunk's rows they are, unless all.


@dataclass(frozen=True)
class Weights:
    """The saved weights of one table or parameter, or one of their averages."""

    checkpoint: Checkpoint
    record: StoreRecord
    column: str
    delta: bool = False  # This leaves out the rows that only the checkpoint's bases have.

    @classmethod
    def of(cls, checkpoint: Checkpoint, name: str, source: str = "weights") -> "Weights":
        record = checkpoint.record(name)
        return cls(checkpoint, record, record.spec.column_of(source))

    @property
    def spec(self) -> Spec:
        return self.record.spec

    @property
    def step(self) -> int:
        return self.record.step

    @cached_property
    def links(self) -> list[Checkpoint]:
        """The checkpoints that its rows come from, oldest first."""
        return [self.checkpoint] if self.delta else self.checkpoint.links_of(self.spec.name)

    def saved_rows(self) -> int:
        """Returns the number of a table's rows in all the links, replaced ones included."""
        return sum(entry.rows for link in self.links for entry in self._entries(link, "rows"))

    def count(self) -> int:
        """Returns the number of rows. For a table with increments, this reads the whole table."""
        if not self.spec.is_table:
            return self.spec.rows
        return sum(len(ids) for ids, _ in self.rows(())) if self.links[1:] else self.saved_rows()

    def blocks(self) -> Iterator[tuple[Ints, Floats]]:
        """Yields every row once, in no order, with its id. A parameter's ids are row numbers."""
        return ((ids, values) for ids, (values,) in self.rows([self.column]))

    def rows(self, columns: Sequence[str]) -> Iterator[tuple[Ints, list[Floats]]]:
        """Does as `blocks`, with these columns."""
        return ((piece.ids, piece.columns) for piece in self.pieces(columns))

    def pieces(self, columns: Sequence[str]) -> Iterator[Piece]:
        """Does as `rows`, and says where they lie. No piece is empty."""
        return self._table_pieces(columns) if self.spec.is_table else self._ranges(columns)

    def deleted(self, link: Checkpoint) -> Ints:
        """Returns the ids whose rows an increment removes, before it writes its own."""
        entries = self._entries(link, "deleted")
        return np.concatenate([NO_INTS, *(self._read(link, entry, ())[0] for entry in entries)])

    def values_in(self, tensors: dict[str, NDArray[Any]], column: str, rows: int) -> Floats:
        """Returns a column of so many rows, from the tensors in which they are stored."""
        spec, record, values = self.spec, self.record, tensors[column]
        if values.dtype != np.float32 or values.shape != (rows, spec.columns[column]):
            raise ValueError(f"its rows are {values.dtype} of shape {values.shape}")
        if spec.is_table and column in spec.averages:
            # A row's average is stored as of its last update, and has drifted since.
            first = np.maximum(tensors["tags"] >> STEP_SHIFT, record.averaged + 1)
            keep = spec.keep(column, first, record.step, record.started)
            share = np.asarray(keep, np.float32)[:, None]
            values = share * values + (1 - share) * tensors[WEIGHTS]
        return values

    def _table_pieces(self, columns: Sequence[str]) -> Iterator[Piece]:
        # The newest link is read first, so only the increments' ids are remembered, not the base's.
        superseded = NO_INTS
        for link in reversed(self.links):
            seen, is_increment = [superseded], link is not self.links[0]
            for entry in self._entries(link, "rows"):
                (ids, values), live = self._read(link, entry, columns), None
                if is_increment:
                    seen.append(ids)
                if len(superseded):
                    live = ~lookup(superseded, ids)[1]
                    ids, values = ids[live], [column[live] for column in values]
                if len(ids):
                    yield Piece(link, entry, ids, values, live)
            if is_increment:
                superseded = sorted_distinct(np.concatenate([*seen, self.deleted(link)]))

    def _ranges(self, columns: Sequence[str]) -> Iterator[Piece]:
        spans = []
        # An increment holds all of a fixed-shape parameter, so its bases are not read.
        for entry in self._entries(self.checkpoint, "range"):
            numbers, values = self._read(self.checkpoint, entry, columns)
            if len(numbers):
                spans.append((int(numbers[0]), int(numbers[-1]) + 1))
                yield Piece(self.checkpoint, entry, numbers, values)
        spans.sort()
        if [*(start for start, _ in spans), self.spec.rows] != [0, *(end for _, end in spans)]:
            reason = f"its chunks do not hold each row of {self.spec.name!r} once"
            raise damaged(f"{self.checkpoint.path}/{MANIFEST}", reason)

    def _entries(self, link: Checkpoint, kind: str) -> list[ChunkEntry]:
        return [e for e in link.manifest.chunks if (e.name, e.kind) == (self.spec.name, kind)]

    def _read(
        self, link: Checkpoint, entry: ChunkEntry, columns: Sequence[str]
    ) -> tuple[Ints, list[Floats]]:
        """Returns a chunk's ids, and its values in these columns."""
        with link.reading():
            tensors = read_chunk(link.folder, entry).tensors
        with parsing(f"{link.path}/{entry.file}"):
            if entry.kind == "range":
                ids = tensors["start"].item() + np.arange(entry.rows)
                if len(ids) and not 0 <= ids[0] <= self.spec.rows - len(ids):
                    raise ValueError("its rows lie outside the parameter")
            else:
                ids = tensors["ids"].copy()  # A view would keep the whole chunk in memory.
            if (ids.dtype, ids.ndim) != (np.int64, 1):
                raise ValueError("its ids are not int64")
            return ids, [self.values_in(tensors, column, len(ids)) for column in columns]


def lookup(ordered: Ints, ids: Ints) -> tuple[Ints, NDArray[np.bool_]]:
    """Returns where each id is in the sorted, non-empty `ordered`, and whether it is there."""
    places = np.minimum(np.searchsorted(ordered, ids), len(ordered) - 1)
    return places, ordered[places] == ids
