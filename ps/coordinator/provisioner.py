"""What the coordinator needs from whoever runs the shards' processes."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ps.protocol.copies import CopyId
from ps.protocol.transport import Endpoint


class Host(NamedTuple):
    """A machine on which processes can be started."""

    id: str  # A machine that leaves and joins again gets another.
    address: str
    name: str
    usable: bool = True  # Shards may run there.
    keeper: Endpoint | None = None  # Where its keeper listens, if it has one that has started.


class Provisioner(Protocol):
    """Runs the copies' processes, and restarts them on their hosts when they die.

    Several threads may call it at once.
    """

    def hosts(self) -> Sequence[Host]:
        """Returns the live hosts as they were last known, without waiting."""

    def start(self, copy: CopyId, coordinator_address: str, hosts: Sequence[str]) -> str:
        """Starts a copy on one of these hosts unless it runs on a live one, and returns its host.

        Raises `LaunchError` if there is no room.
        """

    def stop(self, copy: CopyId) -> None:
        """Ends the copy's process for good. Does nothing if it is not running."""
