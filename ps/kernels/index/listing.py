"""Picks the ids of a range of hashes out of a table's rows."""

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Ints
from ps.kernels.hashing import bucket, hash_id
from ps.kernels.jit import BOOL, I64, U64, kernel, reads, writes
from ps.layout import BUCKETS


def select(records: Ints, stride: int, wanted: NDArray[np.bool_], first: int, last: int) -> Ints:
    """Return the ids in wanted buckets whose hash is from `first` to `last`.

    `records` has `stride` numbers for each row, of which the first is its id.
    """
    out = np.empty(len(records) // stride, np.int64)
    return out[: _select(records, stride, wanted, first, last, out)].copy()


@kernel(I64(reads(I64), I64, reads(BOOL), U64, U64, writes(I64)))
def _select(
    records: Ints, stride: int, wanted: NDArray[np.bool_], first: int, last: int, out: Ints
) -> int:
    if len(wanted) != BUCKETS:
        raise ValueError("there must be a flag for each bucket")
    count = 0
    for i in range(len(out)):
        hashed = hash_id(records[stride * i])
        out[count] = records[stride * i]  # Writing every id spares an unpredictable branch.
        count += (first <= hashed) & (hashed <= last) & wanted[bucket(hashed)]
    return count
