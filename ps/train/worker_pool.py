"""Starts the trainer's worker processes, and calls their methods."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Self

from ps.errors import Error, LaunchError
from ps.train.options import WorkerConfig

Report = Callable[[int, float], None]  # It gets a number of rows, and the sum of their losses.

# Workers do not inherit these, because only the command line says how they connect.
_HIDDEN = ("SHARDWELL_MODE", "SHARDWELL_MAX_STALENESS")


class WorkerPool:
    """The worker processes of one run.

    They are started at once and configured later, so that they load PyTorch while the cluster
    starts.
    """

    def __init__(self, workers: int) -> None:
        self._processes: dict[Connection, subprocess.Popen[bytes]] = {}
        try:
            for rank in range(workers):
                self._spawn(rank)
        except OSError as error:
            self.close()
            raise LaunchError(f"cannot start {workers} workers ({error}): use fewer") from None

    def _spawn(self, rank: int) -> None:
        environment = {name: value for name, value in os.environ.items() if name not in _HIDDEN}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        ours, theirs = Pipe()
        with theirs:
            self._processes[ours] = subprocess.Popen(
                [sys.executable, "-P", "-m", "ps.train.worker", str(rank), str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=2,  # They print to standard error, as standard output is for the result.
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # The parent handles Ctrl-C.
            )

    def configure(self, config: WorkerConfig) -> None:
        """Has every worker connect and build its model, and waits until all have."""
        self._ask(config, None)

    def call(self, method: str, *arguments: object, report: Report | None = None) -> list[Any]:
        """Runs a method of every `Worker`, and returns the results by rank."""
        return self._ask((method, arguments), report)

    def _ask(self, message: object, report: Report | None) -> list[Any]:
        for connection in self._processes:
            with suppress(ConnectionError):  # `_receive` will report why the worker has gone.
                connection.send(message)
        results: dict[Connection, Any] = {}
        while len(results) < len(self._processes):
            for ready in wait(list(self._processes)):
                assert isinstance(ready, Connection)
                kind, value = self._receive(ready)
                if kind == "error":
                    raise value
                if kind == "done":
                    results[ready] = value
                elif report is not None:
                    report(*value)
        return [results[connection] for connection in self._processes]

    def _receive(self, connection: Connection) -> Any:
        try:
            return connection.recv()
        except (EOFError, OSError):
            code = self._processes[connection].wait()
        worker = f"worker {list(self._processes).index(connection)}"
        if code == -signal.SIGKILL:
            raise Error(f"{worker} was killed, perhaps for lack of memory")
        if code < 0:
            raise Error(f"{worker} was ended by a signal: {signal.strsignal(-code)}")
        raise Error(f"{worker} failed with exit code {code}; its own output is above")

    def close(self) -> None:
        """Kills the workers, which is safe because they hold nothing that is not on the servers."""
        for process in self._processes.values():
            process.kill()
        for connection, process in self._processes.items():
            process.communicate()
            connection.close()
        self._processes = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
