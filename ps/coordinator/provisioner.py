"""What the coordinator needs from whoever runs the shards' processes."""

from typing import Protocol


class Provisioner(Protocol):
    """Runs the shards' processes, and restarts them when they die."""

    def start(self, index: int, coordinator_address: str) -> None:
        """Does nothing if the shard is running. Raises `LaunchError` if there is no room."""

    def stop(self, index: int) -> None:
        """Ends the shard's process for good. Does nothing if it is not running."""
