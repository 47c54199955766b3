"""The files of one shard: which are in use, which are spare, and which can go.

The manifest (`head-<epoch>.json`) with the highest epoch is the truth. Files are written before a
manifest names them, and removed or reused only after a manifest has stopped naming them. An epoch
writes only to files that it made, so a replaced shard that is still alive cannot touch what its
successor relies on. The one exception is that an epoch may cut off what follows the last record of
a predecessor's segment.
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
from ps.storage.fs.folder import Folder
from ps.storage.fs.reserve import Reserve
from ps.storage.wal.manifest import LogManifest, StoredSnapshot
from ps.storage.wal.ownership import Ownership, epochs
from ps.storage.wal.segments import Segment, SegmentWriter


class Inventory:
    """Creates, recycles and removes a log's files, and keeps the manifest that names them.

    The log's writer and a snapshot's thread may use it at once.
    """

    def __init__(self, folder: Folder, epoch: int, sync: bool, reserve: Reserve) -> None:
        self.folder = folder
        self.sync = sync
        self.reserve = reserve
        self.log_budget = sys.maxsize  # The log's files grow beyond this only for a record.
        self.owner = Ownership(folder, epoch)
        self._epoch = epoch
        self._serials = count(1)
        # `_lock` guards all fields below. `manifest` and `in_doubt` may be read without it.
        self._lock = threading.Lock()
        self.manifest = LogManifest()
        self.in_doubt = False  # After a failed write, the manifest on disk may not be `manifest`.
        # Retired files are kept for reuse, because overwriting cached pages is several times
        # cheaper than filling new ones. The spare chunks are sorted by size.
        self._spare: dict[str, list[str]] = {"log": [], "chunk": []}
        self._recycles = True
        self._spare_chunk_sizes: dict[str, int] = {}
        self._segment_sizes: dict[str, int] = {}  # It includes the spare segments.
        # For each ended segment that has room left, this is the byte at which its records end.
        self._segment_ends: dict[str, int] = {}
        self._unfinished: set[str] = set()  # These are the prefixes of snapshots being written.
        found = epochs(folder, "head")
        manifests = {other: file for file, other in found.items() if file.endswith(".json")}
        if max(manifests, default=-1) >= epoch:
            raise self.owner.give_up()
        self._manifest_file = manifests[max(manifests)] if manifests else None

    @property
    def log_footprint(self) -> int:
        """The disk space that the segments take, with their unused room and the spare ones."""
        with self._lock:
            return sum(self._segment_sizes.values())

    @property
    def spare_chunk_bytes(self) -> int:
        with self._lock:
            return sum(self._spare_chunk_sizes[file] for file in self._spare["chunk"])

    def load(self) -> None:
        """Takes over the predecessor's manifest."""
        with self.blaming_successor():
            if self._manifest_file is None:
                raise StorageError(
                    f"the shard's state is missing: {self.folder.path} has no head file; bring "
                    "it back (every node must see the same state_dir), or restore a checkpoint"
                )
            self.manifest = LogManifest.read(self.folder, self._manifest_file)
            if self.sync:  # The predecessor may have died before its last rename was durable.
                self.folder.sync()
        self.sweep()  # A half-written snapshot may be what has filled the disk.

    @contextmanager
    def blaming_successor(self) -> Iterator[None]:
        """Turns a `StorageError` into `FencedError` if a successor may have removed the file."""
        try:
            yield
        except StorageError:
            self.owner.check()
            raise

    def start_segment(self, first: int, needed: int, wanted: int) -> SegmentWriter:
        """Ends the last segment before position `first`, and adds one with room as in `extend`."""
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
        """Notes that the manifest has ended a segment, which frees its room after `used` bytes."""
        with self._lock, suppress(Error):
            # A predecessor's segment has not been measured yet.
            if file not in self._segment_sizes and file in self.manifest.files():
                with closing(self.folder.open(file)) as opened:
                    self._segment_sizes[file] = opened.size()
            if self._segment_sizes.get(file, 0) > used:
                self._segment_ends[file] = used

    def extend(self, writer: SegmentWriter, needed: int, wanted: int) -> None:
        """Makes room for `needed` bytes, and for `wanted` if the disk and the budget allow."""
        with self._lock:
            self._extend(writer, needed, wanted)

    def trim_log(self) -> None:
        """Brings the log's files within the budget, as far as their records allow."""
        with self._lock:
            self._trim(self._excess(0), spares=True)

    def seal(self, end: int) -> None:
        """Ends the log before position `end`, until the next segment starts."""
        with self._lock, self.blaming_successor():
            self._write(replace(self.manifest, end=end))

    def begin_snapshot(self) -> str:
        """Returns a prefix for a snapshot's files, which no sweep removes until `end_snapshot`."""
        prefix = self._next_prefix()
        with self._lock:
            self._unfinished.add(prefix)
        return prefix

    def end_snapshot(self, prefix: str) -> None:
        with self._lock:
            self._unfinished.discard(prefix)

    def recycle_chunk(self, file: str, size: int) -> None:
        """Renames a spare chunk to `file`, and frees from the reserve what that lacks of `size`.

        It takes the smallest spare that is large enough, because resizing a file is slow.
        """
        with self._lock:
            spare = self._spare["chunk"]
            place = bisect.bisect_left(spare, size, key=self._spare_chunk_sizes.__getitem__)
            place = min(place, len(spare) - 1)
            recycled = self._spare_chunk_sizes[spare[place]] if spare else 0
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
                spare[:] = spare[:1] + own if self._recycles else []
            unused = self._segment_sizes.keys() - self.manifest.files() - set(self._spare["log"])
            for file in unused:  # The sweep that follows removes them.
                self._forget(file)
            entries = old.snapshot.entries if old.snapshot else []
            sizes = self._spare_chunk_sizes | {entry.file: entry.bytes for entry in entries}
            self._spare_chunk_sizes = {file: sizes[file] for file in self._spare["chunk"]}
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
                if not (self._segment_ends or self._spare["log"]):
                    raise
                self._trim(sys.maxsize, spares=True)
            action()

    def with_reserve(self, action: Callable[[], object], *, large: bool = False) -> None:
        """Runs `action` as `with_space` does, and then again with room from the reserve."""
        self.reserve.spend(lambda: self.with_space(action), large=large)

    def sweep(self, *, spares: bool = False) -> None:
        """Removes the files that nothing needs, and with `spares` the spare ones too.

        A file that cannot be removed waits for the next sweep.
        """
        with suppress(StorageError):
            found = epochs(self.folder)
            with self._lock:
                if self.in_doubt:
                    return
                if spares:
                    self._spare = {kind: [] for kind in self._spare}
                needed = {self._manifest_file, *self.manifest.files()}.union(*self._spare.values())
                busy = [f"{kind}-{p}" for p in self._unfinished for kind in ("chunk", "snapshot")]
            # The files are removed without the lock, which is safe only for names that are never
            # used again. Those of owner files, and of this epoch's manifest and its draft, are.
            skipped = ("owner-", f"head-{self._epoch}.", *busy)
            unused = [
                file
                for file, epoch in found.items()
                if epoch <= self._epoch and file not in needed and not file.startswith(skipped)
            ]
            self.owner.check()
            remove_files(self.folder, unused)

    def set_recycling(self, recycles: bool) -> None:
        """While this is off, a new file is never an old one, and so holds no earlier data."""
        with self._lock:
            self._recycles = recycles
            if not recycles:
                for file in self._spare["log"]:
                    self._forget(file)
                self._spare = {kind: [] for kind in self._spare}

    def purge(self) -> None:
        """Durably removes every file that the manifest does not name, or raises.

        Recycling must be off, and no snapshot under way.
        """
        with self._lock, self.blaming_successor():
            self._write(self.manifest)  # This settles any doubt about the one on disk.
            self.folder.sync([*sorted(self.manifest.files()), f"head-{self._epoch}.json"])
            needed = {self._manifest_file, *self.manifest.files()}
            for file, epoch in epochs(self.folder).items():
                if epoch <= self._epoch and file not in needed and not file.startswith("owner-"):
                    self._forget(file)
                    self.folder.remove(file)
            self.folder.sync()
        self.owner.check()

    def _next_prefix(self) -> str:
        return f"{self._epoch}-{next(self._serials):06}"

    def _reuse(self, kind: str, file: str, place: int = -1) -> bool:
        """Renames a spare file to `file`. Returns False if there is none."""
        if not self._spare[kind]:
            return False
        spare = self._spare[kind].pop(place)
        self._forget(spare)
        try:
            self.folder.rename(spare, file)
        except StorageError:  # Nothing depends on a spare file, so it may have been removed.
            return False
        return True

    def _remove(self, files: list[str]) -> None:
        for file in files:
            self._forget(file)
        remove_files(self.folder, files)

    def _forget(self, file: str) -> None:
        self._segment_sizes.pop(file, None)
        self._segment_ends.pop(file, None)

    def _extend(self, writer: SegmentWriter, needed: int, wanted: int) -> None:
        file = writer.segment.file
        self._segment_sizes[file] = writer.allocated
        if needed > writer.room:
            self._trim(self._excess(needed - writer.room), spares=True)
        if wanted > writer.room:  # A spare segment is worth more than room that may not be used.
            wanted -= self._trim(self._excess(wanted - writer.room), spares=False)
        writer.allocate(needed, wanted)
        self._segment_sizes[file] = writer.allocated

    def _excess(self, growth: int) -> int:
        """Returns by how much the segments would exceed the budget after growing by `growth`."""
        return sum(self._segment_sizes.values()) + growth - self.log_budget

    def _trim(self, size: int, *, spares: bool) -> int:
        """Frees `size` bytes of the log's files that hold no record. Returns how many it lacks."""
        while size > 0 and self._segment_ends:
            file, used = self._segment_ends.popitem()
            with suppress(Error), closing(self.folder.open(file)) as opened:
                opened.truncate(used)
                size -= self._segment_sizes[file] - used
                self._segment_sizes[file] = used
        while size > 0 and spares and self._spare["log"]:
            file = self._spare["log"].pop(0)
            size -= self._segment_sizes.get(file, 0)
            self._remove([file])
        return max(size, 0)

    def _write(self, manifest: LogManifest) -> None:
        """Replaces the manifest. A failure from the rename on leaves it in doubt."""
        renaming = False

        def guard() -> None:
            nonlocal renaming
            self.owner.check()
            renaming = True

        file = f"head-{self._epoch}.json"
        try:
            manifest.write(self.folder, file, self.sync, guard)
        except BaseException:
            self.in_doubt |= renaming
            raise
        self.manifest, self._manifest_file, self.in_doubt = manifest, file, False
