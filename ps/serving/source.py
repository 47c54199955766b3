"""The interface of whatever keeps a server's model up to date."""

from typing import Any, Protocol


class Source(Protocol):
    """A cluster that is followed, or checkpoints that are watched.

    One thread calls `start`, then `step` over and over, and in the end `close`. Any thread may
    call `status`.
    """

    namespaces: set[str]  # Clients may name any of these.

    def start(self) -> None:
        """Publishes a first model, or raises."""

    def step(self) -> float:
        """Brings the model up to date, and returns how long to pause.

        It keeps a failure for the status, and leaves the model as good as it was.
        """

    def status(self) -> dict[str, Any]: ...

    def close(self) -> None: ...
