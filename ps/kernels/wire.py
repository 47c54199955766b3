"""Values as they travel: their encodings, and the check that they are in range.

Nothing here keeps any state, so any number of threads may call it at once.
"""

import numpy as np
from numba import types
from numpy.typing import NDArray

from ps.arrays import Bytes, Doubles, Floats, Ints
from ps.kernels.jit import BOOL, F32, F64, I64, VOID, inline, kernel, reads, writes

FLOAT32, BFLOAT16, FLOAT16 = range(3)  # These are the protocol's numbers.
ENCODINGS = ("float32", "bfloat16", "float16")
ITEM_BYTES = (4, 2, 2)
LARGEST = (float(np.finfo(np.float32).max), 3.38e38, 65504.0)


def encode(values: Floats, encoding: int, out: Bytes | None = None) -> Bytes:
    """Round flat `values` to the nearest; those beyond the encoding's range saturate."""
    if out is None:
        out = np.empty(len(values) * ITEM_BYTES[encoding], np.uint8)
    if encoding == BFLOAT16:
        _narrow(values.view(np.uint32), out.view(np.uint16))
    elif encoding == FLOAT16:
        out.view(np.float16)[:] = np.clip(values, -LARGEST[FLOAT16], LARGEST[FLOAT16])
    else:
        out.view(np.float32)[:] = values
    return out


def decode(data: Bytes, encoding: int) -> Floats:
    """Return flat float32 values. If that is the encoding, they are a view of `data`."""
    if encoding == FLOAT32:
        return data.view(np.float32)
    if encoding == FLOAT16:
        return data.view(np.float16).astype(np.float32)
    return np.left_shift(data.view(np.uint16), 16, dtype=np.uint32).view(np.float32)


@kernel(VOID(reads(types.uint32), writes(types.uint16)))
def _narrow(bits: NDArray[np.uint32], out: NDArray[np.uint16]) -> None:
    if len(out) < len(bits):
        raise ValueError("the encoded values do not fit their array")
    for i in range(len(bits)):
        word = np.int64(bits[i])
        rounded = (word + 0x7FFF + ((word >> 16) & 1)) >> 16
        out[i] = word >> 16 if rounded & 0x7F80 == 0x7F80 else rounded


@inline
def _exceeds(values: Floats, limit: float) -> bool:
    """Compares bits, under which NaN is the largest number, because that vectorises."""
    largest = np.int32(0)
    for i in range(len(values)):
        largest = max(largest, np.int32(np.float32(values[i]).view(np.int32) & 0x7FFFFFFF))
    return bool(largest > np.float32(limit).view(np.int32))


@kernel(BOOL(reads(F32), F32))
def exceeds(values: Floats, limit: float) -> bool:
    """Whether any value is NaN or larger in magnitude than `limit`."""
    return _exceeds(values, limit)


@kernel(I64(reads(F32), reads(I64), reads(I64), reads(F32)))
def first_exceeding(values: Floats, counts: Ints, widths: Ints, limits: Floats) -> int:
    """The first of the parts, laid end to end, that exceeds its limit, or -1."""
    if min(len(widths), len(limits)) < len(counts):
        raise ValueError("each part needs a width and a limit")
    start = 0
    for part in range(len(counts)):
        stop = start + counts[part] * widths[part]
        if _exceeds(values[start:stop], limits[part]):
            return part
        start = stop
    return -1


@kernel(VOID(reads(F32), I64, writes(F64)))
def row_square_sums(values: Floats, width: int, out: Doubles) -> None:
    """Fill `out` with the sums of squares of the first rows of flat `values`."""
    for i in range(len(out)):
        total = 0.0
        for value in values[i * width : (i + 1) * width]:
            total += np.float64(value) * np.float64(value)
        out[i] = total
