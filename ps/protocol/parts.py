"""Checks what a pull or push names and counts. A server trusts no client."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ps import limits
from ps.arrays import Bytes, Floats, Ints
from ps.errors import InvalidError, LimitError
from ps.kernels import wire
from ps.protocol.payloads import BagKeys, Shape, cut_stored_rows, stored_rows_bytes
from ps.protocol.spec import Spec
from ps.protocol.v1.ps_pb2 import Parts


def check_roles(listed: Sequence[Spec], whole: Sequence[Spec], bagged: Sequence[Spec]) -> None:
    """Raises unless each can be named in that way."""
    seen = set()
    for spec in (*listed, *whole):
        if spec.name in seen:
            raise InvalidError(f"{spec.name!r} is named twice")
        seen.add(spec.name)
    for spec in whole:
        if spec.is_table:
            raise InvalidError(f"{spec.name!r} is a table, so it needs ids")
    for spec in bagged:
        if not spec.is_table:
            raise InvalidError(f"{spec.name!r} is not a table, so it takes no bags")


def counts_of(parts: Parts, names: int) -> list[int]:
    counts = parts.counts[:]
    if len(counts) != names:
        raise InvalidError(f"{names} names need as many counts, not {len(counts)}")
    return counts


def measure(
    parts: Parts, widths: Sequence[int], whole: int, bag_widths: Sequence[int], encoding: int
) -> tuple[list[int], Shape]:
    """Returns the counts of ids and the sizes of the sections, given those of what is named."""
    counts = counts_of(parts, len(widths))
    listed, pooled = sum(map(int.__mul__, counts, widths)), 0
    entries = parts.bags[:] if bag_widths else []
    for width, bags in zip(bag_widths, entries, strict=True):
        if bags.ids >= limits.BAG_IDS:
            raise LimitError(
                f"the bags of {bags.name!r} must have fewer than {limits.BAG_IDS:,} ids"
            )
        pooled += bags.bags * width
    shape = Shape(sum(counts), listed, whole, encoding, entries, pooled)
    if 4 * shape.values > limits.MESSAGE_BYTES:
        raise LimitError(
            f"{shape.values:,} values exceed the limit of {limits.MESSAGE_BYTES:,} bytes "
            "for one call to one shard; split the call"
        )
    return counts, shape


def bounds_of(name: str, keys: BagKeys) -> Ints:
    """Returns where each bag starts among the ids, and where the last one ends."""
    bounds = np.zeros(len(keys.sizes) + 1, np.int64)
    np.cumsum(keys.sizes, dtype=np.int64, out=bounds[1:])
    if bounds[-1] != len(keys.ids):
        raise InvalidError(
            f"the sizes of the bags of {name!r} add up to {bounds[-1]:,}, "
            f"but there are {len(keys.ids):,} ids"
        )
    if keys.weights is not None and wire.exceeds(keys.weights, wire.LARGEST[wire.FLOAT32]):
        raise InvalidError(f"the weights of the bags of {name!r} have NaN or infinity")
    return bounds


def begin_stored_rows(
    stored: NDArray[np.bool_], values: int, allocate: Callable[[int], Bytes]
) -> tuple[Bytes, Floats]:
    """Returns a reply to `ReadRows` that has its flags, and the place for so many values in it."""
    if (size := stored_rows_bytes(len(stored), values)) > limits.MESSAGE_BYTES:
        raise LimitError(
            f"{size:,} bytes exceed the limit of {limits.MESSAGE_BYTES:,} for one call to one "
            "shard; split the call"
        )
    out = allocate(size)
    out[: stored_rows_bytes(len(stored), 0)] = 0
    flags, place = cut_stored_rows(out, len(stored))
    flags[:] = stored
    return out, place
