"""Keeps what a pull found out about its ids, since a push of the same ids usually follows."""

import threading
from collections import deque
from typing import Generic, TypeVar

from ps.arrays import Ints

_T = TypeVar("_T")


class RecentLists(Generic[_T]):
    """A small cache whose keys are lists of ids. Any thread may use it.

    It compares lists instead of hashing them, because unequal ones differ in their first bytes.
    """

    def __init__(self, most_lists: int, most_ids: int) -> None:
        self._most_lists, self._most_bytes = most_lists, 8 * most_ids
        self._lock = threading.Lock()  # It guards both fields below.
        self._kept: deque[tuple[bytes, object, _T]] = deque()
        self._bytes = 0

    def keep(self, ids: Ints, value: _T, label: object = None) -> None:
        """`label` is a further part of the key. The oldest lists make way."""
        if ids.nbytes <= self._most_bytes:
            entry = ids.tobytes(), label, value
            with self._lock:
                self._kept.appendleft(entry)
                self._bytes += ids.nbytes
                while self._bytes > self._most_bytes or len(self._kept) > self._most_lists:
                    self._bytes -= len(self._kept.pop()[0])

    def take(self, ids: Ints, label: object = None) -> _T | None:
        """Removes and returns what was kept for these ids, so the caller may change it."""
        size, data = ids.nbytes, ids.data
        with self._lock:
            for place, (known, known_label, value) in enumerate(self._kept):
                if len(known) == size and known.startswith(data) and known_label == label:
                    del self._kept[place]
                    self._bytes -= size
                    return value
        return None
