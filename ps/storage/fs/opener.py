"""Chooses the kind of folder that a path or URL names."""

from ps.storage.fs.folder import Folder
from ps.storage.fs.local import LocalFolder
from ps.storage.fs.paths import absolute, is_url


def open_folder(path: str) -> Folder:
    """Returns a local folder, or one at an fsspec URL."""
    path = absolute(path)
    if not is_url(path):
        return LocalFolder(path)
    from ps.storage.fs.remote import RemoteFolder  # It imports fsspec, which is slow to load.

    return RemoteFolder(path)
