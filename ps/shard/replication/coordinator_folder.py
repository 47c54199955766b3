"""Checkpoints in the coordinator's state folder, for a copy whose host has a folder of its own."""

import sys
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from ps.arrays import Bytes
from ps.errors import InvalidError, NotFoundError, UnavailableError
from ps.protocol.deadline import Deadline
from ps.protocol.folder_calls import (
    FolderCall,
    ListFolder,
    ReadFile,
    RemoveFile,
    SyncFiles,
    WriteFile,
)
from ps.shard.replication.identity import Identity
from ps.storage.fs.failures import NoAnswerError
from ps.storage.fs.folder import File, Folder, Opener, Parts
from ps.storage.fs.paths import absolute, join

R = TypeVar("R")

_ANSWER_SECONDS = 20.0


def through_coordinator(identity: Identity, state_dir: str, opener: Opener) -> Opener:
    """Returns an opener that finds any path in the state folder on the coordinator's host."""

    def open_folder(path: str) -> Folder:
        if f"{(path := absolute(path))}/".startswith(f"{state_dir}/"):
            return CoordinatorFolder(identity, path, open_folder)
        return opener(path)

    return open_folder


class CoordinatorFolder:
    """A `Folder` that can do what a shard needs in order to write chunks and read checkpoints."""

    def __init__(self, identity: Identity, path: str, opener: Opener) -> None:
        self._identity, self.path, self._opener = identity, path, opener

    def child(self, name: str) -> Folder:
        return self._opener(join(self.path, name))

    def names(self) -> list[str]:
        return self._call(ListFolder(self.path, []))

    def exists(self, name: str) -> bool:
        return name in self.names()

    def free_bytes(self) -> int:
        return sys.maxsize

    def read(self, name: str) -> bytes | None:
        data = self.read_once(name)
        return None if data is None else data.tobytes()

    def read_once(self, name: str) -> Bytes | None:
        try:
            return self._call(ReadFile(self.path, [name]))
        except NotFoundError:
            return None

    def write(self, name: str, parts: Parts, *, will_sync: bool = False) -> None:
        data = np.concatenate([np.frombuffer(part, np.uint8) for part in (b"", *parts)])
        self._call(WriteFile(self.path, [name], data))

    def remove(self, name: str) -> None:
        self._call(RemoveFile(self.path, [name]))

    def sync(self, names: Sequence[str] = ()) -> None:
        self._call(SyncFiles(self.path, list(names)))

    def open(self, name: str) -> File:
        raise self._unsupported()

    def rename(self, old: str, new: str) -> None:
        raise self._unsupported()

    def remove_all(self) -> None:
        raise self._unsupported()

    def _unsupported(self) -> InvalidError:
        return InvalidError(f"a shard can only read and write whole files in {self.path}")

    def _call(self, message: FolderCall[R]) -> R:
        identity = self._identity
        request = message.encode(identity.addresser.key)
        try:
            answer = identity.coordinator.call(request, Deadline(identity.clock, _ANSWER_SECONDS))
        except UnavailableError as error:
            raise NoAnswerError(f"cannot reach {self.path}: {error}") from None
        return message.read(answer)
