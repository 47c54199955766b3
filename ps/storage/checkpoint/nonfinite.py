"""Finds the rows of a checkpoint that hold NaN or infinity."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ps.arrays import Ints
from ps.storage.checkpoint.manifest import Checkpoint
from ps.storage.checkpoint.weights import lookup
from ps.storage.chunks import Chunk, read_chunks
from ps.storage.fs.failures import parsing

_Key = tuple[str, str]  # A parameter's name, and one of its columns.


class Nonfinite(NamedTuple):
    """The rows of one parameter that hold NaN or infinity."""

    ids: Ints  # They are sorted. In a fixed-shape parameter they are the rows' numbers.
    columns: dict[str, int]  # How many of these rows are affected in each column.


def find_nonfinite(checkpoint: Checkpoint) -> dict[str, Nonfinite]:
    """Reads every file of the chain once, and raises `StorageError` at the first bad one.

    A base's row does not count if an increment has replaced or deleted it, or all of its name.
    """
    found: dict[_Key, Ints] = {}
    for link in checkpoint.chain:
        saved = link.manifest.state
        continued = saved.parameters.keys() - saved.whole
        found = {key: ids for key, ids in found.items() if key[0] in continued}
        # This marks the rows found so far that the link at hand has not replaced or deleted.
        standing = {key: np.ones(len(ids), np.bool_) for key, ids in found.items()}
        parts: dict[_Key, list[Ints]] = defaultdict(list)
        entries = link.manifest.chunks
        with link.reading():
            for chunk, entry in zip(read_chunks(link.folder, entries), entries, strict=True):
                with parsing(f"{link.path}/{entry.file}"):
                    if (ids := _ids(chunk)) is None:
                        continue
                    for key in (key for key in found if key[0] == chunk.name):
                        places, replaced = lookup(found[key], ids)
                        standing[key][places[replaced]] = False
                    for column, values in chunk.tensors.items():
                        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
                            bad = ~finite.reshape(len(ids), -1).all(axis=1)
                            parts[chunk.name, column].append(ids[bad])
        for key, ids in found.items():
            if standing[key].any():
                parts[key].append(ids[standing[key]])
        found = {key: np.unique(np.concatenate(arrays)) for key, arrays in parts.items()}
    by_name: dict[str, dict[str, Ints]] = defaultdict(dict)
    for name, column in sorted(found):
        by_name[name][column] = found[name, column]
    return {
        name: Nonfinite(
            np.unique(np.concatenate(list(columns.values()))),
            {column: len(ids) for column, ids in columns.items()},
        )
        for name, columns in by_name.items()
    }


def _ids(chunk: Chunk) -> Ints | None:
    """Returns the rows that a chunk writes or deletes, or None if it has other contents."""
    if chunk.kind == "range":
        return np.arange(chunk.rows, dtype=np.int64) + int(chunk.tensors["start"].item())
    return chunk.tensors["ids"] if chunk.kind in ("rows", "deleted") else None
