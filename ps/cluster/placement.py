"""Chooses nodes for shards and workers. Ray would wait for ever for room that does not exist."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ps.errors import DeviceError, LaunchError

Resources = Mapping[str, float]  # by Ray's names: "CPU", "GPU" and "memory"
_SLACK = 1e-6


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    head: bool
    total: Resources
    free: Resources


def gpu_share(nodes: Sequence[Node], shards: int) -> float:
    """The largest share of one GPU with which that many shards fit."""
    gpus = sum(math.floor(node.free.get("GPU", 0) + _SLACK) for node in nodes)
    return math.floor(10_000 / math.ceil(shards / max(gpus, 1))) / 10_000  # Ray's resolution


def usable(nodes: Sequence[Node]) -> list[Node]:
    """A node with no CPUs, such as a Kubernetes head, asks to be left alone."""
    return [node for node in nodes if node.total.get("CPU")] or list(nodes)


def place(
    what: str, needs: Sequence[Resources], nodes: Sequence[Node], load: Mapping[str, int]
) -> list[Node]:
    """A node for each need, spread evenly given the `load` that the nodes have already."""
    nodes = usable(nodes)
    free = {node.id: dict(node.free) for node in nodes}
    count = Counter(load)
    chosen: dict[int, Node] = {}
    for index in sorted(range(len(needs)), key=lambda i: not needs[i].get("GPU")):  # scarce first
        need = needs[index]
        fitting = [node for node in nodes if not _lacking(need, free[node.id])]
        if not fitting:
            raise _shortage(what, need, len(chosen), len(needs), nodes, free)
        node = chosen[index] = min(fitting, key=lambda n: (count[n.id], n.head, n.address, n.id))
        count[node.id] += 1
        for name, amount in need.items():
            free[node.id][name] = free[node.id].get(name, 0) - amount
    return [chosen[index] for index in range(len(needs))]


def _lacking(need: Resources, free: Resources) -> list[str]:
    return [name for name, amount in need.items() if amount > free.get(name, 0) + _SLACK]


def _shortage(
    what: str,
    need: Resources,
    placed: int,
    wanted: int,
    nodes: Sequence[Node],
    free: Mapping[str, Resources],
) -> DeviceError | LaunchError:
    if need.get("GPU") and not any(node.total.get("GPU") for node in nodes):
        return DeviceError(
            f"a {what} needs a GPU, but Ray finds none on any node: check the NVIDIA driver and "
            "CUDA_VISIBLE_DEVICES, or run on the CPU"
        )
    names = sorted({name for node in nodes for name in _lacking(need, free[node.id])})
    needed = " and ".join(_amount(name, need[name]) for name in names)
    left = "; ".join(
        f"{node.address} has " + " and ".join(_amount(n, free[node.id].get(n, 0)) for n in names)
        for node in nodes[:8]
    )
    return LaunchError(
        f"Ray has room for {placed} of {wanted} new {what}s: the next needs {needed}, but "
        f"{left} left. Add a node or ask for less"
    )


def _amount(name: str, amount: float) -> str:
    amount = max(round(amount, 4), 0)
    return f"{amount / 2**30:.3g} GiB of memory" if name == "memory" else f"{amount:g} {name}"
