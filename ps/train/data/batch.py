"""The batch that a model takes, and ways to slice, join and regroup batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ps.arrays import Floats, Ints


@dataclass
class Batch:
    """Rows converted to the labels, numbers and ids that a model takes.

    `ids`, `offsets` and `weights` have one entry for each of the schema's categorical columns.
    Row r of column c holds `ids[c][offsets[c][r]:offsets[c][r + 1]]`. `offsets[c]` is None when
    every row of the batch has exactly one value. `weights[c]` is None except for libSVM files.
    """

    labels: Floats | None
    numeric: Floats
    ids: list[Ints]
    offsets: list[Ints | None]
    weights: list[Floats | None]
    text: dict[str, list[str]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.numeric)


def offsets_of(counts: Ints) -> Ints | None:
    """The offsets of rows with these numbers of values, or None if each has exactly one."""
    if (counts == 1).all():
        return None
    return np.concatenate(([0], np.cumsum(counts, dtype=np.int64)))


def take(batch: Batch, rows: Ints) -> Batch:
    """A copy of these rows."""
    taken = Batch(
        None if batch.labels is None else batch.labels.take(rows),
        batch.numeric.take(rows, axis=0),
        *([], [], []),
        text={name: [cells[row] for row in rows] for name, cells in batch.text.items()},
    )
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
    part = Batch(
        None if batch.labels is None else batch.labels[rows],
        batch.numeric[rows],
        *([], [], []),
        text={name: cells[rows] for name, cells in batch.text.items()},
    )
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
    columns = range(len(batches[0].ids))
    return Batch(
        _join_optional([batch.labels for batch in batches]),
        np.concatenate([batch.numeric for batch in batches]),
        [np.concatenate([batch.ids[c] for batch in batches]) for c in columns],
        [_join_offsets(batches, c) for c in columns],
        [_join_optional([batch.weights[c] for batch in batches]) for c in columns],
        {name: [cell for b in batches for cell in b.text[name]] for name in batches[0].text},
    )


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
