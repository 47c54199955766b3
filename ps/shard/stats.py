"""A shard's counters, since its process started."""

from collections import deque
from typing import Any

import numpy as np

from ps.protocol.clock import Clock

_RECENT = 1024  # calls that quantiles are taken over
_WINDOW = 10.0  # seconds that rates are taken over


class Calls:
    def __init__(self) -> None:
        self.count = 0
        self.seconds = 0.0
        self._recent: deque[tuple[float, float]] = deque(maxlen=_RECENT)

    def add(self, started: float, ended: float) -> None:
        self.count += 1
        self.seconds += ended - started
        self._recent.append((started, ended))

    def rate(self, now: float, since: float) -> float:
        start = max(now - _WINDOW, since)
        if len(self._recent) == _RECENT:
            start = max(start, self._recent[0][0])
        return sum(ended >= start for _, ended in self._recent) / max(now - start, 1e-3)

    def latency(self) -> dict[str, float]:
        times = [ended - started for started, ended in self._recent] or [0.0]
        p50, p90, p99 = np.quantile(times, [0.5, 0.9, 0.99]).tolist()
        return {"p50": p50, "p90": p90, "p99": p99, "sum": self.seconds, "count": self.count}


class Stats:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._started = clock.monotonic()
        self.pulls, self.pushes = Calls(), Calls()
        self.refused_pushes = self.bytes_in = self.bytes_out = 0
        self._lost: dict[str, int] = {}

    def note_loss(self, client: str, pushes: int) -> None:
        """A process starts once, so to hear of a client's loss again is to hear of the same."""
        self._lost[client] = max(pushes, self._lost.get(client, 0))

    def to_json(self) -> dict[str, Any]:
        now = self._clock.monotonic()
        return {
            "uptime_seconds": now - self._started,
            "pulls": self.pulls.count,
            "pushes": self.pushes.count,
            "refused_pushes": self.refused_pushes,
            "lost_pushes": sum(self._lost.values()),
            "bytes_in": self.bytes_in,
            "bytes_out": self.bytes_out,
            "pulls_per_second": self.pulls.rate(now, self._started),
            "pushes_per_second": self.pushes.rate(now, self._started),
            "pull_seconds": self.pulls.latency(),
            "push_seconds": self.pushes.latency(),
        }
