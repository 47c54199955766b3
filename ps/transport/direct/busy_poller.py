"""Stays awake between a client's small requests, when they come back to back.

Waking a sleeping core takes longer than answering such a request. A connection polls only while
its requests keep coming within `_SECONDS`, and only when the process has nothing else to serve.
"""

import os
import select
import socket
import threading
import time

from ps.transport.admission import BACKLOG

_SECONDS = 0.0005
_SMALL_BYTES = 256 << 10

_awake = threading.Lock()


class BusyPoller:
    def __init__(self, connection: socket.socket) -> None:
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)
        self._answered = 0.0
        self._brisk = False

    def asked(self, size: int) -> None:
        self._brisk = size < _SMALL_BYTES and time.perf_counter() - self._answered < _SECONDS

    def answered(self, size: int) -> None:
        self._answered = time.perf_counter()
        if self._brisk and size < _SMALL_BYTES and _awake.acquire(blocking=False):
            try:
                until, poll = self._answered + _SECONDS, self._poller.poll
                while not (poll(0) or BACKLOG.requests) and time.perf_counter() < until:
                    os.sched_yield()
            finally:
                _awake.release()
