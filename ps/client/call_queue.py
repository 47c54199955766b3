"""Lets the threads and futures of one process take turns at a client.

Ctrl-C may strike anywhere in here; `ps.protocol.threads` says what that rules out.
"""

import contextlib
import os
import threading
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from ps.errors import Error, LostPushWarning, UnavailableError
from ps.protocol.threads import Latch, start_thread

Result = TypeVar("Result")

_THREAD, _CALLBACK_THREAD = "shardwell-client", "shardwell-callback"
_MOST_QUEUED = 16  # Each queued push holds a copy of its gradients.
_IDLE_SECONDS = 0.25  # An idle thread ends after this long, so that the process can exit.
_REENTERED = "this thread is in the middle of a call to this client, as in a signal handler"
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_fork)


def _is_on(thread: str) -> bool:
    return threading.current_thread().name.startswith(thread)


class _Condition(threading.Condition):
    """A condition that Ctrl-C cannot leave locked.

    `with` calls the lock's own methods, with no Python between them and the block.
    """

    _lock: Any

    @property
    def __enter__(self) -> Any:
        return self._lock.__enter__

    @property
    def __exit__(self) -> Any:
        return self._lock.__exit__


class _Call(Future[Result]):
    """The future of a queued call. It warns of a failure that nobody has looked at."""

    unseen: str | None = None  # The message of that failure.

    def __init__(self, callbacks: ThreadPoolExecutor) -> None:
        super().__init__()
        self._condition = _Condition()
        self._callbacks = callbacks
        self.finished = Latch()

    def add_done_callback(self, fn: Callable[[Future[Result]], object]) -> None:
        """A callback runs on another thread than the calls, so that it can wait for later ones."""
        callbacks = self._callbacks

        def hand_over(call: Future[Result]) -> None:
            relay: Future[None] = Future()  # A future logs what its callbacks raise.
            relay.add_done_callback(lambda _: fn(call))
            if _is_on(_THREAD):
                with contextlib.suppress(RuntimeError):  # Python is exiting.
                    callbacks.submit(relay.set_result, None)
                    return
            relay.set_result(None)

        super().add_done_callback(hand_over)

    def result(self, timeout: float | None = None) -> Result:
        if (error := self.exception(timeout)) is not None:
            raise error
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not (self.done() or self.finished.wait(timeout)):
            raise TimeoutError
        error = super().exception()
        self.unseen = None
        return error

    def __del__(self) -> None:
        if self.unseen:
            message = f"a background call failed, and its result() was never read: {self.unseen}"
            warnings.warn(message, LostPushWarning, stacklevel=1)


class CallQueue:
    """Runs a client's calls one at a time, in the order in which they are made.

    `submit` queues a call for a background thread. A `with` block waits for the calls that are
    queued so far, and then has the client to itself.
    """

    def __init__(self) -> None:
        # These are reentrant because only such a lock knows its owner, and because the collector
        # may close a client on any thread.
        self._lock: Any = threading.RLock()  # It guards the client's session.
        self._submitting = threading.RLock()  # It guards `_closed`, `_running` and queueing.
        self._queue: deque[tuple[Callable[[], None], Latch]] = deque()  # The first may be running.
        self._running = False  # A thread is serving the queue.
        self._wake = threading.Lock()  # Releasing it wakes that thread.
        self._callbacks = ThreadPoolExecutor(1, _CALLBACK_THREAD)
        self._forks = _forks
        self._closed = False
        self._given_up: str | None = None  # Why the calls that are still queued will not be sent.

    def check(self) -> None:
        """Raises if the client is closed, or belongs to the parent of this process."""
        if self._forks != _forks:
            raise Error(
                "this client belongs to the process that made it, and this is a forked child; "
                "call ps.connect() here, or keep the client out of DataLoader workers"
            )
        if self._closed:
            raise Error("this client is closed; call ps.connect() again")

    def __enter__(self) -> None:
        self.check()
        if self._lock._is_owned():
            raise Error(_REENTERED)
        if self._queue:
            self._wait_until(0)
        try:
            self._lock.acquire()
            if self._closed:
                self.check()
        except BaseException:
            if self._lock._is_owned():
                self._lock.release()
            raise

    @property
    def __exit__(self) -> Callable[..., None]:
        """The lock's own method, because one written in Python can be interrupted as it begins."""
        release: Callable[..., None] = self._lock.__exit__
        return release

    def submit(self, call: Callable[[], Result]) -> Future[Result]:
        """Queues a call. It cannot be cancelled, because later calls count on its effect."""
        future: _Call[Result] = _Call(self._callbacks)
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                result = self._run(call)
            except BaseException as error:
                future.unseen = str(error)
                future.set_exception(error.with_traceback(None))
            else:
                future.set_result(result)

        self._wait_until(_MOST_QUEUED - 1)
        with self._submitting:
            self.check()
            self._enqueue(run, future.finished)
        return future

    def close(self, finish: Callable[[], None]) -> None:
        """Waits for the queued calls, refuses further ones, and then runs `finish`.

        It does nothing the second time, or in a forked child, whose parent is still connected.
        """
        if self._forks != _forks or self._closed:
            return
        begun = False

        def finish_once() -> None:
            nonlocal begun
            with self._lock:
                if not begun:
                    begun = True
                    finish()

        try:
            with self._submitting:
                if self._closed:
                    return
                self._closed = True
            if self._lock._is_owned():
                raise Error(f"{_REENTERED}; the client will close when that call ends")
            self._wait_until(0)
            finish_once()
        except BaseException:
            if not begun:  # The group must still be told that this worker has left.
                with self._submitting:
                    self._closed, self._given_up = True, "close() was interrupted"
                    self._enqueue(finish_once, Latch())
            raise
        self._callbacks.shutdown(wait=not (_is_on(_THREAD) or _is_on(_CALLBACK_THREAD)))

    def _run(self, call: Callable[[], Result]) -> Result:
        if self._given_up:
            raise UnavailableError(f"this call was not sent, because {self._given_up}")
        try:
            with self._lock:
                return call()
        except UnavailableError as error:
            # Each of the others would hold up `close`, or Python's exit, for another timeout.
            if self._closed or not threading.main_thread().is_alive():
                self._given_up = f"the client was closing when an earlier one failed ({error})"
            raise

    def _enqueue(self, task: Callable[[], None], finished: Latch) -> None:
        if not self._running:
            start_thread(self._serve, _THREAD, daemon=False)
        self._queue.append((task, finished))
        if self._wake.locked():
            self._wake.release()

    def _serve(self) -> None:
        """Runs the queued calls, until the client is closed or none has come for a while."""
        with self._submitting:
            if self._running:  # Several were started before the first got here.
                return
            self._running = True
        while True:
            while self._queue:
                task, finished = self._queue[0]
                try:
                    task()
                finally:
                    self._queue.popleft()
                    finished.set()
                del task  # It may be all that keeps the client alive.
            if self._closed or not self._wake.acquire(timeout=_IDLE_SECONDS):
                with self._submitting:
                    if not self._queue:
                        self._running, self._given_up = False, None
                        return

    def _wait_until(self, most: int) -> None:
        """Waits until no more than `most` of the calls that are now queued are left."""
        try:
            finished = self._queue[-1 - most][1]
        except IndexError:
            return
        # A client that is dropped with calls under way closes on the very thread that runs them.
        if not (_is_on(_THREAD) or self._lock._is_owned()):
            finished.wait()
