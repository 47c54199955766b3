"""The file operations that storage needs, passed in so that a simulator can supply its own.

Every operation raises `LimitError` when the disk or a quota is full and `StorageError` for any
other failure, both with the file's name.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from ps.arrays import Bytes

Parts: TypeAlias = Sequence[bytes | Bytes]


class File(Protocol):
    """An open file. It stays usable after it is renamed or removed."""

    def size(self) -> int: ...

    def read(self, offset: int, into: Bytes) -> int:
        """Fills `into` as far as the file goes, and returns how far that was."""

    def write(self, offset: int, parts: Parts) -> None: ...

    def allocate(self, size: int) -> None:
        """Lengthens the file to `size` and sets disk space aside for all of it."""

    def truncate(self, size: int) -> None:
        """Shortens the file to `size`, which gives the rest of its disk space back."""

    def sync(self) -> None: ...

    def close(self) -> None: ...


class Folder(Protocol):
    """A folder, which comes into being with its first file."""

    @property
    def path(self) -> str: ...

    def child(self, name: str) -> "Folder":
        """Returns the folder at the relative path `name`, in the same store."""

    def names(self) -> list[str]:
        """Returns the names of its files and subfolders, sorted."""

    def exists(self, name: str) -> bool:
        """Whether the file exists. Fencing depends on this, so no cache may answer it."""

    def free_bytes(self) -> int:
        """Returns the room that is left on its disk, or `sys.maxsize` if that is unknown."""

    def read(self, name: str) -> bytes | None:
        """Returns a file's contents, or None if there is no such file."""

    def read_once(self, name: str) -> Bytes | None:
        """Does as `read`, for a file that is not worth caching."""

    def write(self, name: str, parts: Parts, *, will_sync: bool = False) -> None:
        """Writes a whole file, not atomically. `will_sync` hints that `sync` will follow."""

    def open(self, name: str) -> File:
        """Opens an existing file for reading and writing."""

    def rename(self, old: str, new: str) -> None:
        """Renames a file atomically, replacing any file called `new`."""

    def remove(self, name: str) -> None:
        """Removes a file, and does nothing if there is no such file."""

    def sync(self, names: Sequence[str] = ()) -> None:
        """Makes the contents of these files durable, and then the folder's list of names."""

    def remove_all(self) -> None:
        """Removes the folder itself with everything in it."""


# An opener returns the folder at a path or URL. Outside simulations it is `open_folder`.
Opener: TypeAlias = Callable[[str], Folder]
