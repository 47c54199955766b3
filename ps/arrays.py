"""Names for the array types that cross module boundaries. All are C-contiguous."""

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

_ALIGN_FROM = 1 << 16  # Values.


def aligned_bytes(size: int, boundary: int = 64) -> Bytes:
    """Uninitialised memory that starts on a boundary, by default that of a cache line."""
    block = np.empty(size + boundary - 1, np.uint8)
    start = -block.ctypes.data % boundary
    return block[start : start + size]


def aligned_floats(rows: int, width: int) -> Floats:
    """An uninitialised matrix, which starts on a cache line if it is large enough to gain by it."""
    if rows * width < _ALIGN_FROM:
        return np.empty((rows, width), np.float32)
    return aligned_bytes(4 * rows * width).view(np.float32).reshape(rows, width)
