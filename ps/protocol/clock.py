"""The interface of a clock, which is passed in so that a simulator can supply its own."""

import time
from typing import Protocol


class Clock(Protocol):
    """The functions of the `time` module that timeouts need."""

    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


SYSTEM_CLOCK: Clock = time
