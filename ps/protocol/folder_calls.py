"""The messages by which a copy uses a folder that only the coordinator's host can see."""

from dataclasses import dataclass, field
from typing import TypeVar

from ps.arrays import NO_BYTES, Bytes
from ps.protocol.control import ControlMessage, RawRows

R = TypeVar("R")


@dataclass(frozen=True)
class FolderCall(ControlMessage[R]):
    """An operation on some files of a folder below the state folder."""

    path: str
    names: list[str]


@dataclass(frozen=True)
class ListFolder(FolderCall[list[str]], action="folder-list"):
    """Asks for the names in the folder."""


@dataclass(frozen=True)
class ReadFile(FolderCall[Bytes], action="folder-read"):
    """Asks for one file's contents, and gets NOT_FOUND if there is no such file."""


@dataclass(frozen=True)
class WriteFile(FolderCall[None], action="folder-write"):
    """Writes one whole file."""

    data: RawRows = field(default_factory=lambda: NO_BYTES)


@dataclass(frozen=True)
class RemoveFile(FolderCall[None], action="folder-remove"):
    """Removes one file, if it exists."""


@dataclass(frozen=True)
class SyncFiles(FolderCall[None], action="folder-sync"):
    """Makes the files durable."""
