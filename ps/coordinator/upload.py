"""Hands the pieces of a large first value from the requests that bring them to the create."""

import threading

from ps.arrays import Bytes
from ps.protocol.clock import Clock
from ps.protocol.messages import Retry

_PATIENCE = 15.0  # for each piece; other creates, saves and scalings wait meanwhile
_ABSENCE = 6.0  # A client that waits its turn repeats its request sooner than this after an answer.


class Upload:
    def __init__(self, lock: threading.Condition, clock: Clock) -> None:
        self._lock, self._clock = lock, clock
        self.wanted: int | None = None  # the first row of the piece that the create waits for
        self._piece: Bytes | None = None
        self._alive_until = clock.monotonic() + _ABSENCE

    def check_alive(self) -> None:
        """Without this, each client that died in the queue would hold it up for a long time."""
        if self._clock.monotonic() > self._alive_until:
            raise Retry("the client with the first value had stopped asking")

    def offer(self, first_row: int, payload: Bytes, hold: float) -> None:
        """For each of the client's requests, which may be held for `hold` seconds."""
        with self._lock:
            self._alive_until = self._clock.monotonic() + hold + _ABSENCE
            if len(payload) and first_row == self.wanted:
                self._piece, self.wanted = payload.copy(), None
                self._lock.notify_all()

    def take(self, first_row: int) -> Bytes:
        until = self._clock.monotonic() + _PATIENCE
        with self._lock:
            self.wanted = first_row
            self._lock.notify_all()
            while (piece := self._piece) is None:
                if (left := until - self._clock.monotonic()) <= 0:
                    self.wanted = None
                    raise Retry(f"no piece of the first value came for {_PATIENCE:g} s")
                self._lock.wait(left)
            self._piece = None
        return piece
