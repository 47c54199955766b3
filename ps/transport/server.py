"""A server that answers alike on every transport."""

import contextlib
import ipaddress
import logging
import socket

from ps.errors import LaunchError
from ps.protocol.transport import Endpoint, Handlers
from ps.tls import Tls
from ps.transport.addresses import join_address
from ps.transport.direct import memfd, shared_memory
from ps.transport.direct.server import DirectServer
from ps.transport.direct.wire import Wire
from ps.transport.grpc.server import GrpcServer
from ps.transport.security.tokens import check_token
from ps.transport.tcp import avoid_pacing

_log = logging.getLogger(__name__)


class Server:
    """Serves on `host` from the moment it is made, and starts out healthy.

    `port` is gRPC's. With `direct`, and no TLS, it also serves the direct protocol, on a free port
    and over shared memory. A server on all interfaces gives this machine's name in its `endpoint`.

    A connection's requests go to the handler of the token that it came with.
    """

    def __init__(
        self, handlers: Handlers, *, host: str, port: int = 0, tls: Tls | None = None, direct: bool
    ) -> None:
        for token in handlers:
            check_token(token)
        with _bind(host, port) as trial:  # gRPC would not say why it cannot listen.
            ip = trial.getsockname()[0]
        name = socket.gethostname() if ipaddress.ip_address(ip).is_unspecified else host
        tcp = local = ""
        with contextlib.ExitStack() as parts:
            self._grpc = GrpcServer(handlers, join_address(ip, port), tls)
            parts.callback(self._grpc.close)
            if direct and tls is None:
                listener = _bind(ip, 0)
                avoid_pacing(listener)
                direct_port = listener.getsockname()[1]
                parts.callback(DirectServer(listener, Wire, str(direct_port), handlers).close)
                tcp = join_address(name, direct_port)
            if tcp and (reason := memfd.why_unavailable()):
                _log.warning("workers on this host will use TCP, not shared memory: %s", reason)
            elif tcp:
                local, listener = shared_memory.new_socket_name(), socket.socket(socket.AF_UNIX)
                listener.bind("\0" + local)
                parts.callback(
                    DirectServer(listener, shared_memory.SharedMemoryWire, local, handlers).close
                )
            self._parts = parts.pop_all()
        self.endpoint = Endpoint(join_address(name, self._grpc.port), tcp, local)

    def set_healthy(self, healthy: bool) -> None:
        self._grpc.health.set(healthy)

    def close(self) -> None:
        """End every connection. A handler that is running finishes, and its reply is dropped."""
        self._parts.close()


def _bind(host: str, port: int) -> socket.socket:
    try:
        if not 0 <= port < 65536:
            raise ValueError("a port must be from 0 to 65535")
        choices = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(choices, key=lambda choice: choice[0])  # IPv4 is preferred.
        everywhere = family == socket.AF_INET6 and address[0] == "::"
        return socket.create_server(address, family=family, dualstack_ipv6=everywhere)
    except (OSError, ValueError) as error:
        raise LaunchError(
            f"cannot listen on {join_address(host, port)}: {error};"
            " choose a free port and one of this machine's addresses"
        ) from None
