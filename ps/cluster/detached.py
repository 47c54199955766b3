"""Finds and ends the actors and placement groups that outlive their driver.

With replicas on a joined Ray, copies and keepers are detached, so that they go on serving while
Ray's head restarts. Each run keeps them in a namespace of its own, and an actor's name has all that
a new driver must know to adopt it. Ray never ends them, so three parties do: the run's own driver,
a later launch on the folder, and the keepers once the coordinator has been away for long.
"""

import contextlib
import json
import logging
import time
from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any, Self

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table, remove_placement_group

from ps.cluster import calls, nodes, presence
from ps.errors import ConflictError

log = logging.getLogger(__name__)

# These are the name of the coordinator's actor, and how those of the others begin.
COORDINATOR, COPY, KEEPER = "coordinator", "copy ", "keeper "


@dataclass(frozen=True)
class CopyLabel:
    """What the driver has chosen for a copy of a shard."""

    shard: int
    number: int
    node: str
    place: int  # This is its number among the node's copies, which decides its core.
    need: dict[str, float]
    cards: list[int]
    group: str | None  # This is the id of its placement group.
    serial: str  # This is random, since Ray frees the name of a killed actor only after a while.

    @property
    def name(self) -> str:
        return COPY + json.dumps(asdict(self))

    @classmethod
    def from_name(cls, name: str) -> Self:
        return cls(**json.loads(name.removeprefix(COPY)))


def actors(run: str, prefix: str) -> dict[str, Any]:
    """Returns the run's live actors whose names begin with `prefix`, by their names."""
    found = {}
    for each in _named_actors():
        if each["namespace"] == run and each["name"].startswith(prefix):
            with contextlib.suppress(ValueError):  # It has ended meanwhile.
                found[each["name"]] = ray.get_actor(each["name"], run)
    return found


def group(id_: str) -> PlacementGroup:
    return PlacementGroup(ray.PlacementGroupID.from_hex(id_))


def remove_groups(run: str, but: Collection[str | None] = ()) -> None:
    for id_, name in _named_groups().items():
        if name.startswith(run) and id_ not in but:
            remove_placement_group(group(id_))


def end_run(run: str) -> None:
    """Closes and kills all that is left of a run. Its keepers go last, as one may be the caller."""
    calls.close(list(actors(run, COORDINATOR).values()), 15)
    calls.close(list(actors(run, COPY).values()), calls.CLOSE_SECONDS, True, ping=True)
    remove_groups(run)
    calls.close(list(actors(run, KEEPER).values()), 10)


def end_dead_runs(state_dir: str, own: str, deadline: float) -> None:
    """Ends what other runs on this folder have left, or raises if one of them still lives."""
    names = {each["namespace"] for each in _named_actors()}
    names |= {name.partition(" ")[0] for name in _named_groups().values()}
    prefix = presence.folder_prefix(state_dir)
    if not (others := [name for name in names - {own} if name.startswith(prefix)]):
        return
    for node, live in nodes.ask_each(nodes.alive(), deadline, presence.announced, others):
        if live:
            raise ConflictError(
                f"the state_dir {state_dir} is in use by a cluster that was launched on "
                f"{node.address}; shut that down, or choose another folder"
            )
    for run in others:
        log.warning("ending the processes that a dead cluster has left on %s", state_dir)
        end_run(run)


def end_when_orphaned(run: str, seconds: float) -> None:
    """Watches for ever, and ends the run once it has had no coordinator for `seconds`."""
    seen = time.monotonic()
    while True:
        time.sleep(seconds / 20)
        try:
            if actors(run, COORDINATOR):
                seen = time.monotonic()
            elif time.monotonic() - seen > seconds:
                log.warning("the cluster has had no coordinator for %g s, and ends", seconds)
                end_run(run)
        except Exception as error:
            log.warning("cannot ask Ray for the coordinator: %s", error)


def _named_actors() -> list[dict[str, str]]:
    found: Any = ray.util.list_named_actors(all_namespaces=True)
    return list(found)


def _named_groups() -> dict[str, str]:
    """Returns the name of each placement group that has not been removed, by its id."""
    table = placement_group_table()
    return {id_: each["name"] for id_, each in table.items() if each["state"] != "REMOVED"}
