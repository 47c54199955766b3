"""Hands out the turns in which workers compute while their model warms up.

Turns only decide when workers read, so nothing here is logged, and a new leader starts with none.
A turn that is not ended lapses. So nobody waits long for a worker that is slow, dead or finished.
"""

import threading
from typing import NamedTuple

from ps import limits
from ps.errors import InvalidError, LimitError
from ps.protocol.clock import Clock
from ps.protocol.messages import Wait
from ps.protocol.v1.ps_pb2 import Turn
from ps.protocol.warmup import LONGEST_TURN, workers_at


class _Waiting(NamedTuple):
    request: Turn
    granted: threading.Event


class _Held(NamedTuple):
    request: Turn
    since: float
    until: float


class Turns:
    """The turns of one namespace, which go round its ranks. Any thread may use it."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.Lock()  # It guards all the fields below.
        self._waiting: dict[str, _Waiting] = {}
        self._held: dict[str, _Held] = {}
        self._step = 0
        self._rank = -1  # This one got the latest turn.
        self._pushed_at = clock.monotonic()
        # Until the next push there is one more turn for each that has lapsed. Workers that all stop
        # with a turn in hand, as at a barrier, are then let through in ever larger batches.
        self._extra = 0

    def serve(self, request: Turn, hold: float) -> None:
        """Raises `Wait` if the turn that is asked for has not come within `hold` seconds."""
        if not 0 <= request.seconds <= LONGEST_TURN:
            raise InvalidError(f"a turn lasts 0 to {LONGEST_TURN:g} s, not {request.seconds}")
        client, end = request.client, self._clock.monotonic() + hold
        with self._lock:
            self._note(request)
        while True:
            with self._lock:
                now = self._clock.monotonic()
                self._advance(now)
                if not request.seconds or (waiting := self._waiting.get(client)) is None:
                    return
                lapse = min(held.until for held in self._held.values())
            if now >= end:  # Such a wait ends by itself, so it counts as progress.
                raise Wait("it is waiting for its turn in the warm-up", int(100 * now))
            waiting.granted.wait(min(lapse, end) - now)

    def _note(self, request: Turn) -> None:
        """A request with a new number ends the client's last turn. Any other is a repeat."""
        client = request.client
        last = self._held.get(client) or self._waiting.get(client)
        if last and last.request.number >= request.number:
            return
        if not last and len(self._waiting) >= limits.WORKERS:
            raise LimitError(f"at most {limits.WORKERS:,} workers can wait for a turn")
        if not (self._held or self._waiting):  # The next workers may have a new model.
            self._step = self._extra = 0
        if request.step:
            self._step = request.step
        if request.pushed:
            self._pushed_at, self._extra = self._clock.monotonic(), 0
        self._held.pop(client, None)
        self._waiting.pop(client, None)
        if request.seconds:
            self._waiting[client] = _Waiting(request, threading.Event())

    def _advance(self, now: float) -> None:
        for client in [client for client, held in self._held.items() if held.until <= now]:
            self._extra += self._held.pop(client).since >= self._pushed_at
        while self._waiting and len(self._held) < workers_at(self._step) + self._extra:
            request, granted = min(self._waiting.values(), key=self._place_in_line)
            if any(request.alone or held.request.alone for held in self._held.values()):
                return
            del self._waiting[request.client]
            self._held[request.client] = _Held(request, now, now + request.seconds)
            self._rank = request.rank
            granted.set()

    def _place_in_line(self, waiting: _Waiting) -> tuple[bool, bool, int]:
        request = waiting.request
        return request.alone, request.rank <= self._rank, request.rank
