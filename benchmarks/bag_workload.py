"""The workloads of embedding bags, which every system reads from one file.

A step sums each bag's rows, takes a gradient for each sum, and runs Adagrad, at width 64.
M (multi-hot): 26 tables of 100,000 rows, with 1 to 100 Zipf(1.2) ids in a bag and 214 in an
example, as in MLPerf's DLRM, and a batch of 1,024.
H (histories): 2 tables of 1,000,000 rows, with 200 Zipf(1.05) ids in a bag, and a batch of 512.

The peers import this module, so it must run with numpy alone.
"""

from typing import NamedTuple

import numpy as np

from benchmarks.workload import SHARDS, WIDTH

_MULTI_HOT = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
# The ids in a bag of each table, the rows of a table, the batch, and Zipf's exponent.
SHAPES = {"M": (_MULTI_HOT, 100_000, 1024, 1.2), "H": ((200, 200), 1_000_000, 512, 1.05)}
BATCHES = 16


class Bags(NamedTuple):
    name: str
    rows: int  # of each table
    ids: list[np.ndarray]  # for each table: by batch, by example, by place in the bag
    gradient: np.ndarray  # by example, by table, by column
    seconds: float  # for which to time a step

    @classmethod
    def generate(cls, name, quick=False, *, longer=1):
        """`longer` multiplies the length of every bag. `quick` is for checking the rig."""
        lengths, rows, batch, exponent = SHAPES[name]
        if quick:
            rows, batch = rows // 50, batch // 32
        random = np.random.default_rng(0)
        order = random.permutation(rows)
        ids = [
            order[(random.zipf(exponent, (BATCHES, batch, longer * length)) - 1) % rows]
            for length in lengths
        ]
        # Adagrad's first move depends only on the sign of a row's summed gradient, which rounding
        # could flip. Multiples of 1/1024 add up exactly in float32, in any order.
        gradient = np.round(1024 * random.standard_normal((batch, len(ids), WIDTH))) / 1024
        return cls(name, rows, ids, gradient.astype(np.float32), 0.05 if quick else 2.0)

    @classmethod
    def load(cls, path):
        with np.load(path) as file:
            name, rows, gradient, seconds = (file[key] for key in cls._fields if key != "ids")
            ids = [file[f"arr_{table}"] for table in range(gradient.shape[1])]
        return cls(str(name), int(rows), ids, gradient, float(seconds))

    def save(self, path):
        others = self._asdict()
        np.savez(path, *others.pop("ids"), **others)

    @property
    def batch(self):
        return len(self.gradient)

    @property
    def lengths(self):
        return [ids.shape[2] for ids in self.ids]

    @property
    def tables(self):
        return [f"table{number}" for number in range(len(self.ids))]

    def share(self, rank, ranks):
        """The part of every batch that falls to one of several workers."""
        mine = slice(rank * self.batch // ranks, (rank + 1) * self.batch // ranks)
        return self._replace(ids=[ids[:, mine] for ids in self.ids], gradient=self.gradient[mine])

    def select(self, tables):
        """Only the tables with these numbers, in this order."""
        ids = [self.ids[table] for table in tables]
        return self._replace(ids=ids, gradient=np.take(self.gradient, tables, 1))

    def placement(self):
        """The numbers of the tables on each of a peer's servers, balanced by ids."""
        lengths, parts = self.lengths, [[] for _ in range(SHARDS)]
        for table in sorted(range(len(lengths)), key=lambda table: -lengths[table]):
            min(parts, key=lambda part: sum(lengths[each] for each in part)).append(table)
        return parts

    def flat_ids(self, k):
        """The ids of batch k end to end, table after table."""
        return np.concatenate([ids[k].reshape(-1) for ids in self.ids])

    def flat_gradient(self):
        return self.gradient.reshape(self.batch, -1)
