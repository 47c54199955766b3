"""Reads and writes past the page cache.

Caching a shard's files would take as much memory again as the shard has, and in a virtual machine
fresh pages can cost more than the disk does.
"""

import errno
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ps.arrays import Bytes
from ps.kernels.arena import Arena
from ps.storage.folder import Parts

BLOCK = 4096
SIZES = range(512 << 10, 32 << 20)  # less is not worth a trip to the disk
_DIRECT = getattr(os, "O_DIRECT", 0)
_TRIAL_EVERY = 32

_local = threading.local()


class Chooser:
    """Picks whichever way has lately been quicker, and now and then tries the other.

    The cache wins on a slow disk until it fills; a fast disk wins where memory is slow to get.
    """

    def __init__(self) -> None:
        self._costs = {False: 0.0, True: 0.0}  # seconds per byte, by whether past the cache
        self._calls = 0

    @contextmanager
    def choose(self, size: int) -> Iterator[bool]:
        self._calls += 1
        trial = self._calls % _TRIAL_EVERY == 0
        direct, started = (self._costs[True] < self._costs[False]) != trial, time.perf_counter()
        yield direct
        cost = (time.perf_counter() - started) / size
        self._costs[direct] += (cost - self._costs[direct]) / 4 if self._costs[direct] else cost


def write_file(descriptor: int, parts: Parts) -> int | None:
    """The size written from the file's start, before padding; None to write it the usual way."""
    size = sum(map(len, parts))
    with _uncached(descriptor, size) as buffer:
        if buffer is not None:
            _join(parts, buffer[:size])
            buffer[size:] = 0
            if _put(descriptor, buffer, 0):
                return size
    return None


def write_at(descriptor: int, offset: int, parts: Parts) -> bool:
    """False to write it the usual way. The blocks that it shares with its neighbours are cached."""
    lead = offset % BLOCK
    base, end = offset - lead, lead + sum(map(len, parts))
    start, stop = lead + -lead % BLOCK, end - end % BLOCK
    edges = []
    with _uncached(descriptor, end) as buffer:
        if buffer is not None:
            _join(parts, buffer[lead:end])
            if _put(descriptor, buffer[start:stop], base + start):
                edges = [(buffer[lead:start], offset), (buffer[stop:end], base + stop)]
    return bool(edges) and all(_put(descriptor, *edge) for edge in edges)


def read(descriptor: int, offset: int, size: int) -> Bytes | None:
    """Valid until this thread's next call here. None to read it the usual way."""
    lead = offset % BLOCK
    end = lead + size
    with _uncached(descriptor, end) as buffer:
        if buffer is not None and os.preadv(descriptor, [buffer.data], offset - lead) >= end:
            return buffer[lead:end]
    return None


def _join(parts: Parts, out: Bytes) -> None:
    np.concatenate([np.frombuffer(part, np.uint8) for part in parts], out=out)


def _put(descriptor: int, data: Bytes, offset: int) -> bool:
    return os.pwrite(descriptor, data.data, offset) == len(data)


@contextmanager
def _uncached(descriptor: int, size: int) -> Iterator[Bytes | None]:
    """An aligned buffer of whole blocks, unless the size or the file system is unsuitable."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    if not (_DIRECT and size in SIZES and _set_flags(descriptor, flags | _DIRECT)):
        yield None
        return
    try:
        if not hasattr(_local, "arena"):
            _local.arena = Arena(SIZES.stop)
        yield _local.arena.bytes[: size + -size % BLOCK]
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
