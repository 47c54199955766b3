"""The files of one shard: which are in use, which are spare, and which can go.

The head with the highest epoch is the truth. Files are written before a head names them, and
removed or reused only after a head has stopped naming them. An epoch writes only to files that it
made, so a replaced shard that is still alive cannot touch what its successor relies on.
"""

import bisect
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count

from ps.errors import Error, LimitError, StorageError
from ps.storage.documents import write_document
from ps.storage.folder import Folder
from ps.storage.head import Head, Snapshot
from ps.storage.ownership import Ownership, epochs
from ps.storage.segments import Segment, SegmentWriter


class Inventory:
    """Safe to use from the appending thread and a snapshot's thread at once."""

    def __init__(self, folder: Folder, epoch: int, sync: bool) -> None:
        self.folder = folder
        self.sync = sync
        self.head = Head()
        self.in_doubt = False  # the head on disk may differ from `head`
        self.owner = Ownership(folder, epoch)
        self._epoch = epoch
        self._serials = count(1)
        self._lock = threading.Lock()
        # Overwriting cached pages is several times cheaper than filling new ones.
        self._spare: dict[str, list[str]] = {"log": [], "chunk": []}
        self._sizes: dict[str, int] = {}  # Of the spare chunks, which are sorted by it.
        self._unfinished: set[str] = set()  # the prefixes of snapshots being written
        heads = {e: file for file, e in epochs(folder, "head").items() if file.endswith(".json")}
        if max(heads, default=-1) >= epoch:
            raise self.owner.give_up()
        self._head_file = heads[max(heads)] if heads else None

    def load(self) -> None:
        """Takes over the predecessor's head."""
        with self.blaming_successor():
            if self._head_file is None:
                raise StorageError(
                    f"the shard's state is missing: {self.folder.path} has no head file; bring "
                    "it back (every node must see the same state_dir), or restore a checkpoint"
                )
            self.head = Head.read(self.folder, self._head_file)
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
                writer.allocate(needed, wanted)
                if self.sync:
                    self.folder.sync()
                kept = [old for old in self.head.segments if old.first < first]
                self._write(Head(self.head.snapshot, (*kept, segment)))
            except Error:
                if writer:
                    writer.close()
                if not self.in_doubt:
                    self._remove([segment.file])
                raise
        return writer

    def seal(self, end: int) -> None:
        """Ends the log before record `end`, until the next segment starts."""
        with self._lock, self.blaming_successor():
            self._write(replace(self.head, end=end))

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
            self._reuse("chunk", file, min(place, len(spare) - 1))

    def install(self, snapshot: Snapshot, first: int) -> bool:
        """Replaces the records before `first`. False if a later snapshot has already."""
        with self._lock, self.blaming_successor():
            old = self.head
            if first < old.segments[0].first:
                return False
            segments = tuple(segment for segment in old.segments if segment.first >= first)
            self._write(Head(snapshot, segments, old.end))
            retired = sorted(old.files() - self.head.files())
            for kind, spare in self._spare.items():
                own = [file for file in retired if file.startswith(f"{kind}-{self._epoch}-")]
                spare[:] = spare[:1] + own
            entries = old.snapshot.entries if old.snapshot else []
            sizes = self._sizes | {entry.file: entry.bytes for entry in entries}
            self._sizes = {file: sizes[file] for file in self._spare["chunk"]}
            self._spare["chunk"].sort(key=sizes.__getitem__)
        return True

    def with_space(self, action: Callable[[], None]) -> None:
        """Runs `action`, and again without the spare segments if the disk is full.

        Spare chunks stay: with them, a snapshot can still be written and end the shortage.
        """
        try:
            action()
        except LimitError:
            with self._lock:
                spare, self._spare["log"] = self._spare["log"], []
            if not spare:
                raise
            self.owner.check()
            self._remove(spare)
            action()

    def sweep(self, *, spares: bool = False) -> None:
        """Removes the files that nothing needs. One that resists waits for the next sweep."""
        with suppress(StorageError):
            found = epochs(self.folder)
            with self._lock:
                if self.in_doubt:
                    return
                if spares:
                    self._spare = {kind: [] for kind in self._spare}
                needed = {self._head_file, *self.head.files()}.union(*self._spare.values())
                busy = [f"{kind}-{p}" for p in self._unfinished for kind in ("chunk", "snapshot")]
            # These names never come back, unlike those of this epoch's owner file and drafts.
            skipped = ("owner-", f"head-{self._epoch}.", *busy)
            unused = [
                file
                for file, epoch in found.items()
                if epoch <= self._epoch and file not in needed and not file.startswith(skipped)
            ]
            self.owner.check()
            self._remove(unused)

    def _next_prefix(self) -> str:
        return f"{self._epoch}-{next(self._serials):06}"

    def _reuse(self, kind: str, file: str, place: int = -1) -> bool:
        if not self._spare[kind]:
            return False
        try:
            self.folder.rename(self._spare[kind].pop(place), file)
        except StorageError:  # nothing depends on a spare file, so it may have been removed
            return False
        return True

    def _remove(self, files: list[str]) -> None:
        for file in files:
            with suppress(Error):
                self.folder.remove(file)

    def _write(self, head: Head) -> None:
        renaming = False

        def guard() -> None:
            nonlocal renaming
            self.owner.check()
            renaming = True

        file = f"head-{self._epoch}.json"
        try:
            write_document(self.folder, file, "head", head.to_json(), sync=self.sync, guard=guard)
        except Error:
            self.in_doubt |= renaming
            raise
        self.head, self._head_file, self.in_doubt = head, file, False
