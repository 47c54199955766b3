"""Lists Ray's nodes, and starts an actor or a task on a chosen one."""

import contextlib
import socket
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from ps.cluster import placement
from ps.cluster.placement import Allocation, Node, Resources
from ps.cluster.reservations import Reservation
from ps.errors import LaunchError

T = TypeVar("T")

# A node that does not answer, and that Ray has not given up after this long, counts as alive.
_DOUBT_SECONDS = 60.0
_LAG_SECONDS = 3.0  # Ray's account of free resources is behind by about a second.


def alive() -> list[Node]:
    free = available_resources_per_node()
    return [
        Node(
            id=node["NodeID"],
            address=node["NodeManagerAddress"],
            head="node:__internal_head__" in node["Resources"],
            total=node["Resources"],
            free=free.get(node["NodeID"], node["Resources"]),
            name=node["NodeManagerHostname"],
            port=node["NodeManagerPort"],
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def wait_for(count: int, deadline: float) -> None:
    """Returns once there are at least `count` live nodes, and Ray lists no dead one among them.

    Ray takes a while to give a node up. A head that has restarted from its stored state even begins
    by listing all the nodes that it had.
    """
    doubt_until = min(time.monotonic() + _DOUBT_SECONDS, deadline)
    while True:
        nodes = alive()
        if len(nodes) >= count and (time.monotonic() > doubt_until or _all_answer(nodes)):
            return
        if time.monotonic() > deadline and len(nodes) < count:
            raise LaunchError(f"only {len(nodes)} of {count} nodes have joined Ray in time")
        time.sleep(0.2)


def _all_answer(nodes: Sequence[Node]) -> bool:
    def answers(node: Node) -> bool:
        with contextlib.suppress(OSError), socket.create_connection((node.address, node.port), 2):
            return True
        return False

    with ThreadPoolExecutor(32) as pool:
        return all(pool.map(answers, nodes))


def ask_each(
    nodes: Sequence[Node], deadline: float, function: Callable[..., T], *args: Any
) -> Iterator[tuple[Node, T]]:
    """Runs a function on all of the nodes at once, and yields each one's result."""
    task: Any = ray.remote(max_calls=1)(function)  # Its process then ends, and holds no memory.
    on_each = [NodeAffinitySchedulingStrategy(node.id, soft=False) for node in nodes]
    calls = [task.options(num_cpus=0, scheduling_strategy=on).remote(*args) for on in on_each]
    for node, call in zip(nodes, calls, strict=True):
        try:
            yield node, ray.get(call, timeout=max(deadline - time.monotonic(), 0.001))
        except RayError as error:
            reason = str(error).strip().splitlines()[-1]
            raise LaunchError(f"the node {node.address} cannot run Shardwell: {reason}") from None


def place(
    role: str,
    needs: Sequence[Resources],
    held: Sequence[Allocation],
    among: Collection[str] | None = None,
) -> list[Allocation]:
    """Runs `placement.place` on the live nodes, and retries while Ray's account may be stale.

    `held` is what our shards and workers have already. `among` has the ids of the nodes that may
    be chosen, if not all may.
    """
    deadline = time.monotonic() + _LAG_SECONDS
    while True:
        if not (nodes := [node for node in alive() if among is None or node.id in among]):
            raise LaunchError(f"no host that may take the {role} is alive")
        try:
            return placement.place(role, needs, nodes, held)
        except LaunchError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.25)


def start_actor(kind: type, reservation: Reservation, *args: Any, **options: Any) -> Any:
    """Starts an actor that is pinned to the reservation's node.

    If Ray were allowed to move actors, it would pile those of a lost node onto the head.
    """
    groups = options.pop("concurrency_groups", None)  # Ray takes these only with the class.
    remote: Any = ray.remote
    actor = remote(concurrency_groups=groups)(kind) if groups else remote(kind)
    need = reservation.allocation.need
    return actor.options(
        num_cpus=need.get("CPU", 0),
        num_gpus=need.get("GPU", 0),
        memory=need.get("memory"),
        scheduling_strategy=(
            NodeAffinitySchedulingStrategy(reservation.allocation.node.id, soft=False)
            if reservation.group is None
            else PlacementGroupSchedulingStrategy(reservation.group, placement_group_bundle_index=0)
        ),
        **options,
    ).remote(*args)
