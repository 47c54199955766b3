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


def aligned_bytes(size: int, boundary: int = 64) -> Bytes:
    """Uninitialised memory that starts on a boundary, by default that of a cache line."""
    block = np.empty(size + boundary - 1, np.uint8)
    start = -block.ctypes.data % boundary
    return block[start : start + size]
