"""Copy-on-write for one table, while a snapshot reads it."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Ints, sorted_distinct
from ps.kernels.index.hash_index import HashIndex
from ps.kernels.index.tags import GENERATION_MASK, GENERATION_SHIFT
from ps.protocol.spec import Spec
from ps.storage.chunks import Chunk

# The row that is now in a slot came after the snapshot's instant, or has yet to be read, or has
# been read or set aside.
_LATER, _PENDING, _READ = range(3)


class TableCursor:
    """Reads each row that a table had at one instant, once, as it was then.

    The table announces rows just before it changes them, and the cursor sets aside those that it
    has not read yet.
    """

    def __init__(
        self,
        spec: Spec,
        index: HashIndex,
        export: Callable[[Ints | slice], Chunk],
        on_close: Callable[["TableCursor"], None],
    ) -> None:
        self.spec, self._index, self._export = spec, index, export
        self._on_close: Callable[[TableCursor], None] | None = on_close
        self.slots = len(index)  # The table had so many rows at the instant.
        self._states = np.full(self.slots, _PENDING, np.uint8)
        self._generations: tuple[int, int] | None = None
        self._aside: list[Chunk] = []
        self.aside_bytes = 0

    def only_written_in(self, first: int, last: int) -> None:
        """Leaves out, from now on, the rows whose tags have other checkpoint generations."""
        self._generations = first, last

    def before_write(self, slots: Ints) -> None:
        """Slots may repeat, and are negative for rows that do not exist."""
        slots = slots[(slots >= 0) & (slots < self.slots)]
        pending = slots[self._states.take(slots) == _PENDING]
        if not len(pending):
            return
        if chunk := self._read(sorted_distinct(pending)):
            self._aside.append(chunk)
            self.aside_bytes += chunk.rows * self.spec.row_bytes

    def before_removal(self, slots: Ints, movers: Ints) -> None:
        """The rows at `movers` will take the places of the first `slots`."""
        self.before_write(np.concatenate([slots, movers]))
        gaps = slots[: len(movers)]
        known = gaps < self.slots
        self._states[gaps[known]] = self._states_of(movers[known])
        self._states[len(self._index) - len(slots) :] = _LATER

    def absent(self, ids: Ints, owned: NDArray[np.bool_]) -> Ints:
        """Returns those of the ids that have no row now, or have got theirs since the instant."""
        found: Ints = ids[self._states_of(self._index.find(ids, owned)) == _LATER]
        return found

    def read_range(self, start: int, count: int) -> Chunk | None:
        """Reads those rows in a range of slots that have been neither read nor set aside."""
        return self._read(start + np.flatnonzero(self._states[start : start + count] == _PENDING))

    def take_aside(self) -> list[Chunk]:
        chunks, self._aside, self.aside_bytes = self._aside, [], 0
        return chunks

    def close(self) -> None:
        """Stops following the table. What has been set aside can still be taken."""
        on_close, self._on_close = self._on_close, None
        if on_close:
            on_close(self)

    def _states_of(self, slots: Ints) -> NDArray[np.uint8]:
        states = np.full(len(slots), _LATER, np.uint8)
        known = (slots >= 0) & (slots < self.slots)
        states[known] = self._states[slots[known]]
        return states

    def _read(self, slots: Ints) -> Chunk | None:
        self._states[slots] = _READ
        if self._generations:
            first, last = self._generations
            age = ((self._index.tags[slots] >> GENERATION_SHIFT) - first) & GENERATION_MASK
            slots = slots[age <= last - first]
        if not len(slots):
            return None
        consecutive = slots[-1] - slots[0] == len(slots) - 1 and (np.diff(slots) == 1).all()
        return self._export(slice(slots[0], slots[-1] + 1) if consecutive else slots)
