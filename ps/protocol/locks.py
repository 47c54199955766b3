"""The lock that lets pulls run beside one another."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class ReadWriteLock:
    """Admits many readers or one writer. A waiting writer keeps new readers out, so that a stream
    of pulls cannot starve a push. Neither side may take it twice.

    Pulls and pushes use the plain methods, since `with` would cost a small step measurably more.
    """

    def __init__(self) -> None:
        self._turnstile = threading.Lock()  # A writer holds it from when it starts to wait.
        self._occupied = threading.Lock()  # A writer holds it, or all the readers together.
        self._counting = threading.Lock()  # It guards `_readers`.
        self._readers = 0

    def acquire_read(self) -> None:
        with self._turnstile, self._counting:
            if not self._readers:
                self._occupied.acquire()
            self._readers += 1

    def release_read(self) -> None:
        with self._counting:
            self._readers -= 1
            if not self._readers:
                self._occupied.release()

    def acquire_write(self) -> None:
        self._turnstile.acquire()
        self._occupied.acquire()

    def release_write(self) -> None:
        self._occupied.release()
        self._turnstile.release()

    @contextmanager
    def reading(self) -> Iterator[None]:
        self.acquire_read()
        try:
            yield
        finally:
            self.release_read()

    @contextmanager
    def writing(self) -> Iterator[None]:
        self.acquire_write()
        try:
            yield
        finally:
            self.release_write()
