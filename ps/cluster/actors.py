"""The coordinator and a shard as Ray actors. Ray restarts one by calling its `__init__` again."""

import logging
import logging.handlers
import os
import queue
import shutil
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import ray

from ps.cluster import runtime, saved_options
from ps.cluster.launch_config import LaunchConfig
from ps.errors import Error, LaunchError

if TYPE_CHECKING:
    from ps.node.coordinator import CoordinatorNode

log = logging.getLogger(__name__)

COORDINATOR = "coordinator"  # This is the actor's name, in a namespace private to its driver.
LOG_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"
_ANSWER_SECONDS = 120.0


class ProvisionRequest(NamedTuple):
    """The coordinator's request that the driver start or stop a shard."""

    action: Literal["start", "stop"]
    shard: int


class DriverProvisioner:
    """Passes the coordinator's requests to start and stop shards on to the driver.

    A Ray actor ends with the process that created it, so shards that the coordinator created itself
    would not survive its restart. The driver polls `exchange` for the requests.
    """

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[tuple[ProvisionRequest, Future[Error | None]]] = (
            queue.SimpleQueue()
        )
        self._pending: Future[Error | None] | None = None

    def start(self, index: int, coordinator_address: str) -> None:
        self._ask(ProvisionRequest("start", index))

    def stop(self, index: int) -> None:
        self._ask(ProvisionRequest("stop", index))

    def exchange(self, outcome: Error | None) -> ProvisionRequest | None:
        """Takes the outcome of the last request, and returns the next, or None after 30 s."""
        if self._pending is not None:
            self._pending.set_result(outcome)
            self._pending = None
        try:
            request, self._pending = self._requests.get(timeout=30)
        except queue.Empty:
            return None
        return request

    def _ask(self, request: ProvisionRequest) -> None:
        answer: Future[Error | None] = Future()
        self._requests.put((request, answer))
        try:
            error = answer.result(_ANSWER_SECONDS)
        except TimeoutError:
            raise LaunchError(
                f"Ray did not {request.action} shard {request.shard} in time"
            ) from None
        if error is not None:
            raise error


class Coordinator:
    """The actor that runs a `CoordinatorNode`.

    Most methods block, each on one of Ray's threads. They return our errors instead of raising
    them, because Ray would wrap a raised one in its own.
    """

    def __init__(self, config: LaunchConfig) -> None:
        self._config = config
        self._provisioner = DriverProvisioner()
        self._node: CoordinatorNode | None = None
        self._first_attempt: Future[str | Error] = Future()
        # The node opens in a thread, because Ray does not restart an actor whose `__init__` has
        # raised.
        threading.Thread(target=self._open, daemon=True).start()

    def exchange(self, outcome: Error | None) -> ProvisionRequest | None:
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

                settings, shards = self._config.settings, self._config.shards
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
    """The actor that runs a `ShardNode`.

    It asks the coordinator's actor for the address instead of being given it, so that the two can
    start, and load their code, at the same time.
    """

    def __init__(
        self, config: LaunchConfig, index: int, neighbours: int, place: int, awaited: bool
    ) -> None:
        """Starts shard `index`, which is number `place` among `neighbours` on its machine.

        `awaited` says that a launch is waiting for this shard and will report an exception.
        Otherwise a failure is logged, and the process exits so that Ray tries again.
        """
        self._config = config
        try:
            host = _set_up_process(config, f"shard-{index}")
            from ps.node.shard import ShardNode

            coordinator: Any = ray.get_actor(COORDINATOR)
            address = ray.get(coordinator.address.options(max_task_retries=-1).remote())
            if isinstance(address, Error):
                raise address
            self._node = ShardNode(
                config.settings,
                index,
                address,
                host=host,
                device=config.device(index),
                neighbours=neighbours,
                place=place,
                on_replaced=_restart,
            )
        except Exception:
            if awaited and not ray.get_runtime_context().was_current_actor_reconstructed:
                raise
            log.exception("shard %d cannot start", index)
            time.sleep(1)
            _restart()

    def started(self) -> None:
        """Does nothing. Ray answers a call of it only once `__init__` has returned."""

    def close(self, cluster_ends: bool) -> None:
        """Stops the shard. Unless the cluster ends, its rows have moved to other shards."""
        self._node.close(save=cluster_ends and not self._config.temporary)
        if cluster_ends:
            _remove_temporary_state(self._config)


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
