"""CallQueue categorical values into ids.

An id is XXH64 of the value's UTF-8 bytes, seeded with XXH64 of the column's name, as an int64.
The value is trimmed first, and a whole number loses a final ".0". Saved models depend on that, so
it may never change.
"""

import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from ps.arrays import Bytes, Ints
from ps.kernels.jit import I64, U64, VOID, inline, kernel, reads, writes
from ps.kernels.unsafe.pointers import address_of, bytes_at, ints_at, uint32s_at
from ps.train.data.cells import BOUND, BYTE, Bounds, Cells, buffers, each_distinct

_P1 = np.uint64(0x9E3779B185EBCA87)
_P2 = np.uint64(0xC2B2AE3D27D4EB4F)
_P3 = np.uint64(0x165667B19E3779F9)
_P4 = np.uint64(0x85EBCA77C2B2AE63)
_P5 = np.uint64(0x27D4EB2F165667C5)
_BAR, _MINUS, _POINT, _ZERO, _NINE = b"|-.09"


def hash_cells(cells: Cells, column: str, separator: str = "|") -> tuple[Ints, Ints | None]:
    """The ids of all values, and each cell's offset among them unless every cell has one."""
    data, bounds = buffers(cells)
    if data.max(initial=0) >= 128:
        cells = each_distinct(cells, lambda text: _canonical(text, separator), pa.string())
        data, bounds = buffers(cells)
    seed = np.uint64(xxhash.xxh64_intdigest(column.encode()))
    splits = _count_splits(data, ord(separator))
    ids = np.empty(len(cells) + splits, np.int64)
    if not splits:
        _hash_whole(data, bounds, seed, ids)
        return ids, None
    offsets = np.empty(len(cells) + 1, np.int64)
    count = _hash_split(data, bounds, seed, ord(separator), ids, offsets)
    return ids[:count], None if count == len(cells) else offsets


def _canonical(text: str, separator: str) -> str:
    """Composed accents and no Unicode spaces around values; the kernels trim ASCII ones."""
    if text.isascii():
        return text
    text = unicodedata.normalize("NFC", text).replace("\ufeff", "")
    return "|".join(
        separator.join(value.strip() for value in part.split(separator)) for part in text.split("|")
    )


@inline
def _rotate(word: Any, bits: int) -> Any:
    return (word << np.uint64(bits)) | (word >> np.uint64(64 - bits))


@inline
def _round(lane: Any, word: Any) -> Any:
    return _rotate(lane + np.uint64(word) * _P2, 31) * _P1


@inline
def _stripes(at: int, count: int, seed: Any) -> Any:
    a, b, c, d = seed + _P1 + _P2, seed + _P2, seed, seed - _P1
    for stripe in range(count):
        words = ints_at(at + 32 * stripe)
        a, b = _round(a, words[0]), _round(b, words[1])
        c, d = _round(c, words[2]), _round(d, words[3])
    state = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
    for lane in (a, b, c, d):
        state = (state ^ _round(np.uint64(0), lane)) * _P1 + _P4
    return state


@inline
def _xxh64(at: int, end: int, seed: Any) -> Any:
    size = end - at
    state = (_stripes(at, size >> 5, seed) if size >= 32 else seed + _P5) + np.uint64(size)
    at += size & ~31
    while at + 8 <= end:
        state = _rotate(state ^ _round(np.uint64(0), ints_at(at)[0]), 27) * _P1 + _P4
        at += 8
    if at + 4 <= end:
        state = _rotate(state ^ (np.uint64(uint32s_at(at)[0]) * _P1), 23) * _P2 + _P3
        at += 4
    while at < end:
        state = _rotate(state ^ (np.uint64(bytes_at(at)[0]) * _P5), 11) * _P1
        at += 1
    state = (state ^ (state >> np.uint64(33))) * _P2
    state = (state ^ (state >> np.uint64(29))) * _P3
    return np.int64(state ^ (state >> np.uint64(32)))


@inline
def _is_space(byte: int) -> bool:
    return byte <= 32 and (byte >= 28 or 9 <= byte <= 13)  # as str.strip has it


@inline
def _is_whole_float(at: int, end: int) -> Any:
    """Like 1994.0, as pandas writes a column of integers once a cell is missing.

    Only one zero counts: in some countries 1.000 is a thousand.
    """
    if end - at < 3 or bytes_at(end - 2)[0] != _POINT or bytes_at(end - 1)[0] != _ZERO:
        return False
    first = place = at + (bytes_at(at)[0] == _MINUS)
    while _ZERO <= bytes_at(place)[0] <= _NINE:
        place += 1
    return first < place == end - 2


@inline
def _trimmed_id(at: int, end: int, seed: Any) -> Any:
    while at < end and _is_space(bytes_at(at)[0]):
        at += 1
    while at < end and _is_space(bytes_at(end - 1)[0]):
        end -= 1
    return _xxh64(at, end - 2 * _is_whole_float(at, end), seed)


@kernel(I64(reads(BYTE), I64))
def _count_splits(data: Bytes, separator: int) -> int:
    count = 0
    for at in range(len(data)):
        count += (data[at] == _BAR) | (data[at] == np.uint8(separator))
    return count


@kernel(VOID(reads(BYTE), reads(BOUND), U64, writes(I64)))
def _hash_whole(data: Bytes, bounds: Bounds, seed: Any, ids: Ints) -> None:
    base = address_of(data)
    for row in range(len(ids)):
        ids[row] = _trimmed_id(base + bounds[row], base + bounds[row + 1], seed)


@kernel(I64(reads(BYTE), reads(BOUND), U64, I64, writes(I64), writes(I64)))
def _hash_split(
    data: Bytes, bounds: Bounds, seed: Any, separator: int, ids: Ints, offsets: Ints
) -> int:
    """An empty cell is one empty value; nothing between two separators is no value."""
    base, count, empty = address_of(data), 0, _xxh64(0, 0, seed)
    offsets[0] = 0
    for row in range(len(bounds) - 1):
        start, end = bounds[row], bounds[row + 1]
        for at in range(start, end + 1):
            if at == end or data[at] == _BAR or data[at] == separator:
                ids[count] = _trimmed_id(base + start, base + at, seed)
                count += ids[count] != empty or (at == end and count == offsets[row])
                start = at + 1
        offsets[row + 1] = count
    return count
