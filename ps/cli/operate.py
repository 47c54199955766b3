"""The commands that operate a long-lived cluster: `shardwell up`, `down`, `scale`, `drain`."""

import signal
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from ps.cli import common, options
from ps.cli.common import printable
from ps.cluster import up_files
from ps.cluster.launch_config import LaunchConfig
from ps.cluster.launcher import STOP_SECONDS, SupervisorProcess
from ps.errors import Error, InvalidError, LaunchError, UnavailableError
from ps.protocol.namespaces import DEFAULT
from ps.storage.fs import paths


def up(
    shards: options.Shards = None,
    state_dir: Annotated[
        Path | None,
        typer.Option(help="Where the state goes. A used folder resumes, with its last options."),
    ] = None,
    ray_address: options.RayAddress = None,
    nodes: options.Nodes = None,
    device: options.Device = None,
    durability: options.Durability = None,
    restore: options.Restore = None,
    host: Annotated[
        str | None, typer.Option(help="With a private Ray, listen here and not on loopback.")
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(help="The cluster's port; by default the last given, or a free one."),
    ] = None,
    metrics_port: Annotated[
        int | None,
        typer.Option(help="The port for Prometheus; by default the last given, or a free one."),
    ] = None,
    replicas: options.Replicas = None,
    min_replicas: options.MinReplicas = None,
    lost_hosts: options.LostHosts = None,
    config: options.Config = None,
    foreground: Annotated[
        bool, typer.Option("--foreground", help="Stay, and stop the cluster on SIGTERM or Ctrl-C.")
    ] = False,
    as_json: common.Json = False,
) -> None:
    """Start a cluster that outlives this command, and print its address."""
    flags = dict(locals())

    def resolve_again(reason: str) -> LaunchConfig:
        common.notify(reason)
        return options.launch_config(flags, metrics_port=0)

    launch_config = options.launch_config(flags, metrics_port=0)
    if launch_config.temporary:
        raise InvalidError("give --state-dir, or state_dir in the --config file")
    if foreground:
        signal.signal(signal.SIGTERM, common.exit_on_signal(0))
    supervisor = SupervisorProcess(
        launch_config, resolve_again, writes_up_files=True, detached=not foreground
    )
    launch_config = supervisor.config
    facts = {
        "address": supervisor.address,
        "metrics_address": supervisor.metrics_address,
        "shards": launch_config.shards,
        "replicas": launch_config.settings.replicas,
        "state_dir": launch_config.settings.state_dir,
        "token_file": str(Path(launch_config.settings.state_dir, up_files.TOKEN)),
        "read_token_file": str(Path(launch_config.settings.state_dir, up_files.READ_TOKEN)),
        "pid": supervisor.process.pid,
    }
    try:
        common.print_facts(facts, as_json)
        if foreground:
            supervisor.channel.wait_closed()  # This lasts until `shardwell down` or an error.
    finally:
        if foreground:
            supervisor.stop()


def down(
    address: common.Address = None,
    state_dir: common.StateDir = None,
    namespace: common.Namespace = None,
    path: Annotated[
        str | None,
        typer.Option(help="Where to save --namespace; by default beside the other checkpoints."),
    ] = None,
    save: Annotated[bool, typer.Option(help="Save a checkpoint first.")] = True,
    as_json: common.Json = False,
) -> None:
    """Save every namespace, then stop a cluster that `up` started, and nothing else."""
    if path is not None and not save:
        raise InvalidError("give --path or --no-save, not both")
    if state_dir is None or address is not None:
        state_dir = _state_dir_of(address, state_dir)
    saved = _save(state_dir, namespace, path) if save else {}
    _stop(state_dir)
    if as_json:
        own = next(iter(saved.values()), None)
        common.print_json(
            {"state_dir": str(state_dir.resolve()), "checkpoint": own, "checkpoints": saved}
        )
    else:
        print(f"Saved {printable(', '.join(saved.values()))} and stopped." if saved else "Stopped.")


