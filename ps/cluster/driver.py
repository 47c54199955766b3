"""The Ray driver, which starts the cluster and holds it until the supervisor says to stop."""

import contextlib
import logging
import threading
import time

from ps.cluster import detached, nodes, presence, runtime
from ps.cluster.actor_pool import ActorPool
from ps.cluster.actors import LOG_FORMAT
from ps.cluster.channel import Channel
from ps.cluster.launch_config import LaunchConfig
from ps.cluster.messages import (
    ClusterClosed,
    ClusterReady,
    FolderSeeded,
    Proceed,
    RayConnected,
    WorkerCommand,
    WorkersFinished,
)
from ps.cluster.runner_pool import RunnerPool
from ps.errors import Error, LaunchError

_TAKE_OVER_SECONDS = 120.0


def drive(config: LaunchConfig, supervisor: Channel, launcher: Channel | None) -> None:
    """Runs the cluster until the supervisor closes its end of the channel.

    If `launcher` is given, the driver also runs the workers of a command that arrives there.
    """
    deadline = time.monotonic() + config.timeout
    logging.basicConfig(format=LOG_FORMAT)  # Standard error goes to the supervisor's log.
    runtime.connect(config)
    supervisor.send(RayConnected())
    if supervisor.receive(Proceed) is None:
        return
    if config.ray_address is not None:
        nodes.wait_for(1 if config.adopts else config.nodes, deadline)
        if not config.temporary and (source := _prepare_folder(config, deadline)):
            supervisor.send(FolderSeeded(source))
            return
    if config.adopts:
        _take_over(config, supervisor)
    else:
        _launch(config, supervisor, launcher, deadline)
    supervisor.send(ClusterClosed())


def sweep(config: LaunchConfig, supervisor: Channel) -> None:
    """Ends the detached actors that an earlier driver of this cluster has left."""
    runtime.connect(config)
    supervisor.send(RayConnected())
    detached.end_run(presence.run_name(config))


def _prepare_folder(config: LaunchConfig, deadline: float) -> str | None:
    """Clears the folder of dead runs. If it then gets another node's cluster, returns that node."""
    detached.end_dead_runs(config.settings.state_dir, presence.run_name(config), deadline)
    if config.resumes or config.adopts or len(nodes.alive()) == 1:
        return None
    from ps.cluster.seeding import seed

    return seed(config, deadline)


def _take_over(config: LaunchConfig, supervisor: Channel) -> None:
    """Adopts the actors that go on serving. A failure leaves them to the next driver."""
    actor_pool = ActorPool(config, [])
    metrics_address = _start_exporter(config, actor_pool)
    address = actor_pool.wait_for_address(time.monotonic() + _TAKE_OVER_SECONDS)
    supervisor.send(ClusterReady(address, metrics_address))
    supervisor.wait_closed()
    actor_pool.close()


def _launch(
    config: LaunchConfig, supervisor: Channel, launcher: Channel | None, deadline: float
) -> None:
    runners = None if launcher is None else RunnerPool(config, launcher)
    workers = []
    # The workers reserve first, because no whole GPU may be left once the shards have spread out.
    if runners is not None and config.gpus_per_worker:
        workers = runners.reserve(config.workers, config.gpus_per_worker)
    with contextlib.ExitStack() as cleanup:
        actor_pool = ActorPool(config, workers)
        # A private Ray with temporary state is simply killed, since nothing of it is kept.
        if config.ray_address is not None or not config.temporary:
            cleanup.callback(actor_pool.close)
        metrics_address = _start_exporter(config, actor_pool)
        address = actor_pool.wait_for_address(deadline)
        # A new folder gets its options early, because the next launch may have to finish a restore
        # that this one began.
        if not config.resumes:
            actor_pool.save_options(deadline)
        actor_pool.wait_ready(deadline)
        # A used folder gets them only now, so that a failed launch leaves its old ones in place.
        actor_pool.save_options(deadline)
        supervisor.send(ClusterReady(address, metrics_address))
        if runners is not None and launcher is not None:
            cleanup.callback(runners.stop)
            threading.Thread(target=_run_workers, args=(runners, launcher), daemon=True).start()
        supervisor.wait_closed()


def _start_exporter(config: LaunchConfig, actor_pool: ActorPool) -> str | None:
    """Starts the metrics server if one was asked for, and returns its address."""
    if config.metrics_port is None:
        return None
    from ps.cluster.metrics import exposition
    from ps.node.exporter import Exporter

    settings = config.settings
    return Exporter(
        lambda: exposition(actor_pool.status()),
        actor_pool.host,
        config.metrics_port,
        [settings.token, str(settings.read_token)],
        settings.tls,
    ).address


def _run_workers(runners: RunnerPool, launcher: Channel) -> None:
    """Waits for a command from the launcher, runs it, and sends back the outcome."""
    try:
        if (command := launcher.receive(WorkerCommand)) is not None:
            launcher.send(WorkersFinished(runners.run(command)))
    except Error as error:
        launcher.send_error(error)
    except Exception as error:
        launcher.send_error(LaunchError(f"Ray cannot run the workers: {error}"))
