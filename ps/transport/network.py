"""Connects to a server over the fastest transport that reaches it."""

import logging
import math
import time

from ps.errors import InvalidError, UnavailableError
from ps.protocol.transport import Endpoint
from ps.tls import Tls, check_tls
from ps.transport.dial import dial_grpc, dial_local, dial_tcp, time_left
from ps.transport.direct import shared_memory
from ps.transport.link import SocketLink, TimedOutError
from ps.transport.security.tls_client import TlsClient
from ps.transport.security.tokens import check_token

TRANSPORTS = ("auto", "grpc", "tcp", "shm")
_REACH_SECONDS = 2.0  # This allows for one lost SYN.
_HANDSHAKE_SECONDS = 10.0  # A busy server must not be taken for one behind a firewall.
_BLOCKED_SECONDS = 300.0  # A blocked direct port is not tried again for this long.

_log = logging.getLogger(__name__)


class Network:
    """The real `Transport`, which opens sockets. With no token, every server refuses it."""

    def __init__(
        self, token: str | None, *, transport: str = "auto", tls: Tls | None = None
    ) -> None:
        if transport not in TRANSPORTS:
            raise InvalidError(f"transport must be one of {', '.join(TRANSPORTS)}: {transport!r}")
        if check_tls(tls) is not None and transport in ("tcp", "shm"):
            raise InvalidError(
                f'transport="{transport}" is not encrypted; with TLS use "auto" or "grpc"'
            )
        self._token = check_token(token) if token else ""
        self._transport = transport if tls is None else "grpc"
        self._tls_client = TlsClient(tls) if tls else None
        self._blocked_until: dict[str, float] = {}  # The keys are direct TCP addresses.
        self.quick_replies = False  # See `SocketLink.expect_quick_replies`.

    def connect(self, endpoint: Endpoint, timeout: float) -> SocketLink:
        link = self._dial(endpoint, timeout)
        if self.quick_replies:
            link.expect_quick_replies()
        return link

    def _dial(self, endpoint: Endpoint, timeout: float) -> SocketLink:
        deadline = time.monotonic() + timeout
        if self._transport == "grpc" or not endpoint.tcp:
            return dial_grpc(endpoint.address, self._token, self._tls_client, deadline)
        if self._transport == "tcp":
            return dial_tcp(endpoint.tcp, self._token, deadline, timeout)
        if not (reason := shared_memory.why_unavailable(endpoint.local)):
            try:
                return dial_local(endpoint.local, endpoint.address, self._token, deadline)
            except UnavailableError as error:
                if self._transport == "shm" or isinstance(error, TimedOutError):
                    raise
        elif self._transport == "shm":
            raise InvalidError(
                f'transport="shm" cannot reach {endpoint.address}, because {reason}; use "auto"'
            )
        else:
            _log.debug("not using shared memory with %s, because %s", endpoint.address, reason)
        return self._connect_remote(endpoint, deadline)

    def _connect_remote(self, endpoint: Endpoint, deadline: float) -> SocketLink:
        """Try the direct protocol over TCP, unless it was blocked lately, and then gRPC."""
        failure = None
        now = time.monotonic()
        if now > self._blocked_until.get(endpoint.tcp, -math.inf):
            share = min(time_left(deadline) / 3, _HANDSHAKE_SECONDS)
            try:
                return dial_tcp(endpoint.tcp, self._token, now + share, _REACH_SECONDS)
            except UnavailableError as error:
                failure = str(error)
        link = dial_grpc(endpoint.address, self._token, None, deadline)
        if failure:  # Only now is it known that the direct port failed, and not the server.
            _log.info("using gRPC, as the direct port is blocked: %s", failure)
            self._blocked_until[endpoint.tcp] = time.monotonic() + _BLOCKED_SECONDS
        return link
