"""The actor that runs one node's workers and collects their output."""

import base64
import contextlib
import errno
import io
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection, Pipe
from typing import IO

import psutil

from ps.cluster import runtime
from ps.cluster.messages import WorkerCommand, WorkerEvent, WorkerExit, WorkerMessage, WorkerOutput

_LINE_BYTES = 1 << 16  # A longer line is passed on in pieces.
_TERM_SECONDS = 5.0


class Runner:
    """Runs the worker processes of one node, and queues their output and exit codes.

    The workers stay in this actor's process group, which Ray ends when the actor dies.
    """

    def __init__(self, command: WorkerCommand) -> None:
        runtime.restore_home()
        self._command = command
        # The queue is bounded, so a slow reader slows down the workers that print.
        self._events: queue.Queue[WorkerEvent] = queue.Queue(1000)
        self._connections: dict[int, Connection] = {}  # By rank, if the command asks for them.

    def free_port(self) -> int:
        with socket.socket() as probe:
            probe.bind(("", 0))
            return int(probe.getsockname()[1])

    def start(self, ranks: list[int], shared: dict[str, str]) -> None:
        """Starts a worker for each rank. `shared` has the variables that all nodes set alike."""
        for local_rank, rank in enumerate(ranks):
            own = {"RANK": rank, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": len(ranks)}
            environment = self._environment(len(ranks)) | shared | self._command.variables
            environment |= {name: str(value) for name, value in own.items()}
            theirs = None
            if self._command.connected:
                self._connections[rank], theirs = Pipe()
            threading.Thread(
                target=self._run, args=(rank, environment, theirs), daemon=True
            ).start()

    def send(self, data: str) -> None:
        """Gives every worker a message. The exit of one that has gone is reported by `read`."""
        message = base64.b64decode(data)
        for connection in self._connections.values():
            with contextlib.suppress(ConnectionError):
                connection.send_bytes(message)

    def read(self) -> list[WorkerEvent]:
        """Returns the next events, or an empty list if none comes within a second."""
        events: list[WorkerEvent] = []
        with contextlib.suppress(queue.Empty):
            events.append(self._events.get(timeout=1))
            while len(events) < 200:
                events.append(self._events.get_nowait())
        return events

    def stop(self) -> None:
        """Ends the workers and their descendants, first by SIGTERM and then by SIGKILL."""
        descendants = psutil.Process().children(recursive=True)
        for end in (psutil.Process.terminate, psutil.Process.kill):
            for process in descendants:
                with contextlib.suppress(psutil.Error):
                    end(process)
            deadline = time.monotonic() + _TERM_SECONDS
            while any(map(_running, descendants)) and time.monotonic() < deadline:
                time.sleep(0.02)

    def _environment(self, local_workers: int) -> dict[str, str]:
        if self._command.inherited is not None:
            found = dict(self._command.inherited)
        else:  # With Ray's variables, a worker would pass for this actor and get its one thread.
            ray_sets = ("RAY_", "OMP_NUM_THREADS")
            found = {k: v for k, v in os.environ.items() if not k.startswith(ray_sets)}
            path = [os.path.dirname(sys.executable), *os.get_exec_path()]
            found["PATH"] = os.pathsep.join(path)  # This makes `python` the one that has Shardwell.
        if self._command.gpus_per_worker:
            found["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        threads = max(len(os.sched_getaffinity(0)) // local_workers, 1)
        return {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": str(threads)} | found

    def _run(self, rank: int, environment: dict[str, str], theirs: Connection | None) -> None:
        argv, descriptors = self._command.argv, [theirs.fileno()] if theirs else []
        try:
            with theirs or contextlib.nullcontext():
                process = subprocess.Popen(
                    [sys.executable, *argv, str(rank), str(descriptors[0])] if theirs else argv,
                    cwd=self._command.folder,
                    env=environment,
                    stdin=subprocess.PIPE if theirs else subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    pass_fds=descriptors,
                )
        except OSError as error:
            line = f"cannot run {self._command.argv[0]} on {socket.gethostname()}: {error}"
            self._events.put(WorkerOutput(rank, "stderr", line))
            self._events.put(WorkerExit(rank, 127 if error.errno == errno.ENOENT else 126))
            return
        readers = [
            threading.Thread(target=self._forward, args=(rank, name, pipe), daemon=True)
            for name, pipe in (("stdout", process.stdout), ("stderr", process.stderr))
        ]
        if theirs:
            readers.append(threading.Thread(target=self._relay, args=(rank,), daemon=True))
        for reader in readers:
            reader.start()
        code = process.wait()
        for reader in readers:
            # A child of the worker may hold the pipe open; the worker's own output must get out.
            reader.join(1)
            while reader.is_alive() and not self._events.empty():
                reader.join(1)
        self._events.put(WorkerExit(rank, code if code >= 0 else 128 - code))

    def _relay(self, rank: int) -> None:
        with contextlib.suppress(EOFError, OSError):
            while data := self._connections[rank].recv_bytes():
                self._events.put(WorkerMessage(rank, base64.b64encode(data).decode()))

    def _forward(self, rank: int, stream: str, pipe: IO[bytes]) -> None:
        # Universal newlines make each redraw of a progress bar arrive as it is printed.
        with io.TextIOWrapper(pipe, "utf-8", "surrogateescape") as lines:
            while line := lines.readline(_LINE_BYTES):
                self._events.put(WorkerOutput(rank, stream, line.removesuffix("\n")))


def _running(process: psutil.Process) -> bool:
    """Says whether a process runs. Reaping it would take its exit code from `Runner._run`."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
