"""The documents that say which files make up a shard's state."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

from ps.protocol.catalog import ChunkEntry
from ps.protocol.codec import to_data
from ps.storage.chunks import Chunk, parse_entry, read_chunks
from ps.storage.fs.documents import field, parse_record, read_document, write_document
from ps.storage.fs.failures import missing, parsing
from ps.storage.fs.folder import Folder
from ps.storage.wal.segments import Segment


@dataclass(frozen=True)
class StoredSnapshot:
    """A snapshot in a shard's folder, which holds the effect of the records before `position`.

    The position is not in the snapshot's file: it is where the manifest's first segment starts.
    """

    folder: Folder
    file: str
    position: int
    state: dict[str, Any]  # This JSON data is the shard's own, and the log does not look into it.
    entries: list[ChunkEntry]
    # The chunks are read inside this context, which may find a better reason for a failed read.
    reading: Callable[[], AbstractContextManager[None]] = nullcontext

    def chunks(self) -> Iterator[Chunk]:
        """Yields the chunks in the order in which they were written."""
        with self.reading():
            yield from read_chunks(self.folder, self.entries)

    def write(self, sync: bool) -> None:
        data = {"state": self.state, "chunks": to_data(self.entries, list[ChunkEntry])}
        write_document(self.folder, self.file, "snapshot", data, sync=sync)

    @classmethod
    def read(cls, folder: Folder, file: str, position: int) -> Self:
        data = _require(folder, file, "snapshot")
        with parsing(f"{folder.path}/{file}"):
            entries = [parse_entry(entry) for entry in field(data, "chunks", list)]
            return cls(folder, file, position, field(data, "state", dict), entries)


@dataclass(frozen=True)
class LogManifest:
    """A snapshot and the log that follows it. Each segment ends where the next begins.

    Every record before such an end is promised to be readable.
    """

    snapshot: StoredSnapshot | None = None
    segments: tuple[Segment, ...] = ()
    end: int | None = None  # The last segment ends before this position, or is still open.

    def files(self) -> set[str]:
        files = {segment.file for segment in self.segments}
        if self.snapshot:
            files |= {self.snapshot.file, *(entry.file for entry in self.snapshot.entries)}
        return files

    def spans(self) -> Iterator[tuple[Segment, int | None]]:
        """Yields each segment with the position before which it ends."""
        ends = [*(segment.first for segment in self.segments[1:]), self.end]
        return zip(self.segments, ends, strict=False)

    def write(self, folder: Folder, file: str, sync: bool, guard: Callable[[], None]) -> None:
        """Replaces `file` atomically. `guard` runs just before the rename, and may raise."""
        data = {
            "snapshot": self.snapshot and self.snapshot.file,
            "segments": to_data(self.segments, list[Segment]),
            "end": self.end,
        }
        write_document(folder, file, "head", data, sync=sync, guard=guard)

    @classmethod
    def read(cls, folder: Folder, file: str) -> Self:
        data = _require(folder, file, "head")
        with parsing(f"{folder.path}/{file}"):
            segments = tuple(parse_record(item, Segment) for item in field(data, "segments", list))
            for segment in segments:
                _check_name(segment.file)
            end = None if data["end"] is None else field(data, "end", int)
            positions = [segment.first for segment in segments] + ([] if end is None else [end])
            if not segments or positions != sorted(positions):
                raise ValueError("the segments are not in order")
            if max(*positions, *(segment.salt for segment in segments)) >> 63:
                raise ValueError("a number is too large")
            if data["snapshot"] is None:
                return cls(None, segments, end)
            _check_name(field(data, "snapshot", str))
        return cls(StoredSnapshot.read(folder, data["snapshot"], positions[0]), segments, end)


def _require(folder: Folder, file: str, kind: str) -> dict[str, Any]:
    data = read_document(folder, file, kind)
    if data is None:
        raise missing(f"{folder.path}/{file}")
    return data


def _check_name(name: str) -> None:
    """Refuses a name that could lead out of the folder."""
    if not (name.isascii() and name.removesuffix(".json").replace("-", "").isalnum()):
        raise ValueError(f"{name!r:.80} is not the name of a file")
