"""The coordinator, a copy of a shard and a keeper as Ray actors.

Ray restarts one by calling its `__init__` again.
"""

import logging
import logging.handlers
import os
import shutil
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError

from ps.cluster import detached, presence, runtime, saved_options
from ps.cluster.launch_config import LaunchConfig
from ps.cluster.provisioning import DriverProvisioner, Outcome, ProvisionRequest
from ps.coordinator.provisioner import Host
from ps.errors import Error, LaunchError
from ps.protocol.copies import CopyId
from ps.protocol.transport import Endpoint

if TYPE_CHECKING:
    from ps.node.coordinator import CoordinatorNode
    from ps.node.keeper import KeeperNode

log = logging.getLogger(__name__)

LOG_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"


def lasting_options(config: LaunchConfig, name: str) -> dict[str, Any]:
    """Returns Ray's options for a copy or a keeper, which may have to outlive the driver."""
    return {"max_restarts": -1} | (
        {"name": name, "lifetime": "detached"} if config.detached else {}
    )


class Coordinator:
    """The actor that runs a `CoordinatorNode`.

    Most methods block, each on one of Ray's threads. They return our errors instead of raising
    them, because Ray would wrap a raised one in its own.
    """

    def __init__(self, config: LaunchConfig, hosts: Sequence[Host] | None) -> None:
        """`hosts` is given if they never change. Otherwise the node waits for `set_hosts`."""
        self._config = config
        self._provisioner = DriverProvisioner()
        if hosts is not None:
            self.set_hosts(hosts)
        self._node: CoordinatorNode | None = None
        self._first_attempt: Future[str | Error] = Future()
        # The node opens in a thread, because Ray does not restart an actor whose `__init__` has
        # raised.
        threading.Thread(target=self._open, daemon=True).start()

    def set_hosts(self, hosts: Sequence[Host]) -> None:
        self._provisioner.set_hosts(hosts)

    def exchange(self, outcome: Outcome) -> ProvisionRequest | None:
        return self._provisioner.exchange(outcome)

    def address(self) -> str | Error:
        """Waits for the first attempt to open the node, and returns the address or the error."""
        first = self._first_attempt.result()
        return first if self._node is None else self._node.address

    def ready(self, seconds: float) -> Error | None:
        """Waits until every shard is serving, and returns the error if that fails."""
        from ps.node.readiness import wait_ready

        address, settings = self.address(), self._config.settings
        if isinstance(address, Error):
            return address
        try:
            wait_ready(address, token=settings.token, tls=settings.tls, timeout=seconds)
        except Error as error:
            return error
        return None

    def save_options(self) -> Error | None:
        assert self._config.options_to_save is not None
        try:
            saved_options.store(self._config.settings.state_dir, self._config.options_to_save)
            if self._node is not None:
                self._node.mirror_options()
        except Error as error:
            return error
        return None

    def status(self) -> dict[str, Any] | None:
        return None if self._node is None else self._node.status()

    def close(self) -> None:
        if self._node is not None:
            self._node.close()
        _remove_temporary_state(self._config)

    def _open(self) -> None:
        """Opens the node, and keeps trying until that works.

        After a restart, nobody is waiting to hear of a failure, and the old port may not be free at
        once.
        """
        while self._node is None:
            try:
                host = _set_up_process(self._config, "coordinator")
                from ps.node.coordinator import CoordinatorNode

                self._provisioner.knows_hosts.wait()
                settings, shards = self._config.settings, self._config.requested_shards
                self._node = CoordinatorNode(settings, shards, self._provisioner, host=host)
                outcome: str | Error = self._node.address
            except Exception as error:
                log.exception("the coordinator cannot start")
                unknown = LaunchError(f"the coordinator cannot start: {error!r}")
                outcome = error if isinstance(error, Error) else unknown
            if not self._first_attempt.done():
                self._first_attempt.set_result(outcome)
            time.sleep(1)


