"""Reads and writes the `--out` folder: model.json, and the checkpoints that it names."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ps.errors import ConflictError, InvalidError, NotFoundError, StorageError
from ps.storage.fs.failures import damaged, too_new
from ps.storage.fs.opener import open_folder
from ps.train.data import Schema
from ps.train.model_config import ModelConfig

MODEL_FILE, LOCK_FILE = "model.json", ".lock"
VERSION = 2  # This version also covers the models' layers and their names.
_FORMAT = "shardwell model"
_CHECKPOINT = "checkpoints/rows-"


@dataclass
class Progress:
    """How far a run has come. The fields are the keys under "progress" in model.json.

    When it is saved, the checkpoint has been trained on every row before this position, and on none
    after it.
    """

    train_rows: int  # One epoch has this many rows.
    epoch: int = 0
    row: int = 0  # This is the position in that epoch's order.
    rows: int = 0  # This many rows have been trained on, over all epochs.
    steps: int = 0  # Each worker has taken this many steps.
    seconds: float = 0.0  # This is the time spent on training, without validating and saving.
    checkpoint: str | None = None  # This is the last checkpoint, relative to the folder.
    updates: int = 0  # This is the step count of the tables in that checkpoint.
    best: str | None = None  # With early stopping, this checkpoint has the least validation loss.
    # Each point has the rows trained on by then, the loss, and the examples per second.
    curve: list[tuple[int, float, float]] = field(default_factory=list)
    # Each validation has the rows trained on by then, the loss, and the AUC.
    validations: list[tuple[int, float, float | None]] = field(default_factory=list)

    @property
    def validations_since_best(self) -> int:
        """The number of validations after the one with the least loss."""
        losses = [loss for _, loss, _ in self.validations]
        return len(losses) - 1 - losses.index(min(losses)) if losses else 0

    @property
    def kept_rows(self) -> int:
        """The rows that the model to serve was trained on."""
        return self.rows if self.best is None else int(self.best.removeprefix(_CHECKPOINT))

    @property
    def kept_validation(self) -> tuple[int, float, float | None] | None:
        """The validation of the model to serve, if it has had one."""
        return next((each for each in self.validations if each[0] == self.kept_rows), None)

    @property
    def next_checkpoint(self) -> str:
        """The name that a checkpoint saved now would get."""
        return f"{_CHECKPOINT}{self.rows:012d}"


@dataclass
class RunState:
    """The contents of model.json: all that it takes to resume a run or to rebuild its model."""

    model_config: ModelConfig
    schema: Schema
    shuffle_rows: int
    progress: Progress

    @property
    def checkpoint(self) -> str:
        """The checkpoint to serve, relative to the folder: the best one, or else the last."""
        checkpoint = self.progress.best or self.progress.checkpoint
        assert checkpoint is not None
        return checkpoint

    def write(self, folder: Path) -> None:
        """Replaces model.json in one step, and only then removes what it no longer names."""
        document = {
            "format": _FORMAT,
            "version": VERSION,
            "checkpoint": self.checkpoint,
            "recipe": asdict(self.model_config),
            "schema": self.schema.to_json(),
            "shuffle_rows": self.shuffle_rows,
            "progress": asdict(self.progress),
        }
        lines = ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in document.items())
        files, draft = open_folder(str(folder)), f"{MODEL_FILE}.tmp"
        files.write(draft, [f"{{\n{lines}\n}}\n".encode()])
        files.sync([draft])
        files.rename(draft, MODEL_FILE)
        files.sync()
        self.prune(folder)

    def prune(self, folder: Path) -> None:
        """Removes every checkpoint but the last and the best."""
        for path in folder.glob(f"{_CHECKPOINT}{'[0-9]' * 12}"):
            if str(path.relative_to(folder)) not in (self.progress.checkpoint, self.progress.best):
                shutil.rmtree(path, ignore_errors=True)

    @classmethod
    def read(cls, folder: Path) -> "RunState":
        path = folder / MODEL_FILE
        try:
            return cls._from_json(json.loads(path.read_bytes()), str(path))
        except (FileNotFoundError, NotADirectoryError):
            raise NotFoundError(
                f"there is no {path}: give the --out folder of `shardwell train`"
            ) from None
        except OSError as error:
            raise StorageError(f"cannot read {path}: {error.strerror}") from None
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise damaged(str(path), f"{type(error).__name__}: {error}") from None

    @classmethod
    def _from_json(cls, data: Any, path: str) -> "RunState":
        if data["format"] != _FORMAT:
            raise damaged(path, "it is not a Shardwell model's")
        if data["version"] > VERSION:
            raise too_new(path, data["version"], VERSION)
        progress = Progress(**data["progress"])
        for checkpoint in (progress.checkpoint, progress.best or progress.checkpoint):
            if checkpoint is None or not checkpoint.removeprefix(_CHECKPOINT).isdigit():
                raise damaged(path, f"{checkpoint!r} is not one of this folder's checkpoints")
        schema = Schema.from_json(data["schema"])
        return cls(ModelConfig(**data["recipe"]), schema, data["shuffle_rows"], progress)


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Creates the folder and keeps other runs out. The lock cannot outlive this process."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder / LOCK_FILE, os.O_CREAT | os.O_RDWR, 0o666)
    except OSError as error:
        raise InvalidError(f"--out {folder} cannot be a folder to write in: {error}") from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConflictError(
                f"another run is training in {folder}: wait for it, or give another --out"
            ) from None
        yield
    finally:
        os.close(lock)
