"""The loops that divide bags among shards, and the gradient of their ids' weights.

A *share* is the part of one bag that lies on one shard. A bag has at most one on each.
"""

import numpy as np
from numba import types

from ps.arrays import Bytes, Floats, Ints
from ps.kernels.grouping import I32, Words
from ps.kernels.hashing import USES, bucket, hash_id, position
from ps.kernels.jit import F32, I64, VOID, kernel, reads, writes

# The columns of `tally`, which has a row for each shard.
IDS, SHARES, LAST_BAG = range(3)

_LANES = 16


def safe_magnitude(limit: float, ids: int, largest_weight: float) -> float:
    """If no bag's gradient is larger, no sum over `ids` occurrences can exceed `limit`.

    Rounding adds to a sum at most the term's own size, and the other factor of 2 is to spare.
    """
    return limit / (4 * max(ids, 1) * max(largest_weight, 1.0))


@kernel(
    I64(reads(I64), reads(I64), reads(I32), writes(I32), writes(I64, 2), writes(types.uint8)),
    uses=USES,
)
def survey(ids: Ints, bounds: Ints, owners: Words, shards: Words, tally: Ints, marks: Bytes) -> int:
    """Find each id's shard, and count each shard's ids and shares.

    Each id also sets one of the zeroed `marks`. The number that are set, which is returned, tells
    about how many ids are distinct, for much less than it costs to find them.
    """
    for i in range(len(ids)):
        hashed = hash_id(ids[i])
        shards[i] = owners[np.uint64(bucket(hashed))]
        marks[np.uint64(position(hashed, len(marks)))] = 1
    tally[:] = 0
    tally[:, LAST_BAG] = -1
    for bag in range(len(bounds) - 1):
        for i in range(np.uint64(bounds[bag]), np.uint64(bounds[bag + 1])):
            shard = np.uint32(shards[i])
            tally[shard, IDS] += 1
            tally[shard, SHARES] += tally[shard, LAST_BAG] != bag
            tally[shard, LAST_BAG] = bag
    marked = 0
    for i in range(len(marks)):
        marked += marks[i]
    return marked


@kernel(
    VOID(
        reads(I64), reads(I64), reads(F32), reads(I32), writes(I64, 2),
        writes(I64), writes(F32), writes(I64), writes(I64),
    )
)  # fmt: skip
def split(
    ids: Ints,
    bounds: Ints,
    weights: Floats,
    shards: Words,
    tally: Ints,
    ordered: Ints,
    moved: Floats,
    ends: Ints,
    bags: Ints,
) -> None:
    """Sort the ids and any weights by shard, into `ordered` and `moved`, after `survey`.

    Share s, numbered by shard and then by bag, is of bag `bags[s]` and ends at `ends[s]`.
    Afterwards `tally` says where each shard's ids and shares end.
    """
    place = share = 0
    for row in tally:
        counted, shares = row[IDS], row[SHARES]
        row[IDS], row[SHARES], row[LAST_BAG] = place, share, -1
        place, share = place + counted, share + shares
    for bag in range(len(bounds) - 1):
        for i in range(np.uint64(bounds[bag]), np.uint64(bounds[bag + 1])):
            shard = np.uint32(shards[i])
            place = tally[shard, IDS]
            share = tally[shard, SHARES] + (tally[shard, LAST_BAG] != bag)
            tally[shard, IDS], tally[shard, SHARES], tally[shard, LAST_BAG] = place + 1, share, bag
            ordered[np.uint64(place)] = ids[i]
            ends[np.uint64(share - 1)], bags[np.uint64(share - 1)] = place + 1, bag
            if len(weights):
                moved[np.uint64(place)] = weights[i]


@kernel(VOID(reads(F32, 2), reads(I64), reads(I64), reads(F32, 2), writes(F32), writes(F32)))
def _dot_rows(
    rows: Floats, places: Ints, bounds: Ints, gradients: Floats, lanes: Floats, out: Floats
) -> None:
    width = rows.shape[1]
    whole = width - width % _LANES
    for bag in range(len(bounds) - 1):
        gradient = gradients[bag]
        for i in range(bounds[bag], bounds[bag + 1]):
            row, total = rows[places[i]], np.float32(0)
            lanes[:] = 0
            for start in range(0, whole, _LANES):
                for j in range(_LANES):
                    lanes[j] += row[np.uint64(start + j)] * gradient[np.uint64(start + j)]
            for j in range(_LANES if whole else 0):
                total += lanes[j]
            for j in range(whole, width):
                total += row[j] * gradient[j]
            out[i] = total


def weight_gradients(rows: Floats, places: Ints, bounds: Ints, gradients: Floats) -> Floats:
    """For each id, the dot product of its row, `rows[places[i]]`, and its bag's gradient."""
    if gradients.shape != (len(bounds) - 1, rows.shape[1]):
        raise ValueError(f"{len(bounds) - 1} bags cannot have a gradient of {gradients.shape}")
    out = np.empty(len(places), np.float32)
    _dot_rows(rows, places, bounds, gradients, np.empty(_LANES, np.float32), out)
    return out
