"""The options of `ps.launch` as flags, which `up` and `run` share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ps.cli.common import notify
from ps.cli.config import read_config
from ps.cluster.launch_config import LaunchConfig
from ps.cluster.launcher import DEFAULTS, resolve_config

Shards = Annotated[
    int | None, typer.Option(help="How many shards; by default the state folder's, or 1.")
]
RayAddress = Annotated[
    str | None,
    typer.Option(help='Join this Ray (HOST:PORT or "auto") instead of starting a private one.'),
]
Nodes = Annotated[int | None, typer.Option(help="Wait until Ray has this many nodes.")]
Device = Annotated[
    str | None, typer.Option(help="cpu or cuda, or one for each shard, separated by commas.")
]
Durability = Annotated[
    str | None,
    typer.Option(help="checkpoint, log or fsync; by default the state folder's, or log."),
]
Replicas = Annotated[
    int | None,
    typer.Option(help="Copies of each shard, from 1 to 3; by default the state folder's, or 1."),
]
MinReplicas = Annotated[
    int | None,
    typer.Option(help="Refuse writes with fewer copies; by default the state folder's, or 1."),
]
LostHosts = Annotated[
    int | None,
    typer.Option(help="Resume although this many hosts are gone for good with their folders."),
]
Restore = Annotated[str | None, typer.Option(help="Start from this checkpoint.")]
Config = Annotated[
    Path | None,
    typer.Option(help="A YAML file with any options of ps.launch. Flags take precedence."),
]


def launch_config(flags: dict[str, Any], **defaults: Any) -> LaunchConfig:
    """Builds a launch's configuration from the flags, the --config file and `defaults`.

    `flags` may have all of a command's arguments. Only `config` and the options of `ps.launch` are
    read.
    """
    config = flags["config"]
    given = {name: flags[name] for name in DEFAULTS if flags.get(name) is not None}
    options = ({} if config is None else read_config(config)) | given
    if isinstance(devices := options.get("device"), str) and "," in devices:
        options["device"] = [device.strip() for device in devices.split(",")]
    return resolve_config(options, defaults, notify)
