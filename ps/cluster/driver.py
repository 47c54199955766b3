"""The Ray driver: starts the cluster, and holds it until the supervisor says to stop."""

import contextlib
import logging
import threading
import time

from ps.cluster import nodes, runtime
from ps.cluster.actor_pool import ActorPool
from ps.cluster.actors import LOG_FORMAT
from ps.cluster.channel import Channel
from ps.cluster.launch_config import LaunchConfig
from ps.cluster.messages import WorkerCommand
from ps.cluster.runner_pool import RunnerPool
from ps.errors import Error, LaunchError


def drive(config: LaunchConfig, supervisor: Channel, launcher: Channel | None) -> None:
    deadline = time.monotonic() + config.timeout
    logging.basicConfig(format=LOG_FORMAT)  # standard error is the supervisor's log
    runtime.connect(config)
    supervisor.send({"connected": True})
    if supervisor.receive() is None:
        return
    nodes.wait_for(config.nodes, deadline)
    runners = None if launcher is None else RunnerPool(config, launcher)
    workers = []
    if (
        runners is not None and config.gpus_per_worker
    ):  # Once shards spread, no whole card may be left.
        workers = runners.reserve(config.workers, config.gpus_per_worker)
    with contextlib.ExitStack() as cleanup:
        actor_pool = ActorPool(config, workers)
        if config.ray_address is not None or not config.temporary:  # else nothing is worth closing
            cleanup.callback(actor_pool.close)
        metrics_address = _start_exporter(config, actor_pool)
        address = actor_pool.wait_for_address(deadline)
        if not config.resumes:  # The next launch may have to finish a restore that this one began.
            actor_pool.save_options(deadline)
        actor_pool.wait_ready(deadline)
        actor_pool.save_options(
            deadline
        )  # A launch that fails leaves a used folder's as they were.
        supervisor.send({"address": address, "metrics_address": metrics_address})
        if runners is not None and launcher is not None:
            cleanup.callback(runners.stop)
            threading.Thread(target=_run_workers, args=(runners, launcher), daemon=True).start()
        supervisor.receive()


def _start_exporter(config: LaunchConfig, actor_pool: ActorPool) -> str | None:
    if config.metrics_port is None:
        return None
    from ps.cluster.exporter import Exporter

    settings = config.settings
    return Exporter(
        actor_pool.status, actor_pool.host, config.metrics_port, settings.token, settings.tls
    ).address


def _run_workers(runners: RunnerPool, launcher: Channel) -> None:
    try:
        if (order := launcher.receive()) is not None:
            launcher.send({"exit": runners.run(WorkerCommand(**order))})
    except Error as error:
        launcher.send_error(error)
    except Exception as error:
        launcher.send_error(LaunchError(f"Ray cannot run the workers: {error}"))
