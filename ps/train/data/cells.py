"""Columns of text as Arrow arrays without nulls, and the means to loop over their bytes."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numba import types
from numpy.typing import NDArray

from ps.arrays import NO_BYTES, Bytes
from ps.kernels.jit import inline, kernel

Cells: TypeAlias = Any  # A pyarrow array of binary or string values.
Bounds: TypeAlias = NDArray[np.int32]
Words: TypeAlias = NDArray[np.uint64]

# The numba types of an element of `Bytes`, of an element of `Bounds`, and of `Words`.
BYTE, BOUND = types.uint8, types.int32
READS_WORDS = types.Array(types.uint64, 1, "A", readonly=True, aligned=False)
WRITES_WORDS = types.Array(types.uint64, 1, "A", aligned=False)

# All compiled code that sees a user's bytes is declared with these two, which check every index.
checked_kernel = partial(kernel, boundscheck=True)
checked_inline = partial(inline, boundscheck=True)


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


def words_of(data: Bytes) -> Words:
    """A view whose element i is `data[i : i + 8]`, so that one checked index moves eight bytes."""
    return np.ndarray(max(0, len(data) - 7), np.uint64, data, strides=(1,))


def is_ascii(cells: Cells) -> bool:
    return bool(buffers(cells)[0].max(initial=0) < 128)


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
