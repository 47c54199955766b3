"""Waits for a cluster that has just been started."""

import contextlib

from ps.client.directory import Directory
from ps.errors import Error, LaunchError
from ps.protocol.clock import SYSTEM_CLOCK
from ps.protocol.deadline import Deadline
from ps.protocol.messages import error_from
from ps.protocol.peer import Peer
from ps.protocol.retry import RetryLoop
from ps.protocol.transport import Endpoint
from ps.tls import Tls
from ps.transport.network import Network

_POLL_SECONDS = 0.02


def wait_ready(address: str, *, token: str, tls: Tls | None = None, timeout: float) -> None:
    """Returns once every shard serves, or raises the error of one that cannot."""
    deadline = Deadline(SYSTEM_CLOCK, timeout)
    peer = Peer(Network(token, tls=tls), Endpoint(address), "the coordinator")
    with contextlib.closing(peer):
        _Startup(Directory(peer), deadline).run()


class _Startup(RetryLoop[bool]):
    """Asks the coordinator again and again whether the cluster is ready."""

    def __init__(self, directory: Directory, deadline: Deadline) -> None:
        self._directory, self.deadline = directory, deadline

    def attempt(self, patience: float) -> bool | None:
        self._directory.load(self.deadline)
        for index, shard in enumerate(self._directory.view.shards):
            if shard.failure:
                raise error_from(shard.failure, f"shard {index}: {shard.message}")
        return self._directory.ready or None

    def back_off(self) -> None:
        SYSTEM_CLOCK.sleep(_POLL_SECONDS)

    def give_up(self) -> Error:
        shards, seconds = self._directory.view.shards, self.deadline.seconds
        late = [index for index, shard in enumerate(shards) if not shard.endpoint.address]
        waiting = f"shards {late}" if late else "a scaling, or for backups to be built"
        return LaunchError(f"after {seconds:g} s the cluster still waits for {waiting}")
