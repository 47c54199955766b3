"""What a copy has promised the primaries: whose records it takes, and how long it stands back."""

import threading

from ps.protocol.clock import Clock
from ps.protocol.copies import CLOCK_DRIFT, LEASE_SECONDS
from ps.protocol.messages import Retry


class Promise:
    """The latest term that a copy has heard of, and its last grant of a lease.

    Any thread may use it. An earlier incarnation may have granted one just before this one began.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.Lock()  # It guards changes to the fields.
        self.term = 0
        self._granted_at = clock.monotonic()

    def advance(self, term: int) -> None:
        """From now on the copy acknowledges nothing from a primary of an earlier term."""
        with self._lock:
            self.term = max(self.term, term)

    def check(self, term: int) -> None:
        if term < self.term:
            raise Retry(f"term {term} is over")

    def grant(self, term: int) -> None:
        """Renews the lease of that term's primary, or raises `Retry` if it has been deposed."""
        with self._lock:
            self.check(term)
            self._granted_at = self._clock.monotonic()

    def outwait(self) -> None:
        """Sleeps until the last primary can no longer believe that it holds this copy's lease."""
        while (
            left := self._granted_at + LEASE_SECONDS * CLOCK_DRIFT - self._clock.monotonic()
        ) > 0:
            self._clock.sleep(left + 1e-6)
