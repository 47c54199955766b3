"""The plugin that makes Lightning's checkpoints hold the rows too. It needs the `lightning` extra.

trainer = lightning.Trainer(plugins=[ps.torch.lightning.CheckpointIO(client)])
"""

import importlib.util
import posixpath
import secrets
import sys
from typing import Any

import torch

from ps.client.checkpoints import Path
from ps.client.client import Client
from ps.errors import InvalidError, NotFoundError
from ps.storage.fs.failures import too_new
from ps.storage.fs.opener import open_folder
from ps.storage.fs.paths import absolute, as_path
from ps.torch.reader import RowReader
from ps.torch.replicas import has_other_ranks

__all__ = ["CheckpointIO", "shards_of"]

_KEY, _VERSION = "shardwell", 1
_INFIX = ".shards-"
# Lightning comes as two packages with the same classes, and each accepts only its own.
_PLUGINS = ("lightning.fabric.plugins", "lightning_fabric.plugins")


class CheckpointIO:
    """Saves the client's namespace beside each of Lightning's files, and restores it with that.

    So `ModelCheckpoint`, `ckpt_path=` and the `Tuner` cover the whole model. An optimizer on this
    client may also be made again at another rate, as `fit` does after `lr_find`.
    """

    def __init__(self, client: Client) -> None:
        if not isinstance(client, Client):
            raise InvalidError(f"give a client from ps.connect, not {type(client).__name__}")
        packages = _packages()
        for package in packages:
            package.CheckpointIO.register(CheckpointIO)
        self._client, self._files = client, packages[0].TorchCheckpointIO()
        client._catalog.follows_rates = True

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Path, storage_options: Any = None
    ) -> None:
        """The rows go to a new folder, so an earlier file at `path` stays whole meanwhile."""
        parent, name = _split(path)
        folder = f"{name}{_INFIX}{secrets.token_hex(4)}"
        self._client.save(f"{parent}/{folder}")
        about = {"version": _VERSION, "folder": folder}
        self._files.save_checkpoint(checkpoint | {_KEY: about}, path, storage_options)
        _remove_folders(path, keep=folder)

    def load_checkpoint(self, path: Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Rolls the cluster back. Under DDP the first rank does so, and the others wait for it."""
        options = {key: value for key, value in kwargs.items() if value is not None}
        checkpoint: dict[str, Any] = self._files.load_checkpoint(path, *args, **options)
        if _KEY not in checkpoint:
            return checkpoint  # Loading its `state_dict` warns if the rows are of another step.
        first = not (has_other_ranks() and torch.distributed.get_rank())
        try:
            if first:
                self._client.restore(_folder_of(checkpoint, path))
        finally:
            if has_other_ranks():
                torch.distributed.barrier()
        if not first:
            self._client._catalog.follow_restore()
        # A model with no optimizer, as in `trainer.test`, is bound as it loads these entries.
        reader = RowReader(self._client)
        for key, value in checkpoint.get("state_dict", {}).items():
            if key.rpartition(".")[2] == "handle" and torch.is_tensor(value):
                value.reader = reader  # type: ignore[attr-defined]
        return checkpoint

    def remove_checkpoint(self, path: Path) -> None:
        self._files.remove_checkpoint(path)
        _remove_folders(path)

    def teardown(self) -> None:
        """Lightning calls this after each run. The client stays open for the next one."""


def shards_of(path: Path) -> str:
    """Returns the folder with the rows of one of Lightning's checkpoints, for `ps.load`."""
    return _folder_of(_packages()[0].TorchCheckpointIO().load_checkpoint(path), path)


def _folder_of(checkpoint: dict[str, Any], path: Path) -> str:
    if (about := checkpoint.get(_KEY)) is None:
        raise NotFoundError(f"{path} has no rows: it was saved without the plugin")
    if about["version"] > _VERSION:
        raise too_new(as_path(path), about["version"], _VERSION)
    return f"{posixpath.dirname(absolute(as_path(path)))}/{about['folder']}"


def _split(path: Path) -> tuple[str, str]:
    """Returns the folder and the name of a file, which may be a link that is not to be followed."""
    parent, name = posixpath.split(as_path(path))
    return absolute(parent or "."), name


def _remove_folders(path: Path, keep: str = "") -> None:
    parent, name = _split(path)
    folder = open_folder(parent)
    for other in folder.names():
        if other.rpartition(_INFIX)[0] == name and other != keep:
            folder.child(other).remove_all()


def _packages() -> list[Any]:
    """Returns the plugins of the Lightning packages in use, or else of an installed one."""
    if imported := [sys.modules[name] for name in _PLUGINS if name in sys.modules]:
        return imported
    for name in _PLUGINS:
        if importlib.util.find_spec(name.partition(".")[0]):
            return [importlib.import_module(name)]
    raise ModuleNotFoundError(
        "ps.torch.lightning needs Lightning: pip install 'shardwell[lightning]'", name="lightning"
    )
