"""A blocking socket with a read buffer and a deadline, on which every wire is built."""

import contextlib
import functools
import os
import socket
import ssl
import time

from ps.arrays import NO_BYTES, Bytes, aligned_bytes
from ps.transport import server_limits, tcp
from ps.transport.activity import Activity
from ps.transport.alarms import Alarm
from ps.transport.buffers import Buffer, new_send_block

NO_SIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))

_INBOX_BYTES = 128 << 10
_UNBUFFERED_BYTES = 16 << 10  # A longer read bypasses the inbox.
_PIECE_BYTES = 4 << 20  # Progress is noted after each piece of this size.


class BufferedSocket:
    """Reads and writes exact numbers of bytes. A broken connection raises `OSError`.

    `alarm` ends a wait by hanging up. A client sets it for a whole call. A server sets `serving`,
    and the alarm is then set anew for each piece that is read or written.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        if connection.family != socket.AF_UNIX:
            tcp.tune(connection)
        self.socket = connection
        self.hang_up = functools.partial(_shut_down, connection)
        self.activity = Activity(connection)
        self.alarm = Alarm(self.hang_up)
        self.outgoing, self._incoming = Buffer(new_send_block), Buffer(new_send_block)
        self.owner = os.getpid()  # A forked child must not use the connection.
        self.serving = False
        self._encrypted = isinstance(connection, ssl.SSLSocket)
        self._wait_all = 0 if self._encrypted else int(socket.MSG_WAITALL)
        self._inbox = aligned_bytes(_INBOX_BYTES)
        self._inbox_view = self._inbox.data
        self._start = self._end = 0  # The inbox's unread bytes lie between these offsets.

    def watch_progress(self) -> None:
        """From now on, the alarm counts only the time in which no data moves."""
        self.alarm.progress = self.activity.latest

    def read(self, size: int) -> bytes:
        start = self._start
        if start + size <= self._end:
            self._start = start + size
            return self._inbox_view[start : start + size].tobytes()
        data = bytearray(size)
        self.read_into(memoryview(data))
        return bytes(data)

    def read_into(self, target: memoryview) -> None:
        while target:
            if got := min(self._end - self._start, len(target)):
                target[:got] = self._inbox_view[self._start : self._start + got]
                self._start += got
                target = target[got:]
                continue
            self._extend_deadline()
            if len(target) > _UNBUFFERED_BYTES:
                got = self.socket.recv_into(target[:_PIECE_BYTES], 0, self._wait_all)
                target = target[got:]
                if got:
                    self.activity.received_at = time.monotonic()
            else:
                got = self.socket.recv_into(self._inbox_view)
                self._start, self._end = 0, got
            if not got:
                raise ConnectionResetError("the connection was closed")

    def write(self, prefix: bytes, payload: Bytes = NO_BYTES) -> None:
        self._extend_deadline()
        if self._encrypted:
            self.socket.sendall(b"".join((prefix, payload.data)))
            return
        sent = self.socket.sendmsg((prefix, payload.data[:_PIECE_BYTES]), (), NO_SIGNAL)
        if sent < len(prefix):
            self.socket.sendall(prefix[sent:], NO_SIGNAL)
        for start in range(max(sent - len(prefix), 0), len(payload), _PIECE_BYTES):
            self._extend_deadline()
            self.socket.sendall(payload.data[start : start + _PIECE_BYTES], NO_SIGNAL)
            self.activity.sent_at = time.monotonic()

    def close(self) -> None:
        self.alarm.close()
        # A forked child shares the connection: the parent must end it, and the child must not.
        if self.owner == os.getpid():
            self.hang_up()
        self.socket.close()
        self.outgoing.release()
        self._incoming.release()

    def _extend_deadline(self) -> None:
        if self.serving:
            self.alarm.set(server_limits.STALL_SECONDS)


def _shut_down(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        # A TLS socket's own method first drops its encryption, under a thread that may be writing.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
