"""The direct protocol on one host: headers cross a unix socket, and payloads stay in shared memory.

Each side writes its payloads to a segment of its own, a memfd, and sends the descriptor along with
the first message that uses it. Neither the segments nor the abstract socket have a name in any file
system, so a killed process leaves nothing behind.
"""

import array
import contextlib
import hashlib
import math
import mmap
import os
import secrets
import socket
import time
from pathlib import Path

import numpy as np

from ps.arrays import NO_BYTES, Bytes
from ps.errors import LimitError
from ps.transport import buffers
from ps.transport.buffered_socket import NO_SIGNAL
from ps.transport.direct import memfd
from ps.transport.direct.wire import OK, Wire
from ps.transport.framing import MalformedError

_ONE_DESCRIPTOR = socket.CMSG_LEN(array.array("i").itemsize)
_CLOSE_ON_EXEC = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))


def new_socket_name() -> str:
    return _host_prefix() + secrets.token_hex(16)


def why_unavailable(socket_name: str) -> str | None:
    """Return why this process cannot share memory with that socket's server, or None if it can."""
    if reason := memfd.why_unavailable():
        return f"this process cannot share memory: {reason}"
    if not socket_name:
        return "the server offers no shared memory, and its log says why"
    if not socket_name.startswith(_host_prefix()):
        return "it needs a server on this host, in the same network namespace"
    return None


def _host_prefix() -> str:
    """Return a prefix that two processes share exactly if they see the same abstract sockets."""
    identity = socket.gethostname()
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        identity = boot + os.readlink("/proc/self/ns/net")
    return f"shardwell-{hashlib.sha256(identity.encode()).hexdigest()[:12]}-"


class _Segment(mmap.mmap):
    """Shared memory that is sealed against shrinking, which would crash its readers."""

    descriptor = -1
    announced = False  # It is true once the peer keeps a mapping of the segment.

    def __del__(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)


def _new_segment(size: int) -> Bytes:
    descriptor = memfd.create(size)
    try:
        segment = _Segment(descriptor, size)
    except BaseException:
        os.close(descriptor)
        raise
    segment.descriptor = descriptor
    return np.ndarray(size, np.uint8, segment)


def _segment_of(view: Bytes) -> _Segment:
    owner: object = view
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner, _Segment)
    return owner


def _map_segment(descriptor: int) -> Bytes:
    if not memfd.cannot_shrink(descriptor):
        raise MalformedError("shared memory must be a memfd that is sealed against shrinking")
    try:
        return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
    except (ValueError, PermissionError) as error:
        raise MalformedError(f"the shared memory is unusable: {error}") from None
    except OSError as error:
        raise LimitError(f"cannot map a message's shared memory: {error}") from None


class SharedMemoryWire(Wire):
    """A wire whose payloads lie in shared memory.

    A huge segment is sent and mapped anew with every message, so only its maker holds on to it.
    """

    kind = "shm"

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        self.outgoing = buffers.Buffer(_new_segment)
        self._peer_segment = NO_BYTES

    def send(self, header: bytes, payload: Bytes, status: int = OK) -> None:
        opening = self._opening(status, header, len(payload))
        if len(payload):
            place = self.outgoing.take(len(payload))
            self.activity.sent_at = math.inf  # The alarm must not ring during a long copy.
            place[:] = payload  # numpy copies nothing if the payload was built there.
            self.activity.sent_at = time.monotonic()
            segment = _segment_of(place)
            if not segment.announced:
                self._extend_deadline()
                # `socket.send_fds` would drop `NO_SIGNAL`.
                rights = (
                    socket.SOL_SOCKET,
                    socket.SCM_RIGHTS,
                    array.array("i", [segment.descriptor]),
                )
                sent = self.socket.sendmsg([opening[:1]], [rights], NO_SIGNAL)
                opening, segment.announced = opening[sent:], len(segment) <= buffers.HUGE_BYTES
        self._extend_deadline()
        self.socket.sendall(opening, NO_SIGNAL)

    def close(self) -> None:
        super().close()
        self._peer_segment = NO_BYTES

    def _first_read(self) -> int:
        got, extras, _, _ = self.socket.recvmsg_into(
            (self._inbox_view,), _ONE_DESCRIPTOR, _CLOSE_ON_EXEC
        )
        for level, kind, data in extras:
            if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                for descriptor in array.array("i", data):
                    try:
                        self._peer_segment = _map_segment(descriptor)
                    finally:
                        os.close(descriptor)
        return got

    def _payload(self, size: int, into: Bytes | None) -> Bytes:
        segment = self._peer_segment
        if size > len(segment):
            raise MalformedError(f"a payload of {size:,} bytes overruns its shared memory")
        if len(segment) > buffers.HUGE_BYTES:
            self._peer_segment = NO_BYTES
        return segment[:size]
