"""The rows that a chain of checkpoints amounts to, read as a stream."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ps.arrays import NO_INTS, Floats, Ints
from ps.errors import NotFoundError
from ps.kernels.backend import WEIGHTS
from ps.kernels.index.tags import STEP_SHIFT
from ps.protocol.catalog import ChunkEntry
from ps.protocol.spec import Spec
from ps.storage.checkpoint.manifest import MANIFEST, Checkpoint
from ps.storage.chunks import read_chunk
from ps.storage.fs.documents import field
from ps.storage.fs.failures import damaged, parsing
from ps.storage.fs.opener import open_folder
from ps.storage.fs.paths import join

_MODEL = "model.json"


def find_checkpoint(path: str) -> Checkpoint:
    """Opens the checkpoint at `path`, or the one in the trainer's output folder there."""
    folder = open_folder(path)
    model = None if folder.exists(MANIFEST) else folder.read(_MODEL)
    if model is not None:
        with parsing(f"{folder.path}/{_MODEL}"):
            path = join(folder.path, field(json.loads(model), "checkpoint", str))
    return Checkpoint.open(path)


@dataclass(frozen=True)
class Weights:
    """The saved weights of one table or parameter, or one of their averages."""

    checkpoint: Checkpoint
    spec: Spec
    step: int
    column: str

    @classmethod
    def of(cls, checkpoint: Checkpoint, name: str, source: str = "weights") -> "Weights":
        parameters = checkpoint.manifest.state.parameters
        if not isinstance(name, str) or name not in parameters:
            known = ", ".join(map(repr, list(parameters)[:10])) or "nothing"
            more = f" and {len(parameters) - 10} more" if len(parameters) > 10 else ""
            raise NotFoundError(f"{checkpoint.path} has no parameter {name!r}, only {known}{more}")
        saved = parameters[name]
        return cls(checkpoint, saved.spec, saved.step, saved.spec.column_of(source))

    def count(self) -> int:
        """Returns the number of rows. For a table with increments, this reads the whole table."""
        if not self.spec.is_table:
            return self.spec.rows
        if self.checkpoint.manifest.base:
            return sum(len(ids) for ids, _ in self.blocks())
        return sum(entry.rows for entry in self._entries(self.checkpoint, "rows"))

    def blocks(self) -> Iterator[tuple[Ints, Floats]]:
        """Yields every row once, in no order, with its id. A parameter's ids are row numbers."""
        return self._table() if self.spec.is_table else self._ranges()

    def _table(self) -> Iterator[tuple[Ints, Floats]]:
        # The newest link is read first, so only the increments' ids are remembered, not the base's.
        superseded = NO_INTS
        for link in reversed(self.checkpoint.chain):
            seen = [superseded]
            for entry in self._entries(link, "rows"):
                ids, values = self._read(link, entry)
                if link.manifest.base:
                    seen.append(ids)
                if len(superseded):
                    live = ~lookup(superseded, ids)[1]
                    ids, values = ids[live], values[live]
                if len(ids):
                    yield ids, values
            seen += [self._read(link, entry)[0] for entry in self._entries(link, "deleted")]
            if link.manifest.base:
                superseded = np.unique(np.concatenate(seen))

    def _ranges(self) -> Iterator[tuple[Ints, Floats]]:
        spans = []
        # An increment holds all of a fixed-shape parameter, so its bases are not read.
        for entry in self._entries(self.checkpoint, "range"):
            numbers, values = self._read(self.checkpoint, entry)
            if len(numbers):
                spans.append((int(numbers[0]), int(numbers[-1]) + 1))
                yield numbers, values
        spans.sort()
        if [*(start for start, _ in spans), self.spec.rows] != [0, *(end for _, end in spans)]:
            reason = f"its chunks do not hold each row of {self.spec.name!r} once"
            raise damaged(f"{self.checkpoint.path}/{MANIFEST}", reason)

    def _entries(self, link: Checkpoint, kind: str) -> list[ChunkEntry]:
        return [e for e in link.manifest.chunks if (e.name, e.kind) == (self.spec.name, kind)]

    def _read(self, link: Checkpoint, entry: ChunkEntry) -> tuple[Ints, Floats]:
        """Returns a chunk's ids and values. A chunk of deleted ids has no values."""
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
            if entry.kind == "deleted":
                return ids, np.empty(0, np.float32)
            values = tensors[self.column]
            if values.dtype != np.float32 or values.shape != (len(ids), self.spec.width):
                raise ValueError(f"its rows are {values.dtype} of shape {values.shape}")
            if entry.kind == "rows" and self.column != WEIGHTS and self.spec.optimizer:
                # A row's average is stored as of its last update, and has drifted since.
                updated = tensors["tags"] >> STEP_SHIFT
                keep = self.spec.optimizer.keep(self.column, updated, self.step)
                share = np.asarray(keep, np.float32)[:, None]
                values = share * values + (1 - share) * tensors[WEIGHTS]
        return ids, values


def lookup(ordered: Ints, ids: Ints) -> tuple[Ints, np.typing.NDArray[np.bool_]]:
    """Returns where each id is in the sorted, non-empty `ordered`, and whether it is there."""
    places = np.minimum(np.searchsorted(ordered, ids), len(ordered) - 1)
    return places, ordered[places] == ids
