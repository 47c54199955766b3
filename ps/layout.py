"""Which shard holds each id of a table, and each row of a fixed-shape parameter.

An id is hashed to one of `BUCKETS` buckets, and a `Layout` gives each bucket to a shard. A
fixed-shape parameter lies whole on one shard, its *home*, or is spread over all of them in runs of
rows. The hash, the number of buckets and the limits of the runs are part of the protocol.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Ints

BUCKET_BITS = 12
BUCKETS = 1 << BUCKET_BITS
BUCKET_SHIFT = np.uint64(64 - BUCKET_BITS)
BUCKET_HASHES = 1 << (64 - BUCKET_BITS)  # A bucket has so many consecutive hashes.
ALL_BUCKETS = np.ones(BUCKETS, np.bool_)  # This marks every bucket as owned.
SPREAD = -1  # The home of a table or parameter of which every shard holds a part.

_Runs = TypeVar("_Runs", int, Ints)


def mix(x: Any) -> Any:
    """SplitMix64's output function, on uint64 arrays or, inside a kernel, on a uint64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def buckets_of(ids: Ints) -> Ints:
    """Returns the bucket of each id."""
    buckets: Ints = (mix(ids.view(np.uint64)) >> BUCKET_SHIFT).view(np.int64)
    return buckets


@dataclass(frozen=True)
class Layout:
    """One version of the cluster's map: how many shards there are, and what each one holds."""

    version: int
    shards: int
    owners: tuple[int, ...]  # The shard that holds each bucket.

    @classmethod
    def even(cls, shards: int) -> "Layout":
        """Returns a new cluster's map, which gives each shard a run of buckets."""
        return cls(1, shards, tuple(bucket * shards // BUCKETS for bucket in range(BUCKETS)))

    @cached_property
    def owner_array(self) -> NDArray[np.int32]:
        return np.array(self.owners, np.int32)

    def owners_of(self, ids: Ints) -> NDArray[np.int32]:
        """Returns the shard that holds each id of a table."""
        return self.owner_array[buckets_of(ids)]

    def holders(self, home: int) -> range:
        """Returns the shards that hold a part, perhaps an empty one, of what has that home."""
        return range(self.shards) if home == SPREAD else range(home, home + 1)

    def span(self, rows: int, home: int, shard: int) -> tuple[int, int]:
        """Returns from which row up to which a shard holds a fixed-shape parameter."""
        holders = self.holders(home)
        if shard not in holders:
            return 0, 0
        place = shard - holders.start
        return _run_start(rows, place, len(holders)), _run_start(rows, place + 1, len(holders))

    def row_bounds(self, rows: int, home: int) -> Ints:
        """Returns every shard's `span` at once: shard s holds from item s up to item s + 1."""
        holders = self.holders(home)
        places = np.clip(np.arange(self.shards + 1) - holders.start, 0, len(holders))
        return _run_start(rows, places, len(holders))

    def owners_of_rows(self, rows: int, home: int, indices: Ints) -> Ints:
        """Returns the shard that holds each of some rows of a fixed-shape parameter."""
        return np.searchsorted(self.row_bounds(rows, home)[1:], indices, "right")

    def resized(self, shards: int) -> "Layout":
        """Returns the next version, evenly filled and with as few buckets moved as that allows."""
        held = np.bincount(self.owner_array, minlength=shards)[:shards]
        share, extra = divmod(BUCKETS, shards)
        quota = np.full(shards, share)
        quota[np.argsort(-held, kind="stable")[:extra]] += 1
        owners, loose = list(self.owners), []
        for bucket, owner in enumerate(owners):
            if owner < shards and quota[owner] > 0:
                quota[owner] -= 1
            else:
                loose.append(bucket)
        for bucket, taker in zip(loose, np.repeat(np.arange(shards), quota).tolist(), strict=True):
            owners[bucket] = taker
        return Layout(self.version + 1, shards, tuple(owners))

    def to_json(self) -> dict[str, Any]:
        """Returns JSON data that lists the buckets' owners as runs of [owner, length]."""
        runs = [list(run) for run in self._runs]
        return {"version": self.version, "shards": self.shards, "runs": runs}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Layout":
        owners: list[int] = []
        for owner, length in data["runs"]:
            owners += [owner] * length
        return cls(data["version"], data["shards"], tuple(owners))

    @cached_property
    def _runs(self) -> list[list[int]]:
        starts = np.flatnonzero(np.diff(self.owner_array, prepend=-1))
        runs = np.stack([self.owner_array[starts], np.diff(starts, append=BUCKETS)], axis=1)
        return cast(list[list[int]], runs.tolist())


def _run_start(rows: int, run: _Runs, runs: int) -> _Runs:
    """Returns the first row of a run, where a parameter's rows are cut into one for each holder.

    This is the only definition of which rows a shard holds. Everything else derives from it.
    """
    return rows * run // runs
