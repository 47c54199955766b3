"""Sending without a copy: the payload's own pages pass through a pipe into the socket.

The socket refers to those pages until the peer has taken the data. So this is safe only for blocks
from `buffers.new_send_block`, which are not written again before the peer's next message shows that
it has read them. `python -m benchmarks vmsplice` measures the gain.
"""

import contextlib
import fcntl
import os
import socket
from collections.abc import Callable

from ps.arrays import Bytes
from ps.kernels.unsafe import vmsplice
from ps.transport.buffers import allows_zero_copy

_PIPE_BYTES = 1 << 20


def send(connection: socket.socket, payload: Bytes, progress: Callable[[], None]) -> Bytes:
    """Send as much as the system allows, usually all, and return the rest for the caller to copy.

    `progress` is called before each write to the socket.
    """
    if not (vmsplice.AVAILABLE and hasattr(os, "splice") and allows_zero_copy(payload)):
        return payload
    with contextlib.ExitStack() as cleanup:
        try:
            source, sink = os.pipe()
            cleanup.callback(os.close, source)
            cleanup.callback(os.close, sink)
            fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        except OSError:  # The descriptors, or the user's allowance for pipes, have run out.
            return payload
        while len(payload) and (piped := vmsplice.vmsplice(sink, payload)):
            payload = payload[piped:]
            while piped:
                progress()
                piped -= os.splice(source, connection.fileno(), piped)
    return payload
