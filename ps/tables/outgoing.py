"""Tracks which rows of one table a move has yet to send, while pushes go on."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Ints
from ps.kernels.index.hash_index import HashIndex, stored_slots
from ps.kernels.unsafe.arena import Arena
from ps.layout import Layout, buckets_of
from ps.protocol.spec import Spec
from ps.storage.chunks import Chunk
from ps.tables.store import RECORD_BYTES

WINDOW_SLOTS = 1 << 18  # One `read` looks at no more slots than this.

# A slot's mark is 0 if its row stays. Otherwise it has the row's taker above these two flags: the
# taker has some version of the row, and the taker lacks the current one.
_COPIED, _UNSENT = 1, 2
_TAKER_SHIFT = 2
_ID_BYTES = 8


class OutgoingRows:
    """Reads the rows that leave a table, and reads again those that change afterwards.

    Each taker has a sweep that goes round the slots. Slots are marked only when a sweep first
    reaches them, so neither the start of a move nor a new row costs a push anything.
    """

    def __init__(
        self,
        spec: Spec,
        index: HashIndex,
        owned: NDArray[np.bool_],
        target: Layout,
        shard: int,
        export: Callable[[Ints], Chunk],
        on_close: Callable[["OutgoingRows"], None],
    ) -> None:
        self._name, self._row_bytes = spec.qualified_name, spec.row_bytes + RECORD_BYTES
        self._index, self._export, self._on_close = index, export, on_close
        leaving = owned & (target.owner_array != shard)
        first_marks = np.where(leaving, target.owner_array << _TAKER_SHIFT | _UNSENT, 0)
        self._first_marks: NDArray[np.uint16] = first_marks.astype(np.uint16)  # One per bucket.
        self._leaving_share = int(leaving.sum()) / max(int(owned.sum()), 1)
        self._arena = Arena()
        self._marked = 0  # So many of the first slots have a mark.
        self._unsent = np.zeros(target.shards, np.int64)  # The marks with that flag, by taker.
        self._deleted: dict[int, list[Ints]] = defaultdict(list)  # Takers have yet to drop these.
        self._marked_bytes = 0  # The size of both.
        self._positions: dict[int, int] = defaultdict(int)  # The next slot of each taker's sweep.

    @property
    def backlog(self) -> int:
        """The bytes that have yet to be sent. Those of slots with no mark are an estimate."""
        unmarked = (len(self._index) - self._marked) * self._leaving_share
        return self._marked_bytes + int(unmarked * self._row_bytes)

    def has_more(self, taker: int) -> bool:
        """Returns False if the taker's copy is up to date once it has all that has been read."""
        return bool(self._marked < len(self._index) or self._unsent[taker] or self._deleted[taker])

    def before_write(self, slots: Ints) -> None:
        """Slots may repeat, and are negative for rows that do not exist."""
        marks = self._marks
        slots = slots[(slots >= 0) & (slots < self._marked)]
        current = stored_slots(slots[marks.take(slots) & (_COPIED | _UNSENT) == _COPIED])
        marks[current] |= _UNSENT
        self._count(marks[current], 1)

    def before_removal(self, slots: Ints, movers: Ints) -> None:
        """The rows at `movers` will take the places of the first `slots`."""
        marks, gone = self._marks, slots[slots < self._marked]
        self._count(marks[gone], -1)
        copied = gone[marks[gone] & _COPIED != 0]
        takers = marks[copied] >> _TAKER_SHIFT
        for taker in np.unique(takers).tolist():
            self._deleted[taker].append(self._index.ids[copied[takers == taker]])
        self._marked_bytes += len(copied) * _ID_BYTES
        movers = movers[: len(gone)]
        known = int(np.searchsorted(movers, self._marked))
        marks[gone[:known]] = marks[movers[:known]]
        self._mark(gone[known : len(movers)], self._index.ids[movers[known:]])
        self._marked = min(self._marked, len(self._index) - len(slots))

    def read(self, taker: int, most_bytes: int) -> tuple[Chunk | None, int]:
        """Returns the taker's next chunk, if one window has any, and how many slots it looked at.

        Removed ids come before any row, since an id may have got a new row since. A `MemoryError`
        loses nothing.
        """
        if deleted := self._deleted[taker]:
            ids, count = np.concatenate(deleted), max(most_bytes // _ID_BYTES, 1)
            deleted[:] = [ids[count:]] if count < len(ids) else []
            self._marked_bytes -= min(count, len(ids)) * _ID_BYTES
            return Chunk(self._name, "deleted", {"ids": ids[:count]}), 0
        start = min(self._positions[taker], len(self._index))
        stop = min(start + WINDOW_SLOTS, len(self._index))
        self._mark_up_to(stop)
        marks, count = self._marks, max(most_bytes // self._row_bytes, 1)
        wanted = taker << _TAKER_SHIFT | _UNSENT | _COPIED
        slots = start + np.flatnonzero(marks[start:stop] | _COPIED == wanted)
        if len(slots) > count:
            slots, stop = slots[:count], int(slots[count])
        chunk = self._export(slots) if len(slots) else None
        marks[slots] = wanted & ~_UNSENT
        self._unsent[taker] -= len(slots)
        self._marked_bytes -= len(slots) * self._row_bytes
        self._positions[taker] = stop
        return chunk, stop - start

    def wrap(self, taker: int) -> bool:
        """Starts the taker's sweep again if it has reached the last slot, and says whether so."""
        if self._positions[taker] < len(self._index) and self.has_more(taker):
            return False
        self._positions[taker] = 0
        return True

    def close(self) -> None:
        self._on_close(self)

    @property
    def _marks(self) -> NDArray[np.uint16]:
        return self._arena.bytes.view(np.uint16)

    def _mark_up_to(self, stop: int) -> None:
        if stop > self._marked:
            if stop > len(self._marks):
                self._arena.resize(2 * self._index.capacity)
            slots = slice(self._marked, stop)
            self._mark(slots, self._index.ids[slots].copy())
            self._marked = stop

    def _mark(self, slots: Ints | slice, ids: Ints) -> None:
        """Gives slots the marks of rows that have never been sent."""
        self._marks[slots] = marks = self._first_marks[buckets_of(ids)]
        self._count(marks, 1)

    def _count(self, marks: NDArray[np.uint16], sign: int) -> None:
        """Adds those of the marks that are unsent to the counts, or takes them away."""
        takers = marks[marks & _UNSENT != 0] >> _TAKER_SHIFT
        self._unsent += sign * np.bincount(takers, minlength=len(self._unsent))
        self._marked_bytes += sign * len(takers) * self._row_bytes