def scale(
    shards: Annotated[int, typer.Option(help="How many shards the cluster is to have.")],
    address: common.Address = None,
    state_dir: common.StateDir = None,
    namespace: common.Namespace = None,
    as_json: common.Json = False,
) -> None:
    """Change the number of shards, which all namespaces share. Training goes on meanwhile."""
    with common.connect(address, state_dir, namespace) as client:
        before = len(client.status()["shards"])
        start = time.monotonic()
        client.scale(shards)
        seconds = time.monotonic() - start
    if as_json:
        common.print_json({"before": before, "shards": shards, "seconds": seconds})
    else:
        print(f"Scaled from {before} to {shards} shards in {seconds:.1f} s.")


def drain(
    node: Annotated[str, typer.Argument(help="The host's address, name or id, as in `status`.")],
    undo: Annotated[bool, typer.Option("--undo", help="Let the host take copies again.")] = False,
    address: common.Address = None,
    state_dir: common.StateDir = None,
    namespace: common.Namespace = None,
    as_json: common.Json = False,
) -> None:
    """Move every copy off a host while training goes on, and keep new ones off it."""
    with common.connect(address, state_dir, namespace) as client:
        start = time.monotonic()
        outcome = client.drain(node, undo=undo)
        seconds = time.monotonic() - start
    if short := outcome["short"]:
        common.notify(f"these shards are short of copies: {', '.join(map(str, short))}")
    name = printable(outcome["node"])
    if as_json:
        common.print_json(outcome | {"drained": not undo, "seconds": seconds})
    else:
        print(f"{name} may take copies again." if undo else f"Drained {name} in {seconds:.1f} s.")


def _state_dir_of(address: str | None, state_dir: Path | None) -> Path:
    """Asks a cluster for its state folder, and checks that `up` started it from there."""
    with common.connect(address, state_dir, DEFAULT, timeout=common.QUERY_TIMEOUT) as client:
        status = client.status()
    if "state_dir" not in status:
        raise InvalidError(f"{status['address']} is a model server; stop it where it was started")
    folder = Path(status["state_dir"])
    if not up_files.is_up(folder) or up_files.read(folder).address != status["address"]:
        raise InvalidError(
            f"`shardwell up` did not start the cluster at {status['address']}, or this machine "
            f"does not see its state folder {folder}; stop it where it was started"
        )
    return folder


def _save(state_dir: Path, namespace: str | None, path: str | None) -> dict[str, str]:
    """Saves that namespace first, and then each other that has names. Returns their paths."""
    top, leaf = up_files.read(state_dir).checkpoints, f"down-{datetime.now(UTC):%Y%m%d-%H%M%S}"

    def usual(name: str) -> str:
        return paths.join(
            top, leaf if name == DEFAULT else f"{paths.NAMESPACE_FOLDER}{name}/{leaf}"
        )

    try:
        with common.connect(None, state_dir, namespace) as client:
            saved = {client.namespace: client.save(path or usual(client.namespace))["path"]}
            namespaces = client.status().get("namespaces", {})  # An older coordinator has none.
        for name, data in namespaces.items():
            if data["parameters"] and name not in saved:
                with common.connect(None, state_dir, name) as client:
                    saved[name] = client.save(usual(name))["path"]
        return saved
    except Error as error:
        raise type(error)(
            f"the cluster is still up, since saving failed (--no-save stops it anyway): {error}"
        ) from None


def _stop(state_dir: Path) -> None:
    up_files.require_up(state_dir)
    try:
        (state_dir / up_files.STOP).touch()
    except OSError as error:
        raise LaunchError(f"cannot stop the cluster in {state_dir}: {error}") from None
    deadline = time.monotonic() + STOP_SECONDS
    while up_files.is_up(state_dir):
        if time.monotonic() > deadline:
            raise UnavailableError(f"the cluster has not stopped; see the logs in {state_dir}/logs")
        time.sleep(0.05)
