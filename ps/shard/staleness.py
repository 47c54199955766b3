"""Measures how stale pushes are: how many updates came between a worker's read and its push."""

from collections import defaultdict, deque
from typing import Any

import numpy as np

_RECENT = 1024  # Quantiles are taken over so many pushes.
_COUNT_BITS = 40


class Staleness:
    """Counts each namespace's updates. It changes only in `ShardState.apply`, and is not stored.

    The counts start from the epoch, so a read from any other incarnation is known and passed over.
    """

    def __init__(self, epoch: int) -> None:
        self._first = epoch << _COUNT_BITS
        self._updates: dict[str, int] = defaultdict(int)
        self._recent: deque[int] = deque(maxlen=_RECENT)
        self._sum = self._count = 0

    def version(self, namespace: str) -> int:
        """Returns what a pull is told, and what its push gives back as `read_at`."""
        return self._first + self._updates.get(namespace, 0)

    def note_update(self, namespace: str, read_at: int = 0) -> None:
        missed = self._first + self._updates[namespace] - read_at
        self._updates[namespace] += 1
        if read_at >= self._first and missed >= 0:
            self._recent.append(missed)
            self._sum += missed
            self._count += 1

    def figures(self) -> dict[str, Any]:
        p50, p90, p99, most = np.quantile(self._recent or [0], [0.5, 0.9, 0.99, 1]).tolist()
        quantiles = {"p50": p50, "p90": p90, "p99": p99, "max": most}
        return quantiles | {"sum": self._sum, "count": self._count}
