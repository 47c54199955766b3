"""Saves a launch's options in its state folder, so that the next launch there inherits them."""

import dataclasses
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeGuard

from ps.errors import InvalidError, StorageError
from ps.storage.fs import paths
from ps.storage.fs.documents import field as checked_field
from ps.storage.fs.documents import read_document, write_document
from ps.storage.fs.failures import parsing
from ps.storage.fs.opener import open_folder
from ps.tls import Tls

if TYPE_CHECKING:
    from ps.cluster.launch_config import LaunchConfig
    from ps.coordinator.state import ClusterState

FILE = "options.json"
_KIND = "options"

# The number of shards is not among these, since scaling changes it: the coordinator records it.
SAVED_NAMES = (
    "device",
    "durability",
    "tls",
    "port",
    "metrics_port",
    "checkpoint_root",
    "checkpoint_dir",
    "checkpoint_every",
    "checkpoint_keep",
    "snapshot_every",
    "memory_limit",
    "threads",
    "worker_timeout",
    "cpus_per_shard",
    "gpus_per_shard",
    "replicas",
    "min_replicas",
)
# These name machines, so they are not saved: a folder must open on any machine. The next launch
# warns that it lacks them.
_MACHINE_SPECIFIC = ("ray_address", "host")
_LOCATIONS = ("checkpoint_root", "checkpoint_dir")
# A URL that matches may hold a secret, as in sftp://user:password@host or a signed query.
_CREDENTIALS = re.compile(r"[@?]")
_PERIODIC = "periodic-"


@dataclass(frozen=True)
class InheritedOptions:
    """What a launch takes from its state folder, and what it should tell the user."""

    used: bool = False  # This says that the folder already holds a cluster.
    options: dict[str, Any] = field(default_factory=dict)
    warning: str | None = None
    mirrored: bool = False  # This says that other hosts' folders hold the catalog too.
    has_first_copies: bool = True  # This says that no shard has any copy but number 0.


def is_used(state: "ClusterState | None") -> "TypeGuard[ClusterState]":
    """Says whether a folder with this state holds a cluster, and not a first launch that failed."""
    return state is not None and bool(state.restored or state.shards_with_state)


def inherit(state_dir: str, given: Mapping[str, Any]) -> InheritedOptions:
    """Returns the options of the folder's last launch, other than those that are `given` now."""
    if not os.path.isdir(state_dir):
        return InheritedOptions()
    if not os.access(state_dir, os.R_OK | os.X_OK):  # A joined Ray may run as another user.
        return InheritedOptions(
            warning=f"this user cannot read {state_dir}, so it keeps no options"
        )
    # It is slow to load, and most launches do not need it.
    from ps.coordinator.state_file import read_state

    state = read_state(open_folder(state_dir))
    if not is_used(state):
        # A first launch that failed may have failed because of its options.
        return InheritedOptions()
    shards = state.move.target.shards if state.move else state.layout.shards
    options: dict[str, Any] = {}
    if (stored := _read(state_dir)) is None:
        warning = _missing_file_warning(state_dir, state, given)
    else:
        options, left_out = stored
        names = " and ".join(name for name in left_out if name not in given)
        warning = names and (
            f"{state_dir} was last launched with {names}, which it does not keep, so this launch "
            "uses the default"
        )
    options = {
        name: value for name, value in ({"shards": shards} | options).items() if name not in given
    }
    if "tls" in options:
        options["tls"] = _tls(state_dir, options["tls"])
    if isinstance(devices := options.get("device"), list):
        count = given.get("shards", shards)  # The list repeats, as it does in scaling.
        options["device"] = [devices[index % len(devices)] for index in range(count)]
    first = all(copy.number == 0 for record in state.shard_records for copy in record.copies)
    return InheritedOptions(True, options, warning or None, bool(state.mirrors.disks), first)


