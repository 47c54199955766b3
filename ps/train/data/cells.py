"""Columns of text, as Arrow arrays without nulls."""

import codecs
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from ps.arrays import NO_BYTES, Bytes, Ints

Cells: TypeAlias = Any  # a pyarrow array of binary or string

# Windows-1252, with its five unassigned bytes as in Latin-1.
_WESTERN = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256))


class BadCellError(Exception):
    """A cell cannot be read. Whoever knows its file and line turns this into an InvalidError."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


def buffers(cells: Cells) -> tuple[Bytes, Ints]:
    """The cells' bytes, and where in them each cell starts and the last one ends."""
    _, offsets, data = cells.buffers()
    if not len(cells):
        return NO_BYTES, np.zeros(1, np.int64)
    bounds = np.frombuffer(offsets, np.int32, len(cells) + 1, cells.offset * 4).astype(np.int64)
    first, last = int(bounds[0]), int(bounds[-1])
    if first == last:
        return NO_BYTES, bounds - first
    return np.frombuffer(data, np.uint8, last - first, first), bounds - first if first else bounds


def is_ascii(cells: Cells) -> bool:
    return bool(buffers(cells)[0].max(initial=0) < 128)


def western(raw: bytes) -> str:
    return codecs.charmap_decode(raw, "strict", _WESTERN)[0]  # type: ignore[arg-type]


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


def quoted(text: str) -> str:
    """Text from a file, made short and safe to print."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
