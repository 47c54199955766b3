"""Hashes ids inside kernels, with the mixer that assigns them to buckets in `ps.layout`."""

import numpy as np

from ps import layout
from ps.kernels.jit import inline

_mix = inline(layout.mix)


@inline
def hash_id(id_: int) -> np.uint64:
    return np.uint64(_mix(np.uint64(id_)))


@inline
def bucket(hashed: np.uint64) -> int:
    return np.int64(hashed >> layout.BUCKET_SHIFT)  # type: ignore[return-value]


@inline
def position(hashed: np.uint64, size: int) -> int:
    """A place below `size`, from the hash's low 32 bits, which the bucket does not use.

    It rises with those bits. `size` is at most 2**32.
    """
    scaled = (hashed & np.uint64(0xFFFFFFFF)) * np.uint64(size)
    return np.int64(scaled >> np.uint64(32))  # type: ignore[return-value]
