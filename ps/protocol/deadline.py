"""Keeps track of how long a call may still go on."""

from collections.abc import Callable

from ps.protocol.clock import Clock


class Deadline:
    """A time limit that ends `seconds` after it was made, or after slow work last made progress."""

    def __init__(
        self, clock: Clock, seconds: float, on_progress: Callable[[], None] | None = None
    ) -> None:
        self.seconds = seconds
        self._clock = clock
        self._start = clock.monotonic()
        self._end = self._start + seconds
        self._on_progress = on_progress
        self._progress: dict[object, int] = {}
        self._pause = 0.005

    def left(self) -> float:
        """Returns the seconds that are left, which are negative once it has passed."""
        return self._end - self._clock.monotonic()

    def elapsed(self) -> float:
        return self._clock.monotonic() - self._start

    def extend(self, seconds: float) -> None:
        """Gives back time that a message spent on its way, leaving at most a whole timeout."""
        self._end = min(self._end + seconds, self._clock.monotonic() + self.seconds)

    def within(self, seconds: float) -> float:
        """Returns a timeout of at most `seconds` for one attempt."""
        return max(min(seconds, self.left()), 0.001)

    def fraction(self, share: float) -> "Deadline":
        """Returns a separate deadline for one step, with that share of the time that is left."""
        return Deadline(self._clock, share * self.left())

    def apart(self, seconds: float) -> "Deadline":
        """Returns a separate deadline on the same clock, for another thread."""
        return Deadline(self._clock, seconds)

    def note(self, source: object, progress: int) -> None:
        """Starts the time afresh if a source's count of progress differs from its last one."""
        if self._progress.setdefault(source, progress) != progress:
            self._progress[source] = progress
            self._end = self._clock.monotonic() + self.seconds
            if self._on_progress:
                self._on_progress()

    def pause(self) -> None:
        """Sleeps before another attempt: for 5 ms at first, and twice as long up to 0.1 s."""
        self._clock.sleep(self.within(self._pause))
        self._pause = min(2 * self._pause, 0.1)


class Transfers:
    """Keeps the time that a request and its reply are on their way from counting as a wait.

    Only the longest attempt is excused, or a request that is sent again and again would never time
    out.
    """

    def __init__(self, deadline: Deadline) -> None:
        self._deadline = deadline
        self._longest = 0.0

    def add(self, seconds: float) -> None:
        """Takes the time that one attempt's messages were on their way."""
        if seconds > self._longest:
            self._deadline.extend(seconds - self._longest)
            self._longest = seconds
