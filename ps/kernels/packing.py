"""Weights that are only served, kept in host memory as float32, bfloat16 or row-wise int8.

An int8 row is a float32 scale and then a number from -127 to 127 for each weight, which stands for
its product with the scale. A row that has NaN or infinity gets NaN for its scale.
"""

import numpy as np
from numba import types
from numpy.typing import NDArray

from ps.arrays import Bytes, Floats, Ints
from ps.kernels import wire
from ps.kernels.jit import F32, I64, VOID, kernel, reads, writes
from ps.kernels.unsafe.arena import Arena
from ps.kernels.unsafe.pointers import (
    address_of,
    bytes_at,
    copy_bytes,
    floats_at,
    prefetch,
    uint16s_at,
)

DTYPES = ("float32", "bfloat16", "int8")

_FLOAT32, _BFLOAT16, _INT8 = range(3)
_LEVELS = np.float32(127)
# With a larger scale, the largest number would be read back as infinity.
_LARGEST_SCALE = np.nextafter(np.finfo(np.float32).max / _LEVELS, np.float32(0))
_AHEAD = 16  # Rows are prefetched this many slots before their use.


def quantize(values: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Returns the numbers and the scale of each row."""
    numbers, scales = np.empty(values.shape, np.int8), np.empty(len(values), np.float32)
    _quantize(np.ascontiguousarray(values), numbers, scales)
    return numbers, scales


class PackedRows:
    """Rows of one width, by slot. Many threads may `gather` at once; a change must run alone."""

    def __init__(self, width: int, dtype: str) -> None:
        self.width, self._kind = width, DTYPES.index(dtype)
        self.row_bytes = (4 * width, 2 * width, 4 + width + -width % 4)[self._kind]
        self.capacity = 0
        self._arena = Arena()

    def resize(self, capacity: int) -> None:
        """Keeps the first rows. New ones take no memory until they are written."""
        self._arena.resize(capacity * self.row_bytes)
        self.capacity = capacity

    def pack(self, values: Floats) -> Bytes:
        """Returns rows as `write` takes them. It changes nothing, and so needs no lock."""
        if self._kind == _INT8:
            numbers, scales = quantize(values)
            packed = np.zeros((len(values), self.row_bytes), np.uint8)
            packed[:, :4] = scales.view(np.uint8).reshape(-1, 4)
            packed[:, 4 : 4 + self.width] = numbers.view(np.uint8)
            return packed
        flat = values.reshape(-1)
        data = wire.encode(flat, wire.BFLOAT16) if self._kind else flat.view(np.uint8)
        return data.reshape(len(values), self.row_bytes)

    def write(self, slots: Ints | slice, packed: Bytes) -> None:
        self._rows()[slots] = packed

    def move(self, sources: Ints, targets: Ints) -> None:
        self.write(targets, self._rows()[sources])

    def gather(self, slots: Ints, out: Floats) -> None:
        """Copies rows into flat `out`, and leaves the place of a negative slot as it is."""
        _gather(self._arena.bytes, self._kind, self.row_bytes, self.width, slots, out)

    def _rows(self) -> Bytes:
        return self._arena.bytes.reshape(self.capacity, self.row_bytes)


@kernel(VOID(reads(F32, 2), writes(types.int8, 2), writes(F32)))
def _quantize(values: Floats, numbers: NDArray[np.int8], scales: Floats) -> None:
    for i in range(len(values)):
        peak = np.int32(0)  # Bits compare as the magnitudes do, with NaN above infinity.
        for j in range(values.shape[1]):
            peak = max(peak, np.int32(np.float32(values[i, j]).view(np.int32) & 0x7FFFFFFF))
        scale = min(np.int32(peak).view(np.float32) / _LEVELS, _LARGEST_SCALE)
        scales[i] = scale if peak < 0x7F800000 else np.float32(np.nan)
        if scales[i] > 0:
            for j in range(values.shape[1]):
                numbers[i, j] = np.int8(min(max(np.rint(values[i, j] / scale), -_LEVELS), _LEVELS))
        else:
            for j in range(values.shape[1]):
                numbers[i, j] = 0


@kernel(VOID(reads(types.uint8), I64, I64, I64, reads(I64), writes(F32)))
def _gather(rows: Bytes, kind: int, row_bytes: int, width: int, slots: Ints, out: Floats) -> None:
    if len(out) < len(slots) * width:
        raise ValueError("the rows do not fit their array")
    first, capacity = address_of(rows), len(rows) // row_bytes
    for i in range(-_AHEAD, len(slots)):
        if i + _AHEAD < len(slots):
            later = first + slots[i + _AHEAD] * row_bytes
            for offset in range(0, min(row_bytes, 512), 64):
                prefetch(later + offset)
            prefetch(later + row_bytes - 1)
        if i < 0 or slots[i] < 0:
            continue
        if slots[i] >= capacity:
            raise ValueError("a slot is beyond the capacity of its rows")
        source, target = first + slots[i] * row_bytes, address_of(out) + 4 * i * width
        if kind == _FLOAT32:
            copy_bytes(target, source, row_bytes)
        elif kind == _BFLOAT16:
            for j in range(width):
                floats_at(target)[j] = np.uint32(uint16s_at(source)[j] << 16).view(np.float32)
        else:
            scale = floats_at(source)[0]
            for j in range(width):
                floats_at(target)[j] = np.float32(np.int8(bytes_at(source + 4)[j])) * scale
