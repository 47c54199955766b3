"""Divides bags among the shards, so that each shard can pool its own rows.

A *partial bag* has those ids of one bag that lie on one shard. Empty ones are left out.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numba import types
from numpy.typing import NDArray

from ps.arrays import NO_FLOATS, Bytes, Floats, Ints
from ps.bags import Bags
from ps.kernels.backend import Groups
from ps.kernels.checks import check_groups
from ps.kernels.cpu.sums import sum_addresses
from ps.kernels.grouping import I32, Words
from ps.kernels.hashing import bucket, hash_id, position
from ps.kernels.jit import F32, F64, I64, VOID, kernel, reads, writes
from ps.kernels.routing.buffers import ShardBuffers
from ps.kernels.routing.rules import BucketOwners

_Shorts = NDArray[np.uint16]
_U16 = types.uint16

# A `tally` has a row for each shard. Its columns give the shard's first and next place among the
# partial bags, and where the ids of its latest partial bag end.
_FIRST, _NEXT, _DONE = range(3)
# `partials` has a column for each partial bag. Its rows give the whole bag and the number of ids.
_BAG, _SIZE = range(2)

_MARKS_PER_ID = 4  # With so many, an estimate near the threshold is within about 1%.


class BagSurvey:
    """The first pass over some bags, which finds each id's shard.

    `has_few_ids` estimates whether no more than `threshold` of the ids are distinct, by linear
    counting (Whang et al., 1990). That costs much less than finding the distinct ids.
    """

    def __init__(self, owners: BucketOwners, bags: Bags, threshold: float) -> None:
        if not threshold >= 0:
            raise ValueError(f"{threshold} is no number of ids")
        self._bags = bags
        self._shards = np.empty(len(bags.ids), np.uint16)
        self._counts = np.zeros(owners.layout.shards, np.int64)
        marks = np.zeros(_MARKS_PER_ID * int(threshold) + 64, np.uint8)
        marked = _survey(bags.ids, owners.array, self._shards, self._counts, marks)
        self.has_few_ids = marked <= len(marks) * -math.expm1(-threshold / len(marks))


class ShardedBags:
    """Bags that are cut into partial bags. It keeps no reference to the original ones.

    `keys[shard]` has the ids of that shard's partial bags end to end, the number of ids in each,
    and the ids' weights if there are any.
    """

    def __init__(self, survey: BagSurvey) -> None:
        bags, cursors = survey._bags, survey._counts.copy()
        check_groups(bags.bounds, len(bags.ids), bags.weights)
        self._count, weighted = len(bags), bags.weights is not None
        weights = NO_FLOATS if bags.weights is None else bags.weights
        ids, moved = np.empty_like(bags.ids), np.empty_like(weights)
        self._tally = tally = np.empty((len(cursors), 3), np.int64)
        partials = np.empty((2, min(len(ids), self._count * len(cursors))), np.int64)
        _split(bags.ids, bags.bounds, weights, survey._shards, cursors, ids, moved, tally, partials)
        self._bags, sizes = partials[_BAG], partials[_SIZE].astype(np.uint32)
        self.keys: list[tuple[Ints, NDArray[np.uint32], Floats | None]] = []
        self._places: list[slice] = []  # Where each shard's partial bags are in `_bags`.
        own = slice(0, 0)
        for first, last, stop in tally.tolist():
            own, places = slice(own.stop, stop), slice(first, last)
            self.keys.append((ids[own], sizes[places], moved[own] if weighted else None))
            self._places.append(places)

    def copy_rows(self, values: Floats, shard: int, out: Floats) -> int:
        """Writes, for each of a shard's partial bags, its whole bag's row of `values`.

        The rows go to the start of the flat array `out`. Returns the number of values written.
        """
        bags, (count, width) = self._bags[self._places[shard]], values.shape
        if count != self._count:
            raise ValueError(f"there are {count:,} rows for {self._count:,} bags")
        place = out[: len(bags) * width].reshape(len(bags), width)
        values.take(bags, axis=0, out=place, mode="clip")  # Under "raise" it would copy twice.
        return place.size

    @staticmethod
    def add_up(
        features: Sequence[tuple["ShardedBags", Floats]], replies: Mapping[int, Floats]
    ) -> None:
        """Fills each feature's matrix with the sums of its partial bags, in the shards' order.

        A shard's reply is flat, and has a row for each of its partial bags, feature by feature.
        """
        sizes = [0] * len(features[0][0]._places) if features else []
        for bags, out in features:
            count, width = out.shape
            if count != bags._count or len(bags._places) != len(sizes):
                raise ValueError("the features must have the same shards, and a row for each bag")
            for shard, places in enumerate(bags._places):
                sizes[shard] += (places.stop - places.start) * width
        sources = ShardBuffers(replies, sizes, False)
        for bags, out in features:
            bounds, addresses = np.zeros(bags._count + 2, np.int64), np.empty_like(bags._bags)
            _locate(bags._bags, bags._tally, 4 * out.shape[1], sources.cursors, bounds, addresses)
            sum_addresses(Groups(bounds[:-1], addresses), out)


@kernel(F64(reads(I64), I64))
def expected_partial_bags(bounds: Ints, shards: int) -> float:
    """Returns how many partial bags these bags have if their ids fall on the shards at random."""
    total = each = 0.0
    known = 0
    for bag in range(len(bounds) - 1):
        size = bounds[bag + 1] - bounds[bag]
        if size != known:
            known, each = size, shards * (1 - (1 - 1 / shards) ** size)
        total += each
    return total


@kernel(I64(reads(I64), reads(I32), writes(_U16), writes(I64), writes(types.uint8)))
def _survey(ids: Ints, owners: Words, shards: _Shorts, counts: Ints, marks: Bytes) -> int:
    """Finds each id's shard, and adds to the zeroed `counts` how many ids each shard has.

    Each id also sets one of the zeroed `marks`. Returns the number of marks that are set.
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


