"""The rows that a chain of checkpoints amounts to, read as a stream."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ps.arrays import NO_INTS, Floats, Ints
from ps.kernels.backend import WEIGHTS
from ps.kernels.index.tags import STEP_SHIFT
from ps.protocol.catalog import ChunkEntry, StoreRecord
from ps.protocol.spec import Spec
from ps.storage.checkpoint.manifest import MANIFEST, Checkpoint
from ps.storage.chunks import read_chunk
from ps.storage.fs.documents import field
from ps.storage.fs.failures import damaged, parsing
from ps.storage.fs.folder import Opener
from ps.storage.fs.opener import open_folder
from ps.storage.fs.paths import join, resolve

_MODEL = "model.json"


def find_checkpoint(path: str, root: str | None = None, opener: Opener = open_folder) -> Checkpoint:
    """Opens the checkpoint at `path`, or the one in the trainer's output folder there."""
    folder = opener(path if root is None else resolve(path, root))
    model = None if folder.exists(MANIFEST) else folder.read(_MODEL)
    if model is not None:
        with parsing(f"{folder.path}/{_MODEL}"):
            path = join(folder.path, field(json.loads(model), "checkpoint", str))
    return Checkpoint.open(path, root, opener)


@dataclass(frozen=True)
class Weights:
    """The saved weights of one table or parameter, or one of their averages."""

    checkpoint: Checkpoint
    record: StoreRecord
    column: str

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

    def count(self) -> int:
        """Returns the number of rows. For a table with increments, this reads the whole table."""
        if not self.spec.is_table:
            return self.spec.rows
        if len(self.checkpoint.links_of(self.spec.name)) > 1:
            return sum(len(ids) for ids, _ in self.rows(()))
        return sum(entry.rows for entry in self._entries(self.checkpoint, "rows"))

    def blocks(self) -> Iterator[tuple[Ints, Floats]]:
        """Yields every row once, in no order, with its id. A parameter's ids are row numbers."""
        if not self.spec.is_table:
            return self._ranges()
        return ((ids, values) for ids, (values,) in self.rows([self.column]))

    def rows(self, columns: Sequence[str]) -> Iterator[tuple[Ints, list[Floats]]]:
        """Yields every row of a table once, in no order, with its id and these columns."""
        # The newest link is read first, so only the increments' ids are remembered, not the base's.
        superseded, links = NO_INTS, self.checkpoint.links_of(self.spec.name)
        for link in reversed(links):
            seen, is_increment = [superseded], link is not links[0]
            for entry in self._entries(link, "rows"):
                ids, values = self._read(link, entry, columns)
                if is_increment:
                    seen.append(ids)
                if len(superseded):
                    live = ~lookup(superseded, ids)[1]
                    ids, values = ids[live], [column[live] for column in values]
                if len(ids):
                    yield ids, values
            if is_increment:
                seen += [self._read(link, entry, ())[0] for entry in self._entries(link, "deleted")]
                superseded = np.unique(np.concatenate(seen))

    def _ranges(self) -> Iterator[tuple[Ints, Floats]]:
        spans = []
        # An increment holds all of a fixed-shape parameter, so its bases are not read.
        for entry in self._entries(self.checkpoint, "range"):
            numbers, (values,) = self._read(self.checkpoint, entry, [self.column])
            if len(numbers):
                spans.append((int(numbers[0]), int(numbers[-1]) + 1))
                yield numbers, values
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
            return ids, [self._column(tensors, column, len(ids)) for column in columns]

    def _column(self, tensors: dict[str, NDArray[Any]], column: str, rows: int) -> Floats:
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


def lookup(ordered: Ints, ids: Ints) -> tuple[Ints, NDArray[np.bool_]]:
    """Returns where each id is in the sorted, non-empty `ordered`, and whether it is there."""
    places = np.minimum(np.searchsorted(ordered, ids), len(ordered) - 1)
    return places, ordered[places] == ids
