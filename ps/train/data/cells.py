"""Columns of text, as Arrow arrays without nulls."""

import codecs
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numba import types
from numpy.typing import NDArray

from ps.arrays import NO_BYTES, Bytes

Cells: TypeAlias = Any  # a pyarrow array of binary or string
Bounds: TypeAlias = NDArray[np.int32]

BYTE, BOUND = types.uint8, types.int32

# Windows-1252, with its five unassigned bytes as in Latin-1.
_WESTERN = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256))


class BadCellError(Exception):
    """A cell cannot be read. Whoever knows its file and line turns this into an InvalidError."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


def buffers(cells: Cells) -> tuple[Bytes, Bounds]:
    """The cells' bytes, and where in them each cell starts and the last one ends."""
    if not (count := len(cells)):
        return NO_BYTES, np.zeros(1, np.int32)
    _, offsets, data = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32, count + 1, cells.offset * 4)
    first, last = bounds.item(0), bounds.item(count)
    used = np.frombuffer(data, np.uint8, last - first, first) if last > first else NO_BYTES
    return used, bounds - first if first else bounds


def is_ascii(cells: Cells) -> bool:
    return bool(buffers(cells)[0].max(initial=0) < 128)


def western(raw: bytes) -> str:
    return codecs.charmap_decode(raw, "strict", _WESTERN)[0]


def each_distinct(cells: Cells, convert: Callable[[Any], Any], kind: Any) -> Any:
    """Convert cells in Python, once for each distinct value. A ValueError marks a bad cell."""
    coded = cells.dictionary_encode()
    results = []
    for code, value in enumerate(coded.dictionary.to_pylist()):
        try:
            results.append(convert(value))
        except ValueError as error:
            raise BadCellError(coded.indices.index(code).as_py(), str(error)) from None
    return pa.array(results, kind).take(coded.indices)


def decode_any(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return western(raw)


def quoted(text: str) -> str:
    """Text from a file, made short and safe to print."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
