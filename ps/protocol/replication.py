"""The messages about copies: among them, and between them and the coordinator.

One that goes to a copy is addressed to its incarnation, with the sender's term in `Request.term`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ps.arrays import NO_BYTES, Bytes
from ps.protocol.control import ControlMessage
from ps.protocol.copies import Configuration, Incarnation, Tip
from ps.protocol.messages import Message
from ps.protocol.transport import Allocate
from ps.protocol.v1.ps_pb2 import Records, Request


class Addresser(NamedTuple):
    """Addresses messages to the copies of one shard."""

    key: str
    cluster: str
    shard: int

    def header(self, to: Incarnation, term: int) -> bytes:
        request = Request(cluster=self.cluster, shard=self.shard, epoch=to.epoch, term=term)
        return request.SerializeToString()

    def message(self, to: Incarnation, term: int, message: ControlMessage[Any]) -> Message:
        body, payload, _ = message.encode(self.key)
        return Message(self.header(to, term) + body, payload)


def pack_records(
    position: int, records: Sequence[tuple[bytes, Bytes]], allocate: Allocate
) -> tuple[Records, Bytes]:
    """Joins headers and payloads into one message. A single payload is not copied."""
    sizes = [len(payload) for _, payload in records]
    packed = Records(position=position, headers=[header for header, _ in records], sizes=sizes)
    if len(records) < 2:
        return packed, records[0][1] if records else NO_BYTES
    out, start = allocate(sum(size + -size % 8 for size in sizes)), 0
    for (_, payload), size in zip(records, sizes, strict=True):
        out[start : start + size] = payload
        start += size + -size % 8
    return packed, out


def unpack_records(packed: Records, data: Bytes) -> list[tuple[bytes, Bytes]]:
    """The inverse of `pack_records`. The payloads are views of `data`."""
    records, start = [], 0
    for header, size in zip(packed.headers, packed.sizes, strict=True):
        records.append((header, np.asarray(data[start : start + size])))
        start += size + -size % 8
    return records


# A copy sends these to the coordinator.


@dataclass(frozen=True)
class Reconfigure(ControlMessage[Configuration], action="reconfigure"):
    """A primary proposes other members. That takes effect only if `version` is still current."""

    index: int
    version: int
    members: tuple[Incarnation, ...]


@dataclass(frozen=True)
class Suspect(ControlMessage[Configuration], action="suspect"):
    """A backup has lost touch with the primary of this term."""

    index: int
    term: int


# The coordinator sends this to any copy, and a primary to its backups.


@dataclass(frozen=True)
class CopyStatus:
    """How a copy is doing."""

    leads: bool  # It is the primary of the request's term, and has the backups that it needs.
    position: int  # These two are as in a `Report`.
    intact: bool
    cpu_seconds: float | None = None


@dataclass(frozen=True)
class Ping(ControlMessage[CopyStatus], action="ping"):
    """Asks a copy how it is. One that has not heard of the term then asks the coordinator."""


@dataclass(frozen=True)
class RenewLease(ControlMessage[None], action="lease"):
    """Asks a backup not to take over for a while. Records that it acknowledges do that too."""


# A copy sends these to the primary.


@dataclass(frozen=True)
class Watch(ControlMessage[bool], action="watch"):
    """Is held for a while, so that the primary's death shows at once.

    The reply says whether the primary still sends its records to this copy.
    """

    copy: Incarnation


@dataclass(frozen=True)
class ReadLog(ControlMessage[None], action="read"):
    """Asks for the next records after `tip`, which come as `Reply.records`.

    CONFLICT says that the copy can be mended only with a snapshot.
    """

    tip: Tip
    stop: int | None = None  # No record from this position on is wanted.


@dataclass(frozen=True)
class BeginRebuild(ControlMessage[dict[str, Any]], action="rebuild"):
    """Asks for a snapshot, and for all the records after it. The reply describes the snapshot."""

    copy: Incarnation


@dataclass(frozen=True)
class NextChunk(ControlMessage[Bytes], action="chunk"):
    """Asks for the chunk of that snapshot with this number. The reply is empty after the last."""

    copy: Incarnation
    number: int


@dataclass(frozen=True)
class Join(ControlMessage[bool], action="join"):
    """Asks to become a member, because the copy lacks no more than the latest records.

    The reply is False if it lacks so many that pushes should not wait for it.
    """

    copy: Incarnation
    tip: Tip
