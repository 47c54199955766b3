"""The safetensors format, written from and read into the tensors' own memory.

The safetensors library copies every tensor both when it writes and when it reads, which slows
saving and restoring.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Bytes, aligned_bytes

Layout = Mapping[str, tuple[np.dtype[Any], tuple[int, ...]]]


_CODES = {np.dtype(np.bool_): "BOOL"} | {
    np.dtype(f"{kind}{size}"): f"{kind.upper()}{8 * size}"
    for kind, sizes in (("f", (2, 4, 8)), ("i", (1, 2, 4, 8)), ("u", (1, 2, 4, 8)))
    for size in sizes
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
BFLOAT16 = np.dtype([("bfloat16", "<u2")])  # numpy has no such type, so this stands for it.
_CODES[BFLOAT16] = "BF16"  # Only exports have it, so `views` does not take it.


def header(layout: Layout, metadata: dict[str, str]) -> bytes:
    """Returns the header for tensors of these types and shapes, which must follow in that order."""
    fields: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for name, (dtype, shape) in layout.items():
        end = offset + math.prod(shape) * dtype.itemsize
        fields[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def raw(array: NDArray[Any]) -> Bytes:
    """Returns the array's bytes in C order. Only a strided array is copied."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def parts(tensors: Mapping[str, NDArray[Any]], metadata: dict[str, str]) -> list[Bytes]:
    """Returns the pieces of a whole file: the header, and then each tensor's own memory."""
    # The widest type comes first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    start = header({name: (array.dtype, array.shape) for name, array in ordered}, metadata)
    return [np.frombuffer(start, np.uint8), *(raw(array) for _, array in ordered)]


def serialize(tensors: Mapping[str, NDArray[Any]]) -> Bytes:
    """Returns a whole file in aligned memory, which `views` reads without copying."""
    pieces = parts(tensors, {})
    return np.concatenate(pieces, out=aligned_bytes(sum(map(len, pieces))))


def views(data: Bytes) -> dict[str, NDArray[Any]]:
    """Returns a whole file's tensors, read-only. Each keeps all of `data` alive.

    Raises `ValueError` if the file is malformed.
    """
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    found, offset, body = {}, 0, data[start:]
    try:
        fields = json.loads(data[8:start].tobytes())
        fields.pop("__metadata__", None)
        for name, field in sorted(fields.items(), key=lambda item: item[1]["data_offsets"]):
            dtype, shape = _DTYPES[field["dtype"]], field["shape"]
            if not all(type(size) is int and size >= 0 for size in shape):
                raise ValueError(f"{name!r:.80} has no valid shape")
            end = offset + math.prod(shape) * dtype.itemsize
            if field["data_offsets"] != [offset, end]:
                raise ValueError(f"{name!r:.80} does not lie where it should")
            found[name] = np.require(body[offset:end].view(dtype).reshape(shape), requirements="A")
            found[name].flags.writeable = False
            offset = end
    except (AttributeError, KeyError, RecursionError, TypeError) as error:
        raise ValueError(f"its header is malformed: {error!r:.80}") from error
    if start + offset != len(data):
        raise ValueError("its length is not that of its tensors")
    return found
