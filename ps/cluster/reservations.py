"""Holds GPUs in Ray's placement groups.

A group says at once whether the request fits, where an actor would wait in silence. It also keeps
its card while a shard restarts, which Ray would otherwise move to the fullest one.
"""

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
from ps.cluster.placement import Allocation, Placeholder
from ps.errors import LaunchError

_REFUSED_SECONDS = 3.0  # What has just been given up may take a moment to become free.
_SILENT_SECONDS = 60.0


@dataclass(frozen=True)
class Reservation:
    allocation: Allocation
    group: PlacementGroup | None  # A slot with no GPU needs none.

    def release(self) -> None:
        if self.group is not None:
            remove_placement_group(self.group)


def reserve(allocations: Sequence[Allocation]) -> list[Reservation]:
    """All of them or none. The slots are from one call of `placement.place`."""
    order = list(placement.request_order(allocations))
    try:
        return _reserve(allocations, order)
    except LaunchError:
        if not any(isinstance(step, Placeholder) for step in order):
            raise
    # Other jobs use the cards otherwise than we guessed, so Ray chooses them by itself.
    return _reserve(allocations, [step for step in order if not isinstance(step, Placeholder)])


def _reserve(
    allocations: Sequence[Allocation], order: Iterable[int | Placeholder]
) -> list[Reservation]:
    groups: dict[int, PlacementGroup] = {}
    placeholders: list[PlacementGroup] = []
    try:
        for step in order:
            if isinstance(step, Placeholder):
                placeholders.append(_request(step))
            else:
                groups[step] = _request(allocations[step])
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


def _request(wanted: Allocation | Placeholder) -> PlacementGroup:
    on_node = [{"ray.io/node-id": wanted.node.id}]
    group: PlacementGroup = placement_group([dict(wanted.need)], bundle_label_selector=on_node)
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
