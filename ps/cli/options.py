"""The options of `ps.launch` on a command line and in a YAML file."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ps.cluster.launcher import DEFAULTS, plan_from
from ps.cluster.plan import Plan
from ps.errors import InvalidError
from ps.tls import Tls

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

_PATHS = ("state_dir", "restore", "checkpoint_root", "checkpoint_dir", "token_file")
_TLS_PATHS = ("ca", "cert", "key")
_TLS_KEYS = (*_TLS_PATHS, "mutual", "server_name")


def plan(flags: dict[str, Any], **defaults: Any) -> Plan:
    """From all of a command's arguments, of which `config` and the options of a launch count."""
    config = flags["config"]
    given = {name: flags[name] for name in DEFAULTS if flags.get(name) is not None}
    if "," in given.get("device", ""):
        given["device"] = [device.strip() for device in given["device"].split(",")]
    return plan_from(defaults | ({} if config is None else read_config(config)) | given)


def read_config(path: Path) -> dict[str, Any]:
    """Relative paths in it start at its own folder. `token_file` names a file with the token."""
    options = _anchored(_load(path), _PATHS, path)
    if (token_file := options.pop("token_file", None)) is not None:
        if "token" in options:
            raise InvalidError(f"{path} has both token and token_file; keep one")
        try:
            options["token"] = Path(token_file).expanduser().read_text("ascii", "replace").strip()
        except (OSError, TypeError, ValueError) as error:
            raise InvalidError(f"cannot read the token_file of {path}: {error}") from None
    if (tls := options.get("tls")) is not None:
        if not isinstance(tls, dict) or any(key not in _TLS_KEYS for key in tls):
            raise InvalidError(f"tls in {path} takes only the keys {', '.join(_TLS_KEYS)}")
        options["tls"] = Tls(**_anchored(tls, _TLS_PATHS, path))
    return options


def _load(path: Path) -> dict[str, Any]:
    import yaml

    try:
        text = path.read_bytes()
        root = yaml.compose(text, yaml.SafeLoader)
        options = yaml.safe_load(text)
    except OSError as error:
        raise InvalidError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError) as error:  # its own text quotes the line, perhaps a token
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise InvalidError(f"{path}{where} is not valid YAML") from None
    if root is None:
        return {}
    if not isinstance(options, dict):
        raise InvalidError(f"{path} must hold lines of the form `option: value`")
    keys = [str(key.value) for key, _ in root.value]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise InvalidError(f"{path} sets {repeated[0]} more than once")
    return options


def _anchored(options: dict[str, Any], keys: tuple[str, ...], config: Path) -> dict[str, Any]:
    return options | {
        key: str(config.parent / value)
        for key in keys
        if isinstance(value := options.get(key), str)
        and value
        and "://" not in value
        and not value.startswith("~")
    }
