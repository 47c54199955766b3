"""Counts the ids that have no row yet, in a count-min sketch with conservative updates.

Each bucket has a sketch of its own, which moves with it, so the counts do not depend on the number
of shards. Its first 4 bytes say how many ids it has counted since it was last halved.
"""

import numpy as np
from numba import types

from ps.arrays import Bytes, Ints
from ps.kernels.hashing import bucket, hash_id, position
from ps.kernels.index.loops import MISSING, REJECTED
from ps.kernels.jit import I64, VOID, kernel, reads, writes
from ps.kernels.unsafe.pointers import address_of, uint32s_at
from ps.layout import BUCKETS

HEADER = 4  # This many bytes precede the counters of a sketch.
COUNTERS_PER_SIGHTING = 8  # Halving this often keeps the sketch under a third full.


@kernel(VOID(writes(types.uint8, 2), reads(I64), I64, writes(I64)))
def screen(sketches: Bytes, ids: Ints, min_count: int, slots: Ints) -> None:
    """Count each MISSING id, and mark it REJECTED if this is not yet its `min_count`-th time."""
    size = sketches.shape[1] - HEADER
    if len(sketches) != BUCKETS or size < 1 or len(slots) != len(ids):
        raise ValueError("there must be a sketch for each bucket and a slot for each id")
    for i in range(len(ids)):
        if slots[i] != MISSING:
            continue
        first = hash_id(ids[i])
        second = hash_id(np.int64(first))  # type: ignore[arg-type]
        sketch = sketches[bucket(first)]
        counters, sightings = sketch[HEADER:], uint32s_at(address_of(sketch))
        a, b = position(first, size), position(second, size)
        c = position(second >> np.uint64(32), size)
        seen = min(counters[a], counters[b], counters[c]) + 1
        if seen >= min_count:
            continue
        slots[i] = REJECTED
        for place in (a, b, c):
            counters[place] = max(counters[place], seen)
        sightings[0] += 1
        if sightings[0] * COUNTERS_PER_SIGHTING >= size:
            sightings[0] = 0
            for place in range(size):
                counters[place] >>= 1
