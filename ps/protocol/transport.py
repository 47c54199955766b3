"""How messages travel, as seen by clients and servers.

A message is a *header* (a serialised `Request` or `Reply`) and a *payload* (raw tensors). A
transport reads neither. Every payload that it hands over starts on an 8-byte boundary.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from ps.arrays import Bytes


class Endpoint(NamedTuple):
    """The addresses at which one server listens."""

    address: str  # The host:port for gRPC.
    tcp: str = ""  # The host:port of the direct protocol over TCP, if that is offered.
    local: str = ""  # The name of its unix socket for shared memory, if that is offered.


class Link(Protocol):
    """A connection that carries one request at a time, for one thread at a time.

    `timeout` counts seconds in which no part of a message moves. A broken connection or a timeout
    raises `UnavailableError`; a refusal by the transport raises `AuthError` or `LimitError`. After
    any exception the link can only be closed.
    """

    kind: str  # It is "grpc", "tcp" or "shm".

    def scratch(self, size: int) -> Bytes:
        """Returns memory in which to build the next payload, so that `send` need not copy it.

        Only the next `scratch` or `send` overwrites it. It stays readable after `close`.
        """

    def send(self, header: bytes, payload: Bytes, timeout: float) -> None:
        """Sends a request. `payload` must stay unchanged until `receive` returns."""

    def receive(self, timeout: float, into: Bytes | None = None) -> tuple[bytes, Bytes]:
        """Returns the reply's header and payload.

        The payload is valid until the next `send`, and stays so after `close`. One of exactly the
        size of `into` is written there, and `into` is returned, unless it already lies in this
        process's memory.
        """

    def transfer_seconds(self) -> float:
        """Returns how long the latest request and its reply were on their way.

        The wait between them is left out. It may be called after an exception too, and costs a
        system call.
        """

    def hang_up(self) -> None:
        """Makes the call under way fail, and every later one. Any thread may do this."""

    def close(self) -> None: ...


class Transport(Protocol):
    """Opens links to servers: over a real network, or in the simulator."""

    def connect(self, endpoint: Endpoint, timeout: float) -> Link:
        """Returns a new link. Raises `UnavailableError` at once if nothing listens there."""


Allocate = Callable[[int], Bytes]

Handler = Callable[[bytes, Bytes, Allocate], tuple[bytes, Bytes]]
"""Answers one request, on the connection's own thread, and may block for a second or so.

It takes a header, a payload and `allocate`, and returns the reply's header and payload. The
request's payload may be read-only, and is valid until the handler returns. `allocate` gives memory
for the reply's payload, at most once per request, and never overlaps the request's.
"""

Handlers = Mapping[str, Handler]  # Each token that a server takes, with what answers its holders.
