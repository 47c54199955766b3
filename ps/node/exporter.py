"""Serves the metrics over HTTP to those who have a token.

prometheus_client's own server checks no token, and gives each silent caller a thread for ever.
"""

import asyncio
import contextlib
import http.client
import io
import ssl
import threading
from collections.abc import Callable, Collection
from http import HTTPStatus

from ps import limits
from ps.errors import LaunchError
from ps.tls import Tls
from ps.transport.addresses import join_address
from ps.transport.security.tokens import bearer

REQUEST_BYTES = 16 << 10
_REQUEST_SECONDS = 5.0
_REPLY_SECONDS = 30.0


class Exporter:
    """An HTTP server for `/metrics`, whose text `render` gives. It runs on a thread of its own."""

    def __init__(
        self,
        render: Callable[[], bytes],
        host: str,
        port: int,
        tokens: Collection[str],
        tls: Tls | None,
    ) -> None:
        self._render, self._tokens = render, tokens
        self._callers = 0  # This counts open connections, and only the event loop uses it.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = loop = self._runner.get_loop()
        self._closing = asyncio.Event()
        opening = asyncio.start_server(
            self._serve,
            host,
            port,
            limit=REQUEST_BYTES,
            ssl=None if tls is None else _context(tls),
            ssl_handshake_timeout=None if tls is None else _REQUEST_SECONDS,
        )
        try:
            self._server = loop.run_until_complete(opening)
        except OSError as error:
            self._runner.close()
            raise LaunchError(
                f"cannot serve metrics on port {port}; choose another metrics_port: {error}"
            ) from None
        self.address = join_address(host, self._server.sockets[0].getsockname()[1])
        self._thread = threading.Thread(target=self._run, name="metrics", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _run(self) -> None:
        with self._runner:  # Leaving it cancels the calls under way.
            self._runner.run(self._closing.wait())
            self._server.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._callers += 1
        try:
            # These mean that the caller left or ran out of time.
            with contextlib.suppress(OSError, EOFError):
                async with asyncio.timeout(_REQUEST_SECONDS):
                    code = await self._check_request(reader)
                async with asyncio.timeout(_REPLY_SECONDS):
                    writer.write(await self._reply(code))
                    writer.close()
                    await writer.wait_closed()
        finally:
            self._callers -= 1
            writer.transport.abort()

    async def _check_request(self, reader: asyncio.StreamReader) -> HTTPStatus:
        """Reads a request, and returns the status code that it is to be answered with."""
        if self._callers > limits.CONNECTIONS:
            return HTTPStatus.SERVICE_UNAVAILABLE
        try:
            line, _, rest = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")
            method, target, _ = line.split()
            headers = http.client.parse_headers(io.BytesIO(rest))
        except asyncio.LimitOverrunError:
            return HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
        except (ValueError, http.client.HTTPException):
            return HTTPStatus.BAD_REQUEST
        if bearer(str(headers.get("Authorization", "")), self._tokens) is None:
            return HTTPStatus.UNAUTHORIZED
        if target.partition(b"?")[0] != b"/metrics":
            return HTTPStatus.NOT_FOUND
        return HTTPStatus.OK if method == b"GET" else HTTPStatus.METHOD_NOT_ALLOWED

    async def _reply(self, code: HTTPStatus) -> bytes:
        if code is HTTPStatus.OK:
            body = await asyncio.to_thread(self._render)
        else:
            body = b"GET /metrics with the header 'Authorization: Bearer <the token>'\n"
        header = [
            f"HTTP/1.1 {code.value} {code.phrase}",
            "Content-Type: text/plain; version=0.0.4; charset=utf-8",
            f"Content-Length: {len(body)}",
            "Connection: close",
            *(["WWW-Authenticate: Bearer"] if code is HTTPStatus.UNAUTHORIZED else []),
        ]
        return "\r\n".join([*header, "", ""]).encode() + body


def _context(tls: Tls) -> ssl.SSLContext:
    assert tls.cert is not None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tls.cert, tls.key)
    if tls.mutual:
        context.load_verify_locations(tls.ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context
