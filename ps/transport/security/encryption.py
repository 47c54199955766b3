"""The client's side of TLS, and finding out whether TLS is why a connection failed."""

import socket
import ssl

from ps.errors import InvalidError
from ps.tls import Tls
from ps.transport.grpc import http2

_LONGEST_SECONDS = 2.0
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")


class Encryption:
    """With `tls=None` it checks nothing, and serves only to see whether a server speaks TLS."""

    def __init__(self, tls: Tls | None) -> None:
        self._server_name = tls.server_name if tls else None
        self._context = context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.set_alpn_protocols(["h2"])
        if tls is None:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            return
        try:
            if tls.ca:
                context.load_verify_locations(tls.ca)
            else:
                context.load_default_certs()
            if tls.cert:
                context.load_cert_chain(tls.cert, tls.key)
        except OSError as error:
            raise InvalidError(f"cannot read the files of {tls} on this host: {error}") from None

    def wrap(self, connection: socket.socket, host: str) -> ssl.SSLSocket:
        """The caller shakes hands."""
        return self._context.wrap_socket(
            connection, server_hostname=self._server_name or host, do_handshake_on_connect=False
        )


def tls_mismatch(host: str, port: int, encryption: Encryption | None, timeout: float) -> str | None:
    """Shakes hands once more, sending no token, so that a dying server is not misjudged."""
    try:
        with (
            socket.create_connection((host, port), min(timeout, _LONGEST_SECONDS)) as plain,
            (encryption or Encryption(None)).wrap(plain, host) as secure,
        ):
            secure.do_handshake()
            if encryption is None:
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
        if encryption and isinstance(error, ssl.SSLError) and error.reason in _NOT_TLS:
            return "the server does not use TLS; drop tls= and SHARDWELL_TLS_*, or give it TLS too"
    return None


def _is_accepted(secure: ssl.SSLSocket) -> bool:
    """In TLS 1.3 a client learns only from its first read that its certificate was refused."""
    try:
        secure.sendall(http2.PREFACE + http2.frame(http2.SETTINGS, 0, 0))
        return bool(secure.recv(1))
    except (ssl.SSLError, ConnectionError):
        return False
