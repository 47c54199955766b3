"""The client's side of one HTTP/2 stream (RFC 9113), on the caller's thread.

gRPC's own client is not used, because it cannot share a process with `fork`, and training
processes fork their data loaders. As of grpcio 1.86, by default it logs at each fork and children
may abort; with its fork support off, a child that connects breaks the parent's streams; with it on,
a fork can take a second and stall a call under way. A plain socket has none of that, copies less,
and needs no change of thread for each message.

The `h2` library is not used either, because it copies every byte several times in each direction.
With the best sizes of frames and windows, it made a step of the benchmarks' workload W over gRPC
about 20% longer than this module does (h2 4.4.1, on two cores over loopback).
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
from ps.transport.alarms import Alarm
from ps.transport.buffered_socket import BufferedSocket
from ps.transport.framing import MalformedError
from ps.transport.grpc.frames import varint
from ps.transport.sigpipe import without_sigpipe

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, _, RESET, SETTINGS, _, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(10)
ACK, END_STREAM, END_HEADERS, _PADDED, _PRIORITY = 0x1, 0x1, 0x4, 0x8, 0x20
IDLE_POLL_SECONDS = 2.0  # An idle stream looks this often for pings to answer.

_HEADER = struct.Struct(">IBI")  # A frame begins with `length << 8 | type`, flags and a stream.
_SETTING, _WORD = struct.Struct(">HI"), struct.Struct(">I")
_ENABLE_PUSH, _INITIAL_WINDOW, _MAX_FRAME = 2, 4, 5
_FIXED_LENGTHS = {RESET: 4, PING: 8, WINDOW_UPDATE: 4}
_DEFAULT_WINDOW, _DEFAULT_FRAME = 65_535, 16_384
_WINDOW = 2**31 - 1  # This is the widest possible, as TCP already holds back a fast sender.
_FRAME_BYTES = 4 << 20
_CONTROL_BYTES = 64 << 10
_STREAM = 1
_HTTP1 = re.compile(rb"(HTTP/1\.[01]) ")  # A match is exactly as long as a frame's header.


def frame_header(kind: int, flags: int, stream: int, length: int) -> bytes:
    return _HEADER.pack(length << 8 | kind, flags, stream)


def frame(kind: int, flags: int, stream: int, body: bytes = b"") -> bytes:
    return frame_header(kind, flags, stream, len(body)) + body


class StreamEndedError(Exception):
    """The response is over, or its HTTP status says that nothing of use will follow."""

    def __init__(self, headers: Mapping[str, str], version: str = "HTTP/2") -> None:
        self.headers, self.version = headers, version


class Stream(BufferedSocket):
    """An HTTP/2 connection that carries a single stream of bytes in each direction.

    Hold `lock` around every use. It guards the socket and all the fields, because between uses
    another thread answers the server's pings.
    """

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        self.lock = threading.RLock()
        self._idle_alarm = Alarm(self._poll_idle)
        self._failure: Exception | None = None
        self._decoder = hpack.Decoder()
        self._headers: dict[str, str] = {}
        self._frame_bytes = _DEFAULT_FRAME
        self._initial_window = _DEFAULT_WINDOW
        # We may still send this many bytes on the connection, which is stream 0, and on our stream.
        self._windows = {0: _DEFAULT_WINDOW, _STREAM: _DEFAULT_WINDOW}
        self._data_left = self._padding = 0  # These remain of the frame that is being read.
        self._frame_stream = 0  # That frame belongs to this stream.
        self._uncredited = 0  # The server's windows have yet to get these received bytes back.

    def open(self, headers: Mapping[str, str]) -> Mapping[str, str]:
        """Send the request's headers, and return the response's."""
        settings = {_ENABLE_PUSH: 0, _INITIAL_WINDOW: _WINDOW, _MAX_FRAME: _FRAME_BYTES}
        self.write(
            PREFACE
            + frame(SETTINGS, 0, 0, b"".join(_SETTING.pack(*pair) for pair in settings.items()))
            + frame(WINDOW_UPDATE, 0, 0, _WORD.pack(_WINDOW - _DEFAULT_WINDOW))
            + frame(HEADERS, END_HEADERS, _STREAM, _encode(headers))
        )
        while not self._headers:
            self._next_frame()
        self._idle_alarm.set(IDLE_POLL_SECONDS)
        return self._headers

    def write_data(self, prefix: bytes, payload: Bytes) -> None:
        """Send `prefix` and then `payload`, waiting for the server's windows where necessary."""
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
        """Fill `target` from the stream, handling any other frames that come between."""
        while target:
            while not self._data_left:
                self._next_frame()
            length = min(self._data_left, len(target))
            self.read_into(target[:length])
            self.activity.received_at = time.monotonic()
            self._data_left -= length
            target = target[length:]

    def close(self) -> None:
        self._idle_alarm.close()
        if self.owner != os.getpid():
            super().close()  # The lock's holder, if any, has not survived the fork.
            return
        self.hang_up()
        with self.lock:
            super().close()

    def _next_frame(self) -> None:
        """Handle one frame. The body of a data frame is left for `read_data`."""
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
        """Read the next frame's header, and return its type, flags and length."""
        self.read(self._padding)
        self._padding = 0
        header = self.read(_HEADER.size)
        if not self._headers and (http1 := _HTTP1.fullmatch(header)):
            raise StreamEndedError({":status": self.read(3).decode("latin-1")}, http1[1].decode())
        word, flags, stream = _HEADER.unpack(header)
        kind, length, self._frame_stream = word & 0xFF, word >> 8, stream & _WINDOW
        if (
            length > (_FRAME_BYTES if kind == DATA else _CONTROL_BYTES)
            or length != _FIXED_LENGTHS.get(kind, length)
            or self._frame_stream > _STREAM
        ):
            raise MalformedError("the server does not speak gRPC")
        return kind, flags, length

    def _begin_data(self, flags: int, length: int) -> None:
        self._uncredited += length
        if self._uncredited > _WINDOW // 2:
            credit, self._uncredited = _WORD.pack(self._uncredited), 0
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
            self._windows[self._frame_stream] += _WORD.unpack(body)[0] & _WINDOW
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

    def _poll_idle(self) -> None:
        """Start a thread for any frames that wait, because an alarm must not block."""
        self._idle_alarm.set(IDLE_POLL_SECONDS)
        if self._has_frame():
            threading.Thread(target=self._read_idle_frames, name="ps-pings", daemon=True).start()

    def _read_idle_frames(self) -> None:
        if not self.lock.acquire(blocking=False):
            return
        try:
            while self._has_frame():
                without_sigpipe(self._next_frame)
        except (OSError, Error, StreamEndedError) as error:
            self._failure = error
        finally:
            self.lock.release()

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
    """Encode headers as literals that are never indexed. `hpack`'s encoder would log the token."""

    def text(value: str) -> bytes:
        data = value.encode()
        return (bytes([len(data)]) if len(data) < 127 else b"\x7f" + varint(len(data) - 127)) + data

    return b"".join(b"\x10" + text(name) + text(value) for name, value in headers.items())
