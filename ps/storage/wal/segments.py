"""One file of a write-ahead log.

A record is a header, a head and a payload, each starting on an 8-byte boundary. Files are
allocated ahead and reused, so what follows the last record is arbitrary. The segment's random
salt, which starts every header, tells its records from stale ones and from bytes in a payload.
"""

import struct
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import NamedTuple

from xxhash import xxh3_64_intdigest as xxh3

from ps.arrays import NO_BYTES, Bytes, aligned_bytes
from ps.errors import Error, LimitError
from ps.storage.fs.failures import damaged, missing, too_new
from ps.storage.fs.folder import File, Folder

# Of a record. From version 2 a push may have bags, which an older reader would not see.
VERSION = 2

_FIELDS = struct.Struct("<QIIQQQ")  # as in _Header; the checksum of these bytes follows
_HEADER = _FIELDS.size + 8
OVERHEAD = _HEADER + 14  # the most that a record adds to its head and payload
_SCAN = 4 << 20


class Segment(NamedTuple):
    file: str
    salt: int
    first: int  # the number of its first record


class _Header(NamedTuple):
    salt: int
    version: int
    head: int
    payload: int
    number: int
    checksum: int


def padded(size: int) -> int:
    return size + -size % 8


def record_bytes(head: int, payload: int) -> int:
    return _HEADER + padded(head) + padded(payload)


class SegmentWriter:
    def __init__(self, segment: Segment, file: File, sync: bool) -> None:
        self.segment = segment
        self.next = segment.first
        self.used = 0
        self.allocated = file.size()
        self._file = file
        self._sync = sync

    @property
    def room(self) -> int:
        return self.allocated - self.used

    def allocate(self, needed: int, wanted: int) -> None:
        """Makes room for `wanted` bytes if the disk allows, and else for `needed`."""
        for size in (max(wanted, needed), needed):
            try:
                if size > self.room:
                    self._file.allocate(self.used + size)
                    self.allocated = self.used + size
                return
            except LimitError:
                if size == needed:
                    raise

    def append(self, head: bytes, payload: Bytes) -> None:
        checksum = xxh3(payload.data, xxh3(head))
        fields = _FIELDS.pack(
            self.segment.salt, VERSION, len(head), len(payload), self.next, checksum
        )
        header = fields + xxh3(fields).to_bytes(8, "little")
        self._file.write(self.used, (header, head, bytes(-len(head) % 8), payload))
        if self._sync:
            self._file.sync()
        self.used += record_bytes(len(head), len(payload))
        self.next += 1

    def erase(self) -> bool:
        """Spoils whatever a failed `append` wrote. False if a whole record may remain."""
        with suppress(Error):
            self._file.write(self.used, [bytes(_HEADER)])
            if self._sync:
                self._file.sync()
        with suppress(Error):
            reader = _Reader(self._file, self.segment.file, self.segment.salt)
            return reader.record(self.used, self.next) is None
        return False

    def close(self) -> None:
        self._file.close()


def read_segment(
    folder: Folder, segment: Segment, end: int | None
) -> Iterator[tuple[bytes, Bytes]]:
    """The records numbered below `end`. With no `end`, all of them, less a torn last one."""
    path = f"{folder.path}/{segment.file}"
    if not folder.exists(segment.file):
        raise missing(path)
    with closing(folder.open(segment.file)) as file:
        reader = _Reader(file, path, segment.salt)
        offset, number = 0, segment.first
        while number != end:
            record = reader.record(offset, number)
            if record is None:
                # Each record is whole before the next is begun, so only the last can be torn.
                if end is not None or reader.has_later(offset, number):
                    raise damaged(path, f"record {number}, at byte {offset}, cannot be read")
                return
            offset += record_bytes(len(record[0]), len(record[1]))
            number += 1
            yield record


class _Reader:
    def __init__(self, file: File, path: str, salt: int) -> None:
        self._file = file
        self._path = path
        self._salt = salt
        self._size = file.size()
        self._buffer = NO_BYTES

    def record(self, offset: int, number: int) -> tuple[bytes, Bytes] | None:
        header = self._header(offset)
        if header is None or header.number != number:
            return None
        start = padded(header.head)
        body = self._read(offset + _HEADER, start + header.payload)
        head, payload = body[: header.head].tobytes(), body[start:]
        whole = (len(head), len(payload)) == (header.head, header.payload)
        if not whole or xxh3(payload.data, xxh3(head)) != header.checksum:
            return None
        return head, payload

    def has_later(self, offset: int, number: int) -> bool:
        """Whether a record after `number` starts anywhere from `offset` on."""
        salt = self._salt.to_bytes(8, "little")
        for start in range(offset, self._size, _SCAN):
            block = self._read(start, _SCAN + len(salt)).tobytes()
            found = -1
            while (found := block.find(salt, found + 1)) >= 0:
                header = self._header(start + found)
                # An intact header out of place means that bytes were lost or inserted.
                if header and (header.number, start + found) > (number, offset):
                    return True
        return False

    def _header(self, offset: int) -> _Header | None:
        data = self._read(offset, _HEADER).tobytes()
        fields, checksum = data[: _FIELDS.size], data[_FIELDS.size :]
        if checksum != xxh3(fields).to_bytes(8, "little"):
            return None
        header = _Header(*_FIELDS.unpack(fields))
        if header.salt != self._salt:
            return None
        if header.version > VERSION:
            raise too_new(self._path, header.version, VERSION)
        return header

    def _read(self, offset: int, size: int) -> Bytes:
        size = max(0, min(size, self._size - offset))
        if size > len(self._buffer):
            self._buffer = aligned_bytes(size)
        return self._buffer[: self._file.read(offset, self._buffer[:size])]
