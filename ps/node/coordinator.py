"""A coordinator that serves on a real socket."""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

from ps.coordinator.provisioner import Provisioner
from ps.coordinator.service import Coordinator
from ps.errors import LaunchError
from ps.node.state_dir_lock import StateDirLock
from ps.node.tokens import handlers_of
from ps.settings import Settings
from ps.transport.addresses import split_address
from ps.transport.network import Network
from ps.transport.server import Server

# These lie above the ports of Ray's workers, and below those that systems hand out by themselves,
# so that no other socket takes the coordinator's port while it restarts.
_PORTS = range(20_000, 32_000)
_BIND_ATTEMPTS = 30
_STOP_SECONDS = 2.0

_log = logging.getLogger(__name__)


class CoordinatorNode:
    """Hosts a `Coordinator`: it locks the state folder, listens, and runs the working thread."""

    def __init__(
        self,
        settings: Settings,
        shards: int | None,
        provisioner: Provisioner,
        *,
        host: str = "127.0.0.1",
    ) -> None:
        with contextlib.ExitStack() as parts:
            parts.callback(StateDirLock(settings.state_dir, settings.run, claim=True).close)
            network = Network(settings.token, tls=settings.tls)
            self._coordinator = Coordinator(settings, shards, provisioner, transport=network)
            parts.callback(self._coordinator.close)
            server = self._listen(settings, host)
            parts.callback(server.close)
            self.address = server.endpoint.address
            self._coordinator.open(self.address, split_address(self.address)[1])
            self._parts = parts.pop_all()
        self._closing = threading.Event()
        self._threads = [
            threading.Thread(target=self._work, name="shardwell-coordinator", daemon=True),
            threading.Thread(target=self._repair, name="shardwell-repair", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def status(self) -> dict[str, Any]:
        return self._coordinator.status()

    def mirror_options(self) -> None:
        """Passes the file of the launch's options on to the other hosts, once it is written."""
        self._coordinator.mirror_options()

    def close(self) -> None:
        """Stops the coordinator, and leaves the shards running."""
        self._closing.set()
        self._coordinator.close()
        for thread in self._threads:
            thread.join(_STOP_SECONDS)
        self._parts.close()

    def _listen(self, settings: Settings, host: str) -> Server:
        """Binds the port from before a restart, or else the configured one or a free one."""
        last_port, known_port = self._coordinator.port, self._coordinator.known_port
        for attempts_left in reversed(range(_BIND_ATTEMPTS)):
            try:
                return Server(
                    handlers_of(settings, self._coordinator.handle),
                    host=host,
                    port=last_port or settings.port or known_port or secrets.choice(_PORTS),
                    tls=settings.tls,
                    direct=False,
                )
            except LaunchError:
                if not attempts_left or (settings.port and not last_port):
                    raise
                known_port = 0
                if last_port:  # The process that had it may still be dying.
                    time.sleep(0.1)
        raise AssertionError("unreachable")

    def _work(self) -> None:
        def step() -> None:
            if not self._coordinator.work():
                self._coordinator.idle(0.25)

        self._repeat(step)
        self._coordinator.hang_up()

    def _repair(self) -> None:
        self._repeat(self._coordinator.repair)

    def _repeat(self, step: Callable[[], object]) -> None:
        while not self._closing.is_set():
            try:
                step()
            except Exception:
                _log.exception("the coordinator's work failed; it will try again")
                self._closing.wait(1.0)
