"""The driver's side of a cluster's actors: it starts the coordinator, and does what that asks."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.exceptions import RayError

from ps.cluster import actors, calls, detached, nodes, presence
from ps.cluster.copy_pool import CopyPool
from ps.cluster.host_watch import HostWatch
from ps.cluster.launch_config import LaunchConfig
from ps.cluster.placement import Allocation
from ps.cluster.provisioning import Outcome, ProvisionRequest
from ps.cluster.reservations import Reservation
from ps.errors import Error, LaunchError

log = logging.getLogger(__name__)

_NODE_CHECK_SECONDS = 0.5


class ActorPool:
    """Owns the actors of one cluster.

    One background thread starts and stops copies when the coordinator asks for that. On a joined
    Ray, another keeps telling the coordinator which hosts there are.
    """

    def __init__(self, config: LaunchConfig, workers: Sequence[Allocation]) -> None:
        """Starts or adopts the actors, and does not wait for them.

        If the copies do not all fit beside the `workers`, this fails before it starts anything.
        """
        self._config = config
        self._closed = False
        self._watch_lock = threading.Lock()  # It guards `_hosts` once the watching thread runs.
        found = nodes.alive()
        # The coordinator runs on Ray's head node, so the cluster's host never changes.
        if (head := next((node for node in found if node.head), None)) is None:
            raise LaunchError("Ray's head has no live node")
        self._head = head
        self.host = config.host or str(ray.util.get_node_ip_address())
        self._copies = CopyPool(config, workers, found)
        self._hosts = HostWatch(config, found)
        if config.adopts:
            for old in detached.actors(presence.run_name(config), detached.COORDINATOR).values():
                ray.kill(old)
        self._coordinator = nodes.start_actor(
            actors.Coordinator,
            Reservation.of_nothing(head),
            config,
            self._hosts.hosts(found) if config.ray_address is None else None,
            name=detached.COORDINATOR,
            max_restarts=-1,
            max_concurrency=8,
            # Copies that wait for the address may take all other threads, and it needs the hosts.
            concurrency_groups={"hosts": 1},
        )
        self._copies.start_first()
        threading.Thread(target=self._provision, daemon=True).start()

    def wait_for_address(self, deadline: float) -> str:
        """Returns the coordinator's address once it listens, and so holds the state folder."""
        if self._config.ray_address is not None:
            self._hosts.wait_for_keepers(deadline)
            threading.Thread(target=self._watch_hosts, daemon=True).start()
        address: str = calls.call("the coordinator", self._coordinator.address, deadline)
        return address

    def wait_ready(self, deadline: float) -> None:
        """Returns once every shard is serving, and its copies are level."""
        self._copies.wait_first(deadline)
        left = max(deadline - time.monotonic(), 0.001)
        calls.call("the shards", self._coordinator.ready, deadline + 30, left)

    def save_options(self, deadline: float) -> None:
        """Has the coordinator write the options, since this process may be another user's."""
        if self._config.options_to_save is not None:
            calls.call("the coordinator", self._coordinator.save_options, deadline + 30)

    def status(self) -> dict[str, Any] | None:
        """Returns the cluster's status, or None while the coordinator is down."""
        try:
            status: dict[str, Any] | None = ray.get(self._coordinator.status.remote(), timeout=8)
        except RayError:
            return None
        return status

    def close(self) -> None:
        """Stops the actors. The last to go on each host holds its state folder for the others."""
        with self._watch_lock:
            self._closed = True
        steps: list[Callable[[], None]] = [
            self._copies.close,
            lambda: calls.close([self._coordinator], 15),
        ]
        # With replicas, the coordinator would take each copy that closes for a failure.
        for step in reversed(steps) if self._config.settings.replicas > 1 else steps:
            step()
        self._hosts.close()
        if self._config.detached:
            detached.end_run(presence.run_name(self._config))

    def _provision(self) -> None:
        """Polls the coordinator for requests to start or stop a copy, and carries them out."""
        outcome: Outcome = None
        while not self._closed:
            try:
                request = ray.get(self._coordinator.exchange.remote(outcome))
            except RayError:  # The coordinator is restarting, and will repeat its requests.
                request = None
                time.sleep(0.05)
            outcome = None if request is None or self._closed else self._handle(request)

    def _handle(self, request: ProvisionRequest) -> Outcome:
        try:
            if request.action == "start":
                return self._copies.start(request.copy, request.hosts)
            self._copies.stop(request.copy)
        except Error as error:
            return error
        except Exception as error:
            return LaunchError(f"Ray cannot {request.action} {request.copy}: {error}")
        return None

    def _watch_hosts(self) -> None:
        """Sends the hosts again and again, since a restarted coordinator knows none."""
        sent = None
        while not self._closed:
            try:
                found = nodes.alive()
                if all(node.id != self._head.id for node in found):
                    log.warning("the coordinator has been lost with Ray's head")
                    os._exit(1)  # The supervisor decides whether a new driver takes over.
                with self._watch_lock:
                    if self._closed:
                        return
                    hosts = self._hosts.hosts(found)
                if sent is None or ray.wait([sent], timeout=0)[0]:
                    method = self._coordinator.set_hosts.options(concurrency_group="hosts")
                    sent = method.remote(hosts)
            except Exception as error:
                log.warning("cannot list Ray's nodes: %s", error)
            time.sleep(_NODE_CHECK_SECONDS)
