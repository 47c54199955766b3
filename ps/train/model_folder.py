"""The `--out` folder: model.json, and the checkpoints that it names."""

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

MODEL_FILE = "model.json"
VERSION = 1  # also of the models' layers and their names
_FORMAT = "shardwell model"
_CHECKPOINT = "checkpoints/rows-"


@dataclass
class Progress:
    """Where a run stands. Every row before this place is in the checkpoint, and none after it."""

    train_rows: int  # in one epoch
    epoch: int = 0
    row: int = 0  # in that epoch's order
    rows: int = 0  # over all epochs
    steps: int = 0  # of each worker
    seconds: float = 0.0  # spent on steps
    checkpoint: str | None = None
    updates: int = 0  # the step count of the tables in that checkpoint
    best: str | None = None  # with early stopping, the checkpoint of the least validation loss
    # Each entry starts with the rows trained on by then.
    curve: list[tuple[int, float, float]] = field(default_factory=list)  # loss, examples a second
    validations: list[tuple[int, float, float | None]] = field(default_factory=list)  # loss, AUC

    @property
    def validations_since_best(self) -> int:
        """Validations since the best one."""
        losses = [loss for _, loss, _ in self.validations]
        return len(losses) - 1 - losses.index(min(losses)) if losses else 0

    @property
    def kept_rows(self) -> int:
        """The rows that the model to serve was trained on."""
        return self.rows if self.best is None else int(self.best.removeprefix(_CHECKPOINT))

    @property
    def kept_validation(self) -> tuple[int, float, float | None] | None:
        return next((each for each in self.validations if each[0] == self.kept_rows), None)

    @property
    def next_checkpoint(self) -> str:
        return f"{_CHECKPOINT}{self.rows:012d}"


@dataclass
class RunState:
    model_config: ModelConfig
    schema: Schema
    shuffle_rows: int
    progress: Progress

    @property
    def checkpoint(self) -> str:
        """The one to serve, relative to the folder."""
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
    """Creates the folder and keeps other runs out of it. The lock goes with this process."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder / ".lock", os.O_CREAT | os.O_RDWR, 0o666)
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
