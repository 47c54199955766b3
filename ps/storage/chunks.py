"""Rows on disk: one safetensors file per chunk, with its checksum kept by whoever lists it."""

import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import xxhash
from numpy.typing import NDArray

from ps.errors import Error
from ps.protocol.catalog import ChunkEntry
from ps.storage import tensors
from ps.storage.fs.documents import VERSION, parse_record
from ps.storage.fs.failures import NoAnswerError, damaged, missing
from ps.storage.fs.folder import Folder

_FILE = re.compile(r"chunk-(?P<prefix>[\w.-]+)-\d{4}-\d{6,}\.safetensors", re.ASCII)
ATTACHMENT = "attachment"  # A chunk of this kind has a worker's bytes, and belongs to no name.
WORTH_A_THREAD = 1 << 20  # A chunk of at least this many bytes is worth handing to a thread.
_SYNCED_AT_ONCE = 8  # So many files are synced between two signs of progress.


@dataclass(frozen=True)
class Chunk:
    """Part of the parameter `name`, as the tensors of one file."""

    name: str
    kind: str  # It is "rows", "range", "deleted", or a kind that only the shard understands.
    tensors: dict[str, NDArray[Any]]

    @property
    def rows(self) -> int:
        counted = self.tensors.get("ids", self.tensors.get("w"))
        return 0 if counted is None else len(counted)


def parse_entry(data: dict[str, Any]) -> ChunkEntry:
    """Reads one entry of a manifest's list of chunks."""
    entry = parse_record(data, ChunkEntry)
    if prefix_of(entry.file) is None:  # This also keeps the file inside its folder.
        raise ValueError(f"{entry.file!r:.80} is not the name of a chunk")
    return entry


def prefix_of(file: str) -> str | None:
    """Returns the prefix that a chunk's file was written with, or None for any other file."""
    match = _FILE.fullmatch(file)
    return match["prefix"] if match else None


class ChunkWriter:
    """Writes one shard's chunks of a snapshot or checkpoint, and lists them for its manifest.

    `recycle(name, size)` is called before a file is written, and may move an old file to that name.
    """

    def __init__(
        self,
        folder: Folder,
        prefix: str,
        shard: int,
        sync: bool,
        recycle: Callable[[str, int], None] | None = None,
    ) -> None:
        self._folder = folder
        self._stem = f"chunk-{prefix}-{shard:04}"
        self._shard = shard
        self._sync = sync
        self._recycle = recycle
        self._recycled = ""
        self._entries: list[ChunkEntry] = []
        if prefix_of(self._next_file()) != prefix:
            raise ValueError(f"{prefix!r} cannot be part of a file name")

    def write(self, chunk: Chunk) -> None:
        metadata = {"version": str(VERSION), "name": chunk.name, "kind": chunk.kind}
        parts = tensors.parts(chunk.tensors, metadata)
        digest = xxhash.xxh3_64()
        for part in parts:
            digest.update(part.data)
        file, size = self._next_file(), sum(map(len, parts))
        if self._recycle and file != self._recycled:  # A second attempt keeps the first's file.
            self._recycle(file, size)
            self._recycled = file
        self._folder.write(file, parts, will_sync=self._sync)
        self._entries.append(
            ChunkEntry(
                file, chunk.name, chunk.kind, self._shard, chunk.rows, size, digest.hexdigest()
            )
        )

    def finish(self, progress: Callable[[], None] = lambda: None) -> list[ChunkEntry]:
        """Syncs the files if that was asked for, calling `progress` as it goes, and lists them."""
        files = [entry.file for entry in self._entries] if self._sync else []
        for start in range(0, len(files), _SYNCED_AT_ONCE):
            self._folder.sync(files[start : start + _SYNCED_AT_ONCE])
            progress()
        return list(self._entries)

    def abort(self) -> None:
        """Removes what was written, as far as that is possible. Never raises."""
        remove_files(self._folder, [self._next_file(), *(entry.file for entry in self._entries)])
        self._entries = []

    def _next_file(self) -> str:
        return f"{self._stem}-{len(self._entries):06}.safetensors"


def remove_files(folder: Folder, files: Sequence[str]) -> None:
    """Removes the files that it can, and stops if the store does not answer. Never raises."""
    for file in files:
        try:
            folder.remove(file)
        except NoAnswerError:
            return
        except Error:
            continue


def read_chunks(folder: Folder, entries: Sequence[ChunkEntry]) -> Iterator[Chunk]:
    """Yields the chunks in order. A large one is read while the caller uses the one before."""
    with ThreadPoolExecutor(1, "shardwell-read") as reader:
        ahead: Future[Chunk] | None = None
        for entry, following in zip_longest(entries, entries[1:]):
            chunk = ahead.result() if ahead else read_chunk(folder, entry)
            large = following and following.bytes >= WORTH_A_THREAD
            ahead = reader.submit(read_chunk, folder, following) if large else None
            yield chunk


def read_chunk(folder: Folder, entry: ChunkEntry) -> Chunk:
    """Reads a chunk, and raises `StorageError` unless it matches its entry."""
    path = f"{folder.path}/{entry.file}"
    data = folder.read_once(entry.file)
    if data is None:
        raise missing(path)
    if len(data) != entry.bytes:
        raise damaged(path, f"it has {len(data)} bytes instead of {entry.bytes}")
    if xxhash.xxh3_64_hexdigest(data.data) != entry.checksum:
        raise damaged(path, "its checksum does not match")
    try:
        chunk = Chunk(entry.name, entry.kind, tensors.views(data))
        rows = chunk.rows
    except (ValueError, TypeError) as error:
        raise damaged(path, f"it is not a chunk in safetensors format ({error})") from error
    if rows != entry.rows:
        raise damaged(path, f"it has {rows} rows instead of {entry.rows}")
    return chunk
