"""A server's counters, since its process started."""

import threading
from collections import deque
from typing import Any

import numpy as np

from ps.protocol.clock import Clock

_RECENT = 1024  # Quantiles are taken over so many calls,
_WINDOW = 10.0  # and rates over so many seconds.


class _Calls:
    """The number and the times of one kind of call."""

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
    """Counts the requests that a shard or a model server has answered. Any thread may call it."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._started = clock.monotonic()
        self._lock = threading.Lock()  # It guards all the fields below.
        self._calls = {"pull": _Calls(), "push": _Calls()}
        self._refused_pushes = self._bytes_in = self._bytes_out = 0
        self._lost: dict[str, int] = {}

    def add(self, kind: str | None, started: float, bytes_in: int, bytes_out: int) -> None:
        """Counts an answered request. Only one whose `kind` is "pull" or "push" is timed."""
        ended = self._clock.monotonic()
        with self._lock:
            if kind in self._calls:
                self._calls[kind].add(started, ended)
            self._bytes_in += bytes_in
            self._bytes_out += bytes_out

    def note_refused_push(self) -> None:
        with self._lock:
            self._refused_pushes += 1

    def note_loss(self, client: str, pushes: int) -> None:
        """A process starts once, so to hear of a client's loss again is to hear of the same."""
        with self._lock:
            self._lost[client] = max(pushes, self._lost.get(client, 0))

    def figures(self) -> dict[str, Any]:
        """Returns the counters under the names that the cluster's status gives them."""
        now, pulls, pushes = self._clock.monotonic(), self._calls["pull"], self._calls["push"]
        with self._lock:
            return {
                "uptime_seconds": now - self._started,
                "pulls": pulls.count,
                "pushes": pushes.count,
                "refused_pushes": self._refused_pushes,
                "lost_pushes": sum(self._lost.values()),
                "bytes_in": self._bytes_in,
                "bytes_out": self._bytes_out,
                "pulls_per_second": pulls.rate(now, self._started),
                "pushes_per_second": pushes.rate(now, self._started),
                "pull_seconds": pulls.latency(),
                "push_seconds": pushes.latency(),
            }
