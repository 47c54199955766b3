"""Finds out whether TLS is why a connection failed; gRPC often says only "socket closed"."""

import socket
import ssl

from ps.tls import Tls
from ps.transport.addresses import split_address

_LONGEST_SECONDS = 2.0
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_CERTIFICATE_NEEDED = (
    "the server uses mutual TLS and did not accept this client;"
    " give Tls(cert=..., key=...) signed by the server's ca"
)


def tls_mismatch(address: str, tls: Tls | None, timeout: float) -> str | None:
    """Shakes hands with the server once more, and sends it neither the token nor a request."""
    host, port = split_address(address)
    patience = min(max(timeout, 0.001), _LONGEST_SECONDS)
    name = tls.server_name if tls and tls.server_name else host
    try:
        with (
            socket.create_connection((host, port), patience) as plain,
            _context(tls).wrap_socket(plain, server_hostname=name) as secure,
        ):
            if tls is None:
                return "the server uses TLS; pass tls=ps.Tls(ca=...) or set SHARDWELL_TLS_CA"
            return None if _is_accepted(secure) else _CERTIFICATE_NEEDED
    except ssl.SSLCertVerificationError as error:
        return (
            f"the server's TLS certificate was refused ({error.verify_message.rstrip('.')});"
            " check Tls(ca=..., server_name=...)"
        )
    except ssl.SSLError as error:
        if tls and error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            return (
                "the server does not use TLS; drop tls= and SHARDWELL_TLS_*, or start it with TLS"
            )
        return None
    except OSError:
        return None


def _is_accepted(secure: ssl.SSLSocket) -> bool:
    """In TLS 1.3 a client learns only from its first read that its certificate was refused."""
    try:
        secure.sendall(_HTTP2_PREFACE)
        return bool(secure.recv(1))
    except (ssl.SSLError, ConnectionError):
        return False


def _context(tls: Tls | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    if tls is None:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context
    if tls.ca:
        context.load_verify_locations(tls.ca)
    else:
        context.load_default_certs()
    if tls.cert:
        context.load_cert_chain(tls.cert, tls.key)
    return context
