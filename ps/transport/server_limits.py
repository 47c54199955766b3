"""How many requests and connections a server takes on, and how long it waits for a client."""

import threading
from collections.abc import Callable

from ps import limits
from ps.errors import LimitError

HANDSHAKE_SECONDS = 10.0  # A peer has this long to prove that it holds the token.
STALL_SECONDS = 60.0  # A message that is under way may make no progress for this long.

HangUp = Callable[[], object]


class InFlightRequests:
    """Counts the requests that are being received or served, and refuses those over the limits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # It guards both counts.
        self.requests = 0
        self.bytes = 0

    def enter(self, size: int) -> None:
        with self._lock:
            if self.requests >= limits.QUEUED_REQUESTS:
                raise LimitError(
                    f"the server is at its limit of {limits.QUEUED_REQUESTS:,} queued requests;"
                    " try again or use fewer workers"
                )
            if self.bytes + size > limits.QUEUED_BYTES:
                raise LimitError(
                    f"{size:,} more bytes would exceed the server's limit of"
                    f" {limits.QUEUED_BYTES:,} in queued requests; try again or send less at once"
                )
            self.requests += 1
            self.bytes += size

    def leave(self, size: int) -> None:
        with self._lock:
            self.requests -= 1
            self.bytes -= size


IN_FLIGHT = InFlightRequests()  # The limits are per process, so all its servers share this.


def too_many_connections() -> str:
    """Return the message with which a full server refuses a connection."""
    return f"the server is at its limit of {limits.CONNECTIONS:,} connections; close some clients"


class ConnectionLimiter:
    """Limits the connections of one port, each known by the function that hangs up on it.

    When the port is full, the oldest connection that has not shown the token makes way for a new
    one, so such connections cannot fill the port.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()  # It guards both collections.
        self._untrusted: dict[HangUp, None] = {}  # The oldest comes first.
        self._trusted: set[HangUp] = set()

    def admit(self, peer: HangUp, *, trusted: bool = False) -> bool:
        """Count a new connection, or return False if trusted ones take up all the room."""
        with self._lock:
            if len(self._trusted) >= self._capacity:
                return False
            if len(self._trusted) + len(self._untrusted) >= self._capacity:
                oldest = next(iter(self._untrusted))
                del self._untrusted[oldest]
                oldest()
            if trusted:
                self._trusted.add(peer)
            else:
                self._untrusted[peer] = None
            return True

    def trust(self, peer: HangUp) -> None:
        """Note that the peer has shown the token."""
        with self._lock:
            if peer in self._untrusted:
                del self._untrusted[peer]
                self._trusted.add(peer)

    def leave(self, peer: HangUp) -> None:
        """Once this returns, the limiter no longer calls `peer`."""
        with self._lock:
            self._untrusted.pop(peer, None)
            self._trusted.discard(peer)

    def hang_up_all(self) -> None:
        with self._lock:
            for peer in (*self._untrusted, *self._trusted):
                peer()
