"""Ends the wait for a silent primary as soon as a backup has taken its place."""

import contextlib
import threading
from collections.abc import Callable, Sequence

from ps.errors import Error
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Retry
from ps.protocol.shard_attempt import ShardAttempt
from ps.protocol.threads import Latch, start_thread
from ps.protocol.view import View

_TICK_SECONDS = 0.2
# A healthy shard holds a request for a second at most, so the coordinator is asked only after that.
_QUIET_TICKS = 6
_IDLE_TICKS = 10  # The thread ends after so long without a call.
_ASK_SECONDS = 1.0


class Watchdog:
    """Looks at a caller's attempts from a thread that lives for as long as there are calls.

    A shorter timeout would not do: each one sends a request again that may just be slow.
    """

    def __init__(self, refreshed: Callable[[Deadline], View]) -> None:
        self._refreshed = refreshed
        self._lock = threading.Lock()  # It keeps the thread from ending just as a call begins.
        self._running = False
        self._under_way: tuple[Sequence[ShardAttempt], Deadline] | None = None
        self._calls = 0
        self._closed = Latch()  # It ends the thread at once.

    def watch(self, attempts: Sequence[ShardAttempt], deadline: Deadline) -> None:
        with self._lock:
            self._under_way, self._calls = (attempts, deadline), self._calls + 1
            if self._closed.is_set:
                self._closed = Latch()
            if self._running:
                return
            with contextlib.suppress(RuntimeError):  # Without a thread, the timeout has to do.
                start_thread(self._run, "shardwell-watchdog")
                self._running = True

    def rest(self) -> None:
        self._under_way = None

    def close(self) -> None:
        """Ends the thread, until the next call."""
        self._under_way = None
        self._closed.set()

    def _run(self) -> None:
        seen, ticks = -1, 0
        while True:
            is_closed = self._closed.wait(_TICK_SECONDS)
            with self._lock:
                seen, ticks = self._calls, ticks + 1 if seen == self._calls else 0
                if (is_closed or ticks >= _IDLE_TICKS) and not self._under_way:
                    self._running = False
                    return
            if ticks >= _QUIET_TICKS:
                self._cancel_replaced()

    def _cancel_replaced(self) -> None:
        if not (under_way := self._under_way):
            return
        attempts, deadline = under_way
        with contextlib.suppress(Error, Retry):
            shards = self._refreshed(deadline.apart(_ASK_SECONDS)).shards
            for attempt in attempts:
                gone = attempt.shard >= len(shards)
                if (
                    gone or shards[attempt.shard].epoch > attempt.info.epoch
                ) and not attempt.answer:
                    attempt.cancel("another copy has taken its place")
