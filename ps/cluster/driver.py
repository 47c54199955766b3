"""The Ray driver: starts the cluster, and holds it until the supervisor says to stop."""

import contextlib
import logging
import threading
import time

from ps.cluster import runtime
from ps.cluster.actors import LOG_FORMAT
from ps.cluster.channel import Channel
from ps.cluster.crew import Crew
from ps.cluster.fleet import Fleet
from ps.cluster.job import Job
from ps.cluster.plan import Plan
from ps.errors import Error, LaunchError


def drive(plan: Plan, supervisor: Channel, launcher: Channel | None) -> None:
    deadline = time.monotonic() + plan.timeout
    logging.basicConfig(format=LOG_FORMAT)  # standard error is the supervisor's log
    runtime.connect(plan)
    with contextlib.ExitStack() as cleanup:
        fleet = Fleet(plan, deadline)
        if plan.ray_address is not None or not plan.temporary:  # else nothing is worth closing
            cleanup.callback(fleet.close)
        metrics_address = _export(plan, fleet)
        address = fleet.wait_ready(deadline)
        supervisor.send({"address": address, "metrics_address": metrics_address})
        if launcher is not None:
            crew = Crew(plan, launcher)
            cleanup.callback(crew.stop)
            threading.Thread(target=_run_job, args=(crew, launcher), daemon=True).start()
        supervisor.receive()


def _export(plan: Plan, fleet: Fleet) -> str | None:
    if plan.metrics_port is None:
        return None
    from ps.cluster.exporter import Exporter

    settings = plan.settings
    return Exporter(
        fleet.status, fleet.host, plan.metrics_port, settings.token, settings.tls
    ).address


def _run_job(crew: Crew, launcher: Channel) -> None:
    try:
        if (order := launcher.receive()) is not None:
            launcher.send({"exit": crew.run(Job(**order))})
    except Error as error:
        launcher.send_error(error)
    except Exception as error:
        launcher.send_error(LaunchError(f"Ray cannot run the workers: {error}"))
