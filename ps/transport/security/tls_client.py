"""The client's side of TLS."""

import socket
import ssl

from ps.errors import InvalidError
from ps.tls import Tls


class TlsClient:
    """Encrypts a client's sockets, and checks the certificates of their servers.

    With `tls=None` it checks nothing, and serves only to see whether a server speaks TLS.
    """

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
        """Return the encrypted socket, on which the caller has yet to call `do_handshake`."""
        return self._context.wrap_socket(
            connection, server_hostname=self._server_name or host, do_handshake_on_connect=False
        )
