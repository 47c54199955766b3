"""Waits for a quick reply without going to sleep.

Waking an idle core takes about as long as a model server takes to answer a small pull.
"""

import os
import select
import socket
import threading
import time

_SECONDS = 200e-6  # It looks for this long, and then leaves the wait to the read that follows.
_MISSES, _REST = 3, 100  # After so many late replies in a row, it does not look for so many.


class BusyPoller:
    """Spends little where replies are slow, as from a distant or busy server."""

    # Where several threads take turns at pulling, polling would only keep the others from running.
    _last_thread = 0

    def __init__(self, connection: socket.socket) -> None:
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._misses = self._resting = 0

    def wait(self) -> None:
        last, BusyPoller._last_thread = BusyPoller._last_thread, threading.get_ident()
        if last != threading.get_ident():
            return
        if self._resting:
            self._resting -= 1
            return
        end = time.perf_counter() + _SECONDS
        while not self._poll.poll(0):
            if time.perf_counter() > end:
                self._misses += 1
                self._resting = _REST if self._misses >= _MISSES else 0
                return
            os.sched_yield()  # The server may be waiting for this very core.
        self._misses = 0
