"""Splits a message into protobuf `Frame`s, and joins them again.

The frames are encoded and parsed here, because the protobuf library would copy every tensor.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ps.arrays import NO_BYTES, Bytes
from ps.transport.framing import MalformedError, check_sizes

SERVICE, METHOD = "ps.v1.ParameterServer", "Exchange"
ACCEPTED = ("shardwell-protocol", "1")  # This initial metadata says that the token was right.
REQUEST, REPLY, _SIZE, _DATA = 1, 2, 3, 4  # These are `Frame`'s field numbers.
CHUNK_BYTES = 512 << 10  # More data in a frame would cost grpcio fresh pages each time.
FRAME_BYTES = 16 << 20  # A larger frame is refused.

_VARINT, _FIXED64, _DELIMITED, _GROUP, _GROUP_END, _FIXED32 = range(6)  # These are wire types.
_DEEPEST_GROUP = 100
_NOTHING = memoryview(b"")


Raw = bytes | memoryview


class Frame(NamedTuple):
    """The fields of one `Frame` of the protocol, with its header left serialised."""

    role: int  # It is REQUEST or REPLY if there is a header, and otherwise 0.
    header: bytes
    size: int  # A message's first frame gives the size of its whole payload.
    data: memoryview


def split(role: int, header: bytes, payload: Bytes) -> Iterator[tuple[bytes, Bytes]]:
    """Yield the frames of one message, none over 4 MiB, each as its opening bytes and its data."""
    size = len(payload)
    opening = (
        _tag_and_length(role, len(header)) + header + bytes([_SIZE << 3 | _VARINT]) + varint(size)
    )
    if size == 0 or len(header) > CHUNK_BYTES:
        yield opening, NO_BYTES
        opening = b""
    for start in range(0, size, CHUNK_BYTES):
        chunk = payload[start : start + CHUNK_BYTES]
        yield opening + _tag_and_length(_DATA, len(chunk)), chunk
        opening = b""


def parse_first(raw: Raw, role: int) -> Frame:
    """Parse a frame that must begin a message in that role, and check the message's size."""
    frame = parse(raw)
    if frame.role != role:
        name = "request" if role == REQUEST else "reply"
        raise MalformedError(f"the first frame of a message must have a {name}")
    check_sizes(len(frame.header), frame.size)
    return frame


def join(first: Frame, rest: Iterator[Raw], payload: Bytes) -> None:
    """Fill `payload`, of `first.size` bytes, taking no more frames from `rest` than needed."""
    room, data = payload.data, first.data
    while True:
        if len(data) > len(room):
            raise MalformedError(f"the frames hold more data than their size of {first.size:,}")
        room[: len(data)] = data
        if not (room := room[len(data) :]):
            return
        if (raw := next(rest, None)) is None:
            raise MalformedError(f"the stream ended {len(room):,} bytes short of a message")
        role, _, _, data = parse(raw)
        if role:
            raise MalformedError(f"a message began with the last {len(room):,} bytes short")


def parse(raw: Raw) -> Frame:
    """Parse any valid encoding, whose fields may be in any order, repeated or unknown."""
    role, size, data = 0, 0, _NOTHING
    header = bytearray()
    for field, value in _fields(memoryview(raw)):
        if isinstance(value, int):
            size = value if field == _SIZE else size
        elif field == _DATA:
            data = value
        elif field in (REQUEST, REPLY):
            if field != role:  # A oneof keeps its last member.
                role, header = field, bytearray()
            header += value  # Repeats of a message merge, as their concatenation does.
    return Frame(role, bytes(header), size, data)


def _fields(view: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """Yield the number and value of each varint or delimited field that is outside any group."""
    at, end = 0, len(view)
    groups: list[int] = []
    while at < end:
        tag, at = _read_varint(view, at)
        field, kind = tag >> 3, tag & 7
        if not 0 < field < 1 << 29:
            raise MalformedError("a frame has a bad field number")
        value: int | memoryview | None = None
        if kind == _VARINT:
            value, at = _read_varint(view, at)
        elif kind == _DELIMITED:
            length, at = _read_varint(view, at)
            value, at = view[at : min(at + length, end)], at + length
        elif kind in (_FIXED64, _FIXED32):
            at += 8 if kind == _FIXED64 else 4
        elif kind == _GROUP and len(groups) < _DEEPEST_GROUP:
            groups.append(field)
        elif kind != _GROUP_END or not groups or groups.pop() != field:
            raise MalformedError("a frame has a bad wire type")
        if value is not None and not groups:
            yield field, value
    if at > end or groups:
        raise MalformedError("a frame is cut short")


def _read_varint(view: memoryview, at: int) -> tuple[int, int]:
    """Return the number at that offset, and the offset after it."""
    value = 0
    for count, byte in enumerate(view[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value & (1 << 64) - 1, at + count + 1
    raise MalformedError("a frame has a number that does not end")


def varint(value: int) -> bytes:
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


def _tag_and_length(field: int, length: int) -> bytes:
    return bytes([field << 3 | _DELIMITED]) + varint(length)
