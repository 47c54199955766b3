"""Waiting for a cluster that has just been started."""

import contextlib

from ps.client.directory import Directory
from ps.errors import LaunchError
from ps.protocol.clock import SYSTEM_CLOCK
from ps.protocol.deadline import Deadline
from ps.protocol.messages import error_from
from ps.protocol.peer import Peer
from ps.protocol.transport import Endpoint
from ps.tls import Tls
from ps.transport.network import Network


def wait_ready(address: str, *, token: str, tls: Tls | None = None, timeout: float) -> None:
    """Return once every shard serves, or raise the error of one that cannot."""
    deadline = Deadline(SYSTEM_CLOCK, timeout)
    peer = Peer(Network(token, tls=tls), Endpoint(address), "the coordinator")
    with contextlib.closing(peer):
        directory = Directory(peer)
        while True:
            directory.load(deadline)
            members = directory.view.shards
            for index, member in enumerate(members):
                if member.failure:
                    raise error_from(member.failure, f"shard {index}: {member.message}")
            if directory.ready:
                return
            if deadline.left() <= 0:
                late = [i for i, member in enumerate(members) if not member.endpoint.address]
                waiting = f"shards {late}" if late else "scaling"
                raise LaunchError(f"after {timeout:g} s the cluster still waits for {waiting}")
            SYSTEM_CLOCK.sleep(0.02)
