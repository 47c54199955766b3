"""Deadlines for blocking calls, kept by one thread per process.

A socket timeout costs a `poll` per call and limits each read, not a whole message; a gRPC stream
has no deadline per message at all. Setting an alarm costs no system call.
"""

import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Callable

_NAP = 1.0  # an alarm set further ahead than this never has to wake the thread

_log = logging.getLogger(__name__)


class Alarm:
    """Calls `ring`, which must not block, when the time set has passed. Silent after a fork."""

    def __init__(self, ring: Callable[[], object]) -> None:
        self.due = math.inf
        self.rang = False
        self.ring = ring
        _keeper.add(self)

    def set(self, seconds: float) -> None:
        self.due = due = time.monotonic() + seconds
        if due < _keeper.wakes_at:
            _keeper.wake.set()

    def clear(self) -> None:
        self.due = math.inf

    def close(self) -> None:
        """Once this returns, `ring` is not running and never will."""
        with _keeper.lock:
            _keeper.alarms.discard(self)


class _Keeper:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.alarms: weakref.WeakSet[Alarm] = weakref.WeakSet()
        self.lock = threading.RLock()  # a finalizer may close an alarm in the midst of a round
        self.wake = threading.Event()
        self.wakes_at = math.inf
        self._running = False

    def add(self, alarm: Alarm) -> None:
        with self.lock:
            self.alarms.add(alarm)
            if not self._running:
                threading.Thread(target=self._run, name="ps-alarms", daemon=True).start()
                self._running = True

    def _run(self) -> None:
        while True:
            self.wake.clear()
            self.wakes_at = math.inf  # so an alarm set during the round asks for another
            with self.lock:
                if not self.alarms:
                    self._running = False
                    return
                self.wakes_at = self._ring_due()
            self.wake.wait(self.wakes_at - time.monotonic())

    def _ring_due(self) -> float:
        now = time.monotonic()
        soonest = now + _NAP
        for alarm in list(self.alarms):
            if (due := alarm.due) > now:
                soonest = min(soonest, due)
                continue
            alarm.due, alarm.rang = math.inf, True
            try:
                alarm.ring()
            except Exception:
                _log.exception("an alarm failed")
        return soonest


_keeper = _Keeper()
os.register_at_fork(after_in_child=_keeper.reset)
