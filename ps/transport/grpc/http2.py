"""The client's side of one HTTP/2 stream (RFC 9113), on the caller's thread.

gRPC's own client is not used, because it cannot share a process with `fork`, and training
processes fork their data loaders. As of grpcio 1.86, by default it logs at each fork and children
may abort; with its fork support off, a child that connects breaks the parent's streams; with it on,
a fork can take a second and stall a call under way. A plain socket has none of that, copies less,
and needs no change of thread for each message.
"""

import contextlib
import os
import re
import select
import socket
import ssl
import struct
import threading
import time
from collections.abc import Mapping

import hpack

from ps.arrays import Bytes
from ps.errors import Error
from ps.transport.admission import MalformedError
from ps.transport.alarms import Alarm
from ps.transport.grpc.frames import varint
from ps.transport.pipe import Pipe
from ps.transport.sigpipe import without_sigpipe

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, _, RESET, SETTINGS, _, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(10)
ACK, END_STREAM, END_HEADERS, _PADDED, _PRIORITY = 0x1, 0x1, 0x4, 0x8, 0x20
TEND_SECONDS = 2.0

_HEADER = struct.Struct(">IBI")  # length << 8 | type, flags, stream
_SETTING, _WORD = struct.Struct(">HI"), struct.Struct(">I")
_ENABLE_PUSH, _INITIAL_WINDOW, _MAX_FRAME = 2, 4, 5
_FIXED_LENGTHS = {RESET: 4, PING: 8, WINDOW_UPDATE: 4}
_DEFAULT_WINDOW, _DEFAULT_FRAME = 65_535, 16_384
_WINDOW = 2**31 - 1  # as wide as can be: TCP already holds back a fast sender
_FRAME_BYTES = 4 << 20
_CONTROL_BYTES = 64 << 10
_STREAM = 1
_HTTP1 = re.compile(rb"(HTTP/1\.[01]) ")  # exactly as long as a frame's header


def frame_header(kind: int, flags: int, stream: int, length: int) -> bytes:
    return _HEADER.pack(length << 8 | kind, flags, stream)


def frame(kind: int, flags: int, stream: int, body: bytes = b"") -> bytes:
    return frame_header(kind, flags, stream, len(body)) + body


class StreamEndedError(Exception):
    """The response is over, or its HTTP status says that nothing of use will follow."""

    def __init__(self, headers: Mapping[str, str], version: str = "HTTP/2") -> None:
        self.headers, self.version = headers, version


