"""Opens a link over gRPC, TCP or shared memory. Each `deadline` is by `time.monotonic`."""

import contextlib
import socket
import time

from ps.errors import AuthError, UnavailableError
from ps.transport import tcp
from ps.transport.addresses import join_address, split_address
from ps.transport.direct.shared_memory import SharedMemoryWire
from ps.transport.direct.wire import Wire
from ps.transport.grpc.tls_probe import tls_mismatch
from ps.transport.grpc.wire import GrpcWire, HttpStatusError
from ps.transport.link import SocketLink, TimedOutError
from ps.transport.security import handshake
from ps.transport.security.tls_client import TlsClient
from ps.transport.sigpipe import without_sigpipe


def time_left(deadline: float) -> float:
    """Return the seconds until the deadline, clamped to what a socket takes as its timeout."""
    return min(max(deadline - time.monotonic(), 0.001), 86_400.0)


def dial_grpc(
    address: str, token: str, tls_client: TlsClient | None, deadline: float
) -> SocketLink:
    """Connect over gRPC. A failure that is due to the TLS settings raises `AuthError`."""
    host, port = split_address(address)
    connection = _connect(address, time_left(deadline))
    try:
        try:
            wire = GrpcWire(tls_client.wrap(connection, host) if tls_client else connection)
        except OSError as error:
            raise UnavailableError(f"cannot connect to {address}: {error}") from None
        authority = join_address(host, port)
        return SocketLink(wire, address, lambda: wire.call(authority, token), time_left(deadline))
    except TimedOutError:
        raise
    except UnavailableError as error:
        if tls_client and isinstance(error, HttpStatusError):  # The answer came through TLS.
            raise
        if reason := without_sigpipe(tls_mismatch, host, port, tls_client, time_left(deadline)):
            raise AuthError(f"{address}: {reason}") from None
        raise


def dial_tcp(address: str, token: str, deadline: float, reach_seconds: float) -> SocketLink:
    """Connect directly over TCP, giving up after `reach_seconds` if the port is silent."""
    wire = Wire(_connect(address, min(max(reach_seconds, 0.001), time_left(deadline))))
    listener_name = str(split_address(address)[1])
    return SocketLink(
        wire, address, lambda: handshake.answer(wire, token, listener_name), time_left(deadline)
    )


def dial_local(name: str, address: str, token: str, deadline: float) -> SocketLink:
    """Connect over shared memory, by the unix socket `name`. Errors name the server's `address`."""
    try:
        with contextlib.ExitStack() as cleanup:
            connection = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(time_left(deadline))
            connection.connect("\0" + name)
            cleanup.pop_all()
    except OSError as error:
        raise UnavailableError(f"cannot connect to {address} on this host: {error}") from None
    wire = SharedMemoryWire(connection)
    return SocketLink(
        wire, address, lambda: handshake.answer(wire, token, name), time_left(deadline)
    )


def _connect(address: str, timeout: float) -> socket.socket:
    try:
        return tcp.connect(*split_address(address), timeout)
    except OSError as error:
        raise UnavailableError(f"cannot connect to {address}: {error}") from None