class Shard:
    """The actor that runs a `ShardNode`, which is one copy of a shard.

    It asks the coordinator's actor for the address instead of being given it, so that the two can
    start, and load their code, at the same time.
    """

    def __init__(
        self, config: LaunchConfig, copy: CopyId, neighbours: int, place: int, awaited: bool
    ) -> None:
        """Starts the copy, which is number `place` among `neighbours` on its machine.

        `awaited` says that a launch is waiting for this shard and will report an exception.
        Otherwise a failure is logged, and the process exits so that Ray tries again.
        """
        self._config = config
        try:
            suffix = f".{copy.number}" if copy.number else ""
            host = _set_up_process(config, f"shard-{copy.shard}{suffix}")
            from ps.node.shard import ShardNode

            self._node = ShardNode(
                config.settings,
                copy.shard,
                _coordinator_address(),
                copy=copy.number,
                host=host,
                device=config.device(copy.shard),
                neighbours=neighbours,
                place=place,
                on_replaced=_restart,
            )
        except Exception:
            if awaited and not ray.get_runtime_context().was_current_actor_reconstructed:
                raise
            log.exception("%s cannot start", copy)
            time.sleep(1)
            _restart()

    def started(self) -> None:
        """Does nothing. Ray answers a call of it only once `__init__` has returned."""

    def close(self, cluster_ends: bool) -> None:
        """Stops the copy. Unless the cluster ends, it has been retired, and its folder goes."""
        self._node.close(save=cluster_ends and not self._config.temporary, remove=not cluster_ends)
        if cluster_ends:
            _remove_temporary_state(self._config)


class Keeper:
    """The actor that runs a `KeeperNode`. If it is detached, it also ends an orphaned run."""

    def __init__(self, config: LaunchConfig) -> None:
        self._config = config
        self._node: KeeperNode | None = None
        self._closed = False
        if config.detached:
            watch = (presence.run_name(config), 2 * config.head_seconds)
            threading.Thread(target=detached.end_when_orphaned, args=watch, daemon=True).start()

    def endpoint(self) -> Endpoint | Error:
        """Returns where the node listens. Until it has opened, each call tries that again."""
        if self._closed:
            return LaunchError("the keeper has stopped")
        if self._node is None:
            from ps.node.keeper import KeeperNode

            host = _set_up_process(self._config, "keeper")
            try:
                self._node = KeeperNode(self._config.settings, host=host)
            except Error as error:
                return type(error)(f"on {host}, {error}")
        return self._node.endpoint

    def close(self) -> None:
        self._closed = True
        if self._node is not None:
            self._node.close()
        _remove_temporary_state(self._config)


def _coordinator_address() -> str:
    """Waits for a coordinator. There is none between the death of a driver and the next one."""
    while True:
        try:
            coordinator: Any = ray.get_actor(detached.COORDINATOR)
            address: str | Error = ray.get(
                coordinator.address.options(max_task_retries=-1).remote()
            )
        except (ValueError, RayError):
            time.sleep(0.5)
            continue
        if isinstance(address, Error):
            raise address
        return address


def _restart() -> None:
    """Ends the process. Unlike an exception, this makes Ray start the actor again."""
    os._exit(1)


def _set_up_process(config: LaunchConfig, name: str) -> str:
    """Restores this process's home, opens its log file, and returns the host to bind."""
    runtime.restore_home()
    state_dir = Path(config.settings.state_dir)
    logger = logging.getLogger("ps")
    if not any(isinstance(handler, logging.FileHandler) for handler in logger.handlers):
        try:
            state_dir.mkdir(0o700, parents=True, exist_ok=True)
            (state_dir / "logs").mkdir(exist_ok=True)
            file = logging.handlers.RotatingFileHandler(
                state_dir / "logs" / f"{name}.log", maxBytes=8 << 20, backupCount=1
            )
        except OSError:  # Opening the node will report what is wrong with the folder.
            log.exception("cannot open the log file")
        else:
            file.setFormatter(logging.Formatter(LOG_FORMAT))
            logger.addHandler(file)
            logger.setLevel(logging.INFO)
    host = config.host or str(ray.util.get_node_ip_address())
    gpus = "".join(f" with GPU {each}" for each in ray.get_gpu_ids())
    log.info("%s starts on %s as process %d%s", name, host, os.getpid(), gpus)
    return host


def _remove_temporary_state(config: LaunchConfig) -> None:
    if config.temporary:
        shutil.rmtree(config.settings.state_dir, ignore_errors=True)
