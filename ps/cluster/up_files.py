"""The files that `shardwell up` keeps in the state folder, by which other commands find it.

The supervisor holds a lock for as long as it lives, and stops when it sees a stop file. So
`shardwell down` signals no process, and works from any host that shares the folder.
"""

import dataclasses
import fcntl
import json
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ps.errors import LaunchError, NotFoundError, StorageError
from ps.tls import Tls

VERSION = 1
INFO = "up.json"
TOKEN = "up.token"
READ_TOKEN = "up.read-token"
LOCK = "up.lock"
STOP = "up.stop"


@dataclass(frozen=True, kw_only=True)
class ClusterInfo:
    """The contents of `up.json`: how to reach a running cluster. The fields are its JSON keys."""

    address: str
    metrics_address: str | None
    pid: int  # This is the supervisor's process id. It is only for an operator to look at.
    checkpoints: str  # This is a folder that the cluster may save into.
    tls: Tls | None


def claim(state_dir: Path) -> IO[bytes]:
    """Locks the folder until the returned file is closed, and clears what a crash left."""
    try:
        state_dir.mkdir(0o700, parents=True, exist_ok=True)
        lock = (state_dir / LOCK).open("ab")
    except OSError as error:
        raise StorageError(f"cannot write to the state folder {state_dir}: {error}") from None
    for _ in range(10):  # It takes several tries, because `is_up` holds the lock for an instant.
        if _try_lock(lock, fcntl.LOCK_EX):
            remove(state_dir)
            return lock
        time.sleep(0.02)
    lock.close()
    raise LaunchError(
        f"{state_dir} is in use by a cluster that is up; stop it with `shardwell down`, "
        "or choose another state folder"
    )


def is_up(state_dir: Path) -> bool:
    try:
        with (state_dir / LOCK).open("rb") as lock:
            return not _try_lock(lock, fcntl.LOCK_SH)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise StorageError(f"cannot read {state_dir / LOCK}: {error.strerror}") from None


def require_up(state_dir: Path) -> None:
    if not is_up(state_dir):
        raise NotFoundError(f"no cluster is up in {state_dir}; start one with `shardwell up`")


def write(state_dir: Path, info: ClusterInfo, token: str, read_token: str) -> None:
    _replace(state_dir / TOKEN, token)
    _replace(state_dir / READ_TOKEN, read_token)
    _replace(state_dir / INFO, json.dumps({"version": VERSION, **dataclasses.asdict(info)}))


def read(state_dir: Path) -> ClusterInfo:
    path = state_dir / INFO
    require_up(state_dir)
    try:
        data = json.loads(path.read_bytes())
        version = data.pop("version")
        if version > VERSION:
            raise StorageError(f"{path} has format version {version}; upgrade Shardwell to read it")
        tls = data.pop("tls")
        return ClusterInfo(**data, tls=None if tls is None else Tls(**tls))
    except FileNotFoundError:
        raise LaunchError(f"the cluster in {state_dir} is still starting; try again") from None
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise StorageError(f"cannot read {path}: {error}") from None


def token(state_dir: Path, name: str = TOKEN) -> str | None:
    try:
        return (state_dir / name).read_text()
    except (OSError, ValueError):
        return None


def remove(state_dir: Path) -> None:
    for name in (INFO, TOKEN, READ_TOKEN, STOP):
        (state_dir / name).unlink(missing_ok=True)


def _try_lock(file: IO[bytes], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _replace(path: Path, text: str) -> None:
    """Replaces a file in one step, with one that only this user can read."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}")
    with os.fdopen(descriptor, "w") as file:
        file.write(text)
    os.replace(temporary, path)
