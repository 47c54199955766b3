"""A coordinator that serves on a real socket."""

import contextlib
import logging
import secrets
import threading
import time
from typing import Any

from ps.coordinator.provisioner import Provisioner
from ps.coordinator.service import Coordinator
from ps.errors import LaunchError
from ps.node.state_dir_lock import StateDirLock
from ps.settings import Settings
from ps.transport.addresses import split_address
from ps.transport.network import Network
from ps.transport.server import Server

# Below the ports that systems hand out by themselves, so that none of those takes it while the
# coordinator restarts; above those of Ray's workers.
_PORTS = range(20_000, 32_000)
_BIND_ATTEMPTS = 30
_STOP_SECONDS = 2.0

_log = logging.getLogger(__name__)


class CoordinatorNode:
    def __init__(
        self, settings: Settings, shards: int, provisioner: Provisioner, *, host: str = "127.0.0.1"
    ) -> None:
        with contextlib.ExitStack() as parts:
            parts.callback(StateDirLock(settings.state_dir, settings.run, claim=True).close)
            network = Network(settings.token, tls=settings.tls)
            self._coordinator = Coordinator(settings, shards, provisioner, transport=network)
            server = self._listen(settings, host)
            parts.callback(server.close)
            self.address = server.endpoint.address
            self._coordinator.open(self.address, split_address(self.address)[1])
            self._parts = parts.pop_all()
        self._closing = threading.Event()
        self._thread = threading.Thread(
            target=self._work, name="shardwell-coordinator", daemon=True
        )
        self._thread.start()

    def status(self) -> dict[str, Any]:
        return self._coordinator.status()

    def close(self) -> None:
        """Leaves the shards running."""
        self._closing.set()
        self._coordinator.close()
        self._thread.join(_STOP_SECONDS)
        self._parts.close()

    def _listen(self, settings: Settings, host: str) -> Server:
        restarted = self._coordinator.port
        for attempts_left in reversed(range(_BIND_ATTEMPTS)):
            try:
                return Server(
                    self._coordinator.handle,
                    host=host,
                    port=restarted or settings.port or secrets.choice(_PORTS),
                    token=settings.token,
                    tls=settings.tls,
                    direct=False,
                )
            except LaunchError:
                if not attempts_left or (settings.port and not restarted):
                    raise
                if restarted:  # the process that had it may still be dying
                    time.sleep(0.1)
        raise AssertionError("unreachable")

    def _work(self) -> None:
        while not self._closing.is_set():
            try:
                if not self._coordinator.work():
                    self._coordinator.idle(0.25)
            except Exception:
                _log.exception("the coordinator's work failed; it will try again")
                self._closing.wait(1.0)
        self._coordinator.hang_up()
