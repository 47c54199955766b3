"""The documents that say which files make up a shard's state."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any, Self

from ps.protocol.catalog import ChunkEntry
from ps.storage.chunks import Chunk, parse_entry, read_chunks
from ps.storage.fs.documents import field, read_document, write_document
from ps.storage.fs.failures import missing, parsing
from ps.storage.fs.folder import Folder
from ps.storage.wal.segments import Segment


@dataclass(frozen=True)
class StoredSnapshot:
    folder: Folder
    file: str
    position: int
    state: dict[str, Any]
    entries: list[ChunkEntry]
    reading: Callable[[], AbstractContextManager[None]] = nullcontext  # explains a failed read

    def chunks(self) -> Iterator[Chunk]:
        """In the order written."""
        with self.reading():
            yield from read_chunks(self.folder, self.entries)

    def write(self, sync: bool) -> None:
        data = {"state": self.state, "chunks": [entry.to_json() for entry in self.entries]}
        write_document(self.folder, self.file, "snapshot", data, sync=sync)

    @classmethod
    def read(cls, folder: Folder, file: str, position: int) -> Self:
        data = _require(folder, file, "snapshot")
        with parsing(f"{folder.path}/{file}"):
            entries = [parse_entry(entry) for entry in field(data, "chunks", list)]
            return cls(folder, file, position, field(data, "state", dict), entries)


@dataclass(frozen=True)
class LogManifest:
    """A snapshot and the log that follows it. Each segment ends where the next begins."""

    snapshot: StoredSnapshot | None = None
    segments: tuple[Segment, ...] = ()
    end: int | None = None  # where the last segment ends; None while it is being written

    def files(self) -> set[str]:
        files = {segment.file for segment in self.segments}
        if self.snapshot:
            files |= {self.snapshot.file, *(entry.file for entry in self.snapshot.entries)}
        return files

    def spans(self) -> Iterator[tuple[Segment, int | None]]:
        ends = [*(segment.first for segment in self.segments[1:]), self.end]
        return zip(self.segments, ends, strict=False)

    def to_json(self) -> dict[str, Any]:
        return {
            "snapshot": self.snapshot and self.snapshot.file,
            "segments": [asdict(segment) for segment in self.segments],
            "end": self.end,
        }

    @classmethod
    def read(cls, folder: Folder, file: str) -> Self:
        data = _require(folder, file, "head")
        with parsing(f"{folder.path}/{file}"):
            segments = tuple(
                Segment(_file(item, "file"), field(item, "salt", int), field(item, "first", int))
                for item in field(data, "segments", list)
            )
            end = None if data["end"] is None else field(data, "end", int)
            numbers = [segment.first for segment in segments] + ([] if end is None else [end])
            if not segments or numbers != sorted(numbers):
                raise ValueError("the segments are not in order")
            if max(*numbers, *(segment.salt for segment in segments)) >> 63:
                raise ValueError("a number is too large")
            snapshot = None if data["snapshot"] is None else _file(data, "snapshot")
        stored = StoredSnapshot.read(folder, snapshot, segments[0].first) if snapshot else None
        return cls(stored, segments, end)


def _require(folder: Folder, file: str, kind: str) -> dict[str, Any]:
    data = read_document(folder, file, kind)
    if data is None:
        raise missing(f"{folder.path}/{file}")
    return data


def _file(data: dict[str, Any], key: str) -> str:
    name: str = field(data, key, str)
    if not (name.isascii() and name.removesuffix(".json").replace("-", "").isalnum()):
        raise ValueError(f"{name!r:.80} is not the name of a file")
    return name