@kernel(
    VOID(
        reads(I64), reads(I64), reads(F32), reads(_U16), writes(I64),
        writes(I64), writes(F32), writes(I64, 2), writes(I64, 2),
    )
)  # fmt: skip
def _split(
    ids: Ints,
    bounds: Ints,
    weights: Floats,
    shards: _Shorts,
    cursors: Ints,
    ordered: Ints,
    moved: Floats,
    tally: Ints,
    partials: Ints,
) -> None:
    """Sorts the ids and any weights by shard, into `ordered` and `moved`.

    `cursors` has the `counts` of `_survey`, and afterwards says where each shard's ids end. A
    shard's partial bags fill the columns of `partials` from its FIRST up to its NEXT in `tally`.
    """
    start = first = 0
    for own in range(len(cursors)):
        count, cursors[own] = cursors[own], start
        tally[own, _FIRST], tally[own, _NEXT], tally[own, _DONE] = first, first, start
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
        # Visiting every shard is cheap, since bags worth dividing seldom have fewer ids than that.
        for own in range(len(cursors)):
            partial, size = tally[own, _NEXT], cursors[own] - tally[own, _DONE]
            if size:
                partials[_BAG, partial], partials[_SIZE, partial] = bag, size
                tally[own, _NEXT], tally[own, _DONE] = partial + 1, cursors[own]


@kernel(VOID(reads(I64), reads(I64, 2), I64, writes(I64), writes(I64), writes(I64)))
def _locate(
    bags: Ints, tally: Ints, size: int, cursors: Ints, bounds: Ints, addresses: Ints
) -> None:
    """Lists the address of each partial bag's row, bag by bag and in the order of the shards.

    `cursors` has the address of each shard's rows of `size` bytes, and is moved past them.
    `bounds` starts as zeros. Afterwards all but its last item are the bags' bounds in `addresses`.
    """
    for shard in range(len(tally)):
        for partial in range(tally[shard, _FIRST], tally[shard, _NEXT]):
            bounds[bags[partial] + 2] += 1
    for i in range(1, len(bounds)):
        bounds[i] += bounds[i - 1]
    for shard in range(len(tally)):
        for partial in range(tally[shard, _FIRST], tally[shard, _NEXT]):
            addresses[bounds[bags[partial] + 1]] = cursors[shard]
            bounds[bags[partial] + 1] += 1
            cursors[shard] += size
