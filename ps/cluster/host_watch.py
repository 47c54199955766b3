"""Keeps the driver's list of hosts, and a keeper on each of them where the cluster has keepers."""

import logging
import secrets
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from ps.cluster import actors, calls, detached, nodes, placement, presence
from ps.cluster.launch_config import LaunchConfig
from ps.cluster.placement import Node
from ps.cluster.reservations import Reservation
from ps.coordinator.provisioner import Host
from ps.protocol.transport import Endpoint

log = logging.getLogger(__name__)

_ADOPT_SECONDS = 20.0


@dataclass
class _Keeper:
    """A keeper's actor, and where it was last known to listen."""

    actor: Any
    endpoint: Endpoint | None = None
    asked: Any = None  # This is the call for its endpoint that is under way.
    trouble: str = ""  # This is the last failure that was logged.

    def ask(self) -> None:
        self.asked = self.actor.endpoint.options(max_task_retries=-1).remote()

    def refresh(self, node: Node) -> None:
        """Takes the answer to the last call if it has come, and then asks again."""
        if not ray.wait([self.asked], timeout=0)[0]:
            return
        try:
            answer = ray.get(self.asked)
        except RayError as error:
            answer = error
        if isinstance(answer, Endpoint):
            self.endpoint = answer
        elif str(answer) != self.trouble:
            self.trouble = str(answer)
            log.warning("the keeper on %s does not work: %s", node.address, answer)
        self.ask()


class HostWatch:
    """Turns Ray's live nodes into the coordinator's hosts. One thread at a time may use it."""

    def __init__(self, config: LaunchConfig, found: list[Node]) -> None:
        """Adopts or starts the keepers, and does not wait for them."""
        self._config = config
        self._keepers: dict[str, _Keeper] = {}  # The keys are the ids of their nodes.
        if config.adopts:
            for name, actor in detached.actors(presence.run_name(config), detached.KEEPER).items():
                self._add(name.split()[1], actor)
        self._found = found
        self._match(found)

    def wait_for_keepers(self, deadline: float) -> None:
        """Returns once the first nodes' keepers listen, or raises the error of one that cannot.

        A cluster that is already running goes on without such a keeper's host.
        """
        if self._config.adopts:
            asked = [keeper.asked for keeper in self._keepers.values()]
            ray.wait(asked, num_returns=len(asked), timeout=_ADOPT_SECONDS)
            return
        for node in self._found:
            if keeper := self._keepers.get(node.id):
                subject = f"the keeper on {node.address}"
                keeper.endpoint = calls.result(subject, keeper.asked, deadline)

    def hosts(self, found: list[Node]) -> list[Host]:
        """Returns the hosts among the live nodes, without waiting for any keeper.

        A node that has just joined counts only once its keeper holds the state folder there.
        """
        self._match(found)
        usable = {node.id for node in placement.usable(found)}
        hosts = []
        for node in found:
            if keeper := self._keepers.get(node.id):
                keeper.refresh(node)
            if keeper is None or keeper.endpoint is not None:
                endpoint = keeper.endpoint if keeper else None
                hosts.append(Host(node.id, node.address, node.name, node.id in usable, endpoint))
        return hosts

    def close(self) -> None:
        calls.close([keeper.actor for keeper in self._keepers.values()], 10)

    def _match(self, found: list[Node]) -> None:
        """Starts a keeper on each new node, and forgets those of dead ones."""
        if not self._config.settings.keepers:
            return
        for lost in self._keepers.keys() - {node.id for node in found}:
            ray.kill(self._keepers.pop(lost).actor)
        for node in found:
            if node.id not in self._keepers:
                name = f"{detached.KEEPER}{node.id} {secrets.token_hex(4)}"
                options = actors.lasting_options(self._config, name)
                on_node = Reservation.of_nothing(node)
                self._add(
                    node.id, nodes.start_actor(actors.Keeper, on_node, self._config, **options)
                )

    def _add(self, node: str, actor: Any) -> None:
        self._keepers[node] = _Keeper(actor)
        self._keepers[node].ask()
