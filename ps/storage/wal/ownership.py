"""Which incarnation of a shard may write to its folder, decided by the file system alone.

The owner is the one whose `owner-<epoch>` file exists. A successor removes that file before it
reads anything, and a writer looks for it after it has written. So whatever was acknowledged, the
successor sees. A replaced shard cannot change the manifest at all: it looks between writing the
draft and renaming it, and the successor removes the drafts too.
"""

import re

from ps.errors import FencedError
from ps.storage.fs.documents import DRAFT
from ps.storage.fs.folder import Folder

_FILE = re.compile(r"(owner|head|log|snapshot|chunk)-(\d{1,20})(?:[-.][\w.-]*)?", re.ASCII)


def epochs(folder: Folder, kind: str | None = None) -> dict[str, int]:
    """Returns the log's files, or those of one kind, each with the epoch that wrote it."""
    matches = filter(None, map(_FILE.fullmatch, folder.names()))
    return {match[0]: int(match[2]) for match in matches if kind in (None, match[1])}


class Ownership:
    """One epoch's claim on a folder. Making it fences all lower epochs, or raises `FencedError`."""

    def __init__(self, folder: Folder, epoch: int) -> None:
        self._folder = folder
        self._epoch = epoch
        self._file = f"owner-{epoch}"
        self.held = True  # This is the result of the last check.
        folder.write(self._file, [])
        owners = epochs(folder, "owner")
        if any(other > epoch for other in owners.values()):
            folder.remove(self._file)
        self.check()
        for file in sorted(owners.keys() - {self._file}):
            folder.remove(file)
        for file, other in epochs(folder, "head").items():
            if other < epoch and file.endswith(DRAFT):
                folder.remove(file)

    def check(self) -> None:
        """Raises `FencedError` unless this epoch still owns the folder."""
        if not (self.held and self._folder.exists(self._file)):
            raise self.give_up()

    def give_up(self) -> FencedError:
        """Makes every later check fail, and returns the error to raise.

        The owner file stays, to keep lower epochs out.
        """
        self.held = False
        return FencedError(f"epoch {self._epoch} no longer owns {self._folder.path}")
