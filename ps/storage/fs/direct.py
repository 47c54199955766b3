"""Reads and writes whole chunk files past the page cache.

They are touched once, and caching them would take as much memory again as the shard has, at a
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

_local = threading.local()


def write(descriptor: int, parts: Parts) -> int | None:
    """The size written from the file's start, before padding; None to write it the usual way."""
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
    """None to read it the usual way."""
    with _uncached(descriptor, size) as padded:
        if padded:
            buffer = aligned_bytes(padded, _BLOCK)
            if os.preadv(descriptor, [buffer.data], 0) == size:
                return buffer[:size]
    return None


@contextmanager
def _uncached(descriptor: int, size: int) -> Iterator[int | None]:
    """The size in whole blocks, unless it or the file system is unsuitable."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    if not (_DIRECT and size in _SIZES and _set_flags(descriptor, flags | _DIRECT)):
        yield None
        return
    try:
        yield size + -size % _BLOCK
    except OSError as error:
        if error.errno != errno.EINVAL:  # which says that it wants other blocks
            raise
    finally:
        _set_flags(descriptor, flags)


def _set_flags(descriptor: int, flags: int) -> bool:
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    except OSError:
        return False
    return True
