"""The files of one shard: which are in use, which are spare, and which can go.

The head with the highest epoch is the truth. Files are written before a head names them, and
removed or reused only after a head has stopped naming them. An epoch writes only to files that it
made, so a replaced shard that is still alive cannot touch what its successor relies on. The one
exception is that it may cut off what follows the last record of a predecessor's segment.
"""

import bisect
import secrets
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import count

from ps.errors import Error, LimitError, StorageError
from ps.storage.chunks import remove_files
from ps.storage.fs.documents import write_document
from ps.storage.fs.folder import Folder
from ps.storage.fs.reserve import Reserve
from ps.storage.wal.manifest import LogManifest, StoredSnapshot
from ps.storage.wal.ownership import Ownership, epochs
from ps.storage.wal.segments import Segment, SegmentWriter


class Inventory:
    """Safe to use from the appending thread and a snapshot's thread at once."""

    def __init__(self, folder: Folder, epoch: int, sync: bool, reserve: Reserve) -> None:
        self.folder = folder
        self.sync = sync
        self.reserve = reserve
        self.log_budget = sys.maxsize  # The log's files grow beyond this only for a record.
        self.manifest = LogManifest()
        self.in_doubt = False  # the head on disk may differ from `head`
        self.owner = Ownership(folder, epoch)
        self._epoch = epoch
        self._serials = count(1)
        self._lock = threading.Lock()
        # Overwriting cached pages is several times cheaper than filling new ones.
        self._spare: dict[str, list[str]] = {"log": [], "chunk": []}
        self._sizes: dict[str, int] = {}  # Of the spare chunks, which are sorted by it.
        self._log_sizes: dict[str, int] = {}  # Of all segments, the spare ones too.
        self._log_ends: dict[str, int] = {}  # Where the records end, in segments with room left.
        self._unfinished: set[str] = set()  # the prefixes of snapshots being written
        heads = {e: file for file, e in epochs(folder, "head").items() if file.endswith(".json")}
        if max(heads, default=-1) >= epoch:
            raise self.owner.give_up()
        self._manifest_file = heads[max(heads)] if heads else None

    @property
    def log_footprint(self) -> int:
        with self._lock:
            return sum(self._log_sizes.values())

    @property
    def spare_chunk_bytes(self) -> int:
        with self._lock:
            return sum(self._sizes[file] for file in self._spare["chunk"])

    def load(self) -> None:
        """Takes over the predecessor's head."""
        with self.blaming_successor():
            if self._manifest_file is None:
                raise StorageError(
                    f"the shard's state is missing: {self.folder.path} has no head file; bring "
                    "it back (every node must see the same state_dir), or restore a checkpoint"
                )
            self.manifest = LogManifest.read(self.folder, self._manifest_file)
            if self.sync:  # the predecessor may have died before its last rename was durable
                self.folder.sync()
        self.sweep()  # a half-written snapshot may be what has filled the disk

    @contextmanager
    def blaming_successor(self) -> Iterator[None]:
        """Files that vanish because a successor has tidied up are not damage."""
        try:
            yield
        except StorageError:
            self.owner.check()
            raise

    def start_segment(self, first: int, needed: int, wanted: int) -> SegmentWriter:
        """Ends the log's last segment before record `first`, and adds one that has room."""
        segment = Segment(f"log-{self._next_prefix()}", secrets.randbits(63), first)
        writer = None
        with self._lock, self.blaming_successor():
            try:
                if not self._reuse("log", segment.file):
                    self.folder.write(segment.file, [])
                writer = SegmentWriter(segment, self.folder.open(segment.file), self.sync)
                self._extend(writer, needed, wanted)
                if self.sync:
                    self.folder.sync()
                kept = [old for old in self.manifest.segments if old.first < first]
                self._write(LogManifest(self.manifest.snapshot, (*kept, segment)))
            except Error:
                if writer:
                    writer.close()
                if not self.in_doubt:
                    self._remove([segment.file])
                raise
        return writer

    def end_segment(self, file: str, used: int) -> None:
        """Notes that a head has ended a segment, so the room after `used` bytes is free to take."""
        with self._lock, suppress(Error):
            if file not in self._log_sizes and file in self.manifest.files():  # a predecessor's
                with closing(self.folder.open(file)) as opened:
                    self._log_sizes[file] = opened.size()
            if self._log_sizes.get(file, 0) > used:
                self._log_ends[file] = used

    def extend(self, writer: SegmentWriter, needed: int, wanted: int) -> None:
        """Makes room for `needed` bytes, and for `wanted` if the disk and the budget allow."""
        with self._lock:
            self._extend(writer, needed, wanted)

    def trim_log(self) -> None:
        """Brings the log's files within the budget, as far as their records allow."""
        with self._lock:
            self._trim(self._excess(0), spares=True)

    def seal(self, end: int) -> None:
        """Ends the log before record `end`, until the next segment starts."""
        with self._lock, self.blaming_successor():
            self._write(replace(self.manifest, end=end))

    def begin_snapshot(self) -> str:
        """The prefix for its files, which are left alone until `end_snapshot`."""
        prefix = self._next_prefix()
        with self._lock:
            self._unfinished.add(prefix)
        return prefix

    def end_snapshot(self, prefix: str) -> None:
        with self._lock:
            self._unfinished.discard(prefix)

    def recycle_chunk(self, file: str, size: int) -> None:
        """Takes the smallest spare that is large enough, because resizing a file is slow."""
        with self._lock:
            spare = self._spare["chunk"]
            place = bisect.bisect_left(spare, size, key=self._sizes.__getitem__)
            place = min(place, len(spare) - 1)
            recycled = self._sizes[spare[place]] if spare else 0
            self._reuse("chunk", file, place)
        if recycled < size:
            self.reserve.hand_over(size - recycled)

    def install(self, snapshot: StoredSnapshot) -> bool:
        """Replaces the records before the snapshot. Returns False if a later one has already."""
        with self._lock, self.blaming_successor():
            old, first = self.manifest, snapshot.position
            if first < old.segments[0].first:
                return False
            segments = tuple(segment for segment in old.segments if segment.first >= first)
            self._write(LogManifest(snapshot, segments, old.end))
            retired = sorted(old.files() - self.manifest.files())
            for kind, spare in self._spare.items():
                own = [file for file in retired if file.startswith(f"{kind}-{self._epoch}-")]
                spare[:] = spare[:1] + own
            unused = self._log_sizes.keys() - self.manifest.files() - set(self._spare["log"])
            for file in unused:  # which the sweep that follows removes
                self._forget(file)
            entries = old.snapshot.entries if old.snapshot else []
            sizes = self._sizes | {entry.file: entry.bytes for entry in entries}
            self._sizes = {file: sizes[file] for file in self._spare["chunk"]}
            self._spare["chunk"].sort(key=sizes.__getitem__)
        return True

    def with_space(self, action: Callable[[], object]) -> None:
        """Runs `action`, and again without the log's unused room if the disk is full.

        Spare chunks and the reserve stay: with them, a snapshot can still end the shortage.
        """
        try:
            action()
        except LimitError:
            self.owner.check()
            with self._lock:
                if not (self._log_ends or self._spare["log"]):
                    raise
                self._trim(sys.maxsize, spares=True)
            action()

    def with_reserve(self, action: Callable[[], object], *, large: bool = False) -> None:
        """`with_space`, and then with room from the reserve."""
        self.reserve.spend(lambda: self.with_space(action), large=large)

    def sweep(self, *, spares: bool = False) -> None:
        """Removes the files that nothing needs. One that resists waits for the next sweep."""
        with suppress(StorageError):
            found = epochs(self.folder)
            with self._lock:
                if self.in_doubt:
                    return
                if spares:
                    self._spare = {kind: [] for kind in self._spare}
                needed = {self._manifest_file, *self.manifest.files()}.union(*self._spare.values())
                busy = [f"{kind}-{p}" for p in self._unfinished for kind in ("chunk", "snapshot")]
            # These names never come back, unlike those of this epoch's owner file and drafts.
            skipped = ("owner-", f"head-{self._epoch}.", *busy)
            unused = [
                file
                for file, epoch in found.items()
                if epoch <= self._epoch and file not in needed and not file.startswith(skipped)
            ]
            self.owner.check()
            remove_files(self.folder, unused)

    def _next_prefix(self) -> str:
        return f"{self._epoch}-{next(self._serials):06}"

    def _reuse(self, kind: str, file: str, place: int = -1) -> bool:
        if not self._spare[kind]:
            return False
        spare = self._spare[kind].pop(place)
        self._forget(spare)
        try:
            self.folder.rename(spare, file)
        except StorageError:  # nothing depends on a spare file, so it may have been removed
            return False
        return True

    def _remove(self, files: list[str]) -> None:
        for file in files:
            self._forget(file)
        remove_files(self.folder, files)

    def _forget(self, file: str) -> None:
        self._log_sizes.pop(file, None)
        self._log_ends.pop(file, None)

    def _extend(self, writer: SegmentWriter, needed: int, wanted: int) -> None:
        file = writer.segment.file
        self._log_sizes[file] = writer.allocated
        if needed > writer.room:
            self._trim(self._excess(needed - writer.room), spares=True)
        if wanted > writer.room:  # A spare segment is worth more than room that may not be used.
            wanted -= self._trim(self._excess(wanted - writer.room), spares=False)
        writer.allocate(needed, wanted)
        self._log_sizes[file] = writer.allocated

    def _excess(self, growth: int) -> int:
        return sum(self._log_sizes.values()) + growth - self.log_budget

    def _trim(self, size: int, *, spares: bool) -> int:
        """Frees `size` bytes of the log's files that hold no record. Returns how many it lacks."""
        while size > 0 and self._log_ends:
            file, used = self._log_ends.popitem()
            with suppress(Error), closing(self.folder.open(file)) as opened:
                opened.truncate(used)
                size -= self._log_sizes[file] - used
                self._log_sizes[file] = used
        while size > 0 and spares and self._spare["log"]:
            file = self._spare["log"].pop(0)
            size -= self._log_sizes.get(file, 0)
            self._remove([file])
        return max(size, 0)

    def _write(self, manifest: LogManifest) -> None:
        renaming = False

        def guard() -> None:
            nonlocal renaming
            self.owner.check()
            renaming = True

        file = f"head-{self._epoch}.json"
        try:
            write_document(
                self.folder, file, "head", manifest.to_json(), sync=self.sync, guard=guard
            )
        except Error:
            self.in_doubt |= renaming
            raise
        self.manifest, self._manifest_file, self.in_doubt = manifest, file, False
