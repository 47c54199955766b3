"""Tells the supervisor when it is time to stop."""

import math
import os
import select
import signal
import socket
import time
from pathlib import Path

from ps.cluster.channel import Channel

_POLL_SECONDS = 0.25


class StopMonitor:
    """Waits for a message, or for a reason to stop the cluster.

    The reasons are a signal, the end of the owning process, and the stop file of `shardwell down`.
    """

    def __init__(self, owner_pid: int) -> None:
        # The owner's end shows as a change of our parent id. A pipe would not show it, because the
        # launcher's forked children would hold it open. None means detached.
        self.owner_pid: int | None = owner_pid
        self.stop_file: Path | None = None
        self._signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno())
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)

    def wait(self, *channels: Channel, until: float = math.inf) -> Channel | None:
        """Returns a channel that can be read, or None if it is time to stop.

        It raises `TimeoutError` once the monotonic clock has passed `until`.
        """
        while self.owner_pid in (None, os.getppid()):
            if self.stop_file is not None and os.path.exists(self.stop_file):
                break
            ends = [self._signals, *(channel.socket for channel in channels)]
            readable = select.select(ends, [], [], _POLL_SECONDS)[0]
            if self._signals in readable:
                break
            if readable:
                return next(channel for channel in channels if channel.socket in readable)
            if time.monotonic() > until:
                raise TimeoutError
        return None
