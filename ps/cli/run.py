"""The `shardwell run` command."""

import os
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ps import limits
from ps.cli import common, options
from ps.cluster import checks
from ps.cluster.launch_config import LaunchConfig
from ps.cluster.launcher import SupervisorProcess
from ps.cluster.messages import (
    WorkerCommand,
    WorkerEvent,
    WorkerEvents,
    WorkerExit,
    WorkerOutput,
    WorkersFinished,
)
from ps.errors import InvalidError
from ps.protocol.namespaces import DEFAULT, as_namespace
from ps.protocol.warmup import MODES
from ps.slices import as_choice

_NAMESPACE = "SHARDWELL_NAMESPACE"


def run(
    command: Annotated[list[str], typer.Argument(help="What each worker runs, after `--`.")],
    shards: options.Shards = None,
    workers: Annotated[int, typer.Option(help="How many copies of the command to run.")] = 1,
    mode: Annotated[str, typer.Option(help="async, warmup or sync.")] = "async",
    max_staleness: Annotated[
        int | None, typer.Option(help="The most steps that an asynchronous worker may lead by.")
    ] = None,
    gpus_per_worker: Annotated[int, typer.Option(help="GPUs to reserve for each worker.")] = 0,
    env: Annotated[
        list[str] | None,
        typer.Option(help="NAME=VALUE for the workers, or NAME to pass this shell's. Repeatable."),
    ] = None,
    keep_going: Annotated[
        bool, typer.Option("--keep-going", help="When a worker fails, let the others finish.")
    ] = False,
    state_dir: Annotated[
        Path | None,
        typer.Option(help="Keep the state there. A used folder resumes, with its last options."),
    ] = None,
    ray_address: options.RayAddress = None,
    nodes: options.Nodes = None,
    device: options.Device = None,
    durability: options.Durability = None,
    restore: options.Restore = None,
    replicas: options.Replicas = None,
    min_replicas: options.MinReplicas = None,
    lost_hosts: options.LostHosts = None,
    config: options.Config = None,
    namespace: common.Namespace = None,
    as_json: common.Json = False,
) -> None:
    """Start a cluster, run workers against it, clean up, and exit with their code."""
    flags = dict(locals())
    launch_config = options.launch_config(flags)
    private = launch_config.ray_address is None
    if private and shutil.which(command[0]) is None:
        raise InvalidError(f"{command[0]} is not a program; try `shardwell run -- python SCRIPT`")
    variables = _consistency_variables(mode, max_staleness) | dict(map(_variable, env or []))
    variables[_NAMESPACE] = _workers_namespace(
        variables.get(_NAMESPACE, namespace), launch_config.settings.restore is not None
    )
    worker_command = WorkerCommand(
        argv=command,
        workers=checks.whole("--workers", workers, 1, limits.WORKERS),
        gpus_per_worker=checks.whole("--gpus-per-worker", gpus_per_worker, 0),
        keep_going=keep_going,
        folder=os.getcwd(),
        inherited=dict(os.environ) if private else None,
        variables=variables,
    )

    def with_workers(found: LaunchConfig) -> LaunchConfig:
        return replace(
            found, workers=worker_command.workers, gpus_per_worker=worker_command.gpus_per_worker
        )

    def resolve_again(reason: str) -> LaunchConfig:
        common.notify(reason)
        return with_workers(options.launch_config(flags))

    signal.signal(signal.SIGTERM, common.exit_on_signal(128 + signal.SIGTERM))
    supervisor = SupervisorProcess(with_workers(launch_config), resolve_again)
    try:
        code, codes = _follow(supervisor, worker_command)
    finally:
        supervisor.stop()
    if as_json:
        common.print_json({"exit_code": code, "workers": codes})
    raise typer.Exit(code)


def _consistency_variables(mode: str, max_staleness: int | None) -> dict[str, str]:
    """Returns the environment variables that tell `ps.connect` the mode and staleness bound."""
    as_choice(mode, "--mode", MODES)
    if max_staleness is not None:
        checks.whole("--max-staleness", max_staleness, 0)
        if mode == "sync":
            raise InvalidError("--max-staleness is for --mode async; sync workers never lead")
    bound = "" if max_staleness is None else str(max_staleness)
    return {"SHARDWELL_MODE": mode, "SHARDWELL_MAX_STALENESS": bound}


def _workers_namespace(given: str | None, restores: bool) -> str:
    """With --restore it is the default one, since in any other they would not find the model."""
    inherited = os.environ.get(_NAMESPACE, "").strip() or DEFAULT
    if given is None and restores and inherited != DEFAULT:
        common.notify(f"the workers use the namespace {DEFAULT!r}, which has the restored model")
        return DEFAULT
    namespace = as_namespace(inherited if given is None else given) or DEFAULT
    if restores and namespace != DEFAULT:
        raise InvalidError(
            f"--restore fills the default namespace, so workers in {namespace!r} would not find "
            "the model; leave the namespace out, or have one worker call client.restore(path)"
        )
    return namespace


def _variable(text: str) -> tuple[str, str]:
    """Returns the name and value of one `--env`."""
    name, given, value = text.partition("=")
    if not name or not (given or name in os.environ):
        raise InvalidError(f"--env takes NAME=VALUE or a variable that is set, not {name!r}")
    return name, value if given else os.environ[name]


def _follow(
    supervisor: SupervisorProcess, worker_command: WorkerCommand
) -> tuple[int, list[int | None]]:
    """Runs the workers and prints their output. Returns the overall exit code, and each one's."""
    settings = supervisor.config.settings
    variables = {"SHARDWELL_TOKEN": settings.token}
    variables |= settings.tls.environment() if settings.tls else {}
    variables |= worker_command.variables | {"SHARDWELL_ADDRESS": supervisor.address}
    supervisor.channel.send(replace(worker_command, variables=variables))
    codes: list[int | None] = [None] * worker_command.workers
    while True:
        message = supervisor.receive(WorkerEvents, WorkersFinished)
        if isinstance(message, WorkersFinished):
            return message.exit_code, codes
        assert isinstance(message, WorkerEvents)
        for event in message.events:
            _show(event)
            if isinstance(event, WorkerExit):
                codes[event.rank] = event.code


def _show(event: WorkerEvent) -> None:
    if isinstance(event, WorkerOutput):
        stream = getattr(sys, event.stream).buffer
        stream.write(f"[{event.rank}] {event.line}\n".encode("utf-8", "surrogateescape"))
        stream.flush()
    elif isinstance(event, WorkerExit) and event.code:
        print(f"shardwell: worker {event.rank} exited with {event.code}", file=sys.stderr)
