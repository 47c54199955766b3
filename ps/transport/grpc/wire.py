"""The client's end of gRPC: one long-lived call of `Exchange`."""

import socket
import ssl
import struct
import time
from collections.abc import Callable, Iterator
from http.client import responses
from typing import TypeVar
from urllib.parse import unquote

from ps.arrays import Bytes
from ps.errors import AuthError, Error, LimitError, UnavailableError, WrongTokenError
from ps.transport.buffers import Buffer
from ps.transport.framing import MalformedError, check_sizes
from ps.transport.grpc import frames
from ps.transport.grpc.http2 import Stream, StreamEndedError
from ps.transport.sigpipe import without_sigpipe

Result = TypeVar("Result")

_PREFIX = struct.Struct(">?I")  # It says whether a gRPC message is compressed, and how long it is.
_PERMISSION_DENIED, _RESOURCE_EXHAUSTED, _UNIMPLEMENTED, _UNAUTHENTICATED = "7", "8", "12", "16"
_HTTP_DENIED, _HTTP_TOO_LARGE = ("401", "403", "407"), ("413", "431")


class HttpStatusError(UnavailableError):
    """A proxy or a web server answered in the server's place, which may pass."""


class GrpcWire(Stream):
    """Sends and receives messages over gRPC, as `Wire` does directly, once `call` has returned."""

    kind = "grpc"

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        self._frame = Buffer()

    def call(self, authority: str, token: str) -> None:
        """Start the call, and return when the server has accepted the token."""
        request = {
            ":method": "POST",
            ":scheme": "https" if self._encrypted else "http",
            ":path": f"/{frames.SERVICE}/{frames.METHOD}",
            ":authority": authority,
            "content-type": "application/grpc",
            "te": "trailers",
            "authorization": f"Bearer {token}".rstrip(),
        }
        self._run_locked(self._call, request)

    def send(self, header: bytes, payload: Bytes) -> None:
        check_sizes(len(header), len(payload))
        self._run_locked(self._send, header, payload)

    def receive(self, into: Bytes | None = None) -> tuple[bytes, Bytes]:
        return self._run_locked(self._receive, into)

    def _run_locked(self, step: Callable[..., Result], *arguments: object) -> Result:
        try:
            with self.lock:
                # Even a read may write, since TLS answers a broken connection with an alert.
                return without_sigpipe(step, *arguments) if self._encrypted else step(*arguments)
        except StreamEndedError as end:
            raise _refusal(end) from None

    def _call(self, request: dict[str, str]) -> None:
        if isinstance(self.socket, ssl.SSLSocket):
            self.socket.do_handshake()
        headers = self.open(request)
        if frames.ACCEPTED not in headers.items():
            if headers.get("content-type", "").startswith("application/grpc"):
                self.read_data(memoryview(bytearray(1)))  # This raises once the status comes.
            raise MalformedError("the server is not Shardwell's")

    def _send(self, header: bytes, payload: Bytes) -> None:
        for opening, data in frames.split(frames.REQUEST, header, payload):
            self.write_data(_PREFIX.pack(False, len(opening) + len(data)) + opening, data)

    def _receive(self, into: Bytes | None) -> tuple[bytes, Bytes]:
        stream = self._frames()
        first = frames.parse_first(next(stream), frames.REPLY)
        if into is None or len(into) != first.size:
            into = self._incoming.take(first.size)
        frames.join(first, stream, into)
        return first.header, into

    def _frames(self) -> Iterator[memoryview]:
        prefix = memoryview(bytearray(_PREFIX.size))
        self.read_data(prefix)
        self.activity.message_at = time.monotonic()
        while True:
            compressed, length = _PREFIX.unpack(prefix)
            if compressed or length > frames.FRAME_BYTES:
                raise MalformedError("the server sent a frame that is compressed or too long")
            raw = self._frame.take(length).data
            self.read_data(raw)
            yield raw
            self.read_data(prefix)


def _refusal(end: StreamEndedError) -> Error:
    """Return the error that the gRPC or HTTP status of an ended stream stands for."""
    trailers = end.headers
    status, http_status = trailers.get("grpc-status"), trailers.get(":status", "200")
    if status is None and (http_status != "200" or end.version != "HTTP/2"):
        return _http_refusal(end.version, http_status)
    reason = unquote(trailers.get("grpc-message", "the server ended the stream"))
    if status == _UNAUTHENTICATED:
        return WrongTokenError(reason)
    if status == _PERMISSION_DENIED:
        return AuthError(reason)
    if status == _RESOURCE_EXHAUSTED:
        return LimitError(reason)
    if status in (None, _UNIMPLEMENTED):
        return UnavailableError("the server is not Shardwell's")
    return UnavailableError(reason)


def _http_refusal(version: str, status: str) -> Error:
    """Return the error for an HTTP status. Callers retry only after an `UnavailableError`."""
    if not (len(status) == 3 and status.isascii() and status.isdecimal()):
        return MalformedError("the server does not speak gRPC")
    answer = (
        f"a proxy or web server answered HTTP {status} {responses.get(int(status), '')}".strip()
    )
    if version != "HTTP/2":
        answer += f" (in {version}, whereas gRPC needs HTTP/2)"
    if status in _HTTP_DENIED:
        return AuthError(f"{answer}; it must let the cluster's bearer token through")
    return LimitError(answer) if status in _HTTP_TOO_LARGE else HttpStatusError(answer)
