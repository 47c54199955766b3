"""TCP sockets, set up for bursts of large messages."""

import contextlib
import socket

_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}


def connect(host: str, port: int, timeout: float) -> socket.socket:
    """Connect like `socket.create_connection`, which gives no chance to set an option first."""
    failure = OSError(f"{host} has no address")
    for family, kind, protocol, _, address in socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM):
        try:
            with contextlib.ExitStack() as cleanup:
                connection = cleanup.enter_context(socket.socket(family, kind, protocol))
                avoid_pacing(connection)
                connection.settimeout(timeout)
                connection.connect(address)
                cleanup.pop_all()
                return connection
        except OSError as error:
            failure = error
    raise failure


def avoid_pacing(unconnected: socket.socket) -> None:
    """Choose CUBIC or Reno for a socket whose congestion control would be BBR.

    BBR paces a burst at the rate that it has seen so far, and we send nothing but bursts. A
    connection that began with BBR stays paced under any other algorithm, so this has to come before
    connecting. A listener's connections inherit the choice.
    """
    with contextlib.suppress(OSError, AttributeError):
        option = socket.IPPROTO_TCP, socket.TCP_CONGESTION
        if unconnected.getsockopt(*option, 16).startswith(b"bbr"):
            try:
                unconnected.setsockopt(*option, b"cubic")
            except OSError:  # An ordinary user may always choose Reno.
                unconnected.setsockopt(*option, b"reno")


def tune(connection: socket.socket) -> None:
    """Make the connection send small messages at once, and notice a dead host in 30 seconds."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
