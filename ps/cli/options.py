"""The options of `ps.launch` on a command line."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ps.cli.config import read_config
from ps.cluster import record
from ps.cluster.launcher import DEFAULTS, plan_from
from ps.cluster.plan import Plan
from ps.errors import InvalidError

Shards = Annotated[int | None, typer.Option(help="How many shards; 1 unless --config says.")]
RayAddress = Annotated[
    str | None,
    typer.Option(help='Join this Ray (HOST:PORT or "auto") instead of starting a private one.'),
]
Nodes = Annotated[int | None, typer.Option(help="Wait until Ray has this many nodes.")]
Device = Annotated[
    str | None, typer.Option(help="cpu or cuda, or one for each shard, separated by commas.")
]
Durability = Annotated[str | None, typer.Option(help="checkpoint, log (the default) or fsync.")]
Restore = Annotated[str | None, typer.Option(help="Start from this checkpoint.")]
Config = Annotated[
    Path | None,
    typer.Option(help="A YAML file with any options of ps.launch. Flags take precedence."),
]


def plan(flags: dict[str, Any], **defaults: Any) -> Plan:
    """From all of a command's arguments, of which `config` and the options of a launch count."""
    config = flags["config"]
    given = {name: flags[name] for name in DEFAULTS if flags.get(name) is not None}
    options = defaults | ({} if config is None else read_config(config)) | given
    if isinstance(devices := options.get("device"), str) and "," in devices:
        options["device"] = [device.strip() for device in devices.split(",")]
    planned = plan_from(options)
    if "shards" not in options:
        _refuse_to_shrink(planned)
    return planned


def _refuse_to_shrink(planned: Plan) -> None:
    """The default number of shards is no reason to move a whole model onto one."""
    from ps.server.records import read_state
    from ps.storage.folder import open_folder

    folder = planned.settings.state_dir
    state = None if record.is_up(Path(folder)) else read_state(open_folder(folder))
    if state and any(seat.has_state for seat in state.seats) and state.wanted != planned.shards:
        raise InvalidError(
            f"{folder} holds a cluster of {state.wanted} shards; give --shards {state.wanted} to "
            "resume it as it was, or another number to resize it"
        )
