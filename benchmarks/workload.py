"""The workloads, which every system reads from one file.

W: a table of 2,000,000 x 64 with every row present. A step pulls a row for each of 26,624
Zipf(1.05) ids and pushes a gradient for each; duplicates are summed and the server runs Adagrad.
small: the same with 256 ids. dense: pull and push one tensor of 4,000,000, with Adam.

The peers import this module, so it must run on Python 3.10 with numpy alone.
"""

from typing import NamedTuple

import numpy as np

ROWS, WIDTH, IDS, SMALL_IDS, DENSE = 2_000_000, 64, 26_624, 256, 4_000_000
BATCHES, SHARDS, LR = 64, 2, 0.01
EPSILON, L1, L2 = 1e-10, 1e-3, 2e-3


class Workload(NamedTuple):
    rows: int
    ids: np.ndarray  # a batch per row
    gradient: np.ndarray  # a row per id of a batch
    dense: np.ndarray
    seconds: float  # for which to time each kind of step

    @classmethod
    def generate(cls, quick=False, *, rows=ROWS, ids=IDS, width=WIDTH):
        """`quick` is for checking the rig; its figures mean nothing."""
        shrink = 50 if quick else 1
        rows, ids = rows // shrink, ids // shrink
        random = np.random.default_rng(0)
        batches = random.permutation(rows)[(random.zipf(1.05, (BATCHES, ids)) - 1) % rows]
        gradient = random.standard_normal((ids, width), np.float32)
        dense = random.standard_normal(DENSE // shrink, np.float32)
        return cls(rows, batches, gradient, dense, 0.05 if quick else 1.5)

    @classmethod
    def load(cls, path):
        with np.load(path) as file:
            rows, ids, gradient, dense, seconds = (file[name] for name in cls._fields)
        return cls(int(rows), ids, gradient, dense, float(seconds))

    def save(self, path):
        np.savez(path, **self._asdict())

    def small(self):
        ids, gradient = self.ids[:, :SMALL_IDS].copy(), self.gradient[:SMALL_IDS].copy()
        return self._replace(ids=ids, gradient=gradient)

    def bounds(self):
        """Where the peers cut the table between their servers."""
        return [self.rows * shard // SHARDS for shard in range(SHARDS + 1)]


def first_rows(ids, width=WIDTH):
    """They depend on the id, so that a row sent to the wrong place shows."""
    return np.repeat((ids % 1000 * 1e-3).astype(np.float32)[:, None], width, 1)


def group(ids):
    """The sorted distinct ids, each id's place among them, the sorting order, the runs' starts."""
    order = np.argsort(ids)
    ordered = ids[order]
    first = np.empty(len(ids), bool)
    first[0] = True
    np.not_equal(ordered[1:], ordered[:-1], out=first[1:])
    starts = np.flatnonzero(first)
    inverse = np.empty(len(ids), np.int64)
    inverse[order] = np.cumsum(first) - 1
    return ordered[starts], inverse, order, starts
