"""What a server takes on: the limits on messages, queues and connections, and on its patience."""

import threading
from collections.abc import Callable

from ps import limits
from ps.errors import LimitError, UnavailableError

HANDSHAKE_SECONDS = 10.0  # for a peer to prove that it has the token
STALL_SECONDS = 60.0  # for a message under way to move on
_FRAMING_BYTES = 32  # counted with the head, so that the largest still fits a stock gRPC client

HangUp = Callable[[], object]


class MalformedError(UnavailableError):
    """The peer broke the protocol, so the connection is of no more use."""


def check_sizes(head: int, payload: int) -> None:
    if payload > limits.MESSAGE_BYTES:
        raise LimitError(
            f"a message with {payload:,} bytes of tensors exceeds the limit of"
            f" {limits.MESSAGE_BYTES:,} per shard; split the call or use more shards"
        )
    if head + _FRAMING_BYTES > limits.HEADER_BYTES:
        raise LimitError(
            f"a message with {head + _FRAMING_BYTES:,} bytes besides its tensors exceeds the limit"
            f" of {limits.HEADER_BYTES:,}; name fewer parameters in one call"
        )


class Backlog:
    """The requests that are being received or served."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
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


BACKLOG = Backlog()  # the limits are per process


def crowded() -> str:
    return f"the server is at its limit of {limits.CONNECTIONS:,} connections; close some clients"


class Roster:
    """The peers of one port, each known by the function that hangs up on it.

    Strangers, who have shown no token, make way for newcomers, so they cannot fill the port.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        self._strangers: dict[HangUp, None] = {}  # oldest first
        self._trusted: set[HangUp] = set()

    def admit(self, peer: HangUp, *, trusted: bool = False) -> bool:
        with self._lock:
            if len(self._trusted) >= self._capacity:
                return False
            if len(self._trusted) + len(self._strangers) >= self._capacity:
                oldest = next(iter(self._strangers))
                del self._strangers[oldest]
                oldest()
            if trusted:
                self._trusted.add(peer)
            else:
                self._strangers[peer] = None
            return True

    def trust(self, peer: HangUp) -> None:
        with self._lock:
            if peer in self._strangers:
                del self._strangers[peer]
                self._trusted.add(peer)

    def leave(self, peer: HangUp) -> None:
        """Once this returns, the roster no longer calls `peer`."""
        with self._lock:
            self._strangers.pop(peer, None)
            self._trusted.discard(peer)

    def dismiss(self) -> None:
        with self._lock:
            for peer in (*self._strangers, *self._trusted):
                peer()
