"""Remembers which rows have changed lately, for followers to read again.

It keeps ids and no values, so a push pays for one small copy. It knows nothing of who follows: each
follower holds its own place.
"""

import secrets
import threading
from typing import NamedTuple

from ps.arrays import Ints

MOST_BYTES = 32 << 20
WHOLE = -1  # In place of a count of ids, this stands for all the rows of a dense slice.
_CHANGE_BYTES = 400  # This is about what Python takes for a change, besides its arrays' contents.


class Change(NamedTuple):
    """The rows that one write has touched."""

    namespace: str
    names: tuple[str, ...]
    counts: list[int]  # How many of `ids` each name has, or `WHOLE`.
    ids: Ints

    @property
    def bytes(self) -> int:
        return self.ids.nbytes + 40 * len(self.counts) + _CHANGE_BYTES


class Place(NamedTuple):
    """How far a follower has read."""

    journal: int = 0  # This is random, and new whenever the journal opens.
    position: int = 0  # The number of the next change.


class Journal:
    """The latest changes of one shard, within `MOST_BYTES`.

    It opens when it is first read. It closes, and costs nothing again, once it has to forget a
    change that nobody has read. `note` and `close` must run alone, but threads may `read` at once.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()  # It keeps the threads that `read` apart.
        self.close()

    def close(self) -> None:
        """Forgets everything, so that each follower is told of a gap."""
        self.is_open, self.bytes = False, 0
        self._changes: dict[int, Change] = {}  # The keys are positions, from `_first` up to `_end`.
        self._id = self._first = self._end = 0
        self._read = 0  # Some follower has been given the changes up to this position.

    def note(self, change: Change) -> None:
        """Adds a change to an open journal. It copies the ids."""
        self.bytes += change.bytes
        while self.bytes > MOST_BYTES:
            if self._first >= self._read:
                self.close()
                return
            self.bytes -= self._changes.pop(self._first).bytes
            self._first += 1
        self._changes[self._end] = change._replace(ids=change.ids.copy())
        self._end += 1

    def read(self, place: Place, most: int) -> tuple[list[Change] | None, Place, bool]:
        """Returns the changes from that place, the place after them, and whether more follow.

        They are None if there is a gap. Otherwise they end with the first that takes them to `most`
        names in all.
        """
        with self._lock:
            if not self.is_open:
                self.is_open, self._id = True, secrets.randbits(63) + 1
            changes: list[Change] | None = None
            position = self._end
            if place.journal == self._id and self._first <= place.position <= self._end:
                changes, position = [], place.position
                while position < self._end and most > 0:
                    changes.append(self._changes[position])
                    position, most = position + 1, most - len(changes[-1].names)
            self._read = max(self._read, position)
            return changes, Place(self._id, position), position < self._end
