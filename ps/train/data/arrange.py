"""Puts rows in a given order as they arrive, so that a shuffle window is never held twice."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain

import numpy as np

from ps.arrays import Ints
from ps.train.data.batch import PER_ROW, Batch, join, take, without_ids

_Placed = tuple[Ints, Batch]  # The places of some rows, and one column of those rows.


def arrange(parts: Iterable[Batch], places: Ints) -> Batch:
    """The i-th row of all `parts` goes to `places[i]`, which is a permutation."""
    parts = iter(parts)
    first = next(parts)
    whole, start = _empty_like(first, len(places)), 0
    # Columns with weights or several values in a row wait: their offsets depend on every row.
    uneven: dict[int, list[_Placed]] = defaultdict(list)
    for part in chain([first], parts):
        at = places[start : start + len(part)]
        start += len(part)
        for name in PER_ROW:
            if (array := getattr(whole, name)) is not None:
                array[at] = getattr(part, name)
        for name, cells in part.text.items():
            for place, cell in zip(at.tolist(), cells, strict=True):
                whole.text[name][place] = cell
        for c, ids in enumerate(part.ids):
            if part.offsets[c] is None and part.weights[c] is None:
                whole.ids[c][at] = ids
            else:
                uneven[c].append((at, _column(part, c)))
    while uneven:
        c, placed = uneven.popitem()
        column = _merge(_column(whole, c), placed)
        whole.ids[c], whole.offsets[c] = column.ids[0], column.offsets[0]
        whole.weights[c] = column.weights[0]
    return whole


def _empty_like(batch: Batch, rows: int) -> Batch:
    """An unfilled batch with the columns of `batch`, and one id in each row of each."""
    text = {name: [""] * rows for name in batch.text}
    empty = without_ids(batch, lambda _, own: np.empty((rows, *own.shape[1:]), own.dtype), text)
    empty.ids = [np.empty(rows, np.int64) for _ in batch.ids]
    empty.offsets, empty.weights = [None] * len(batch.ids), [None] * len(batch.ids)
    return empty


def _column(batch: Batch, c: int) -> Batch:
    no_numbers = np.empty((len(batch), 0), np.float32)
    return Batch(None, no_numbers, [batch.ids[c]], [batch.offsets[c]], [batch.weights[c]])


def _merge(even: Batch, parts: list[_Placed]) -> Batch:
    """One whole column, from `parts` and from `even`, which has all other rows in place."""
    places = np.concatenate([at for at, _ in parts])
    rest = np.delete(np.arange(len(even)), places)
    joined = join([*(part for _, part in parts), take(even, rest)])
    return take(joined, np.argsort(np.concatenate([places, rest])))
