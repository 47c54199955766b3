"""Remembers when a client read what it is going to push gradients of."""

from collections import deque
from collections.abc import Mapping

from ps.kernels.routing.route import Route

Versions = Mapping[int, int]  # Each shard's `Reply.version`.

_KEPT = 4  # This is enough for a pull that runs some batches ahead of its push.


class ReadVersions:
    """The versions that the last pulls saw, from which the shards work out a push's staleness."""

    def __init__(self) -> None:
        self._rows: deque[tuple[Route | None, Versions]] = deque(maxlen=_KEPT)
        self._whole: Versions = {}

    def note_rows(self, route: Route | None, versions: Versions) -> None:
        """`route` is None for a pull that has only bags which the shards pool."""
        self._rows.appendleft((route, versions))

    def note_whole(self, versions: Versions) -> None:
        self._whole = versions

    def of_rows(self, route: Route) -> Versions:
        """Returns those of the last pull with the same ids, or else of the last with any."""
        for known, versions in self._rows:
            if known is route:
                return versions
        return self._rows[0][1] if self._rows else {}

    def of_whole(self) -> Versions:
        return self._whole
