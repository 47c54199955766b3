"""One file of a write-ahead log.

A record is a fixed-size prefix, the caller's header and a payload, each starting on an 8-byte
boundary. Files are allocated ahead and reused, so what follows the last record is arbitrary. The
segment's random salt, which starts every prefix, tells its records from stale ones and from bytes
in a payload.
"""

import struct
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

from xxhash import xxh3_64_intdigest as xxh3

from ps.arrays import NO_BYTES, Bytes, aligned_bytes
from ps.errors import Error, LimitError, StorageError
from ps.storage.fs.failures import damaged, missing, too_new
from ps.storage.fs.folder import File, Folder

# The format version of a record. From version 2 a push may have bags, which an older reader would
# not see. Version 3 puts `_Prefix.unsynced` in the upper half of what was a 32-bit version. From
# version 4 a record may have a namespace, delete rows, reset their state, or edit the catalog.
# From version 5 a scaling copies rows before it freezes writes, in numbered batches.
VERSION = 5

_FIELDS = struct.Struct("<QHHIQQQ")  # These are the fields of `_Prefix`. Their checksum follows.
_PREFIX_BYTES = _FIELDS.size + 8
OVERHEAD = _PREFIX_BYTES + 14  # A record adds at most this much to its header and payload.
_MANY_UNSYNCED = 0xFFFF  # In `_Prefix.unsynced`, this stands for any larger number too.
_SCAN_BYTES = 4 << 20


class Record(NamedTuple):
    """One entry of the log. Its position is its number, counted over the life of the folder."""

    position: int
    header: bytes
    payload: Bytes


@dataclass(frozen=True)
class Segment:
    """A file of the log, as the manifest lists it. `first` is the position of its first record."""

    file: str
    salt: int
    first: int


class _Prefix(NamedTuple):
    """The fields that start a record on disk."""

    salt: int
    version: int
    unsynced: int  # So many records just before this one were awaiting a sync when it was written.
    header_bytes: int
    payload_bytes: int
    position: int
    checksum: int  # It covers the header and the payload.

    def proves_synced(self, position: int) -> bool:
        """Whether the record at `position` was complete on disk before this one was written."""
        return self.unsynced != _MANY_UNSYNCED and position < self.position - self.unsynced


def record_bytes(header: int, payload: int) -> int:
    """Returns the size on disk of a record whose header and payload have these sizes."""
    return _PREFIX_BYTES + header + -header % 8 + payload + -payload % 8


class SegmentWriter:
    """Appends records to the log's last segment."""

    def __init__(self, segment: Segment, file: File, sync: bool) -> None:
        self.segment = segment
        self.end = segment.first  # The next record gets this position.
        self.used = 0
        self.allocated = file.size()
        self._file = file
        self._sync = sync
        self._unsynced = 0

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

    def write(self, header: bytes, payload: Bytes) -> None:
        """Adds a record without syncing it. After a failure, no more may be added."""
        fields = _FIELDS.pack(
            self.segment.salt,
            VERSION,
            self._unsynced,
            len(header),
            len(payload),
            self.end,
            xxh3(payload.data, xxh3(header)),
        )
        prefix = fields + xxh3(fields).to_bytes(8, "little")
        self._file.write(self.used, (prefix, header, bytes(-len(header) % 8), payload))
        self.used += record_bytes(len(header), len(payload))
        self.end += 1
        # A log without syncs promises to outlive only its process, whose death cannot reorder
        # writes. Its records all say 0, so that each of them vouches for all before it.
        if self._sync and self._unsynced < _MANY_UNSYNCED:
            self._unsynced += 1

    def sync(self) -> bool:
        """Makes the written records durable. Returns False if none needed that."""
        if not self._unsynced:
            return False
        self._file.sync()
        self._unsynced = 0
        return True

    def rewind(self, position: int, offset: int) -> None:
        """Forgets the records from `position`, which starts at `offset`. No more may be added."""
        self.end, self.used, self._unsynced = position, offset, 0

    def erase(self, position: int, offset: int) -> bool:
        """Makes an unsynced record unreadable, so that a replay stops there as at a tear.

        Returns False if the record may still be whole on disk.
        """
        whole = True
        with suppress(Error):
            reader = SegmentReader(self._file, self.segment.file, self.segment)
            whole = reader.record_at(offset, position) is not None
        with suppress(Error):
            self._file.write(offset, [bytes(_PREFIX_BYTES)])
            if self._sync:
                self._file.sync()
            return True
        return not whole

    def close(self) -> None:
        self._file.close()


