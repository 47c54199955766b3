"""Puts rows in a given order as they arrive, so that a shuffle window is never held twice."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain

import numpy as np

from ps.arrays import Ints
from ps.train.data.batch import Batch, join, take

Piece = tuple[Ints, Batch]  # some rows of one column, and their places


def arrange(parts: Iterable[Batch], places: Ints) -> Batch:
    """The i-th row of all `parts` goes to `places[i]`, which is a permutation."""
    parts = iter(parts)
    first = next(parts)
    whole, start = _room_like(first, len(places)), 0
    uneven: dict[int, list[Piece]] = defaultdict(list)  # where their values go is not known yet
    for part in chain([first], parts):
        at = places[start : start + len(part)]
        start += len(part)
        whole.numeric[at] = part.numeric
        if whole.labels is not None:
            whole.labels[at] = part.labels
        for name, cells in part.text.items():
            for place, cell in zip(at.tolist(), cells, strict=True):
                whole.text[name][place] = cell
        for c, ids in enumerate(part.ids):
            if part.offsets[c] is None and part.weights[c] is None:
                whole.ids[c][at] = ids
            else:
                uneven[c].append((at, _column(part, c)))
    while uneven:
        c, pieces = uneven.popitem()
        column = _merge(_column(whole, c), pieces)
        whole.ids[c], whole.offsets[c] = column.ids[0], column.offsets[0]
        whole.weights[c] = column.weights[0]
    return whole


def _room_like(batch: Batch, rows: int) -> Batch:
    return Batch(
        None if batch.labels is None else np.empty(rows, np.float32),
        np.empty((rows, batch.numeric.shape[1]), np.float32),
        [np.empty(rows, np.int64) for _ in batch.ids],
        [None] * len(batch.ids),
        [None] * len(batch.ids),
        {name: [""] * rows for name in batch.text},
    )


def _column(batch: Batch, c: int) -> Batch:
    no_numbers = np.empty((len(batch), 0), np.float32)
    return Batch(None, no_numbers, [batch.ids[c]], [batch.offsets[c]], [batch.weights[c]])


def _merge(even: Batch, pieces: list[Piece]) -> Batch:
    """`even` has the rows that no piece has, each in its place."""
    places = np.concatenate([at for at, _ in pieces])
    rest = np.delete(np.arange(len(even)), places)
    joined = join([*(piece for _, piece in pieces), take(even, rest)])
    return take(joined, np.argsort(np.concatenate([places, rest])))
