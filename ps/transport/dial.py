"""Opens a link on each transport. `deadline` is by `time.monotonic`."""

import contextlib
import socket
import time

from ps.errors import AuthError, UnavailableError
from ps.protocol.transport import Link
from ps.transport import tcp
from ps.transport.addresses import join_address, split_address
from ps.transport.direct.shared_memory import SharedWire
from ps.transport.direct.wire import Wire
from ps.transport.grpc.wire import GrpcWire, HttpStatusError
from ps.transport.link import SocketLink, TimedOutError
from ps.transport.security import handshake
from ps.transport.security.encryption import Encryption, tls_mismatch
from ps.transport.sigpipe import without_sigpipe


def time_left(deadline: float) -> float:
    """Within what a socket takes as its timeout."""
    return min(max(deadline - time.monotonic(), 0.001), 86_400.0)


def dial_grpc(address: str, token: str, encryption: Encryption | None, deadline: float) -> Link:
    host, port = split_address(address)
    connection = _connect(address, time_left(deadline))
    try:
        try:
            wire = GrpcWire(encryption.wrap(connection, host) if encryption else connection)
        except OSError as error:
            raise UnavailableError(f"cannot connect to {address}: {error}") from None
        authority = join_address(host, port)
        return SocketLink(wire, address, lambda: wire.call(authority, token), time_left(deadline))
    except TimedOutError:
        raise
    except UnavailableError as error:
        if encryption and isinstance(error, HttpStatusError):  # The answer came through TLS.
            raise
        if reason := without_sigpipe(tls_mismatch, host, port, encryption, time_left(deadline)):
            raise AuthError(f"{address}: {reason}") from None
        raise


def dial_tcp(address: str, token: str, deadline: float, reach_seconds: float) -> Link:
    """Gives up after `reach_seconds` if the port is silent."""
    wire = Wire(_connect(address, min(max(reach_seconds, 0.001), time_left(deadline))))
    door = str(split_address(address)[1])
    return SocketLink(
        wire, address, lambda: handshake.answer(wire, token, door), time_left(deadline)
    )


def dial_local(name: str, address: str, token: str, deadline: float) -> Link:
    """`address` names the server in errors."""
    try:
        with contextlib.ExitStack() as cleanup:
            connection = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(time_left(deadline))
            connection.connect("\0" + name)
            cleanup.pop_all()
    except OSError as error:
        raise UnavailableError(f"cannot connect to {address} on this host: {error}") from None
    wire = SharedWire(connection)
    return SocketLink(
        wire, address, lambda: handshake.answer(wire, token, name), time_left(deadline)
    )


def _connect(address: str, timeout: float) -> socket.socket:
    try:
        return tcp.connect(*split_address(address), timeout)
    except OSError as error:
        raise UnavailableError(f"cannot connect to {address}: {error}") from None
