"""The layout of every payload, which `ps.proto` specifies. Both ends read and write through here.

    values   the listed rows, then the whole pieces, then one row for each bag
    keys     the listed ids (int64), then the bags' ids (int64), the bags' sizes (uint32) and the
             weights of those that have any (float32), then zeros up to a multiple of 8 bytes

A pull, a check or a deletion carries keys, and a pull's reply carries values. A push carries
values, zeros up to a multiple of 8 bytes, keys, and then the keys of any pull that follows it.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ps.arrays import NO_BYTES, Bytes, Floats, Ints
from ps.errors import InvalidError
from ps.kernels import wire
from ps.protocol.v1.ps_pb2 import Bags, Parts


class BagKeys(NamedTuple):
    """One entry of `Parts.bags`: its bags' ids end to end, and how many of them each bag has."""

    ids: Ints
    sizes: NDArray[np.uint32]
    weights: Floats | None


class Shape:
    """The sizes of a message's sections, in Python's integers, which no count can overflow.

    `listed`, `whole` and `pooled` count the values of each kind. The `cut` methods return views.
    """

    __slots__ = (
        "_bags",
        "_ids",
        "_keys_at",
        "key_bytes",
        "listed",
        "push_bytes",
        "value_bytes",
        "values",
        "whole",
    )

    def __init__(
        self,
        ids: int,
        listed: int,
        whole: int = 0,
        encoding: int = wire.FLOAT32,
        bags: Iterable[Bags] = (),
        pooled: int = 0,
    ) -> None:
        if not 0 <= encoding < len(wire.ITEM_BYTES):
            raise InvalidError(f"there is no encoding {encoding}")
        self._ids, self._bags = ids, [(b.ids, b.bags, b.weighted) for b in bags] if bags else ()
        self.listed, self.whole, self.values = listed, whole, listed + whole + pooled
        self.value_bytes = self.values * wire.ITEM_BYTES[encoding]
        self.key_bytes = 8 * ids
        if self._bags:
            sizes = ((8 + 4 * weighted) * n + 4 * count for n, count, weighted in self._bags)
            self.key_bytes += _padded(sum(sizes))
        self._keys_at = _padded(self.value_bytes)
        self.push_bytes = self._keys_at + self.key_bytes

    def cut_values(self, values: Floats) -> tuple[Floats, Floats, Floats]:
        """Returns the values of the listed rows, of the whole pieces and of the bags."""
        stop = self.listed + self.whole
        return values[: self.listed], values[self.listed : stop], values[stop:]

    def cut_keys(self, payload: Bytes) -> tuple[Ints, list[BagKeys]]:
        """Returns the listed ids, and the keys of each entry of bags."""
        _check_length(payload, self.key_bytes)
        if not self._bags:
            return payload.view(np.int64), []
        id_at = self._ids
        size_at = 2 * (id_at + sum(ids for ids, _, _ in self._bags))
        weight_at = size_at + sum(count for _, count, _ in self._bags)
        longs, words, floats = (
            payload.view(np.int64),
            payload.view(np.uint32),
            payload.view(np.float32),
        )
        keys = []
        for ids, count, weighted in self._bags:
            weights = floats[weight_at : (weight_at := weight_at + ids)] if weighted else None
            sizes = words[size_at : (size_at := size_at + count)]
            keys.append(BagKeys(longs[id_at : (id_at := id_at + ids)], sizes, weights))
        return longs[: self._ids], keys

    def cut_push(self, payload: Bytes, pull_bytes: int = 0) -> tuple[Bytes, Bytes, Bytes]:
        """Returns the encoded values, the keys, and the keys of the pull that follows."""
        # With no keys, the zeros after the values are optional.
        if self.key_bytes or pull_bytes or len(payload) != self.value_bytes:
            _check_length(payload, self.push_bytes + pull_bytes)
        stop = self.push_bytes
        return payload[: self.value_bytes], payload[self._keys_at : stop], payload[stop:]

    def write_keys(self, payload: Bytes, ids: Ints, bags: Iterable[BagKeys] = ()) -> Bytes:
        """Writes the keys to `payload`, whose length is `key_bytes`, and returns it."""
        if not self._bags:
            payload.view(np.int64)[:] = ids
            return payload
        payload[-4:] = 0
        listed, places = self.cut_keys(payload)
        listed[:] = ids
        for place, keys in zip(places, bags, strict=True):
            place.ids[:], place.sizes[:] = keys.ids, keys.sizes
            if place.weights is not None:
                place.weights[:] = keys.weights
        return payload

    def write_push(
        self, payload: Bytes, ids: Ints, bags: Iterable[BagKeys] = (), pulled: Bytes = NO_BYTES
    ) -> Bytes:
        """Fills in all of a push but its values, and returns the place for those."""
        stop = self.push_bytes
        if self._keys_at > self.value_bytes:
            payload[self.value_bytes : self._keys_at] = 0
        self.write_keys(payload[self._keys_at : stop], ids, bags)
        if len(pulled):
            payload[stop:] = pulled
        return payload[: self.value_bytes]


def key_bytes(parts: Parts) -> int:
    """Returns the size of the payload that a pull of these parts carries."""
    return Shape(sum(parts.counts), 0, bags=parts.bags).key_bytes


def pack_rows(values: Floats, ids: Ints) -> Bytes:
    """Returns the payload of a `Create`, which is laid out like that of a push."""
    shape = Shape(ids.size, values.size)
    payload = np.empty(shape.push_bytes, np.uint8)
    shape.write_push(payload, ids.reshape(-1)).view(np.float32)[:] = values.reshape(-1)
    return payload


def unpack_rows(payload: Bytes, values: int, ids: int) -> tuple[Floats, Ints]:
    """Undoes `pack_rows`, given the numbers of values and ids."""
    encoded, keys, _ = Shape(ids, values).cut_push(payload)
    return encoded.view(np.float32), keys.view(np.int64)


def stored_rows_bytes(ids: int, values: int) -> int:
    """Returns the size of a reply to `ReadRows`."""
    return _padded(ids) + 4 * values


def cut_stored_rows(payload: Bytes, ids: int) -> tuple[NDArray[np.bool_], Floats]:
    """Returns the parts of a reply to `ReadRows`: which ids have rows, and their flat columns."""
    return payload[:ids].view(np.bool_), payload[_padded(ids) :].view(np.float32)


def _padded(size: int) -> int:
    return (size + 7) & ~7


def _check_length(payload: Bytes, expected: int) -> None:
    if len(payload) != expected:
        raise InvalidError(f"the payload should have {expected:,} bytes, not {len(payload):,}")
