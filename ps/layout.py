"""Which shard holds what. The mixer and the number of buckets are part of the protocol."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Ints

BUCKET_BITS = 12
BUCKETS = 1 << BUCKET_BITS
BUCKET_SHIFT = np.uint64(64 - BUCKET_BITS)
SPREAD = -1  # the home of what lies on all shards


def mix(x: Any) -> Any:
    """SplitMix64's output function, on uint64 arrays or, inside a kernel, on a uint64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def buckets_of(ids: Ints) -> Ints:
    buckets: Ints = (mix(ids.view(np.uint64)) >> BUCKET_SHIFT).view(np.int64)
    return buckets


@dataclass(frozen=True)
class Layout:
    """The map from buckets to shards."""

    version: int
    shards: int
    owners: tuple[int, ...]

    @classmethod
    def even(cls, shards: int) -> "Layout":
        return cls(1, shards, tuple(bucket * shards // BUCKETS for bucket in range(BUCKETS)))

    @cached_property
    def owner_array(self) -> NDArray[np.int32]:
        return np.array(self.owners, np.int32)

    def owners_of(self, ids: Ints) -> NDArray[np.int32]:
        return self.owner_array[buckets_of(ids)]

    def span(self, rows: int, home: int, shard: int) -> tuple[int, int]:
        """The rows of a fixed-shape parameter that a shard holds."""
        if home == SPREAD and shard < self.shards:
            return rows * shard // self.shards, rows * (shard + 1) // self.shards
        return (0, rows) if home == shard else (0, 0)

    def resized(self, shards: int) -> "Layout":
        """The next version: evenly filled, and with as few buckets moved as that allows."""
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
        """Owners as [owner, length] runs."""
        starts = np.flatnonzero(np.diff(self.owner_array, prepend=-1))
        runs = np.stack([self.owner_array[starts], np.diff(starts, append=BUCKETS)], axis=1)
        return {"version": self.version, "shards": self.shards, "runs": runs.tolist()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Layout":
        owners = tuple(owner for owner, length in data["runs"] for _ in range(length))
        return cls(data["version"], data["shards"], owners)
