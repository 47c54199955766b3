"""The initial rows of a table, which are a pure function of its key and the id.

The function must never change, because a row that was never written is not stored. Any number of
threads may call it at once.
"""

from functools import lru_cache

import numpy as np

from ps.arrays import Floats, Ints
from ps.kernels.hashing import hash_id
from ps.kernels.jit import F32, I64, VOID, kernel, reads, writes
from ps.kernels.wire import BFLOAT16, decode, encode
from ps.optim.initializers import Initializer

_FRACTION = np.float32(2.0**-16)


def initial_rows(init: Initializer, key: int, ids: Ints, width: int, dtype: str) -> Floats:
    """Return a row for each id, as a table of that dtype would store it."""
    rows = np.empty((len(ids), width), np.float32)
    flat = rows.reshape(-1)
    _draw(_quantiles(init), key, ids, width, flat)
    if dtype == "bfloat16":
        return decode(encode(flat, BFLOAT16), BFLOAT16).reshape(rows.shape)
    return rows


@lru_cache(maxsize=256)
def _quantiles(init: Initializer) -> Floats:
    return init.quantiles().astype(np.float32)


@kernel(VOID(reads(F32), I64, reads(I64), I64, writes(F32)))
def _draw(quantiles: Floats, key: int, ids: Ints, width: int, out: Floats) -> None:
    """Hash each id and column to a uniform number, and interpolate between the quantiles."""
    intervals = np.uint64(len(quantiles) - 1)
    for i in range(len(ids)):
        seed = np.int64(hash_id(np.int64(hash_id(ids[i])) ^ key))  # type: ignore[arg-type]
        row = out[i * width : (i + 1) * width]
        for j in range(width):
            place = (hash_id(seed + j) >> np.uint64(32)) * intervals  # type: ignore[arg-type]
            knot = place >> np.uint64(32)
            fraction = np.float32(np.int32((place >> np.uint64(16)) & np.uint64(0xFFFF)))
            low, high = quantiles[knot], quantiles[knot + np.uint64(1)]
            row[j] = low + (high - low) * (fraction * _FRACTION)
