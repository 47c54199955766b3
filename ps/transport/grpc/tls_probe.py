"""Finds out whether the TLS settings are why a gRPC connection failed."""

import socket
import ssl

from ps.transport.grpc import http2
from ps.transport.security.tls_client import TlsClient

_LONGEST_SECONDS = 2.0
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")


def tls_mismatch(host: str, port: int, tls_client: TlsClient | None, timeout: float) -> str | None:
    """Return how the two sides' TLS settings differ, or None if no difference shows.

    It makes a handshake of its own, which sends no token, so that a dying server is not misjudged.
    """
    try:
        with (
            socket.create_connection((host, port), min(timeout, _LONGEST_SECONDS)) as plain,
            (tls_client or TlsClient(None)).wrap(plain, host) as secure,
        ):
            secure.do_handshake()
            if tls_client is None:
                return "the server uses TLS; pass tls=ps.Tls(ca=...) or set SHARDWELL_TLS_CA"
            if not _is_accepted(secure):
                return (
                    "the server uses mutual TLS and did not accept this client;"
                    " give Tls(cert=..., key=...) signed by the server's ca"
                )
    except ssl.SSLCertVerificationError as error:
        return (
            f"the server's TLS certificate was refused ({error.verify_message.rstrip('.')});"
            " check Tls(ca=..., server_name=...)"
        )
    except OSError as error:
        if tls_client and isinstance(error, ssl.SSLError) and error.reason in _NOT_TLS:
            return "the server does not use TLS; drop tls= and SHARDWELL_TLS_*, or give it TLS too"
    return None


def _is_accepted(secure: ssl.SSLSocket) -> bool:
    """In TLS 1.3 a client learns only from its first read that its certificate was refused."""
    try:
        secure.sendall(http2.PREFACE + http2.frame(http2.SETTINGS, 0, 0))
        return bool(secure.recv(1))
    except (ssl.SSLError, ConnectionError):
        return False
