"""The loops that divide bags among shards, and the gradient of their ids' weights.

A *share* is the part of one bag that lies on one shard. A bag has at most one on each.
"""

import numpy as np
from numba import types
from numpy.typing import NDArray

from ps.arrays import Bytes, Floats, Ints
from ps.kernels.hashing import USES, bucket, hash_id, position
from ps.kernels.jit import F32, F64, I64, VOID, kernel, reads, writes
from ps.kernels.routing.grouping import I32, Words

Shorts = NDArray[np.uint16]
U16 = types.uint16

# The columns of `tally`: the place of a shard's first and next share, and where its last one ended.
FIRST, NEXT, DONE = range(3)
BAG, SIZE = range(2)  # The rows of `shares`.

_LANES = 16


def safe_magnitude(limit: float, ids: int, largest_weight: float) -> float:
    """If no bag's gradient is larger, no sum over `ids` occurrences can exceed `limit`.

    Rounding adds to a sum at most the term's own size, and the other factor of 2 is to spare.
    """
    return limit / (4 * max(ids, 1) * max(largest_weight, 1.0))


@kernel(I64(reads(I64), reads(I32), writes(U16), writes(I64), writes(types.uint8)), uses=USES)
def survey(ids: Ints, owners: Words, shards: Shorts, counts: Ints, marks: Bytes) -> int:
    """Find each id's shard, and add to the zeroed `counts` how many each shard has.

    Each id also sets one of the zeroed `marks`. The number that are set, which is returned, tells
    about how many ids are distinct, for much less than it costs to find them.
    """
    size = len(marks)
    for i in range(len(ids)):
        hashed = hash_id(ids[i])
        shards[i] = shard = np.uint16(owners[np.uint64(bucket(hashed))])
        counts[shard] += 1
        marks[np.uint64(position(hashed, size))] = 1
    marked = np.int32(0)
    for i in range(size):
        marked += np.int32(marks[i])
    return int(marked)


@kernel(F64(reads(I64), I64))
def expected_shares(bounds: Ints, shards: int) -> float:
    """How many shares these bags have, if their ids fall on the shards at random."""
    total = each = 0.0
    known = 0
    for bag in range(len(bounds) - 1):
        size = bounds[bag + 1] - bounds[bag]
        if size != known:
            known, each = size, shards * (1 - (1 - 1 / shards) ** size)
        total += each
    return total


@kernel(
    VOID(
        reads(I64), reads(I64), reads(F32), reads(U16), writes(I64),
        writes(I64), writes(F32), writes(I64, 2), writes(I64, 2),
    )
)  # fmt: skip
def split(
    ids: Ints,
    bounds: Ints,
    weights: Floats,
    shards: Shorts,
    cursors: Ints,
    ordered: Ints,
    moved: Floats,
    tally: Ints,
    shares: Ints,
) -> None:
    """Sort the ids and any weights by shard, into `ordered` and `moved`.

    `cursors` has the `counts` of `survey`, and afterwards says where each shard's ids end. A
    shard's shares fill the columns of `shares` from its FIRST up to its NEXT in `tally`.
    """
    start = first = 0
    for own in range(len(cursors)):
        count, cursors[own] = cursors[own], start
        tally[own, FIRST], tally[own, NEXT], tally[own, DONE] = first, first, start
        start, first = start + count, first + min(count, len(bounds) - 1)
    for bag in range(len(bounds) - 1):
        begin, end = np.uint64(bounds[bag]), np.uint64(bounds[bag + 1])
        for i in range(begin, end):
            shard = shards[i]
            place = np.uint64(cursors[shard])
            cursors[shard] += 1
            ordered[place] = ids[i]
            if len(weights):
                moved[place] = weights[i]
        # Bags that are worth splitting are seldom much shorter than the shards are many.
        for own in range(len(cursors)):
            share, size = tally[own, NEXT], cursors[own] - tally[own, DONE]
            if size:
                shares[BAG, share], shares[SIZE, share] = bag, size
                tally[own, NEXT], tally[own, DONE] = share + 1, cursors[own]


@kernel(VOID(reads(I64), reads(I64, 2), I64, writes(I64), writes(I64), writes(I64)))
def locate_shares(
    bags: Ints, tally: Ints, size: int, cursors: Ints, bounds: Ints, addresses: Ints
) -> None:
    """List, bag by bag and in the order of the shards, the address of each share's row.

    `cursors` has the address of each shard's rows of `size` bytes, and is moved past them.
    `bounds` is zeroed and one longer than the bags' bounds, which it gets at its start.
    """
    for shard in range(len(tally)):
        for share in range(tally[shard, FIRST], tally[shard, NEXT]):
            bounds[bags[share] + 2] += 1
    for i in range(1, len(bounds)):
        bounds[i] += bounds[i - 1]
    for shard in range(len(tally)):
        for share in range(tally[shard, FIRST], tally[shard, NEXT]):
            addresses[bounds[bags[share] + 1]] = cursors[shard]
            bounds[bags[share] + 1] += 1
            cursors[shard] += size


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
