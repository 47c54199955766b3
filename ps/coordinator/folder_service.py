"""Reads and writes checkpoints in the coordinator's state folder for copies on other disks."""

from typing import Any

from ps.arrays import NO_BYTES
from ps.errors import NotFoundError
from ps.protocol.folder_calls import (
    FolderCall,
    ListFolder,
    ReadFile,
    RemoveFile,
    SyncFiles,
    WriteFile,
)
from ps.storage.fs.folder import Opener
from ps.storage.fs.paths import join, resolve


def serve_folder(message: FolderCall[Any], state_dir: str, opener: Opener) -> Any:
    folder = opener(resolve(message.path, state_dir))
    for name in message.names:
        resolve(join(folder.path, name), folder.path)
    match message:
        case ListFolder():
            return folder.names()
        case ReadFile():
            if (data := folder.read_once(*message.names)) is None:
                raise NotFoundError("there is no such file")
            return data if len(data) else NO_BYTES
        case WriteFile():
            folder.write(message.names[0], [message.data], will_sync=True)
        case RemoveFile():
            folder.remove(*message.names)
        case SyncFiles():
            folder.sync(message.names)
    return None
