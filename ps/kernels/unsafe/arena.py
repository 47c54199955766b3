"""Memory that grows without being copied."""

import contextlib
import mmap
import sys

import numpy as np

from ps.arrays import NO_BYTES, Bytes

_HUGE_PAGE = 2 << 20
# Only an arena of this size uses huge pages. One is resident as a whole, which would bloat many
# small tables.
HUGE_FROM = 4 * _HUGE_PAGE
_MADV_COLLAPSE = 25  # Linux has had it since 6.1, and Python has no name for it.


class Arena:
    """Anonymous pages, zero until written, that the operating system remaps to resize.

    `address` and `bytes` change with every `resize`, and no view of `bytes` may outlive one.
    """

    def __init__(self, size: int = 0) -> None:
        self._map: mmap.mmap | None = None
        self.bytes: Bytes = NO_BYTES
        self.address = self._size = 0
        self._merged = 0  # The pages up to this offset have been merged into huge ones.
        self.resize(size)

    def resize(self, size: int) -> None:
        """Keep the first bytes. On `MemoryError` nothing has changed."""
        if size < 0:
            raise ValueError(f"an arena cannot have {size:,} bytes")
        unit = _HUGE_PAGE if size >= _HUGE_PAGE else mmap.PAGESIZE
        length = max(-(-size // unit), 1) * unit
        self.bytes = NO_BYTES
        try:
            self._map = self._remap(length, huge=size >= HUGE_FROM)
            self._size = size
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot map {length:,} bytes: {error}") from error
        finally:
            if self._map is not None:
                whole = np.frombuffer(self._map, np.uint8)
                self.bytes, self.address = whole[: self._size], whole.ctypes.data

    def release(self, start: int, stop: int) -> int:
        """Give back the whole pages between these offsets, whose bytes must all be zero.

        They stay mapped and read as zero. Returns the offset at which the next release may start.
        """
        if not 0 <= start <= self._size or not 0 <= stop <= self._size:
            raise ValueError(f"bytes {start:,} to {stop:,} are not in an arena of {self._size:,}")
        page = _HUGE_PAGE if self._size >= HUGE_FROM else mmap.PAGESIZE
        start, stop = -(-start // page) * page, stop // page * page
        if start < stop and self._map is not None:
            with contextlib.suppress(OSError):  # Locked pages cannot be given back.
                self._map.madvise(mmap.MADV_DONTNEED, start, stop - start)
        return stop

    def _remap(self, length: int, huge: bool) -> mmap.mmap:
        old = self._map
        # Linux aligns a mapping of whole huge pages, and only an aligned one keeps its huge pages
        # when it moves. So an arena is copied into one once, while that is still quick.
        if old is not None and sys.platform == "linux" and not len(old) < _HUGE_PAGE <= length:
            # A stray view, say in a traceback, pins the mapping; then it has to be copied.
            with contextlib.suppress(BufferError):
                old.resize(length)
                self._merge_pages(old, huge)
                _choose_pages(old, huge)
                return old
        new = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        _choose_pages(new, huge)
        if old is not None and self._size:
            new.write(memoryview(old)[: min(self._size, length)])
        return new

    def _merge_pages(self, mapping: mmap.mmap, huge: bool) -> None:
        """Merges the small pages that a growing arena has filled into huge ones, which are quicker.

        That copies them. Doing it at each resize, and not all at `HUGE_FROM`, keeps pauses short.
        """
        pages = -(-self._size // _HUGE_PAGE) if huge else self._size // _HUGE_PAGE
        stop = min(pages * _HUGE_PAGE, HUGE_FROM, len(mapping))
        if self._merged < stop and self._size < min(HUGE_FROM, len(mapping)):
            _choose_pages(mapping, True)
            with contextlib.suppress(OSError):  # Linux then merges them in the background.
                mapping.madvise(_MADV_COLLAPSE, self._merged, stop - self._merged)
            self._merged = stop


def _choose_pages(mapping: mmap.mmap, huge: bool) -> None:
    """Chooses the size of the pages that have yet to be written."""
    if len(mapping) >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # Linux may lack transparent huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
