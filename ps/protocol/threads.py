"""Starting threads and waiting for them, in ways that Ctrl-C cannot break.

CPython runs a signal handler on the main thread when a function begins, when a loop repeats and
when a call returns. `threading`'s conditions, events and semaphores are written in Python, so a
`KeyboardInterrupt` can leave their locks held, and `Thread.start` waits on such an event. Only a
`with` statement on a plain lock, whose methods are written in C, has no such gap.
"""

import _thread
import contextlib
import threading
from collections.abc import Callable


class Latch:
    """An event that is set once, and whose waiters share no lock."""

    def __init__(self) -> None:
        self.is_set = False
        self._waiters: list[threading.Lock] = []

    def set(self) -> None:
        self.is_set = True
        for waiter in self._waiters.copy():
            with contextlib.suppress(RuntimeError):  # Two threads may set it at once.
                waiter.release()

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether the latch is set, once it is or the timeout has passed."""
        if not self.is_set:
            waiter = threading.Lock()
            waiter.acquire()
            self._waiters.append(waiter)
            if not self.is_set:
                waiter.acquire(timeout=-1 if timeout is None else max(timeout, 0))
            self._waiters.remove(waiter)
        return self.is_set


def start_thread(target: Callable[[], object], name: str, *, daemon: bool = True) -> None:
    """Starts a thread, or raises as `Thread.start` does.

    If this is interrupted, the thread may or may not run.
    """
    thread = threading.Thread(target=target, name=name, daemon=daemon)
    if threading.current_thread() is not threading.main_thread():
        thread.start()
        return
    started = Latch()
    failures: list[Exception] = []

    def start() -> None:
        try:
            thread.start()
        except Exception as error:
            failures.append(error)
        started.set()

    _thread.start_new_thread(start, ())
    started.wait()
    if failures:
        raise failures[0]
