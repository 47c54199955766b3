"""The addresses of checked arrays, for loops that work on any number of arrays at once.

A kernel's signature refuses, with `TypeError`, an array of another dtype or dimension, one that is
not contiguous, and one that is read-only where it has to be written.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from ps.arrays import NO_FLOATS, Floats, Ints
from ps.kernels.jit import F32, I64, kernel, reads, writes
from ps.kernels.unsafe.pointers import address_of


class ShardBuffers:
    """A flat float32 array for each shard, which is kept alive beside its address.

    The array of shard s must have at least `sizes[s]` values, and may be absent if that is 0.
    """

    __slots__ = ("_arrays", "cursors")

    def __init__(self, arrays: Mapping[int, Floats], sizes: Sequence[int], writable: bool) -> None:
        self._arrays = []
        # Each starts at its array's address. A loop moves it past the rows that it has dealt with.
        self.cursors: Ints = np.zeros(len(sizes), np.int64)
        address = _writable_address if writable else floats_address
        for shard, size in enumerate(sizes):
            if size:
                array = arrays.get(shard, NO_FLOATS)
                self.cursors[shard] = address(array)
                if len(array) < size:
                    raise ValueError(f"shard {shard} needs {size:,} values, not {len(array):,}")
                self._arrays.append(array)


# These are also several times quicker than `array.ctypes.data`.


@kernel(I64(reads(F32)))
def floats_address(array: Floats) -> int:
    return address_of(array)  # type: ignore[no-any-return]


@kernel(I64(reads(I64)))
def ints_address(array: Ints) -> int:
    return address_of(array)  # type: ignore[no-any-return]


@kernel(I64(writes(F32)))
def _writable_address(array: Floats) -> int:
    return address_of(array)  # type: ignore[no-any-return]
