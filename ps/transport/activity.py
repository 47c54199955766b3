"""When a connection last moved data, which tells a slow peer from a silent one.

A blocking call shows no progress until it returns, and a send returns while megabytes still wait in
the socket's buffer. So Linux is asked, but only once a call has taken long. Elsewhere, progress is
seen for each piece of a large message.
"""

import math
import socket
import struct
import sys
import time

# These fields of `struct tcp_info` are the milliseconds since data was last sent, since data was
# last received and since the last acknowledgement, and the count of bytes received.
_TCP_INFO = struct.Struct("=44xI4xII68xQ")
_TICK = 0.02  # The kernel's times are no more exact than this.


class Activity:
    """The times, by `time.monotonic`, at which one connection last made progress."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        # The owner sets these two after each piece of a large message.
        self.sent_at = self.received_at = -math.inf
        self.message_at = -math.inf  # The latest message began to arrive then.
        self.pinged_at = -math.inf  # A ping and its answer are no progress.

    def latest(self) -> float:
        """Return when data last moved in either direction."""
        return max(self._times())

    def transfer_seconds(self, asked_at: float) -> float:
        """Return how long the request begun at `asked_at`, and its reply, spent in transit."""
        sent, received = self._times()
        receiving = received - self.message_at if self.message_at > asked_at else 0.0
        return max(sent - asked_at - _TICK, 0.0) + max(receiving - _TICK, 0.0)

    def _times(self) -> tuple[float, float]:
        """Return when data was last sent, and when it was last received."""
        now = time.monotonic()
        sent, received = (
            at if (at := now - age) > self.pinged_at + _TICK else -math.inf
            for age in _ages(self._socket)
        )
        return min(max(sent, self.sent_at), now), max(received, self.received_at)


def _ages(connection: socket.socket) -> tuple[float, float]:
    """Return the seconds since the peer last took data, and since it last sent any."""
    if sys.platform != "linux":
        return math.inf, math.inf
    try:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        sent, received, acknowledged, count = _TCP_INFO.unpack(info)
    except (OSError, struct.error):  # The socket is closed, or is not TCP.
        return math.inf, math.inf
    if not count:  # A sandbox may leave these fields at zero.
        return math.inf, math.inf
    # Data is sent again to a dead host, and a frozen process's host still acknowledges probes.
    return max(sent, acknowledged) / 1000, received / 1000
