"""Deadlines for blocking calls, kept by one thread per process.

A socket timeout costs a `poll` per call and limits each read, not a whole message; a gRPC stream
has no deadline per message at all. Setting an alarm costs no system call.
"""

import contextlib
import logging
import math
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable

from ps.protocol.threads import start_thread

_LONGEST_SLEEP_SECONDS = 1.0  # An alarm set further ahead never has to wake the thread.

_log = logging.getLogger(__name__)


class Alarm:
    """A timer that calls `ring`, which must not block. It never rings in a forked child.

    If `progress` is given, it returns when the work last advanced, by `time.monotonic`, and the
    seconds count from then.
    """

    def __init__(
        self, ring: Callable[[], object], progress: Callable[[], float] | None = None
    ) -> None:
        self.due = math.inf
        self.seconds = 0.0
        self.rang = False
        self.ring, self.progress = ring, progress
        _scheduler.add(self)

    def set(self, seconds: float) -> None:
        self.seconds = seconds
        self.due = due = time.monotonic() + seconds
        if due < _scheduler.wakes_at:
            _scheduler.wake.put(None)

    def ring_now(self) -> None:
        """Ring on the calling thread, unless the alarm is closed."""
        with _scheduler.lock:
            if self in _scheduler.alarms:
                self.ring()

    def clear(self) -> None:
        self.due = math.inf

    def close(self) -> None:
        """Once this returns, `ring` is not running and never will."""
        with _scheduler.lock:
            _scheduler.alarms.discard(self)


class _Scheduler:
    """Rings the alarms of this process from one thread, which runs only while there are any."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.alarms: weakref.WeakSet[Alarm] = weakref.WeakSet()
        # The lock guards `alarms` and `_running`, and is held while an alarm rings. It is reentrant
        # because a finalizer may close an alarm in the middle of a round.
        self.lock = threading.RLock()
        self.wake: queue.SimpleQueue[None] = queue.SimpleQueue()  # Ctrl-C can break an `Event`.
        self.wakes_at = math.inf
        self._running = False

    def add(self, alarm: Alarm) -> None:
        with self.lock:
            self.alarms.add(alarm)
            if not self._running:
                start_thread(self._run, "ps-alarms")

    def _run(self) -> None:
        with self.lock:
            if self._running:  # Several were started before the first got here.
                return
            self._running = True
        while True:
            while not self.wake.empty():
                self.wake.get()
            self.wakes_at = math.inf  # An alarm that is set during this round asks for another.
            with self.lock:
                if not self.alarms:
                    self._running = False
                    return
                self.wakes_at = self._ring_due()
            with contextlib.suppress(queue.Empty):
                self.wake.get(timeout=max(self.wakes_at - time.monotonic(), 0))

    def _ring_due(self) -> float:
        """Ring the alarms that are due, and return when to look again."""
        now = time.monotonic()
        soonest = now + _LONGEST_SLEEP_SECONDS
        for alarm in list(self.alarms):
            if alarm.due <= now and alarm.progress:
                # The system call lets other threads run, so the alarm is read again after it.
                due = max(alarm.progress() + alarm.seconds, alarm.due)
            else:
                due = alarm.due
            if due > now:
                soonest = min(soonest, due)
                continue
            alarm.due, alarm.rang = math.inf, True
            try:
                alarm.ring()
            except Exception:
                _log.exception("an alarm failed")
        return soonest


_scheduler = _Scheduler()
os.register_at_fork(after_in_child=_scheduler.reset)
