"""Runs the trainer's cluster and workers on the hosts of a Ray, as `shardwell run` does."""

import base64
import pickle
import signal
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ps.cluster.launch_config import LaunchConfig
from ps.cluster.launcher import SupervisorProcess, resolve_config
from ps.cluster.messages import (
    WorkerCommand,
    WorkerEvents,
    WorkerInput,
    WorkerMessage,
    WorkerOutput,
)
from ps.train.options import Parallelism
from ps.train.worker_pool import ARGUMENTS, VARIABLES, WorkerPool, ended

_SIGNALLED = 128  # A runner adds this to the number of the signal that has ended a worker.


class RayWorkers(WorkerPool):
    """Their messages travel as the arguments and results of Ray's calls, so it opens no port."""

    def __init__(
        self, parallelism: Parallelism, launch: Mapping[str, Any], say: Callable[[str], None]
    ) -> None:
        """Starts a cluster with these arguments of `ps.launch`, and then the workers."""
        super().__init__(parallelism.workers)
        workers, gpus = parallelism.workers, parallelism.gpus_per_worker

        def resolve(_: str = "") -> LaunchConfig:
            return replace(
                resolve_config(launch, notify=say), workers=workers, gpus_per_worker=gpus
            )

        self._say = say
        self._supervisor = supervisor = SupervisorProcess(resolve(), resolve)
        settings = supervisor.config.settings
        self.address, self.token = supervisor.address, settings.token
        supervisor.channel.send(
            WorkerCommand(
                argv=ARGUMENTS,
                workers=workers,
                gpus_per_worker=gpus,
                keep_going=True,
                folder="/",
                inherited=None,
                variables=VARIABLES | (settings.tls.environment() if settings.tls else {}),
                connected=True,
            )
        )

    def _send(self, message: object) -> None:
        self._supervisor.channel.send(WorkerInput(base64.b64encode(pickle.dumps(message)).decode()))

    def _receive(self) -> list[tuple[int, Any]]:
        messages = []
        for event in self._supervisor.receive(WorkerEvents).events:
            if isinstance(event, WorkerMessage):
                messages.append((event.rank, pickle.loads(base64.b64decode(event.data))))
            elif isinstance(event, WorkerOutput):
                self._say(f"[{event.rank}] {event.line}")
            else:
                signalled = event.code - _SIGNALLED in signal.valid_signals()
                code = _SIGNALLED - event.code if signalled else event.code
                messages.append((event.rank, ("error", ended(event.rank, code))))
        return messages

    def close(self) -> None:
        self._supervisor.stop()
