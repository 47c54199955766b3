"""Memory that grows without being copied."""

import contextlib
import mmap
import sys

import numpy as np

from ps.arrays import NO_BYTES, Bytes

_HUGE_PAGE = 2 << 20
# A huge page is resident as a whole, which would bloat many small tables.
_HUGE_FROM = 4 * _HUGE_PAGE


class Arena:
    """Anonymous pages, zero until written, that the kernel remaps to resize.

    `address` and `bytes` change with every `resize`, and no view of `bytes` may outlive one.
    """

    def __init__(self, size: int = 0) -> None:
        self._map: mmap.mmap | None = None
        self.bytes: Bytes = NO_BYTES
        self.address = 0
        self.resize(size)

    def resize(self, size: int) -> None:
        """On `MemoryError` nothing has changed."""
        unit = _HUGE_PAGE if size >= _HUGE_FROM else mmap.PAGESIZE
        length = max(-(-size // unit), 1) * unit
        kept, self.bytes = len(self.bytes), NO_BYTES
        try:
            self._map = self._remap(length)
            kept = size
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot map {length:,} bytes: {error}") from error
        finally:
            if self._map is not None:
                whole = np.frombuffer(self._map, np.uint8)
                self.bytes, self.address = whole[:kept], whole.ctypes.data
        if length >= _HUGE_FROM and hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):  # a kernel without transparent huge pages
                self._map.madvise(mmap.MADV_HUGEPAGE)

    def _remap(self, length: int) -> mmap.mmap:
        old = self._map
        if old is not None and sys.platform == "linux":
            # A stray view, say in a traceback, pins the mapping; then it has to be copied.
            with contextlib.suppress(BufferError):
                old.resize(length)
                return old
        new = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        if old is not None:
            new.write(memoryview(old)[:length])
        return new
