"""Chooses nodes and GPUs for shards and workers.

We place them ourselves because Ray would wait for ever for room that does not exist. Ray counts
GPUs card by card: a share must fit on one card, and goes to the fullest card on which it fits. But
it reports only each node's sum, so this module keeps its own account of the cards.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ps.errors import DeviceError, LaunchError

Resources = Mapping[str, float]  # The keys are Ray's names: "CPU", "GPU" and "memory".
_SLACK = 1e-6


@dataclass(frozen=True)
class Node:
    """A live Ray node, with its resources as Ray reports them."""

    id: str
    address: str
    head: bool
    total: Resources
    free: Resources
    name: str = ""  # This is the host's name.
    port: int = 0  # Its raylet listens here.


@dataclass(frozen=True)
class Allocation:
    """The resources that have been chosen on one node for one shard or worker."""

    role: str  # This is "shard" or "worker".
    node: Node
    need: Resources
    # These are its GPUs, in our own numbering, which need not be Ray's.
    cards: tuple[int, ...] = ()
    # This is the free share of each of the node's GPUs before the call of `place` that chose this
    # allocation.
    free_cards: tuple[float, ...] = ()


@dataclass(frozen=True)
class Placeholder:
    """A brief reservation of the rest of a GPU, so that Ray puts the next share on another."""

    node: Node
    need: Resources


class _NodeCapacity:
    """Tracks what is left on one node while allocations are chosen.

    `held` has the allocations that we own already, which Ray may not have counted yet.
    """

    def __init__(self, node: Node, held: Sequence[Allocation]) -> None:
        self.node = node
        self.allocations: list[Allocation] = []
        self.free = dict(node.total)
        self.cards = [1.0] * int(node.total.get("GPU", 0))  # This has the free share of each GPU.
        for allocation in held:
            if allocation.node.id == node.id:
                self.take(allocation)
        self.free = {name: min(left, node.free.get(name, 0)) for name, left in self.free.items()}
        # Other jobs hold the rest. The best guess is that they fill as few cards as they can.
        others = sum(self.cards) - self.free.get("GPU", 0)
        for card in sorted(range(len(self.cards)), key=lambda card: -self.cards[card]):
            taken = min(max(others, 0), self.cards[card])
            self.cards[card], others = round(self.cards[card] - taken, 4), others - taken
        self.cards_before = tuple(self.cards)

    def take(self, allocation: Allocation) -> None:
        self.allocations.append(allocation)
        for name, amount in allocation.need.items():
            self.free[name] = self.free.get(name, 0) - amount
        for card in allocation.cards:
            self.cards[card] = round(self.cards[card] - min(allocation.need["GPU"], 1), 4)

    def left(self, name: str, wanted: float) -> float:
        """Returns how much of a resource one request can have.

        For GPUs, that is the number of wholly free cards or, if less than one is `wanted`, the free
        share of the emptiest.
        """
        if name != "GPU":
            return self.free.get(name, 0)
        return self.cards.count(1) if wanted >= 1 else max(self.cards, default=0)

    def lacking(self, need: Resources) -> list[str]:
        """Returns the names of the resources of which too little is left."""
        return [name for name, amount in need.items() if amount > self.left(name, amount) + _SLACK]

    def allocate(self, role: str, need: Resources) -> Allocation:
        """Returns an allocation on the emptiest cards. It counts only once `take` is called."""
        emptiest = sorted(range(len(self.cards)), key=lambda card: -self.cards[card])
        cards = tuple(emptiest[: math.ceil(need.get("GPU", 0))])
        return Allocation(role, self.node, need, cards, self.cards_before)

    def rank(self, role: str, need: Resources) -> tuple[float, int, bool, str, str]:
        """Returns a sort key. The emptiest GPU wins, then the least load, then not the head."""
        card = max(self.cards) if need.get("GPU") else 0
        load = sum(allocation.role == role for allocation in self.allocations)
        return -card, load, self.node.head, self.node.address, self.node.id


def gpu_share(nodes: Sequence[Node], shards: int, held: Sequence[Allocation] = ()) -> float:
    """Returns the largest share of one GPU with which that many shards fit."""
    gpus = sum(_NodeCapacity(node, held).cards.count(1) for node in usable(nodes))
    # Ray counts resources in ten-thousandths.
    return math.floor(10_000 / math.ceil(shards / max(gpus, 1))) / 10_000


def usable(nodes: Sequence[Node]) -> list[Node]:
    """Leaves out nodes that offer no CPUs, such as a Kubernetes head, unless all are so."""
    return [node for node in nodes if node.total.get("CPU")] or list(nodes)


def place(
    role: str, needs: Sequence[Resources], nodes: Sequence[Node], held: Sequence[Allocation] = ()
) -> list[Allocation]:
    """Returns an allocation for each need, spread evenly over the GPUs and then the nodes."""
    capacities = [_NodeCapacity(node, held) for node in usable(nodes)]
    chosen: dict[int, Allocation] = {}
    # Needs with a GPU go first, because fewer nodes can meet them.
    for index in sorted(range(len(needs)), key=lambda i: not needs[i].get("GPU")):
        need = needs[index]
        fitting = [capacity for capacity in capacities if not capacity.lacking(need)]
        if not fitting:
            raise _shortage(role, need, len(chosen), len(needs), capacities)
        capacity = min(fitting, key=lambda capacity: capacity.rank(role, need))
        chosen[index] = capacity.allocate(role, need)
        capacity.take(chosen[index])
    return [chosen[index] for index in range(len(needs))]


def request_order(allocations: Sequence[Allocation]) -> Iterator[int | Placeholder]:
    """Yields the order in which to request GPUs, so that Ray grants the cards that we chose.

    Each item is the index of an allocation that has GPUs, or a placeholder to request at that
    point. The allocations are from one call of `place`, and need equal shares. A node's cards are
    visited from the fullest on, which is Ray's own order, and each is filled up before the next.
    """
    on_gpu = {
        index: allocation
        for index, allocation in enumerate(allocations)
        if allocation.need.get("GPU")
    }
    for first in {allocation.node.id: allocation for allocation in on_gpu.values()}.values():
        waiting = {
            index: allocation
            for index, allocation in on_gpu.items()
            if allocation.node.id == first.node.id
        }
        share = first.need["GPU"]
        if share >= 1:
            yield from waiting
            continue
        used = {allocation.cards[0] for allocation in waiting.values()}
        cards = sorted(enumerate(first.free_cards), key=lambda card: (card[1], card[0] not in used))
        for card, free in cards:
            for index in [
                index for index, allocation in waiting.items() if allocation.cards == (card,)
            ]:
                del waiting[index]
                free = round(free - share, 4)
                yield index
            if waiting and free >= share:
                yield Placeholder(first.node, {"GPU": free})


def describe(name: str, amount: float) -> str:
    amount = max(round(amount, 4), 0)
    return f"{amount / 2**30:.3g} GiB of memory" if name == "memory" else f"{amount:g} {name}"


def _shortage(
    role: str, need: Resources, placed: int, wanted: int, capacities: Sequence[_NodeCapacity]
) -> DeviceError | LaunchError:
    """Returns the error that says which resource is missing, and how much the nodes have."""
    if need.get("GPU") and not any(capacity.cards for capacity in capacities):
        return DeviceError(
            f"a {role} needs a GPU, but Ray finds none on any node: check the NVIDIA driver and "
            "CUDA_VISIBLE_DEVICES, or run on the CPU"
        )
    names = sorted({name for capacity in capacities for name in capacity.lacking(need)})
    needed = " and ".join(describe(name, need[name]) for name in names)
    left = "; ".join(
        f"{capacity.node.address} has "
        + " and ".join(describe(name, capacity.left(name, need[name])) for name in names)
        for capacity in capacities[:8]
    )
    counted = ""
    if "GPU" in names:
        counted = " in whole cards" if need["GPU"] >= 1 else " on any one card"
    return LaunchError(
        f"Ray has room for {placed} of {wanted} new {role}s: the next needs {needed}, but "
        f"{left} left{counted}. Add a node or ask for less"
    )
