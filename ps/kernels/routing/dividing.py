"""Divides a table's ids among the shards, for calls that have no values to merge."""

import numpy as np
from numba import types
from numpy.typing import NDArray

from ps.arrays import Ints
from ps.kernels.hashing import bucket, hash_id
from ps.kernels.jit import I64, VOID, kernel, reads, writes
from ps.layout import Layout


def divide(layout: Layout, ids: Ints) -> dict[int, Ints]:
    """Return the places in flat `ids` of each shard's own, for the shards that have any."""
    places, ends = np.empty(len(ids), np.int64), np.zeros(layout.shards + 1, np.int64)
    _sort_by_owner(ids, layout.owner_array, ends, places)
    bounds = [0, *ends.tolist()]
    shards = (shard for shard in range(layout.shards) if bounds[shard] < bounds[shard + 1])
    return {shard: places[bounds[shard] : bounds[shard + 1]] for shard in shards}


@kernel(VOID(reads(I64), reads(types.int32), writes(I64), writes(I64)), boundscheck=True)
def _sort_by_owner(ids: Ints, owners: NDArray[np.int32], ends: Ints, places: Ints) -> None:
    """A counting sort. `ends` starts as zeros, and is left with where each shard's places end."""
    for id_ in ids:
        ends[owners[bucket(hash_id(id_))] + 1] += 1
    for shard in range(1, len(ends)):
        ends[shard] += ends[shard - 1]
    for i in range(len(ids)):
        owner = owners[bucket(hash_id(ids[i]))]
        places[ends[owner]] = i
        ends[owner] += 1
