"""Hands the pieces of a large first value from the requests that bring them to the create."""

import threading

from ps.arrays import Bytes
from ps.protocol.clock import Clock
from ps.protocol.messages import Retry

# How long a create waits for each piece. Other creates, saves and scalings wait meanwhile.
_PATIENCE = 15.0
_ABSENCE = 6.0  # A client that waits its turn repeats its request sooner than this after an answer.


class Upload:
    """A mailbox for one piece: the working thread asks for it, and a request thread brings it."""

    def __init__(self, lock: threading.Condition, clock: Clock) -> None:
        """`lock` guards all changes to the fields, and is notified of each that others wait for."""
        self._lock, self._clock = lock, clock
        self.wanted: int | None = None  # The first row of the piece that the create waits for.
        self._piece: Bytes | None = None
        self._alive_until = clock.monotonic() + _ABSENCE

    def check_alive(self) -> None:
        """Raises if the client has stopped asking.

        Without this, each client that died in the queue would hold it up for a long time.
        """
        if self._clock.monotonic() > self._alive_until:
            raise Retry("the client with the first value had stopped asking")

    def offer(self, first_row: int, payload: Bytes, hold: float) -> None:
        """Notes a request that may be held for `hold` seconds, and keeps its piece if wanted."""
        with self._lock:
            self._alive_until = self._clock.monotonic() + hold + _ABSENCE
            if len(payload) and first_row == self.wanted:
                self._piece, self.wanted = payload.copy(), None
                self._lock.notify_all()

    def take(self, first_row: int) -> Bytes:
        """Asks for the piece that starts at that row, and waits for it."""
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
