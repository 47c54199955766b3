"""The driver's side of the coordinator and shard actors: it starts, replaces and stops them."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from ps.cluster import actors, nodes, placement
from ps.cluster.launch_config import LaunchConfig
from ps.cluster.placement import Allocation, Resources
from ps.cluster.reservations import Reservation, reserve
from ps.errors import Error, LaunchError

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 100.0  # This is long because a shard may write a last snapshot.
_NODE_CHECK_SECONDS = 0.5


@dataclass(frozen=True)
class _PlacedShard:
    """A shard's actor handle, and the resources that are reserved for it."""

    actor: Any
    reservation: Reservation


class ActorPool:
    """Owns the actors of one cluster.

    One background thread starts and stops shards when the coordinator asks for that. On a joined
    Ray, another replaces the shards of nodes that have gone.
    """

    def __init__(self, config: LaunchConfig, workers: Sequence[Allocation]) -> None:
        """Starts the actors, and does not wait for them.

        If the shards do not all fit beside the `workers`, this fails before it starts anything.
        """
        self._config = config
        self._workers = workers
        self._shards: dict[int, _PlacedShard] = {}  # This is guarded by `_lock`.
        self._lock = threading.Lock()
        self._closed = False  # This is set under `_lock`, so no shard starts after `close`.
        found = nodes.alive()
        on_gpu = sum(config.device(index) == "cuda" for index in range(config.shards))
        self._gpus = config.gpus_per_shard or placement.gpu_share(found, max(on_gpu, 1), workers)
        first = self._reserve(range(config.shards))
        # The coordinator runs on Ray's head node, so the cluster's host never changes.
        head = next(node for node in found if node.head)
        self.host = config.host or str(ray.util.get_node_ip_address())
        options = {"name": actors.COORDINATOR, "max_restarts": -1, "max_concurrency": 8}
        on_head = Reservation(Allocation("coordinator", head, {}), None)
        self._coordinator = nodes.start_actor(actors.Coordinator, on_head, config, **options)
        for index, reservation in enumerate(first):
            self._start(index, reservation, awaited=True)
        threading.Thread(target=self._provision, daemon=True).start()
        if config.ray_address is not None:
            threading.Thread(target=self._replace_lost_shards, daemon=True).start()

    def wait_for_address(self, deadline: float) -> str:
        """Returns the coordinator's address once it listens, and so holds the state folder."""
        address: str = _call("the coordinator", self._coordinator.address, deadline)
        return address

    def wait_ready(self, deadline: float) -> None:
        """Returns once every shard is serving."""
        with self._lock:  # Without the lock, a resumed cluster might stop a shard meanwhile.
            # Ray reports an actor that it cannot create, say because its node lacks Shardwell, only
            # to those who call it.
            for index, shard in self._shards.items():
                _call(f"shard {index}", shard.actor.started, deadline)
        left = max(deadline - time.monotonic(), 0.001)
        _call("the shards", self._coordinator.ready, deadline + 30, left)

    def save_options(self, deadline: float) -> None:
        """Has the coordinator write the options, since this process may be another user's."""
        if self._config.options_to_save is not None:
            _call("the coordinator", self._coordinator.save_options, deadline + 30)

    def status(self) -> dict[str, Any] | None:
        """Returns the cluster's status, or None while the coordinator is down."""
        try:
            status: dict[str, Any] | None = ray.get(self._coordinator.status.remote(), timeout=8)
        except RayError:
            return None
        return status

    def close(self) -> None:
        """Stops the shards, and then the coordinator, which holds the state folder for them."""
        with self._lock:
            self._closed = True
            _close([shard.actor for shard in self._shards.values()], _CLOSE_SECONDS, True)
        _close([self._coordinator], 15)

    def _provision(self) -> None:
        """Polls the coordinator for requests to start or stop a shard, and carries them out."""
        outcome: Error | None = None
        while not self._closed:
            try:
                request = ray.get(self._coordinator.exchange.remote(outcome))
            except RayError:  # The coordinator is restarting, and will repeat its requests.
                request = None
                time.sleep(0.05)
            outcome = None if request is None else self._handle(*request)

    def _handle(self, action: str, index: int) -> Error | None:
        try:
            with self._lock:
                if action == "stop" and index in self._shards:
                    shard = self._shards.pop(index)
                    _close([shard.actor], _CLOSE_SECONDS, False)
                    shard.reservation.release()
                elif action == "start" and index not in self._shards and not self._closed:
                    self._start(index, *self._reserve([index]))
        except Error as error:
            return error
        except Exception as error:
            return LaunchError(f"Ray cannot {action} shard {index}: {error}")
        return None

    def _replace_lost_shards(self) -> None:
        """Moves the shards of dead nodes to others. Ray restarts one only on its own node."""
        while not self._closed:
            time.sleep(_NODE_CHECK_SECONDS)
            try:
                with self._lock:
                    alive = {node.id for node in nodes.alive()}
                    for index, shard in list(self._shards.items()):
                        if shard.reservation.allocation.node.id not in alive and not self._closed:
                            self._start(index, *self._reserve([index]))
                            ray.kill(shard.actor)
                            shard.reservation.release()
                            log.warning("shard %d lost its node, and starts on another", index)
            except Exception as error:
                log.warning("cannot replace lost shards yet: %s", error)

    def _start(self, index: int, reservation: Reservation, *, awaited: bool = False) -> None:
        shards = max(self._config.shards, index + 1)
        hosts = len(placement.usable(nodes.alive()))
        arguments = (self._config, index, math.ceil(shards / hosts), index // hosts, awaited)
        actor = nodes.start_actor(actors.Shard, reservation, *arguments, max_restarts=-1)
        self._shards[index] = _PlacedShard(actor, reservation)

    def _reserve(self, indices: Sequence[int]) -> list[Reservation]:
        held = [*self._workers, *(shard.reservation.allocation for shard in self._shards.values())]
        return reserve(nodes.place("shard", [self._need(index) for index in indices], held))

    def _need(self, index: int) -> Resources:
        """Returns the resources to reserve from Ray for that shard."""
        need = {
            "CPU": self._config.cpus_per_shard,
            "GPU": self._gpus if self._config.device(index) == "cuda" else 0,
            "memory": self._config.settings.memory_limit or 0,
        }
        return {name: amount for name, amount in need.items() if amount}


def _call(subject: str, method: Any, deadline: float, *args: Any) -> Any:
    """Calls an actor's method during a launch, and raises an error that it returns.

    Actors return our errors because Ray would wrap raised ones in its own. `subject` names the
    actor in messages.
    """
    try:
        call = method.options(max_task_retries=-1).remote(*args)
        outcome = ray.get(call, timeout=max(deadline - time.monotonic(), 0.001))
    except GetTimeoutError:
        raise LaunchError(f"{subject} did not start in time; raise `timeout`") from None
    except RayError as error:
        raise LaunchError(
            f"{subject} cannot start: {str(error).strip().splitlines()[-1]}"
        ) from None
    if isinstance(outcome, Error):
        raise outcome
    return outcome


def _close(handles: Sequence[Any], seconds: float, *args: Any) -> None:
    """Gives the actors `seconds` to close in good order, and then kills them."""
    if calls := [handle.close.remote(*args) for handle in handles]:
        ray.wait(calls, num_returns=len(calls), timeout=seconds)
    for handle in handles:
        ray.kill(handle)
