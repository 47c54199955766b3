"""Keeps count of the rows whose weights are NaN or infinite."""

import numpy as np
from numpy.typing import NDArray

from ps.arrays import Ints, sorted_distinct
from ps.kernels.backend import WEIGHTS, Rows

_VALUES_AT_ONCE = 1 << 20


class NonFiniteRows:
    """Marks the rows of one store that are not finite. It costs nothing until there is one.

    A bfloat16 weight saturates where others become infinite, so all beyond `largest` count.
    """

    def __init__(self, rows: Rows, largest: float) -> None:
        self._rows, self._largest = rows, largest
        self._marks: NDArray[np.bool_] = np.zeros(0, np.bool_)
        self.count = 0

    def follow(self, rows: Rows) -> None:
        """The store has copied its weights to other `Rows`, in the same slots."""
        self._rows = rows

    def check(self, slots: Ints | slice) -> None:
        """Reads rows that have been written. Slots may repeat, and negative ones are skipped."""
        if isinstance(slots, slice):
            slots = np.arange(slots.start, slots.stop)
        else:
            slots = sorted_distinct(slots[slots >= 0])
        self._grow()
        most = max(_VALUES_AT_ONCE // max(self._rows.columns[WEIGHTS], 1), 1)
        for start in range(0, len(slots), most):
            part = slots[start : start + most]
            found = ~(np.abs(self._rows.read(WEIGHTS, part)) <= self._largest).all(axis=1)
            self.count += int(found.sum()) - int(self._marks[part].sum())
            self._marks[part] = found

    def remove(self, slots: Ints, movers: Ints) -> None:
        """The rows at `movers` take the places of the first `slots`, and the others are gone."""
        if self.count:
            self._grow()
            self.count -= int(self._marks[slots].sum())
            self._marks[slots] = False
            self._marks[slots[: len(movers)]] = self._marks[movers]
            self._marks[movers] = False

    def _grow(self) -> None:
        if (more := self._rows.capacity - len(self._marks)) > 0:
            self._marks = np.pad(self._marks, (0, more))
