"""Gives a new state folder the catalog and the options that another node's folder holds.

With replicas each host has a folder of its own. A launch from a host whose folder is empty must
resume the cluster that the others hold, and the launcher reads its options from the local one.
"""

import os
from pathlib import Path

import ray

from ps.cluster import nodes, saved_options
from ps.cluster.launch_config import LaunchConfig
from ps.coordinator import state_file
from ps.errors import Error, StorageError
from ps.node.state_dir_lock import StateDirLock
from ps.storage.fs.opener import open_folder


def seed(config: LaunchConfig, deadline: float) -> str | None:
    """Copies the files if another node has them, and then returns that node's address."""
    state_dir = config.settings.state_dir
    if os.path.isdir(state_dir) and not os.access(state_dir, os.R_OK | os.X_OK):
        return None  # It is the folder of Ray's user, and may well hold the cluster.
    own = ray.get_runtime_context().get_node_id()
    others = [node for node in nodes.alive() if node.id != own]
    for node, files in nodes.ask_each(others, deadline, _read_files, state_dir):
        if isinstance(files, Error):
            raise StorageError(f"cannot tell whether {node.address} holds a cluster: {files}")
        if files:
            _write_files(config, files)
            return node.address
    return None


def _read_files(state_dir: str) -> dict[str, bytes] | Error:
    """Returns the files of a used folder by their names, with cluster.json last."""
    top = Path(state_dir)
    try:
        if not (top / state_file.FILE).exists():
            return {}
        if not saved_options.is_used(state_file.read_state(open_folder(state_dir))):
            return {}
        paths = [*top.glob("catalog-*.json"), *top.glob(saved_options.FILE), top / state_file.FILE]
        return {path.name: path.read_bytes() for path in paths}
    except (Error, OSError) as error:
        return StorageError(str(error))


def _write_files(config: LaunchConfig, files: dict[str, bytes]) -> None:
    """Writes them in order, so that an interrupted copy leaves the folder looking new."""
    settings = config.settings
    lock = StateDirLock(settings.state_dir, settings.run, claim=True)
    try:
        folder = open_folder(settings.state_dir)
        for name, data in files.items():
            folder.write(draft := f"{name}.tmp", [data])
            folder.sync([draft])
            folder.rename(draft, name)
            folder.sync()
    finally:
        lock.close()
