"""The client's end of gRPC: one long-lived call of `Exchange`."""

import socket
import ssl
import struct
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

from ps.arrays import Bytes
from ps.errors import AuthError, Error, LimitError, UnavailableError
from ps.transport import frames
from ps.transport.admission import MalformedError, check_sizes
from ps.transport.buffers import Buffer
from ps.transport.http2 import Stream, StreamEndedError

_PREFIX = struct.Struct(">?I")  # of a gRPC message: whether it is compressed, and its length
_RESOURCE_EXHAUSTED, _UNIMPLEMENTED, _UNAUTHENTICATED = "8", "12", "16"


class GrpcWire(Stream):
    """Sends and receives like a `Wire`, once `call` has returned."""

    kind = "grpc"

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        self._frame = Buffer()

    def call(self, authority: str, token: str) -> None:
        """Returns when the server has accepted the token."""
        if isinstance(self.socket, ssl.SSLSocket):
            self.socket.do_handshake()
        request = {
            ":method": "POST",
            ":scheme": "https" if self._encrypted else "http",
            ":path": f"/{frames.SERVICE}/{frames.METHOD}",
            ":authority": authority,
            "content-type": "application/grpc",
            "te": "trailers",
            "authorization": f"Bearer {token}".rstrip(),
        }
        try:
            with self.turn:
                headers = self.open(request)
                if frames.ACCEPTED not in headers.items():
                    self.read_data(memoryview(bytearray(1)))  # the status is yet to come
                    raise MalformedError("the server is not Shardwell's")
        except StreamEndedError as end:
            raise _refusal(end.headers) from None

    def send(self, head: bytes, payload: Bytes) -> None:
        check_sizes(len(head), len(payload))
        try:
            with self.turn:
                for opening, data in frames.split(frames.REQUEST, head, payload):
                    self.write_data(_PREFIX.pack(False, len(opening) + len(data)) + opening, data)
        except StreamEndedError as end:
            raise _refusal(end.headers) from None

    def receive(self, into: Bytes | None = None) -> tuple[bytes, Bytes]:
        stream = self._frames()
        try:
            with self.turn:
                first = frames.parse_first(next(stream), frames.REPLY)
                if into is None or len(into) != first.size:
                    into = self._incoming.take(first.size)
                frames.join(first, stream, into)
        except StreamEndedError as end:
            raise _refusal(end.headers) from None
        return first.head, into

    def _frames(self) -> Iterator[memoryview]:
        prefix = memoryview(bytearray(_PREFIX.size))
        while True:
            self.read_data(prefix)
            compressed, length = _PREFIX.unpack(prefix)
            if compressed or length > frames.FRAME_BYTES:
                raise MalformedError("the server sent a frame that is compressed or too long")
            raw = self._frame.take(length).data
            self.read_data(raw)
            yield raw


def _refusal(trailers: Mapping[str, str]) -> Error:
    status = trailers.get("grpc-status")
    reason = unquote(trailers.get("grpc-message", "the server ended the stream"))
    if status == _UNAUTHENTICATED:
        return AuthError(reason)
    if status == _RESOURCE_EXHAUSTED:
        return LimitError(reason)
    if status in (None, _UNIMPLEMENTED):
        return UnavailableError("the server is not Shardwell's")
    return UnavailableError(reason)
