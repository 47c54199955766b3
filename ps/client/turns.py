"""Lets the threads and futures of one process take turns at a client."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from ps.errors import Error

Result = TypeVar("Result")

_THREAD = "shardwell-client"
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_fork)


class Turns:
    """As a context manager: wait for the futures made so far, then have the client alone."""

    def __init__(self) -> None:
        self._lock, self._submitting = threading.Lock(), threading.Lock()
        self._executor: ThreadPoolExecutor | None = None
        self._last: Future[Any] | None = None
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
        if self._last is not None:
            self._drain()
        self._lock.acquire()
        if self._closed:
            self._lock.release()
            self.check()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def submit(self, call: Callable[[], Result]) -> Future[Result]:
        """The future cannot be cancelled, because later calls count on its having happened."""
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                with self._lock:
                    result = call()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)

        with self._submitting:
            self.check()
            self._executor = self._executor or ThreadPoolExecutor(1, _THREAD)
            self._executor.submit(run)
            self._last = future
        return future

    def close(self, finish: Callable[[], None]) -> None:
        """Does nothing the second time, or in a forked child, whose parent is still connected."""
        if self._forks != _forks:
            return
        with self._submitting:
            if self._closed:
                return
            self._closed = True
        self._drain()
        with self._lock:
            finish()
        if self._executor:
            self._executor.shutdown(wait=False)

    def _drain(self) -> None:
        last = self._last
        # A future's callback runs on the very thread that the later futures wait for.
        if last and not last.done() and not threading.current_thread().name.startswith(_THREAD):
            wait([last])
