"""Messages on the direct lane's sockets, the same in both directions.

A message is `HEADER`, the head, zeros up to a multiple of 64 bytes, and the payload. The padding
lets one read take in a whole small message and leave its payload aligned. A refusal is a message
with another status, whose head is the reason as text.
"""

import contextlib
import functools
import os
import socket
import struct
from collections.abc import Callable

from ps.arrays import NO_BYTES, Bytes, aligned_bytes
from ps.errors import LimitError
from ps.transport import admission
from ps.transport.admission import MalformedError, check_sizes
from ps.transport.alarms import Alarm
from ps.transport.buffers import Buffer

HEADER = struct.Struct("<IIQ")  # status, bytes of head, bytes of payload
OK, OVER_LIMIT, MALFORMED = range(3)

_INBOX_BYTES = 128 << 10
_PIECE_BYTES = 4 << 20
_PADDING = [bytes(-(HEADER.size + length) % 64) for length in range(64)]
_WAIT_ALL = int(socket.MSG_WAITALL)
NO_SIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}


def _shut(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class Wire:
    """One end of a blocking socket. A broken connection raises `OSError`.

    `alarm` ends a wait by hanging up. A client sets it for a whole call; a `serving` wire sets it
    anew for each piece of a message, and never while it waits for a message to begin.
    """

    kind = "tcp"

    def __init__(self, connection: socket.socket, *, serving: bool = False) -> None:
        connection.setblocking(True)
        if connection.family != socket.AF_UNIX:
            _tune(connection)
        self.socket = connection
        self.hang_up = functools.partial(_shut, connection)
        self.alarm = Alarm(self.hang_up)
        self.outgoing = Buffer()
        self.owner = os.getpid()
        self._serving = serving
        self._incoming = Buffer()
        self._inbox = aligned_bytes(_INBOX_BYTES)
        self._inbox_view = self._inbox.data
        self._start = self._end = 0  # what the inbox holds that has not been consumed

    def send(self, head: bytes, payload: Bytes, status: int = OK) -> None:
        self.write(self._prefix(status, head, len(payload)), payload)

    def receive(
        self, into: Bytes | None = None, admit: Callable[[int], None] | None = None
    ) -> tuple[bytes, Bytes]:
        """`admit` is told the payload's size before any memory is set aside, and may raise."""
        self._end = end = self._first_read()
        if end < HEADER.size:
            self._fill(self._inbox_view[end : HEADER.size])
            self._end = end = HEADER.size
        status, length, size = HEADER.unpack_from(self._inbox_view)
        check_sizes(length, size)
        if admit is not None:
            admit(size)
        head_end = HEADER.size + length
        self._start = head_end + -head_end % 64
        if self._start <= end:
            head = self._inbox_view[HEADER.size : head_end].tobytes()
        else:
            padded = memoryview(bytearray(self._start - HEADER.size))
            self._start = HEADER.size
            self._drain_into(padded)
            head = padded[:length].tobytes()
        if status != OK:
            reason = head[:1000].decode(errors="replace")
            raise LimitError(reason) if status == OVER_LIMIT else MalformedError(reason)
        payload = self._payload(size, into if into is not None and len(into) == size else None)
        if self._start != self._end:
            raise MalformedError("a message began before the last one was answered")
        return head, payload

    def read(self, size: int) -> bytes:
        """Exactly `size` bytes outside any message, within the time that the caller has set."""
        data = b""
        while len(data) < size:
            if not (more := self.socket.recv(size - len(data))):
                raise ConnectionResetError("the connection was closed")
            data += more
        return data

    def write(self, prefix: bytes, payload: Bytes = NO_BYTES) -> None:
        self._progress()
        sent = self.socket.sendmsg((prefix, payload[:_PIECE_BYTES].data), (), NO_SIGNAL)
        if sent < len(prefix):
            self.socket.sendall(prefix[sent:], NO_SIGNAL)
        for start in range(max(sent - len(prefix), 0), len(payload), _PIECE_BYTES):
            self._progress()
            self.socket.sendall(payload[start : start + _PIECE_BYTES].data, NO_SIGNAL)

    def close(self) -> None:
        self.alarm.close()
        # A forked child shares the connection: the parent must end it, and the child must not.
        if self.owner == os.getpid():
            self.hang_up()
        self.socket.close()
        self.outgoing.release()
        self._incoming.release()

    @staticmethod
    def _prefix(status: int, head: bytes, size: int) -> bytes:
        length = len(head)
        check_sizes(length, size)
        return HEADER.pack(status, length, size) + head + _PADDING[length % 64]

    def _first_read(self) -> int:
        return self.socket.recv_into(self._inbox_view)

    def _payload(self, size: int, into: Bytes | None) -> Bytes:
        if into is None and self._start + size == self._end:
            self._start = self._end
            return self._inbox[self._end - size : self._end]
        payload = self._incoming.take(size) if into is None else into
        self._drain_into(payload.data)
        return payload

    def _drain_into(self, target: memoryview) -> None:
        held = min(self._end - self._start, len(target))
        target[:held] = self._inbox_view[self._start : self._start + held]
        self._start += held
        self._fill(target[held:])

    def _fill(self, target: memoryview) -> None:
        while target:
            self._progress()
            if not (got := self.socket.recv_into(target[:_PIECE_BYTES], 0, _WAIT_ALL)):
                raise ConnectionResetError("the connection was closed")
            target = target[got:]

    def _progress(self) -> None:
        if self._serving:
            self.alarm.set(admission.STALL_SECONDS)


def _tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
