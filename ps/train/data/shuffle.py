"""The order of an epoch, as arithmetic on row numbers.

Rows form blocks, and blocks form windows that fit in memory. Each window draws one block from each
of up to 256 equal stretches of the data, so it is a fair sample even of a sorted file. Then its
rows are permuted. The whole order is dealt out to the workers, row by row or batch by batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ps.arrays import Ints

_STRETCHES = 256


def rows_per_block(shuffle_rows: int) -> int:
    return max(1, shuffle_rows // _STRETCHES)


@dataclass(frozen=True)
class Share:
    """A worker's part of the order: every `workers`-th run of `run` places, from `first` on."""

    first: int
    workers: int
    run: int = 1

    def within(self, start: int, count: int) -> Ints:
        """Which of the `count` places from `start` on are this worker's."""
        after = np.arange(start - self.first, start - self.first + count)
        return np.flatnonzero((after >= 0) & (after // self.run % self.workers == 0))


@dataclass(frozen=True)
class Window:
    """The rows that are shuffled together in memory, and one worker's part of them."""

    blocks: Ints | None
    """The numbers of its blocks in ascending order, or None if the window is all of the data."""
    rows: Ints
    """The worker's rows in their order, numbered through the window's blocks."""
    size: int
    """The number of its rows, those of all workers together."""


def windows(rows: int, shuffle_rows: int, seed: int, share: Share) -> Iterator[Window]:
    """The windows of one epoch in order, without those in which the worker has no row."""
    seed %= 2**64
    block_rows = rows_per_block(shuffle_rows)
    blocks = -(-rows // block_rows)
    count = 1 if rows <= shuffle_rows else -(-blocks // min(_STRETCHES, shuffle_rows))
    stretches = np.tile(np.arange(count, dtype=np.int32), (-(-blocks // count), 1))
    np.random.default_rng([seed, 0]).permuted(stretches, axis=1, out=stretches)
    places = np.argsort(stretches, axis=1) + count * np.arange(len(stretches))[:, None]
    start = 0
    for number in range(count):
        chosen = places[:, number][places[:, number] < blocks]
        size = int(np.minimum(block_rows, rows - chosen * block_rows).sum())
        if len(own := share.within(start, size)):
            order = np.random.default_rng([seed, number + 1]).permutation(size)
            yield Window(chosen if count > 1 else None, order[own], size)
        start += size
