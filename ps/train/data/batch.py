"""The batch that a model takes, and ways to slice, join and regroup batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Floats, Ints

# These fields of a batch have one entry for each row, unless they are None.
PER_ROW = ("labels", "numeric", "row_weights", "groups")


@dataclass
class Batch:
    """Rows converted to the labels, numbers and ids that a model takes.

    `ids`, `offsets` and `weights` have one entry for each of the schema's categorical columns.
    Row r of column c holds `ids[c][offsets[c][r]:offsets[c][r + 1]]`. `offsets[c]` is None when
    every row of the batch has exactly one value. `weights[c]` is None except for libSVM files.
    With several labels, `labels` has a column for each.
    """

    labels: Floats | None
    numeric: Floats
    ids: list[Ints]
    offsets: list[Ints | None]
    weights: list[Floats | None]
    text: dict[str, list[str]] = field(default_factory=dict)
    row_weights: Floats | None = None
    groups: Ints | None = None

    def __len__(self) -> int:
        return len(self.numeric)


def without_ids(
    batch: Batch, change: Callable[[str, NDArray[Any]], NDArray[Any]], text: dict[str, list[str]]
) -> Batch:
    """A batch with no categorical column yet. `change` gets each other array, after its name."""
    arrays: dict[str, Any] = {name: getattr(batch, name) for name in PER_ROW}
    arrays = {name: None if own is None else change(name, own) for name, own in arrays.items()}
    return Batch(ids=[], offsets=[], weights=[], text=text, **arrays)


def offsets_of(counts: Ints) -> Ints | None:
    """The offsets of rows with these numbers of values, or None if each has exactly one."""
    if (counts == 1).all():
        return None
    return np.concatenate(([0], np.cumsum(counts, dtype=np.int64)))


def take(batch: Batch, rows: Ints) -> Batch:
    """A copy of these rows."""
    text = {name: [cells[row] for row in rows] for name, cells in batch.text.items()}
    taken = without_ids(batch, lambda _, array: array.take(rows, axis=0), text)
    for ids, offsets, weights in zip(batch.ids, batch.offsets, batch.weights, strict=True):
        places, bounds = rows, None
        if offsets is not None:
            counts = offsets[rows + 1] - offsets[rows]
            shifts = offsets[rows + 1] - np.cumsum(counts)
            places, bounds = np.repeat(shifts, counts) + np.arange(counts.sum()), offsets_of(counts)
        taken.ids.append(ids.take(places))
        taken.offsets.append(bounds)
        taken.weights.append(None if weights is None else weights.take(places))
    return taken


def view(batch: Batch, start: int, stop: int) -> Batch:
    """These rows, sharing the batch's memory."""
    rows = slice(start, stop)
    text = {name: cells[rows] for name, cells in batch.text.items()}
    part = without_ids(batch, lambda _, array: array[rows], text)
    for ids, offsets, weights in zip(batch.ids, batch.offsets, batch.weights, strict=True):
        places, bounds = rows, None
        if offsets is not None:
            places = slice(offsets[start], offsets[stop])
            bounds = offsets_of(np.diff(offsets[start : stop + 1]))
        part.ids.append(ids[places])
        part.offsets.append(bounds)
        part.weights.append(None if weights is None else weights[places])
    return part


def join(batches: Sequence[Batch]) -> Batch:
    """A copy of all rows of these batches, in order."""
    first = batches[0]
    text = {name: [cell for b in batches for cell in b.text[name]] for name in first.text}
    whole = without_ids(first, lambda n, _: np.concatenate([getattr(b, n) for b in batches]), text)
    for c in range(len(first.ids)):
        whole.ids.append(np.concatenate([batch.ids[c] for batch in batches]))
        whole.offsets.append(_join_offsets(batches, c))
        whole.weights.append(_join_optional([batch.weights[c] for batch in batches]))
    return whole


def _join_optional(arrays: list[Floats | None]) -> Floats | None:
    present = [array for array in arrays if array is not None]
    return np.concatenate(present) if present else None


def _join_offsets(batches: Sequence[Batch], column: int) -> Ints | None:
    if all(batch.offsets[column] is None for batch in batches):
        return None
    counts = [
        np.ones(len(batch), np.int64) if (own := batch.offsets[column]) is None else np.diff(own)
        for batch in batches
    ]
    return offsets_of(np.concatenate(counts))


def regroup(parts: Iterable[Batch], size: int) -> Iterator[Batch]:
    """The same rows in batches of `size`; only the last may be shorter."""
    held: list[Batch] = []
    missing = size
    for part in parts:
        start = 0
        while len(part) - start >= missing:
            batch = view(part, start, start + missing)
            yield join([*held, batch]) if held else batch
            start, missing, held = start + missing, size, []
        if start < len(part):
            # A copy, so that a few rows do not keep a whole part alive.
            held.append(take(part, np.arange(start, len(part))))
            missing -= len(part) - start
    if held:
        yield join(held)