class Stream(Pipe):
    """Hold `turn` around every use: between uses, another thread answers the server's pings."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        self.turn = threading.RLock()
        self._tender = Alarm(self._tend)
        self._failure: Exception | None = None
        self._decoder = hpack.Decoder()
        self._headers: dict[str, str] = {}
        self._frame_bytes = _DEFAULT_FRAME
        self._initial_window = _DEFAULT_WINDOW
        self._windows = {0: _DEFAULT_WINDOW, _STREAM: _DEFAULT_WINDOW}  # what we may still send
        self._data_left = self._padding = 0  # of the frame being read
        self._addressee = 0  # that frame's stream
        self._owed = 0  # bytes received that the server's windows have not got back

    def open(self, headers: Mapping[str, str]) -> Mapping[str, str]:
        """Returns the response's headers."""
        settings = {_ENABLE_PUSH: 0, _INITIAL_WINDOW: _WINDOW, _MAX_FRAME: _FRAME_BYTES}
        self.write(
            PREFACE
            + frame(SETTINGS, 0, 0, b"".join(_SETTING.pack(*pair) for pair in settings.items()))
            + frame(WINDOW_UPDATE, 0, 0, _WORD.pack(_WINDOW - _DEFAULT_WINDOW))
            + frame(HEADERS, END_HEADERS, _STREAM, _encode(headers))
        )
        while not self._headers:
            self._next_frame()
        self._tender.set(TEND_SECONDS)
        return self._headers

    def write_data(self, prefix: bytes, payload: Bytes) -> None:
        while left := len(prefix) + len(payload):
            length = min(left, self._frame_bytes, *self._windows.values())
            if length <= 0:
                self._next_frame()
                continue
            cut = max(length - len(prefix), 0)
            self.write(frame_header(DATA, 0, _STREAM, length) + prefix[:length], payload[:cut])
            prefix, payload = prefix[length:], payload[cut:]
            self.activity.sent_at = time.monotonic()
            self._windows[0] -= length
            self._windows[_STREAM] -= length

    def read_data(self, target: memoryview) -> None:
        while target:
            while not self._data_left:
                self._next_frame()
            length = min(self._data_left, len(target))
            self.read_into(target[:length])
            self.activity.received_at = time.monotonic()
            self._data_left -= length
            target = target[length:]

    def close(self) -> None:
        self._tender.close()
        if self.owner != os.getpid():
            super().close()  # the thread whose turn it was has not survived the fork
            return
        self.hang_up()
        with self.turn:
            super().close()

    def _next_frame(self) -> None:
        if self._failure:
            raise self._failure
        if self._data_left:
            raise MalformedError("the server answered before it was asked")
        kind, flags, length = self._frame_header()
        if kind == DATA:
            self._begin_data(flags, length)
        elif kind == HEADERS:
            self._on_headers(flags, self.read(length))
        else:
            self._on_control(kind, flags, self.read(length))

    def _frame_header(self) -> tuple[int, int, int]:
        self.read(self._padding)
        self._padding = 0
        header = self.read(_HEADER.size)
        if not self._headers and (http1 := _HTTP1.fullmatch(header)):
            raise StreamEndedError({":status": self.read(3).decode("latin-1")}, http1[1].decode())
        word, flags, stream = _HEADER.unpack(header)
        kind, length, self._addressee = word & 0xFF, word >> 8, stream & _WINDOW
        if (
            length > (_FRAME_BYTES if kind == DATA else _CONTROL_BYTES)
            or length != _FIXED_LENGTHS.get(kind, length)
            or self._addressee > _STREAM
        ):
            raise MalformedError("the server does not speak gRPC")
        return kind, flags, length

    def _begin_data(self, flags: int, length: int) -> None:
        self._owed += length
        if self._owed > _WINDOW // 2:
            credit, self._owed = _WORD.pack(self._owed), 0
            self.write(b"".join(frame(WINDOW_UPDATE, 0, each, credit) for each in self._windows))
        if flags & _PADDED and length:
            self._padding = self.read(1)[0]
            length -= 1 + self._padding
        if length < 0 or flags & END_STREAM:
            raise MalformedError("the server sent a bad data frame")
        self._data_left = length

    def _on_headers(self, flags: int, body: bytes) -> None:
        if flags & _PADDED and body:
            body = body[1 : max(len(body) - body[0], 0)]
        block, last = body[5:] if flags & _PRIORITY else body, flags
        while not last & END_HEADERS:
            kind, last, length = self._frame_header()
            block += self.read(length)
            if kind != CONTINUATION or len(block) > _CONTROL_BYTES:
                raise MalformedError("the server's headers do not end")
        try:
            self._headers.update((str(k), str(v)) for k, v in self._decoder.decode(block))
        except hpack.HPACKError as error:
            raise MalformedError(f"the server sent bad headers: {error}") from None
        status = self._headers.get(":status", "200")
        if status.startswith("1") and not flags & END_STREAM:
            self._headers.clear()  # It was an interim response.
        elif flags & END_STREAM or status != "200":
            raise StreamEndedError(self._headers)

    def _on_control(self, kind: int, flags: int, body: bytes) -> None:
        if kind == WINDOW_UPDATE:
            self._windows[self._addressee] += _WORD.unpack(body)[0] & _WINDOW
        elif kind == PING and not flags & ACK:
            self._acknowledge(PING, body)
            self.activity.pinged_at = time.monotonic()
        elif kind == SETTINGS and not flags & ACK:
            for key, value in _SETTING.iter_unpack(body[: len(body) // 6 * 6]):
                if key == _INITIAL_WINDOW:
                    self._windows[_STREAM] += value - self._initial_window
                    self._initial_window = value
                elif key == _MAX_FRAME:
                    self._frame_bytes = min(max(value, _DEFAULT_FRAME), _FRAME_BYTES)
            self._acknowledge(SETTINGS)
        elif kind == RESET or (kind == GOAWAY and body[:4] == bytes(4)):
            raise ConnectionResetError("the server ended the stream")

    def _acknowledge(self, kind: int, body: bytes = b"") -> None:
        # A peer that has hung up may have left its reason, which is yet to be read.
        with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
            self.write(frame(kind, ACK, 0, body))

    def _tend(self) -> None:
        self._tender.set(TEND_SECONDS)
        if self._has_frame():
            threading.Thread(target=self._catch_up, name="ps-pings", daemon=True).start()

    def _catch_up(self) -> None:
        if not self.turn.acquire(blocking=False):
            return
        try:
            while self._has_frame():
                without_sigpipe(self._next_frame)
        except (OSError, Error, StreamEndedError) as error:
            self._failure = error
        finally:
            self.turn.release()

    def _has_frame(self) -> bool:
        if self._failure or self._data_left or self.socket.fileno() < 0:
            return False
        if self._start < self._end:
            return True
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        decrypted = isinstance(self.socket, ssl.SSLSocket) and self.socket.pending()
        return bool(decrypted or poller.poll(0))


def _encode(headers: Mapping[str, str]) -> bytes:
    """Literals that are never indexed. The library's encoder would log the token."""

    def text(value: str) -> bytes:
        data = value.encode()
        return (bytes([len(data)]) if len(data) < 127 else b"\x7f" + varint(len(data) - 127)) + data

    return b"".join(b"\x10" + text(name) + text(value) for name, value in headers.items())
