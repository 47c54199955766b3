"""The Ray driver: starts the cluster, and holds it until the supervisor says to stop."""

import contextlib
import logging
import threading
import time

from ps.cluster import nodes, runtime
from ps.cluster.actor_pool import ActorPool
from ps.cluster.actors import LOG_FORMAT
from ps.cluster.channel import Channel
from ps.cluster.job import Job
from ps.cluster.plan import Plan
from ps.cluster.worker_pool import WorkerPool
from ps.errors import Error, LaunchError


def drive(plan: Plan, supervisor: Channel, launcher: Channel | None) -> None:
    deadline = time.monotonic() + plan.timeout
    logging.basicConfig(format=LOG_FORMAT)  # standard error is the supervisor's log
    runtime.connect(plan)
    supervisor.send({"connected": True})
    if supervisor.receive() is None:
        return
    nodes.wait_for(plan.nodes, deadline)
    crew = None if launcher is None else WorkerPool(plan, launcher)
    workers = []
    if crew is not None and plan.gpus_per_worker:  # Once shards spread, no whole card may be left.
        workers = crew.reserve(plan.workers, plan.gpus_per_worker)
    with contextlib.ExitStack() as cleanup:
        fleet = ActorPool(plan, workers)
        if plan.ray_address is not None or not plan.temporary:  # else nothing is worth closing
            cleanup.callback(fleet.close)
        metrics_address = _export(plan, fleet)
        address = fleet.wait_for_address(deadline)
        if not plan.resumes:  # The next launch may have to finish a restore that this one began.
            fleet.keep_options(deadline)
        fleet.wait_ready(deadline)
        fleet.keep_options(deadline)  # A launch that fails leaves a used folder's as they were.
        supervisor.send({"address": address, "metrics_address": metrics_address})
        if crew is not None and launcher is not None:
            cleanup.callback(crew.stop)
            threading.Thread(target=_run_job, args=(crew, launcher), daemon=True).start()
        supervisor.receive()


def _export(plan: Plan, fleet: ActorPool) -> str | None:
    if plan.metrics_port is None:
        return None
    from ps.cluster.exporter import Exporter

    settings = plan.settings
    return Exporter(
        fleet.status, fleet.host, plan.metrics_port, settings.token, settings.tls
    ).address


def _run_job(crew: WorkerPool, launcher: Channel) -> None:
    try:
        if (order := launcher.receive()) is not None:
            launcher.send({"exit": crew.run(Job(**order))})
    except Error as error:
        launcher.send_error(error)
    except Exception as error:
        launcher.send_error(LaunchError(f"Ray cannot run the workers: {error}"))
