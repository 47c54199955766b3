"""Finds out which rows a table has, and reads them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Floats, Ints
from ps.client.directory import Directory
from ps.errors import ConflictError
from ps.kernels.routing.dividing import divide
from ps.layout import BUCKET_HASHES, BUCKETS
from ps.protocol.caller import Caller, MapChanged
from ps.protocol.catalog import Entry, replaced_name
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Message
from ps.protocol.payloads import cut_stored_rows
from ps.protocol.scans import ScanBatch, ScanPlan
from ps.protocol.v1.ps_pb2 import ListIds, ReadRows, Request
from ps.protocol.view import View

_IDS_AT_ONCE = 1 << 22


class ScanCursor(NamedTuple):
    """How far a scan has got in each bucket, which no restart or move can make untrue."""

    buckets: list[int]  # These are yet to be finished.
    first: int  # The first of them is done below this hash.

    @classmethod
    def before(cls, buckets: Iterable[int]) -> "ScanCursor":
        ordered = sorted(set(buckets))
        return cls(ordered, ordered[0] * BUCKET_HASHES if ordered else 0)

    def after(self, page: "IdPage") -> "ScanCursor":
        begun, rest = divmod(page.last + 1, BUCKET_HASHES)
        reached = {bucket for bucket in page.buckets if bucket * BUCKET_HASHES <= page.last}
        others = self.before(set(self.buckets) - reached)
        return ScanCursor([begun, *others.buckets], page.last + 1) if rest else others


class IdPage(NamedTuple):
    """The ids that have rows in some buckets, with a hash from `first` to `last`."""

    ids: Ints
    buckets: list[int]
    first: int
    last: int


class RowReader:
    """Reads only the rows that are stored. It is for one thread at a time."""

    def __init__(
        self, caller: Caller, directory: Directory, deadline: Callable[[], Deadline]
    ) -> None:
        self._caller, self._directory, self._deadline = caller, directory, deadline

    def contains(self, entry: Entry, ids: Ints) -> NDArray[np.bool_]:
        flat, found = ids.reshape(-1), np.zeros(ids.size, np.bool_)
        for start in range(0, len(flat), _IDS_AT_ONCE):
            piece = slice(start, start + _IDS_AT_ONCE)
            for places, stored, _ in self.read(entry, flat[piece], (), across_restores=True):
                found[piece][places] = stored
        return found.reshape(ids.shape)

    def scan(self, entry: Entry, plan: ScanPlan) -> Iterator[ScanBatch]:
        """Lists the ids a range of hashes at a time, and reads those rows that are still there.

        Other calls may use the client between two batches.
        """
        cursor = ScanCursor.before(range(BUCKETS))
        while cursor.buckets:
            page = self.list_next(entry, cursor)
            for start in range(0, len(page.ids), plan.batch_rows):
                yield from self._batches(entry, plan, page.ids[start : start + plan.batch_rows])
            cursor = cursor.after(page)

    def list_next(self, entry: Entry, cursor: ScanCursor) -> IdPage:
        """Asks the owner of the cursor's first bucket for the next range of hashes."""
        buckets, first = cursor
        deadline = self._deadline()
        while True:
            layout = self._view(entry).layout
            shard = layout.owners[buckets[0]]
            own = [b for b in buckets if layout.owners[b] == shard and b >= buckets[0]]
            request = Request(list_ids=ListIds(name=entry.spec.name, buckets=own, first_hash=first))
            with contextlib.suppress(MapChanged):
                messages = {shard: Message(request.SerializeToString())}
                reply, payload = self._caller.exchange(layout.version, messages, deadline)[shard]
                return IdPage(payload.view(np.int64).copy(), own, first, reply.last_hash)

    def _batches(self, entry: Entry, plan: ScanPlan, ids: Ints) -> list[ScanBatch]:
        """Returns a batch from each shard that has any. They share no memory with a link."""
        batches = []
        for places, stored, values in self.read(entry, ids, plan.columns):
            own, columns = ids[places][stored], []
            for column in plan.columns:
                width = plan.spec.columns[column]
                columns.append(values[: len(own) * width].reshape(-1, width).copy())
                values = values[len(own) * width :]
            if len(own):
                batches.append(plan.batch(own, columns))
        return batches

    def read(
        self, entry: Entry, ids: Ints, columns: Sequence[str], across_restores: bool = False
    ) -> list[tuple[Ints, NDArray[np.bool_], Floats]]:
        """Returns for each shard the places of its ids, which have rows, and their columns.

        The arrays are valid until the client's next call.
        """
        body = Request(
            read_rows=ReadRows(name=entry.spec.name, columns=columns)
        ).SerializeToString()
        deadline = self._deadline()
        while True:
            layout = self._view(entry, across_restores).layout
            places = divide(layout, ids)
            messages = {s: Message(body, ids[own].view(np.uint8)) for s, own in places.items()}
            with contextlib.suppress(MapChanged):
                answers = self._caller.exchange(layout.version, messages, deadline)
                return [
                    (own, *cut_stored_rows(answers[s].payload, len(messages[s].payload) // 8))
                    for s, own in places.items()
                ]

    def _view(self, entry: Entry, across_restores: bool = False) -> View:
        """Returns the current view, unless its rows are no longer those of `entry`."""
        view, name = self._directory.view, entry.spec.name
        now = view.entries[name]
        if now.created != entry.created:
            raise replaced_name(name)
        changed = now.restored != entry.restored or now.spec.columns != entry.spec.columns
        if changed and not across_restores:
            raise ConflictError(
                f"{name!r} was restored or altered during the scan; call client.scan again"
            )
        return view
