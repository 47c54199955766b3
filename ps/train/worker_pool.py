"""Calls the methods of the trainer's worker processes, and starts them on this machine."""

import os
import signal
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from ps.errors import Error, LaunchError
from ps.train.options import WorkerConfig

Report = Callable[[int, float], None]  # It gets a number of rows, and the sum of their losses.

ARGUMENTS = ["-P", "-m", "ps.train.worker"]  # Python starts a worker with these.
# These override what workers inherit, because only the command line says how they connect.
VARIABLES = {"SHARDWELL_MODE": "async", "SHARDWELL_MAX_STALENESS": ""}


class WorkerPool(ABC):
    """The worker processes of one run."""

    def __init__(self, workers: int) -> None:
        self._workers = workers

    def configure(self, config: WorkerConfig) -> None:
        """Has every worker check its host and build its model, and waits until all have."""
        self._ask(config, None)

    def call(self, method: str, *arguments: object, report: Report | None = None) -> list[Any]:
        """Runs a method of every `Worker`, and returns the results by rank."""
        return self._ask((method, arguments), report)

    def _ask(self, message: object, report: Report | None) -> list[Any]:
        self._send(message)
        results: dict[int, Any] = {}
        while len(results) < self._workers:
            for rank, (kind, value) in self._receive():
                if kind == "error":
                    raise value
                if kind == "done":
                    results[rank] = value
                elif report is not None:
                    report(*value)
        return [results[rank] for rank in range(self._workers)]

    @abstractmethod
    def _send(self, message: object) -> None:
        """Gives every worker the message."""

    @abstractmethod
    def _receive(self) -> list[tuple[int, Any]]:
        """Waits for messages, and returns each after its sender's rank. Raises if one has ended."""

    @abstractmethod
    def close(self) -> None:
        """Kills the workers, which is safe because they hold nothing that a checkpoint needs."""


class LocalWorkers(WorkerPool):
    """Children of this process. They start early, and load PyTorch while the cluster starts."""

    def __init__(self, workers: int) -> None:
        super().__init__(workers)
        self._processes: dict[Connection, subprocess.Popen[bytes]] = {}
        try:
            for rank in range(workers):
                self._spawn(rank)
        except OSError as error:
            self.close()
            raise LaunchError(f"cannot start {workers} workers ({error}): use fewer") from None

    def _spawn(self, rank: int) -> None:
        environment = os.environ | VARIABLES
        environment |= {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(self._workers)}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        ours, theirs = Pipe()
        with theirs:
            self._processes[ours] = subprocess.Popen(
                [sys.executable, *ARGUMENTS, str(rank), str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=2,  # They print to standard error, as standard output is for the result.
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # The parent handles Ctrl-C.
            )

    def _send(self, message: object) -> None:
        for connection in self._processes:
            with suppress(ConnectionError):  # `_receive` will report why the worker has gone.
                connection.send(message)

    def _receive(self) -> list[tuple[int, Any]]:
        messages, ready = [], wait(list(self._processes))
        for rank, (connection, process) in enumerate(self._processes.items()):
            try:
                messages += [(rank, connection.recv())] if connection in ready else []
            except (EOFError, OSError):
                if not messages:  # One of those may be an error that says more.
                    raise ended(rank, process.wait()) from None
        return messages

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
        for connection, process in self._processes.items():
            process.communicate()
            connection.close()
        self._processes = {}


def ended(rank: int, code: int) -> Error:
    """Returns the error for a worker that has exited. A negative code is a signal's number."""
    if code == -signal.SIGKILL:
        return Error(f"worker {rank} was killed, perhaps for lack of memory")
    if code < 0:
        return Error(f"worker {rank} was ended by a signal: {signal.strsignal(-code)}")
    return Error(f"worker {rank} failed with exit code {code}; its own output is above")
