"""Reads rows out of many arrays as if they were one, with no copy of the arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from ps.arrays import Bytes, Ints
from ps.kernels.jit import I64, VOID, kernel, reads, writes
from ps.kernels.unsafe.pointers import address_of, copy_bytes


class StackedRows:
    """The rows of some contiguous arrays, numbered through all of them. Any thread may read it."""

    def __init__(self, arrays: Sequence[NDArray[Any]], row_bytes: int) -> None:
        if not all(a.flags.c_contiguous and a.nbytes == len(a) * row_bytes for a in arrays):
            raise ValueError(f"the arrays must be contiguous, with rows of {row_bytes:,} bytes")
        self.arrays, self._row_bytes = tuple(arrays), row_bytes
        self._addresses = np.array([array.ctypes.data for array in arrays], np.int64)
        self._starts = np.cumsum([0, *map(len, arrays)], dtype=np.int64)

    def gather(self, slots: Ints, out: NDArray[Any]) -> None:
        """Copies rows into flat `out`, and leaves the place of a negative slot as it is."""
        _gather(self._addresses, self._starts, self._row_bytes, slots, out.view(np.uint8))


@kernel(VOID(reads(I64), reads(I64), I64, reads(I64), writes(types.uint8)))
def _gather(addresses: Ints, starts: Ints, row_bytes: int, slots: Ints, out: Bytes) -> None:
    if len(out) < len(slots) * row_bytes:
        raise ValueError("the rows do not fit their array")
    for i in range(len(slots)):
        if slots[i] >= starts[-1]:
            raise ValueError("a slot is beyond the last row")
        if slots[i] >= 0:
            low, high = 0, len(addresses)
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if starts[middle] <= slots[i] else (low, middle)
            source = addresses[low] + (slots[i] - starts[low]) * row_bytes
            copy_bytes(address_of(out) + i * row_bytes, source, row_bytes)
