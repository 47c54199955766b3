"""Picks the ids of a range of hashes out of a table's rows."""

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Ints
from ps.kernels.hashing import bucket, hash_id
from ps.kernels.jit import BOOL, I64, U64, kernel, reads, writes
from ps.layout import BUCKETS


@kernel(I64(reads(I64), reads(BOOL), U64, U64, writes(I64)))
def select(records: Ints, wanted: NDArray[np.bool_], first: int, last: int, out: Ints) -> int:
    """Put into `out` the ids in wanted buckets whose hash is from `first` to `last`; count them.

    `records` has an id and a tag for each row, and `out` has room for all of its ids.
    """
    if len(wanted) != BUCKETS or 2 * len(out) < len(records):
        raise ValueError("there must be a flag for each bucket and room for each id")
    count = 0
    for i in range(len(records) // 2):
        hashed = hash_id(records[2 * i])
        out[count] = records[2 * i]  # Writing every id spares a branch that cannot be predicted.
        count += (first <= hashed) & (hashed <= last) & wanted[bucket(hashed)]
    return count
