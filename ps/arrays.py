"""The types of the arrays that modules pass around, all C-contiguous, and a few helpers."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]
Floats: TypeAlias = NDArray[np.float32]
Doubles: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]

NO_BYTES: Bytes = np.empty(0, np.uint8)
NO_FLOATS: Floats = np.empty(0, np.float32)
NO_INTS: Ints = np.empty(0, np.int64)

_ALIGN_FROM = 1 << 16  # A matrix with fewer values is not worth aligning.


def aligned_bytes(size: int, boundary: int = 64) -> Bytes:
    """Returns uninitialised memory that starts on a boundary, by default that of a cache line."""
    block = np.empty(size + boundary - 1, np.uint8)
    start = -block.ctypes.data % boundary
    return block[start : start + size]


def aligned_floats(rows: int, width: int) -> Floats:
    """Returns an uninitialised matrix, which starts on a cache line if it is large."""
    if rows * width < _ALIGN_FROM:
        return np.empty((rows, width), np.float32)
    return aligned_bytes(4 * rows * width).view(np.float32).reshape(rows, width)


def sorted_distinct(values: Ints) -> Ints:
    """Does as `np.unique`, which is many times slower and holds the GIL for seconds on end.

    A shard that holds the GIL for that long looks dead to its backups.
    """
    ordered = np.sort(values)
    is_first = np.ones(len(ordered), np.bool_)
    np.not_equal(ordered[1:], ordered[:-1], out=is_first[1:])
    return ordered[is_first]


def is_among(values: Ints, others: Ints) -> NDArray[np.bool_]:
    """Does as `np.isin`, which may call `np.unique`."""
    ordered = np.sort(others)
    found: NDArray[np.bool_] = ordered.searchsorted(values) < ordered.searchsorted(values, "right")
    return found
