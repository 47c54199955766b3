"""Reserves GPUs through Ray's placement groups.

A placement group shows at once whether a request fits, where an actor would wait in silence. It
also keeps its card while a shard restarts, when Ray would otherwise move the shard to the fullest
one.
"""

import secrets
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ray.util.placement_group import (
    PlacementGroup,
    placement_group,
    placement_group_table,
    remove_placement_group,
)

from ps.cluster import placement
from ps.cluster.placement import Allocation, Node, Placeholder
from ps.errors import LaunchError

# Ray gets this long to grant a request that it has refused once, because what has just been
# released may take a moment to become free.
_REFUSED_SECONDS = 3.0
_SILENT_SECONDS = 60.0  # It gets this long if it has not refused the request yet.


@dataclass(frozen=True)
class Reservation:
    """An allocation, and the placement group that holds its GPUs."""

    allocation: Allocation
    group: PlacementGroup | None  # An allocation with no GPU needs no group.

    @classmethod
    def of_nothing(cls, node: Node) -> "Reservation":
        """Returns a place on that node for an actor that takes none of its resources."""
        return cls(Allocation("helper", node, {}), None)

    def release(self) -> None:
        if self.group is not None:
            remove_placement_group(self.group)


def reserve(allocations: Sequence[Allocation], run: str | None = None) -> list[Reservation]:
    """Reserves all of the allocations or none. They are from one call of `placement.place`.

    If `run` is given, the groups outlive the driver, and their names begin with it.
    """
    order = list(placement.request_order(allocations))
    try:
        return _reserve(allocations, order, run)
    except LaunchError:
        if not any(isinstance(step, Placeholder) for step in order):
            raise
    # Other jobs do not use the cards in the way that we guessed, so Ray is left to choose.
    order = [step for step in order if not isinstance(step, Placeholder)]
    return _reserve(allocations, order, run)


def _reserve(
    allocations: Sequence[Allocation], order: Iterable[int | Placeholder], run: str | None
) -> list[Reservation]:
    groups: dict[int, PlacementGroup] = {}
    placeholders: list[PlacementGroup] = []
    try:
        for step in order:
            if isinstance(step, Placeholder):
                placeholders.append(_request(step))
            else:
                groups[step] = _request(allocations[step], run)
    except BaseException:
        for group in groups.values():
            remove_placement_group(group)
        raise
    finally:
        for group in placeholders:
            remove_placement_group(group)
    return [
        Reservation(allocation, groups.get(index)) for index, allocation in enumerate(allocations)
    ]


def _request(wanted: Allocation | Placeholder, run: str | None = None) -> PlacementGroup:
    """Creates a placement group on the chosen node, and waits until Ray grants it."""
    on_node = [{"ray.io/node-id": wanted.node.id}]
    group: PlacementGroup = placement_group(
        [dict(wanted.need)],
        bundle_label_selector=on_node,
        name=f"{run} {secrets.token_hex(8)}" if run else "",
        lifetime="detached" if run else None,
    )
    start = time.monotonic()
    while (found := placement_group_table(group)).get("state") != "CREATED":
        tried = found.get("stats", {}).get("scheduling_attempt", 0) > 1
        if time.monotonic() - start > (_REFUSED_SECONDS if tried else _SILENT_SECONDS):
            remove_placement_group(group)
            needed = " and ".join(placement.describe(*each) for each in wanted.need.items())
            raise LaunchError(
                f"Ray does not grant {needed} on {wanted.node.address}: other jobs hold parts of "
                "its cards, and a share cannot span two. Add a node or ask for less"
            )
        time.sleep(0.005)
    return group