def read_segment(folder: Folder, segment: Segment, end: int | None) -> Iterator[Record]:
    """Yields the records before position `end`. With no `end`, it yields all but a torn tail.

    Each payload is valid until the next record is asked for.
    """
    with closing(SegmentReader.open(folder, segment)) as reader:
        while reader.position != end:
            record = reader.next()
            if record is None and end is None and not reader.rules_out_tear():
                return
            # A replaced shard that is still alive may have finished the record during the scan.
            record = record or reader.next()
            if record is None:
                raise reader.damage()
            yield record


class SegmentReader:
    """Reads one segment's records in order. The file may be growing meanwhile."""

    def __init__(self, file: File, path: str, segment: Segment) -> None:
        self.segment = segment
        self.position = segment.first  # The record with this position is read next.
        self._offset = 0
        self._file = file
        self._path = path
        self._size = 0  # The file had this size when it was last measured.
        self._buffer = NO_BYTES

    @classmethod
    def open(cls, folder: Folder, segment: Segment) -> Self:
        path = f"{folder.path}/{segment.file}"
        if not folder.exists(segment.file):
            raise missing(path)
        return cls(folder.open(segment.file), path, segment)

    def next(self, *, keep: bool = False) -> Record | None:
        """Returns the next record, or None if it cannot be read.

        The next call overwrites the payload, unless `keep` gives it memory of its own.
        """
        record = self.record_at(self._offset, self.position)
        if record is not None:
            self._advance(len(record.header), len(record.payload))
            if keep:
                self._buffer = NO_BYTES
        return record

    def skip_to(self, position: int) -> None:
        """Passes over the records before `position`, reading only their prefixes."""
        while self.position < position:
            prefix = self._prefix(self._offset)
            if prefix is None or prefix.position != self.position:
                raise self.damage()
            self._advance(prefix.header_bytes, prefix.payload_bytes)

    def record_at(self, offset: int, position: int) -> Record | None:
        """Returns the record at `offset`, or None unless it is whole and has that position."""
        prefix = self._prefix(offset)
        if prefix is None or prefix.position != position:
            return None
        start = prefix.header_bytes + -prefix.header_bytes % 8
        body = self._read(offset + _PREFIX_BYTES, start + prefix.payload_bytes)
        header, payload = body[: prefix.header_bytes].tobytes(), body[start:]
        whole = (len(header), len(payload)) == (prefix.header_bytes, prefix.payload_bytes)
        if not whole or xxh3(payload.data, xxh3(header)) != prefix.checksum:
            return None
        return Record(position, header, payload)

    def rules_out_tear(self) -> bool:
        """Whether the rest of the file shows that no crash can have torn the next record."""
        salt = self.segment.salt.to_bytes(8, "little")
        for start in range(self._offset, self._size, _SCAN_BYTES):
            block = self._read(start, _SCAN_BYTES + len(salt)).tobytes()
            found = -1
            while (found := block.find(salt, found + 1)) >= 0:
                prefix = self._prefix(start + found)
                if prefix is None:
                    continue
                # The record's own prefix in a later place means that bytes were inserted.
                moved = prefix.position == self.position and start + found > self._offset
                if moved or prefix.proves_synced(self.position):
                    return True
        return False

    def damage(self) -> StorageError:
        """Returns the error which says that the next record should be readable and is not."""
        reason = f"record {self.position}, at byte {self._offset}, cannot be read"
        return damaged(self._path, reason)

    def close(self) -> None:
        self._file.close()

    def _advance(self, header_bytes: int, payload_bytes: int) -> None:
        self._offset += record_bytes(header_bytes, payload_bytes)
        self.position += 1

    def _prefix(self, offset: int) -> _Prefix | None:
        data = self._read(offset, _PREFIX_BYTES).tobytes()
        fields, checksum = data[: _FIELDS.size], data[_FIELDS.size :]
        if checksum != xxh3(fields).to_bytes(8, "little"):
            return None
        prefix = _Prefix(*_FIELDS.unpack(fields))
        if prefix.salt != self.segment.salt:
            return None
        if prefix.version > VERSION:
            raise too_new(self._path, prefix.version, VERSION)
        return prefix

    def _read(self, offset: int, size: int) -> Bytes:
        """Reads as far as the file goes, so that a false length cannot exhaust the memory."""
        if offset + size > self._size:
            self._size = self._file.size()
            size = max(0, min(size, self._size - offset))
        if size > len(self._buffer):
            self._buffer = aligned_bytes(size)
        return self._buffer[: self._file.read(offset, self._buffer[:size])]
