"""The direct lane on one host: heads cross a unix socket and payloads stay in shared memory.

Each side writes its payloads to an area of its own, a memfd, and sends the descriptor along with
the first message that uses it. Neither the areas nor the abstract socket have a name in any file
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
from ps.transport.admission import MalformedError
from ps.transport.direct import memfd
from ps.transport.direct.wire import OK, Wire
from ps.transport.pipe import NO_SIGNAL

_ONE_DESCRIPTOR = socket.CMSG_LEN(array.array("i").itemsize)
_CLOSE_ON_EXEC = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))


def new_socket_name() -> str:
    return _host_prefix() + secrets.token_hex(16)


def obstacle(socket_name: str) -> str | None:
    """Why this process cannot share memory with the server that offers that socket, if so."""
    if reason := memfd.obstacle():
        return f"this process cannot share memory: {reason}"
    if not socket_name:
        return "the server offers no shared memory, and its log says why"
    if not socket_name.startswith(_host_prefix()):
        return "it needs a server on this host, in the same network namespace"
    return None


def _host_prefix() -> str:
    """The same for exactly those processes that see the same abstract sockets."""
    identity = socket.gethostname()
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        identity = boot + os.readlink("/proc/self/ns/net")
    return f"shardwell-{hashlib.sha256(identity.encode()).hexdigest()[:12]}-"


class _Area(mmap.mmap):
    """Memory that no process can shrink, which would crash the others that read it."""

    descriptor = -1
    announced = False

    def __del__(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)


def _new_area(size: int) -> Bytes:
    descriptor = memfd.create(size)
    try:
        area = _Area(descriptor, size)
    except BaseException:
        os.close(descriptor)
        raise
    area.descriptor = descriptor
    return np.ndarray(size, np.uint8, area)


def _area_of(view: Bytes) -> _Area:
    owner: object = view
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner, _Area)
    return owner


def _map_area(descriptor: int) -> Bytes:
    if not memfd.cannot_shrink(descriptor):
        raise MalformedError("shared memory must be a memfd that is sealed against shrinking")
    try:
        return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
    except (ValueError, PermissionError) as error:
        raise MalformedError(f"the shared memory is unusable: {error}") from None
    except OSError as error:
        raise LimitError(f"cannot map a message's shared memory: {error}") from None


class SharedWire(Wire):
    """A huge area is sent and mapped anew with every message, so only its maker holds on to it."""

    kind = "shm"

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        self.outgoing = buffers.Buffer(_new_area)
        self._theirs = NO_BYTES

    def send(self, head: bytes, payload: Bytes, status: int = OK) -> None:
        prefix = self._prefix(status, head, len(payload))
        if len(payload):
            place = self.outgoing.take(len(payload))
            self.activity.sent_at = math.inf  # The alarm must not ring during a long copy.
            place[:] = payload  # numpy copies nothing if the payload was built there
            self.activity.sent_at = time.monotonic()
            area = _area_of(place)
            if not area.announced:
                self._progress()
                # `socket.send_fds` would drop the flag.
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [area.descriptor])
                sent = self.socket.sendmsg([prefix[:1]], [rights], NO_SIGNAL)
                prefix, area.announced = prefix[sent:], len(area) <= buffers.HUGE_BYTES
        self._progress()
        self.socket.sendall(prefix, NO_SIGNAL)

    def close(self) -> None:
        super().close()
        self._theirs = NO_BYTES

    def _first_read(self) -> int:
        got, extras, _, _ = self.socket.recvmsg_into(
            (self._inbox_view,), _ONE_DESCRIPTOR, _CLOSE_ON_EXEC
        )
        for level, kind, data in extras:
            if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                for descriptor in array.array("i", data):
                    try:
                        self._theirs = _map_area(descriptor)
                    finally:
                        os.close(descriptor)
        return got

    def _payload(self, size: int, into: Bytes | None) -> Bytes:
        area = self._theirs
        if size > len(area):
            raise MalformedError(f"a payload of {size:,} bytes overruns its shared memory")
        if len(area) > buffers.HUGE_BYTES:
            self._theirs = NO_BYTES
        return area[:size]
