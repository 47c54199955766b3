"""What `shardwell up` leaves in the state folder, so that other commands find the cluster."""

import contextlib
import dataclasses
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ps.errors import NotFoundError, StorageError
from ps.tls import Tls

VERSION = 1
RECORD = "up.json"
TOKEN = "up.token"


@dataclass(frozen=True, kw_only=True)
class Record:
    address: str
    metrics_address: str | None
    host: str  # where the supervisor runs
    pid: int  # the supervisor's
    started: str  # tells the supervisor from a later process with its id
    tls: Tls | None


def write(state_dir: Path, record: Record, token: str) -> None:
    _replace(state_dir / TOKEN, token)
    _replace(state_dir / RECORD, json.dumps({"version": VERSION, **dataclasses.asdict(record)}))


def read(state_dir: Path) -> Record:
    path = state_dir / RECORD
    try:
        data = json.loads(path.read_bytes())
        version = data.pop("version")
        if version > VERSION:
            raise StorageError(f"{path} has format version {version}; upgrade Shardwell to read it")
        tls = data.pop("tls")
        return Record(**data, tls=None if tls is None else Tls(**tls))
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(
            f"no cluster is up in {state_dir}; start one with `shardwell up`"
        ) from None
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise StorageError(f"cannot read {path}: {error}") from None


def read_token(state_dir: Path) -> str | None:
    """None for another user, who may still have the token in the environment."""
    try:
        return (state_dir / TOKEN).read_text()
    except (OSError, ValueError):
        return None


def remove(state_dir: Path) -> None:
    for name in (RECORD, TOKEN):
        with contextlib.suppress(FileNotFoundError):
            (state_dir / name).unlink()


def _replace(path: Path, text: str) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}")  # mode 0600
    with os.fdopen(descriptor, "w") as file:
        file.write(text)
    os.replace(temporary, path)
