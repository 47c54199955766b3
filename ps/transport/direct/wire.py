"""Messages on the direct lane's sockets, the same in both directions.

A message is `HEADER`, the head, zeros up to a multiple of 64 bytes, and the payload. The padding
lets one read take in a whole small message and leave its payload aligned. A refusal is a message
with another status, whose head is the reason as text.
"""

import socket
import struct
import time
from collections.abc import Callable

from ps.arrays import Bytes
from ps.errors import LimitError
from ps.transport.admission import MalformedError, check_sizes
from ps.transport.direct import zero_copy_send as lending
from ps.transport.pipe import NO_SIGNAL, Pipe
from ps.transport.sigpipe import without_sigpipe

HEADER = struct.Struct("<IIQ")  # status, bytes of head, bytes of payload
OK, OVER_LIMIT, MALFORMED = range(3)

_MORE = int(getattr(socket, "MSG_MORE", 0))
_PADDING = [bytes(-(HEADER.size + length) % 64) for length in range(64)]


class Wire(Pipe):
    kind = "tcp"

    def send(self, head: bytes, payload: Bytes, status: int = OK) -> None:
        prefix = self._prefix(status, head, len(payload))
        if len(payload) >= lending.LEAST_BYTES:
            self._progress()
            self.socket.sendall(prefix, NO_SIGNAL | _MORE)
            prefix, payload = b"", without_sigpipe(lending.lend, self.socket, payload, self._lent)
        if prefix or len(payload):
            self.write(prefix, payload)

    def receive(
        self, into: Bytes | None = None, admit: Callable[[int], None] | None = None
    ) -> tuple[bytes, Bytes]:
        """`admit` is told the payload's size before any memory is set aside, and may raise."""
        self._start, self._end = 0, self._first_read()
        self.activity.message_at = time.monotonic()
        status, length, size = HEADER.unpack(self.read(HEADER.size))
        check_sizes(length, size)
        if admit is not None:
            admit(size)
        head = self.read(length + len(_PADDING[length % 64]))[:length]
        if status != OK:
            reason = head[:1000].decode(errors="replace")
            raise LimitError(reason) if status == OVER_LIMIT else MalformedError(reason)
        payload = self._payload(size, into if into is not None and len(into) == size else None)
        if self._start != self._end:
            raise MalformedError("a message began before the last one was answered")
        return head, payload

    @staticmethod
    def _prefix(status: int, head: bytes, size: int) -> bytes:
        length = len(head)
        check_sizes(length, size)
        return HEADER.pack(status, length, size) + head + _PADDING[length % 64]

    def _lent(self) -> None:
        self._progress()
        self.activity.sent_at = time.monotonic()

    def _first_read(self) -> int:
        """The one read that a server waits for with no deadline."""
        return self.socket.recv_into(self._inbox_view)

    def _payload(self, size: int, into: Bytes | None) -> Bytes:
        start = self._start
        if into is None and start + size == self._end and start % 64 == 0:
            self._start = self._end
            return self._inbox[start : start + size]
        payload = self._incoming.take(size) if into is None else into
        self.read_into(payload.data)
        return payload
