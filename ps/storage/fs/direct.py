"""Reads and writes whole chunk files past the page cache.

Such files are touched once, and caching them would take as much memory again as the shard has, at a
cost in fresh pages that can exceed the disk's own.
"""

import errno
import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ps.arrays import Bytes, aligned_bytes
from ps.kernels.unsafe.arena import Arena
from ps.storage.fs.folder import Parts

_SIZES = range(128 << 10, 32 << 20)
_BLOCK = 4096
_DIRECT = getattr(os, "O_DIRECT", 0)

_local = threading.local()  # It holds each thread's aligned buffer for writes.


def write(descriptor: int, parts: Parts) -> int | None:
    """Writes a whole file and returns its size, or None if it must be written the usual way.

    The file is padded to whole blocks, so the caller must truncate it to that size.
    """
    size = sum(map(len, parts))
    with _uncached(descriptor, size) as padded:
        if padded:
            if not hasattr(_local, "arena"):
                _local.arena = Arena(_SIZES.stop)
            buffer = _local.arena.bytes[:padded]
            np.concatenate([np.frombuffer(part, np.uint8) for part in parts], out=buffer[:size])
            buffer[size:] = 0
            if os.pwrite(descriptor, buffer.data, 0) == padded:
                return size
    return None


def read(descriptor: int, size: int) -> Bytes | None:
    """Returns a whole file of `size` bytes, or None if it must be read the usual way."""
    with _uncached(descriptor, size) as padded:
        if padded:
            buffer = aligned_bytes(padded, _BLOCK)
            if os.preadv(descriptor, [buffer.data], 0) == size:
                return buffer[:size]
    return None


@contextmanager
def _uncached(descriptor: int, size: int) -> Iterator[int | None]:
    """Bypasses the cache for a while, and gives `size` rounded up to whole blocks.

    It gives None, and changes nothing, if the size or the file system is unsuitable.
    """
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    if not (_DIRECT and size in _SIZES and _set_flags(descriptor, flags | _DIRECT)):
        yield None
        return
    try:
        yield size + -size % _BLOCK
    except OSError as error:
        if error.errno != errno.EINVAL:  # EINVAL says that the device has another block size.
            raise
    finally:
        _set_flags(descriptor, flags)


def _set_flags(descriptor: int, flags: int) -> bool:
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    except OSError:
        return False
    return True
