"""The framing of the direct protocol's messages, which is the same in both directions.

A message is `PREFIX`, the header, zeros up to a multiple of 64 bytes, and the payload. The padding
lets one read take in a whole small message and leave its payload aligned. A refusal is a message
with another status, whose header is the reason as text.
"""

import socket
import struct
import time
from collections.abc import Callable

from ps.arrays import Bytes
from ps.errors import LimitError
from ps.transport import buffers
from ps.transport.buffered_socket import NO_SIGNAL, BufferedSocket
from ps.transport.direct import zero_copy_send
from ps.transport.framing import MalformedError, check_sizes
from ps.transport.sigpipe import without_sigpipe

PREFIX = struct.Struct("<IIQ")  # It holds the status, and the sizes of the header and the payload.
OK, OVER_LIMIT, MALFORMED = range(3)

_MORE = int(getattr(socket, "MSG_MORE", 0))
_PADDING = [bytes(-(PREFIX.size + length) % 64) for length in range(64)]


class Wire(BufferedSocket):
    """Sends and receives the direct protocol's messages over TCP, for a client or a server."""

    kind = "tcp"

    def send(self, header: bytes, payload: Bytes, status: int = OK) -> None:
        opening = self._opening(status, header, len(payload))
        if len(payload) >= buffers.ZERO_COPY_BYTES:
            self._extend_deadline()
            self.socket.sendall(opening, NO_SIGNAL | _MORE)
            opening = b""
            payload = without_sigpipe(zero_copy_send.send, self.socket, payload, self._note_sending)
        if opening or len(payload):
            self.write(opening, payload)

    def receive(
        self, into: Bytes | None = None, admit: Callable[[int], None] | None = None
    ) -> tuple[bytes, Bytes]:
        """Return the next header and payload, using `into` if it has exactly the payload's size.

        `admit` is told that size before any memory is set aside, and may raise.
        """
        self._start, self._end = 0, self._first_read()
        self.activity.message_at = time.monotonic()
        status, length, size = PREFIX.unpack(self.read(PREFIX.size))
        check_sizes(length, size)
        if admit is not None:
            admit(size)
        header = self.read(length + len(_PADDING[length % 64]))[:length]
        if status != OK:
            reason = header[:1000].decode(errors="replace")
            raise LimitError(reason) if status == OVER_LIMIT else MalformedError(reason)
        payload = self._payload(size, into if into is not None and len(into) == size else None)
        if self._start != self._end:
            raise MalformedError("a message began before the last one was answered")
        return header, payload

    @staticmethod
    def _opening(status: int, header: bytes, size: int) -> bytes:
        """Return all that comes before a payload of `size` bytes."""
        length = len(header)
        check_sizes(length, size)
        return PREFIX.pack(status, length, size) + header + _PADDING[length % 64]

    def _note_sending(self) -> None:
        self._extend_deadline()
        self.activity.sent_at = time.monotonic()

    def _first_read(self) -> int:
        """Read a message's first bytes. This is the one read for which a server has no deadline."""
        return self.socket.recv_into(self._inbox_view)

    def _payload(self, size: int, into: Bytes | None) -> Bytes:
        start = self._start
        if into is None and start + size == self._end and start % 64 == 0:
            self._start = self._end
            return self._inbox[start : start + size]
        payload = self._incoming.take(size) if into is None else into
        self.read_into(payload.data)
        return payload
