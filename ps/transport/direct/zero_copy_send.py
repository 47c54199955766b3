"""Sending without a copy: the socket borrows the payload's own pages.

That is safe only for blocks from here. They are not written again before the peer's next message
shows that it has read them, and once freed their pages stay the socket's alone, whereas the
allocator would hand them out again while an abandoned connection was still draining.
"""

import contextlib
import ctypes
import fcntl
import os
import socket
import sys
import weakref
from collections.abc import Callable

from ps.arrays import Bytes, aligned_bytes
from ps.kernels.unsafe.arena import HUGE_FROM, Arena

LEAST_BYTES = 512 << 10  # less is quicker to copy
_PIPE_BYTES = 1 << 20

_vmsplice = getattr(ctypes.CDLL(None), "vmsplice", None) if sys.platform == "linux" else None
_blocks: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def new_block(size: int) -> Bytes:
    if size < LEAST_BYTES:
        return aligned_bytes(size)
    block = Arena(max(size, HUGE_FROM)).bytes  # lending costs time per page, so they must be huge
    _blocks[id(block.base)] = block.base
    return block


def lend(connection: socket.socket, payload: Bytes, progress: Callable[[], None]) -> Bytes:
    """Sends as much as the system lets it, usually all, and returns the rest."""
    if _vmsplice is None or not hasattr(os, "splice") or id(payload.base) not in _blocks:
        return payload
    sent = 0
    with contextlib.ExitStack() as cleanup:
        try:
            source, sink = os.pipe()
            cleanup.callback(os.close, source)
            cleanup.callback(os.close, sink)
            fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        except OSError:  # out of descriptors, or of the user's allowance for pipes
            return payload
        start = payload.ctypes.data
        while sent < len(payload):
            vector = (ctypes.c_size_t * 2)(start + sent, len(payload) - sent)
            piped = _vmsplice(sink, vector, ctypes.c_size_t(1), 0)
            if piped <= 0:
                break
            sent += piped
            while piped:
                progress()
                piped -= os.splice(source, connection.fileno(), piped)
    return payload[sent:]
