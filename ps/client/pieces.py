"""Pulls many rows a piece at a time, so that no shard has to hold a huge reply."""

from collections.abc import Callable

import numpy as np

from ps.arrays import Floats, Ints
from ps.bags import Features
from ps.kernels.pooling import pool_from

PIECE_BYTES = 64 << 20  # The most that the listed rows in one shard's reply should take.


def pull_in_pieces(
    pull: Callable[[Ints | None], Floats], wanted: Ints | Features | None, width: int
) -> Floats:
    """Returns what is `wanted` of one name. `pull` reads its rows, of at most `width` values."""
    if isinstance(wanted, Features):
        return pool_from(lambda ids: pull_in_pieces(pull, ids, width), wanted)
    most = max(PIECE_BYTES // (4 * max(width, 1)), 1)
    if wanted is None or wanted.size <= most:
        return pull(wanted)
    ids = wanted.reshape(-1)
    first = pull(ids[:most])
    out = np.empty((len(ids), *first.shape[1:]), np.float32)
    out[:most] = first
    for start in range(most, len(ids), most):
        out[start : start + most] = pull(ids[start : start + most])
    return out.reshape(wanted.shape + first.shape[1:])
