"""Places, starts and stops the actors that run the copies of the shards."""

import itertools
import math
import secrets
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from ps.cluster import actors, calls, detached, nodes, placement, presence
from ps.cluster.detached import CopyLabel
from ps.cluster.launch_config import LaunchConfig
from ps.cluster.placement import Allocation, Node, Resources
from ps.cluster.reservations import Reservation, reserve
from ps.errors import LaunchError
from ps.protocol.copies import CopyId

# `stop` waits this long for a copy to close, which then has the longer time in the background.
_STOP_SECONDS = 1.0
_RETIRE_SECONDS = 30.0


@dataclass(frozen=True)
class _PlacedCopy:
    """A copy's actor handle, and the resources that are reserved for it."""

    actor: Any
    reservation: Reservation
    place: int  # This is its number among the copies on its node.

    @property
    def node(self) -> str:
        return self.reservation.allocation.node.id

    def end(self) -> None:
        ray.kill(self.actor)
        self.reservation.release()


class CopyPool:
    """Owns the copies of one cluster. Any thread may use it."""

    def __init__(
        self, config: LaunchConfig, workers: Sequence[Allocation], found: list[Node]
    ) -> None:
        """Adopts the copies of an earlier driver, or else checks that all fit beside `workers`."""
        self._config = config
        self._workers = workers
        self._run = presence.run_name(config) if config.detached else None
        self._lock = threading.Lock()  # It guards the next three fields.
        self._copies: dict[CopyId, _PlacedCopy] = {}
        self._retiring: dict[CopyId, threading.Thread] = {}
        self._closed = False
        shards = [*range(config.shards)] * config.settings.replicas
        on_gpu = sum(config.device(shard) == "cuda" for shard in shards)
        self._gpus = config.gpus_per_shard or placement.gpu_share(found, max(on_gpu, 1), workers)
        self._first: list[tuple[CopyId, Reservation]] = []
        if config.adopts:
            self._adopt(found)
        elif config.starts_shards_early:
            first = [CopyId(shard, 0) for shard in shards]
            self._first = list(zip(first, self._reserve(shards, None), strict=True))
        else:
            nodes.place("shard", [self._need(shard) for shard in shards], workers)

    def start_first(self) -> None:
        """Starts the copies that the coordinator is sure to ask for, so that they load with it."""
        with self._lock:
            for copy, reservation in self._first:
                self._start(copy, reservation, awaited=True)

    def wait_first(self, deadline: float) -> None:
        """Raises if Ray cannot create one of the first copies, say on a node without Shardwell.

        Ray reports that only to those who call the actor.
        """
        with self._lock:  # Without the lock, a resumed cluster might stop a copy meanwhile.
            for copy, _ in self._first:
                if placed := self._copies.get(copy):
                    calls.call(f"shard {copy.shard}", placed.actor.started, deadline)

    def start(self, copy: CopyId, hosts: Collection[str]) -> str:
        """Starts the copy on the best of `hosts` unless it runs, and returns its host's id."""
        with self._lock:
            if self._closed:
                raise LaunchError("the cluster is stopping")
            if retiring := self._retiring.pop(copy, None):
                retiring.join()  # It may still be removing the folder of that name.
            placed = self._copies.get(copy)
            # Ray restarts a copy only on its own node.
            if placed is not None and placed.node not in {node.id for node in nodes.alive()}:
                self._copies.pop(copy).end()
            if copy not in self._copies:
                self._start(copy, *self._reserve([copy.shard], hosts))
            return self._copies[copy].node

    def stop(self, copy: CopyId) -> None:
        """Ends a copy for good, and removes its folder. A silent one is ended in the background."""
        with self._lock:
            if (placed := self._copies.pop(copy, None)) is None:
                return
            thread = threading.Thread(target=_retire, args=(placed,), daemon=True)
            thread.start()
            self._retiring = {key: each for key, each in self._retiring.items() if each.is_alive()}
            self._retiring[copy] = thread
        thread.join(_STOP_SECONDS)

    def close(self) -> None:
        """Stops all copies. With replicas a silent one is not waited for, as it has a twin."""
        with self._lock:
            self._closed = True
            handles = [placed.actor for placed in self._copies.values()]
            calls.close(handles, calls.CLOSE_SECONDS, True, ping=self._config.settings.replicas > 1)

    def _adopt(self, found: list[Node]) -> None:
        assert self._run is not None
        live, groups = {node.id: node for node in found}, set()
        for name, actor in detached.actors(self._run, detached.COPY).items():
            label = CopyLabel.from_name(name)
            if label.node not in live:
                ray.kill(actor)
                continue
            allocation = Allocation("shard", live[label.node], label.need, tuple(label.cards))
            group = detached.group(label.group) if label.group else None
            placed = _PlacedCopy(actor, Reservation(allocation, group), label.place)
            self._copies[CopyId(label.shard, label.number)] = placed
            self._gpus = label.need.get("GPU", self._gpus)
            groups.add(label.group)
        detached.remove_groups(self._run, but=groups)

    def _start(self, copy: CopyId, reservation: Reservation, *, awaited: bool = False) -> None:
        config, allocation, group = self._config, reservation.allocation, reservation.group
        hosts = len(placement.usable(nodes.alive()))
        shards = max(config.shards, copy.shard + 1)
        beside = {each.place for each in self._copies.values() if each.node == allocation.node.id}
        neighbours = max(math.ceil(shards * config.settings.replicas / hosts), 1)
        # On one machine, this keeps apart both the first primaries and the copies of one shard.
        place = copy.shard + copy.number
        if hosts > 1:
            place = next(each for each in itertools.count() if each not in beside)
        label = CopyLabel(
            shard=copy.shard,
            number=copy.number,
            node=allocation.node.id,
            place=place,
            need=dict(allocation.need),
            cards=list(allocation.cards),
            group=group.id.hex() if group else None,
            serial=secrets.token_hex(4),
        )
        arguments = (config, copy, neighbours, place, awaited)
        options = actors.lasting_options(config, label.name)
        actor = nodes.start_actor(actors.Shard, reservation, *arguments, **options)
        self._copies[copy] = _PlacedCopy(actor, reservation, place)

    def _reserve(self, shards: Sequence[int], hosts: Collection[str] | None) -> list[Reservation]:
        held = [*self._workers, *(each.reservation.allocation for each in self._copies.values())]
        needs = [self._need(shard) for shard in shards]
        return reserve(nodes.place("shard", needs, held, hosts), self._run)

    def _need(self, shard: int) -> Resources:
        """Returns the resources to reserve from Ray for a copy of that shard."""
        need = {
            "CPU": self._config.cpus_per_shard,
            "GPU": self._gpus if self._config.device(shard) == "cuda" else 0,
            "memory": self._config.settings.memory_limit or 0,
        }
        return {name: amount for name, amount in need.items() if amount}


def _retire(placed: _PlacedCopy) -> None:
    ray.wait([placed.actor.close.remote(False)], timeout=_RETIRE_SECONDS)
    placed.end()
