"""Disk space that is set aside for the writes that get a cluster out of a full disk."""

import threading
from collections.abc import Callable
from contextlib import closing, suppress

from ps.errors import Error, LimitError
from ps.storage.fs.folder import Folder

FILE = "reserve"
_FIRST_RELEASE = 16 << 10


class Reserve:
    """A file that holds nothing but its allocation, so losing it harms no data.

    It outlives its process, so that a restart on a full disk can draw on it. Room is released just
    before the write that needs it, and little more than that, because any other writer to the
    disk could take it.
    """

    def __init__(self, folder: Folder, least: int = 128 << 10) -> None:
        """`least` bytes of it are for small writes, and are not lent to large ones."""
        self._folder, self._least = folder, least
        self._lock = threading.RLock()  # It guards the fields below and the file.
        self._size: int | None = None  # It is None until the file has been measured.
        self._wanted = least
        self._most = least  # This is the largest size that the disk has granted.

    @property
    def lacking(self) -> int:
        """The bytes that were asked for and that the disk did not have."""
        return max(self._wanted - (self._size or 0), 0)

    def hold(self, extra: int) -> None:
        """Sets aside `extra` bytes beyond the least, if the disk has them. Never raises."""
        with self._lock:
            self._wanted = self._least + extra
            self._adjust()

    def keep(self) -> None:
        """Sets aside the least, or goes on holding what an earlier process did. Never raises."""
        with self._lock, suppress(Error):
            self.hold(max(self._measure() - self._least, 0))

    def hand_over(self, size: int) -> None:
        """Gives up `size` of the extra bytes, to a file that is about to be written."""
        with self._lock, suppress(Error):
            self._wanted = max(self._wanted - size, self._least)
            self._release(size, self._least)

    def spend(self, action: Callable[[], object], *, large: bool = False) -> None:
        """Runs `action`, and again with more room for as long as the disk is full."""
        try:
            action()
            return
        except LimitError as error:
            refusal = error
        with self._lock:
            try:
                size = _FIRST_RELEASE
                while self._release(size, self._least if large else 0):
                    try:
                        action()
                        return
                    except LimitError as error:
                        refusal, size = error, 2 * size
            finally:
                self._adjust()
        raise refusal

    def _release(self, size: int, floor: int) -> bool:
        """Shrinks the file by `size`, but not below `floor`. Returns whether it freed anything."""
        with suppress(Error):
            if (held := self._measure()) > floor:
                self._resize(max(held - size, floor))
                return True
        return False

    def _adjust(self) -> None:
        """Brings the file to the wanted size, as far as the disk allows."""
        with suppress(Error):
            held = self._measure()
            if held < self._least:  # A failed attempt at the whole must not cost this part.
                with suppress(LimitError):
                    self._resize(self._least)
                held = self._measure()
            size = self._wanted
            if size > held and size > (within_reach := held + self._folder.free_bytes()):
                # Part of it would only fill the disk, so take back no more than was held before.
                size = min(self._most, within_reach)
            if size != held:
                self._resize(size)

    def _measure(self) -> int:
        if self._size is None:
            size = 0
            if self._folder.exists(FILE):
                with closing(self._folder.open(FILE)) as file:
                    size = file.size()
            self._size, self._most = size, max(self._most, size)
        return self._size

    def _resize(self, size: int) -> None:
        self._size = None
        if not self._folder.exists(FILE):
            self._folder.write(FILE, [])
        with closing(self._folder.open(FILE)) as file:
            if size < file.size():
                file.truncate(size)
            else:
                file.allocate(size)
        self._size, self._most = size, max(self._most, size)
