"""Ray's nodes, and how to put an actor on one."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ps.cluster import placement
from ps.cluster.placement import Node, Resources
from ps.errors import LaunchError

_LAG_SECONDS = 3.0  # Ray's account of free resources is behind by about a second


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
    while len(nodes := alive()) < count:
        if time.monotonic() > deadline:
            raise LaunchError(f"only {len(nodes)} of {count} nodes have joined Ray in time")
        time.sleep(0.2)
    return nodes


def place(what: str, needs: Sequence[Resources], held: Mapping[str, list[Resources]]) -> list[Node]:
    """`held` is what our shards have on each node, which Ray may not have counted yet."""
    deadline = time.monotonic() + _LAG_SECONDS
    load = {node: len(each) for node, each in held.items()}
    while True:
        try:
            return placement.place(
                what, needs, [_less(n, held.get(n.id, [])) for n in alive()], load
            )
        except LaunchError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.25)


def start_actor(kind: type, node: Node, need: Resources, *args: Any, **options: Any) -> Any:
    """It stays on that node. Given leave to move, Ray would pile lost actors onto the head."""
    actor: Any = ray.remote(kind)
    return actor.options(
        num_cpus=need.get("CPU", 0),
        num_gpus=need.get("GPU", 0),
        memory=need.get("memory"),
        scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
        **options,
    ).remote(*args)


def _less(node: Node, held: list[Resources]) -> Node:
    free = {
        name: min(amount, node.total.get(name, 0) - sum(each.get(name, 0) for each in held))
        for name, amount in node.free.items()
    }
    return Node(node.id, node.address, node.head, node.total, free)
