"""Lists Ray's nodes, and starts an actor on a chosen one."""

import time
from collections.abc import Sequence
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from ps.cluster import placement
from ps.cluster.placement import Allocation, Node, Resources
from ps.cluster.reservations import Reservation
from ps.errors import LaunchError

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
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def wait_for(count: int, deadline: float) -> list[Node]:
    """Returns the live nodes once there are at least `count`."""
    while len(nodes := alive()) < count:
        if time.monotonic() > deadline:
            raise LaunchError(f"only {len(nodes)} of {count} nodes have joined Ray in time")
        time.sleep(0.2)
    return nodes


def place(role: str, needs: Sequence[Resources], held: Sequence[Allocation]) -> list[Allocation]:
    """Runs `placement.place` on the live nodes, and retries while Ray's account may be stale.

    `held` is what our shards and workers have already.
    """
    deadline = time.monotonic() + _LAG_SECONDS
    while True:
        try:
            return placement.place(role, needs, alive(), held)
        except LaunchError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.25)


def start_actor(kind: type, reservation: Reservation, *args: Any, **options: Any) -> Any:
    """Starts an actor that is pinned to the reservation's node.

    If Ray were allowed to move actors, it would pile those of a lost node onto the head.
    """
    actor: Any = ray.remote(kind)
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
