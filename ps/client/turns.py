"""Lets the threads and futures of one process take turns at a client."""

import contextlib
import os
import threading
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from ps.errors import Error, LostPushWarning

Result = TypeVar("Result")

_THREAD, _CALLBACK_THREAD = "shardwell-client", "shardwell-callback"
_MOST_QUEUED = 16
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_fork)


def _is_on(thread: str) -> bool:
    return threading.current_thread().name.startswith(thread)


class _Call(Future[Result]):
    """Warns of a failure that nobody looked at, which would otherwise be a silent loss."""

    unseen: str | None = None

    def __init__(self, callbacks: ThreadPoolExecutor) -> None:
        super().__init__()
        self._callbacks = callbacks

    def add_done_callback(self, fn: Callable[[Future[Result]], object]) -> None:
        """It runs on another thread than the calls, so that it can wait for later ones."""
        callbacks = self._callbacks

        def hand_over(call: Future[Result]) -> None:
            relay: Future[None] = Future()  # which logs what its callbacks raise
            relay.add_done_callback(lambda _: fn(call))
            if _is_on(_THREAD):
                with contextlib.suppress(RuntimeError):  # Python is exiting
                    callbacks.submit(relay.set_result, None)
                    return
            relay.set_result(None)

        super().add_done_callback(hand_over)

    def result(self, timeout: float | None = None) -> Result:
        if (error := self.exception(timeout)) is not None:
            raise error
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.unseen = None
        return error

    def __del__(self) -> None:
        if self.unseen:
            message = f"a background call failed, and its result() was never read: {self.unseen}"
            warnings.warn(message, LostPushWarning, stacklevel=1)


class Turns:
    """As a context manager: wait for the futures made so far, then have the client alone."""

    def __init__(self) -> None:
        self._lock, self._submitting = threading.Lock(), threading.Lock()
        self._executor = ThreadPoolExecutor(1, _THREAD)
        self._callbacks = ThreadPoolExecutor(1, _CALLBACK_THREAD)
        self._queued: deque[Future[None]] = deque(maxlen=_MOST_QUEUED)  # the latest
        self._forks = _forks
        self._closed = False

    def check(self) -> None:
        if self._forks != _forks:
            raise Error(
                "this client belongs to the process that made it, and this is a forked child; "
                "call ps.connect() here, or keep the client out of DataLoader workers"
            )
        if self._closed:
            raise Error("this client is closed; call ps.connect() again")

    def __enter__(self) -> None:
        self.check()
        if self._queued:
            self._wait_for(-1)
        self._lock.acquire()
        if self._closed:
            self._lock.release()
            self.check()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def submit(self, call: Callable[[], Result]) -> Future[Result]:
        """The future cannot be cancelled, because later calls count on its having happened."""
        future: _Call[Result] = _Call(self._callbacks)
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                with self._lock:
                    result = call()
            except BaseException as error:
                future.unseen = str(error)
                future.set_exception(error.with_traceback(None))
            else:
                future.set_result(result)

        self._wait_for(0, when=_MOST_QUEUED)  # each holds a copy of its gradients
        with self._submitting:
            self.check()
            self._queued.append(self._executor.submit(run))
        return future

    def close(self, finish: Callable[[], None]) -> None:
        """Does nothing the second time, or in a forked child, whose parent is still connected."""
        if self._forks != _forks:
            return
        with self._submitting:
            if self._closed:
                return
            self._closed = True
        self._wait_for(-1)
        with self._lock:
            finish()
        self._executor.shutdown(wait=False)
        self._callbacks.shutdown(wait=not (_is_on(_THREAD) or _is_on(_CALLBACK_THREAD)))

    def _wait_for(self, position: int, when: int = 1) -> None:
        """Wait for one of the latest calls, if there have been at least `when`."""
        if len(self._queued) < when or (call := self._queued[position]).done():
            return
        # A client that is dropped with calls under way closes on the very thread that runs them.
        if not _is_on(_THREAD):
            wait([call])
