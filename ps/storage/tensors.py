"""The header of a safetensors file, so that tensors can follow it straight from their memory.

The library would copy them all first. It does the reading.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Bytes

Layout = Mapping[str, tuple[np.dtype[Any], tuple[int, ...]]]


def header(layout: Layout, metadata: dict[str, str]) -> bytes:
    """For tensors of these types and shapes, which must follow in the same order."""
    fields: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for name, (dtype, shape) in layout.items():
        code = "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"
        end = offset + math.prod(shape) * dtype.itemsize
        fields[name] = {"dtype": code, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def raw(array: NDArray[Any]) -> Bytes:
    """The array's bytes in C order. Only a strided array is copied."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