def to_save(config: "LaunchConfig", chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the data for the file.

    `chosen` has the options that were given or inherited, and no defaults.
    """
    state_dir, tls = config.settings.state_dir, config.settings.tls
    devices = config.devices[0] if len(set(config.devices)) == 1 else config.devices
    checked = vars(config) | vars(config.settings) | {"device": devices}
    options: dict[str, Any] = {
        name: None if chosen[name] is None else checked[name]
        for name in SAVED_NAMES
        if name in chosen and name != "tls"
    }
    # It is saved even if it came from the environment. It holds only the paths of the files.
    if tls is not None:
        options["tls"] = dataclasses.asdict(tls)
    left_out = [name for name in _MACHINE_SPECIFIC if chosen.get(name) is not None]
    for name in _LOCATIONS:
        if (location := options.get(name)) is None:
            continue
        if not paths.is_url(location):
            # A path inside the state folder is saved as a relative one, so that it moves with the
            # folder.
            if os.path.commonpath([location, state_dir]) == state_dir:
                options[name] = os.path.relpath(location, state_dir)
        elif _CREDENTIALS.search(location):
            del options[name]
            left_out.append(name)
    return {"state_dir": state_dir, "options": options, "left_out": left_out}


def store(state_dir: str, data: dict[str, Any]) -> None:
    """Writes the file if it differs. Only the launch that holds the folder may call this."""
    folder = open_folder(state_dir)
    try:
        unchanged = read_document(folder, FILE, _KIND) == data
    except StorageError:
        unchanged = False
    if not unchanged:
        write_document(folder, FILE, _KIND, data)


def _read(state_dir: str) -> tuple[dict[str, Any], list[str]] | None:
    """Returns the saved options, and the names of the last launch's other options.

    It returns None if the folder has no such file.
    """
    try:
        if (data := read_document(open_folder(state_dir), FILE, _KIND)) is None:
            return None
        with parsing(f"{state_dir}/{FILE}"):
            stored = checked_field(data, "options", dict)
            options = {name: stored[name] for name in SAVED_NAMES if name in stored}
            left_out = list(checked_field(data, "left_out", list))
            if checked_field(data, "state_dir", str) != state_dir:
                left_out += _drop_exclusive_options(options)
            for name in _LOCATIONS:
                if options.get(name) is not None:
                    options[name] = paths.join(state_dir, options[name])
    except StorageError as error:
        raise StorageError(
            f"{error}. Without this file the folder opens with the options given"
        ) from None
    return options, left_out


def _drop_exclusive_options(options: dict[str, Any]) -> list[str]:
    """Removes the options that a copied or moved folder must not inherit, and names them.

    A copy must not take the original's ports, or prune its checkpoints.
    """
    names = [name for name in ("port", "metrics_port") if options.get(name)]
    periodic = options.get("checkpoint_dir")
    if periodic is not None and (paths.is_url(periodic) or os.path.isabs(periodic)):
        names.append("checkpoint_dir")
    for name in names:
        del options[name]
    return names


def _tls(state_dir: str, fields: dict[str, Any]) -> Tls:
    try:
        return Tls(**fields)
    except InvalidError as error:
        raise InvalidError(
            f"{state_dir} keeps the tls of its last launch, which no longer works; give tls "
            f"again, or None (in a file, null) to serve without it. {error}"
        ) from None


def _missing_file_warning(
    state_dir: str, state: "ClusterState", given: Mapping[str, Any]
) -> str | None:
    """Returns the warning for a folder of release 0.1.0, which saved no options.

    A guess at them could prune checkpoints, so the user is asked to give them again.
    """
    unknown = [] if "durability" in given else ['this launch has durability="log"']
    parent, _, name = (state.checkpoint.path if state.checkpoint else "").rpartition("/")
    if name.startswith(_PERIODIC) and "checkpoint_every" not in given:
        place = "" if _CREDENTIALS.search(parent) else f" in {parent}"
        unknown.append(f"its periodic checkpoints{place} stop without checkpoint_every")
    if not unknown:
        return None
    return (
        f"{state_dir} has no record of its earlier options, so {', and '.join(unknown)}. "
        "It keeps the options that are given from now on"
    )
