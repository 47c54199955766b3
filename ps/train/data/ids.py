"""Turns categorical values into ids.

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
from ps.kernels.jit import I64, U64, VOID, reads, writes
from ps.train.data.cells import (
    BOUND,
    BYTE,
    READS_WORDS,
    Bounds,
    Cells,
    Words,
    buffers,
    checked_inline,
    checked_kernel,
    each_distinct,
    words_of,
)

# The five primes of XXH64.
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
        _hash_whole(data, words_of(data), bounds, seed, ids)
        return ids, None
    offsets = np.empty(len(cells) + 1, np.int64)
    count = _hash_split(data, words_of(data), bounds, seed, ord(separator), ids, offsets)
    return ids[:count], None if count == len(cells) else offsets


def _canonical(text: str, separator: str) -> str:
    """Compose accents and trim Unicode spaces around values. The kernels trim ASCII spaces."""
    if text.isascii():
        return text
    text = unicodedata.normalize("NFC", text).replace("\ufeff", "")
    return "|".join(
        separator.join(value.strip() for value in part.split(separator)) for part in text.split("|")
    )


# numba counts a negative index from the end. Unsigned ones spare these loops that test.
_u64 = np.uint64


@checked_inline
def _rotate(word: Any, bits: int) -> Any:
    return (word << _u64(bits)) | (word >> _u64(64 - bits))


@checked_inline
def _round(lane: Any, word: Any) -> Any:
    return _rotate(lane + word * _P2, 31) * _P1


@checked_inline
def _stripes(words: Words, start: int, count: int, seed: Any) -> Any:
    """The state of XXH64 after `count` stripes of 32 bytes."""
    a, b, c, d = seed + _P1 + _P2, seed + _P2, seed, seed - _P1
    for at in range(start, start + 32 * count, 32):
        a, b = _round(a, words[_u64(at)]), _round(b, words[_u64(at + 8)])
        c, d = _round(c, words[_u64(at + 16)]), _round(d, words[_u64(at + 24)])
    state = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
    for lane in (a, b, c, d):
        state = (state ^ _round(_u64(0), lane)) * _P1 + _P4
    return state


@checked_inline
def _xxh64(data: Bytes, words: Words, at: int, end: int, seed: Any) -> Any:
    """XXH64 of `data[at:end]`. The xxhash library would need a Python call for each value."""
    size = end - at
    state = (_stripes(words, at, size >> 5, seed) if size >= 32 else seed + _P5) + _u64(size)
    at += size & ~31
    while at + 8 <= end:
        state = _rotate(state ^ _round(_u64(0), words[_u64(at)]), 27) * _P1 + _P4
        at += 8
    if at + 4 <= end:
        half = _u64(0)
        for place in range(4):
            half |= _u64(data[_u64(at + place)]) << _u64(8 * place)
        state = _rotate(state ^ (half * _P1), 23) * _P2 + _P3
        at += 4
    while at < end:
        state = _rotate(state ^ (_u64(data[_u64(at)]) * _P5), 11) * _P1
        at += 1
    state = (state ^ (state >> _u64(33))) * _P2
    state = (state ^ (state >> _u64(29))) * _P3
    return np.int64(state ^ (state >> _u64(32)))


@checked_inline
def _is_space(byte: int) -> bool:
    """Whether `str.strip` would remove this ASCII character."""
    return byte <= 32 and (byte >= 28 or 9 <= byte <= 13)


@checked_inline
def _is_whole_float(data: Bytes, at: int, end: int) -> Any:
    """Whether the value is like 1994.0, as pandas writes integers once a cell is missing.

    Only one zero counts: in some countries 1.000 is a thousand.
    """
    if end - at < 3 or data[_u64(end - 2)] != _POINT or data[_u64(end - 1)] != _ZERO:
        return False
    first = place = at + (data[at] == _MINUS)
    while _ZERO <= data[place] <= _NINE:
        place += 1
    return first < place == end - 2


@checked_inline
def _trimmed_id(data: Bytes, words: Words, at: int, end: int, seed: Any) -> Any:
    while at < end and _is_space(data[_u64(at)]):
        at += 1
    while at < end and _is_space(data[_u64(end - 1)]):
        end -= 1
    return _xxh64(data, words, at, end - 2 * _is_whole_float(data, at, end), seed)


@checked_kernel(I64(reads(BYTE), I64))
def _count_splits(data: Bytes, separator: int) -> int:
    count = 0
    for at in range(len(data)):
        count += (data[at] == _BAR) | (data[at] == np.uint8(separator))
    return count


@checked_kernel(VOID(reads(BYTE), READS_WORDS, reads(BOUND), U64, writes(I64)))
def _hash_whole(data: Bytes, words: Words, bounds: Bounds, seed: Any, ids: Ints) -> None:
    """Hash each cell as one value."""
    for row in range(len(ids)):
        ids[row] = _trimmed_id(data, words, bounds[row], bounds[row + 1], seed)


@checked_kernel(I64(reads(BYTE), READS_WORDS, reads(BOUND), U64, I64, writes(I64), writes(I64)))
def _hash_split(
    data: Bytes, words: Words, bounds: Bounds, seed: Any, separator: int, ids: Ints, offsets: Ints
) -> int:
    """Hash the values between the separators of each cell, and return how many there are.

    An empty cell is one empty value; nothing between two separators is no value.
    """
    count, empty = 0, _xxh64(data, words, 0, 0, seed)
    offsets[0] = 0
    for row in range(len(bounds) - 1):
        start, end = bounds[row], bounds[row + 1]
        for at in range(start, end + 1):
            if at == end or data[_u64(at)] == _BAR or data[_u64(at)] == separator:
                ids[count] = _trimmed_id(data, words, start, at, seed)
                count += ids[count] != empty or (at == end and count == offsets[row])
                start = at + 1
        offsets[row + 1] = count
    return count
