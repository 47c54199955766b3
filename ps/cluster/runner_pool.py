"""Runs the workers of `shardwell run` and `shardwell train` across Ray's nodes, from the driver."""

import contextlib
import threading
import time
from collections import Counter
from typing import Any

import ray
from ray.exceptions import RayError

from ps.cluster import nodes
from ps.cluster.channel import Channel
from ps.cluster.launch_config import LaunchConfig
from ps.cluster.messages import (
    WorkerCommand,
    WorkerEvent,
    WorkerEvents,
    WorkerExit,
    WorkerInput,
    WorkerOutput,
)
from ps.cluster.placement import Allocation
from ps.cluster.reservations import Reservation, reserve
from ps.cluster.runner import Runner

# After one worker has failed, the others get this long to report their own errors before they are
# stopped.
_GRACE_SECONDS = 2.0


class RunnerPool:
    """Starts a `Runner` actor on each chosen node, and relays its events to the launcher."""

    def __init__(self, config: LaunchConfig, launcher: Channel) -> None:
        self._config = config
        self._launcher = launcher
        # This maps each actor to the ranks that it still runs.
        self._runners: dict[Any, list[int]] = {}
        # Each node's reservation is paired with its number of workers.
        self._reserved: list[tuple[Reservation, int]] = []

    def reserve(self, workers: int, gpus_per_worker: int) -> list[Allocation]:
        """Chooses the workers' nodes, and holds their GPUs."""
        need = {"GPU": gpus_per_worker} if gpus_per_worker else {}
        allocations = nodes.place("worker", [need] * workers, [])
        counts = Counter(allocation.node.id for allocation in allocations)
        chosen = {allocation.node.id: allocation.node for allocation in allocations}
        runners = [
            Allocation("worker", chosen[node], {"GPU": gpus_per_worker * count})
            for node, count in counts.items()
        ]
        self._reserved = list(zip(reserve(runners), counts.values(), strict=True))
        return allocations

    def run(self, command: WorkerCommand) -> int:
        """Passes the workers' output on, and returns the first exit code that is not 0."""
        self._start(command)
        if command.connected:
            threading.Thread(target=self._pass_input, daemon=True).start()
        reads = {runner.read.remote(): runner for runner in self._runners}
        code, stop_at = 0, None
        while reads:
            (done,), _ = ray.wait(list(reads))
            runner = reads.pop(done)
            events = self._events(runner, done)
            self._launcher.send(WorkerEvents(events))
            for event in (event for event in events if isinstance(event, WorkerExit)):
                self._runners[runner].remove(event.rank)
                if event.code and not code:
                    code = event.code
                    stop_at = None if command.keep_going else time.monotonic() + _GRACE_SECONDS
            if self._runners[runner]:
                reads[runner.read.remote()] = runner
            if stop_at is not None and time.monotonic() > stop_at:
                stop_at = None
                for each in self._runners:
                    each.stop.remote()
        return code

    def stop(self) -> None:
        if calls := [runner.stop.remote() for runner in list(self._runners)]:
            ray.wait(calls, num_returns=len(calls), timeout=15)

    def _start(self, command: WorkerCommand) -> None:
        if not self._reserved:
            self.reserve(command.workers, command.gpus_per_worker)
        first = 0
        for reservation, count in self._reserved:
            runner = nodes.start_actor(Runner, reservation, command, max_concurrency=4)
            self._runners[runner] = list(range(first, first + count))
            first += count
        port = ray.get(next(iter(self._runners)).free_port.remote(), timeout=self._config.timeout)
        shared = {
            "WORLD_SIZE": str(command.workers),
            "MASTER_ADDR": self._reserved[0][0].allocation.node.address,
            "MASTER_PORT": str(port),
        }
        calls = [runner.start.remote(ranks, shared) for runner, ranks in self._runners.items()]
        ray.get(calls, timeout=self._config.timeout)

    def _pass_input(self) -> None:
        while (message := self._launcher.receive(WorkerInput)) is not None:
            for call in [runner.send.remote(message.data) for runner in self._runners]:
                with contextlib.suppress(RayError):  # `_events` reports the loss.
                    ray.get(call)

    def _events(self, runner: Any, read: Any) -> list[WorkerEvent]:
        """Returns the result of a `read`. If the actor is lost, all of its workers have failed."""
        try:
            events: list[WorkerEvent] = ray.get(read)
        except RayError:
            events = []
            for rank in self._runners[runner]:
                events += WorkerOutput(rank, "stderr", "lost with its node"), WorkerExit(rank, 1)
        return events
