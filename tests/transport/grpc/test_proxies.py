"""A proxy that answers in the server's place."""

import contextlib
import socket
import ssl
import threading

import hpack
import pytest

from ps.errors import AuthError, LimitError, UnavailableError
from ps.protocol.clock import SYSTEM_CLOCK
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Message
from ps.protocol.peer import Peer
from ps.protocol.transport import Endpoint
from ps.tls import Tls
from ps.transport.addresses import join_address
from ps.transport.grpc import http2
from ps.transport.network import Network
from tests.transport.certificates import issue
from tests.transport.echo import TOKEN


def headers(fields, flags=0):
    return http2.frame(http2.HEADERS, http2.END_HEADERS | flags, 1, hpack.Encoder().encode(fields))


SETTINGS = http2.frame(http2.SETTINGS, 0, 0)
PAGE = http2.frame(http2.DATA, http2.END_STREAM, 1, b"<html>")
FORMS = {
    "a page": lambda status: SETTINGS + headers({":status": status}) + PAGE,
    "no page": lambda status: SETTINGS + headers({":status": status}, http2.END_STREAM),
    "after a hint": lambda status: headers({":status": "103"}) + headers({":status": status}),
    "HTTP/1.1": lambda status: f"HTTP/1.1 {status} Oh\r\nContent-Length: 0\r\n\r\n".encode(),
}


@contextlib.contextmanager
def proxy(response, context=None):
    """Answers every request so and hangs up. Yields its endpoint and the requests so far."""
    requests = []

    def run():
        while True:
            try:
                connection = listener.accept()[0]
            except OSError:
                return
            with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
                cleanup.enter_context(connection)
                if context:
                    connection = cleanup.enter_context(context.wrap_socket(connection, True))
                if TOKEN.encode() in (request := connection.recv(1 << 16)):
                    requests.append(request)
                    connection.sendall(response)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=run, daemon=True).start()
        try:
            yield Endpoint(join_address(*listener.getsockname())), requests
        finally:
            listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("status", "kind"),
    [
        ("401 Unauthorized", AuthError),
        ("403 Forbidden", AuthError),
        ("431 Request Header Fields Too Large", LimitError),
        ("404 Not Found", UnavailableError),
        ("502 Bad Gateway", UnavailableError),
    ],
)
def test_the_status_is_named(connect, form, status, kind):
    with proxy(FORMS[form](status[:3])) as (endpoint, _), pytest.raises(kind) as refusal:
        connect(endpoint)
    assert f"HTTP {status}" in str(refusal.value) and endpoint.address in str(refusal.value)
    assert ("needs HTTP/2" in str(refusal.value)) == (form == "HTTP/1.1")


@pytest.mark.parametrize("form", ["a page", "HTTP/1.1"])
def test_through_tls_it_is_not_taken_for_a_refused_certificate(connect, form, tmp_path):
    files, context = issue(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(files["cert"], files["key"])
    with (
        proxy(FORMS[form]("502"), context) as (endpoint, _),
        pytest.raises(UnavailableError, match="HTTP 502"),
    ):
        connect(endpoint, tls=Tls(ca=files["ca"]))


@pytest.mark.parametrize(("status", "kind"), [("401", AuthError), ("502", UnavailableError)])
def test_only_what_may_pass_is_tried_again(status, kind):
    with proxy(FORMS["a page"](status)) as (endpoint, requests):
        peer = Peer(Network(TOKEN), endpoint, "the coordinator")
        with pytest.raises(kind, match=f"HTTP {status}"):
            peer.call(Message(b""), Deadline(SYSTEM_CLOCK, 1))
    assert (len(requests) > 1) == (kind is UnavailableError)


@pytest.mark.parametrize(
    ("response", "kind", "reason"),
    [
        (FORMS["a page"]("200"), UnavailableError, "not Shardwell's"),
        (b"HTTP/1.1 \x1b[m", UnavailableError, "does not speak gRPC"),
        (
            headers({":status": "200", "grpc-status": "7", "grpc-message": "no"}, http2.END_STREAM),
            AuthError,
            ": no$",
        ),
    ],
    ids=["a web page", "no status", "denied in gRPC's terms"],
)
def test_other_answers_are_explained(connect, response, kind, reason):
    with proxy(response) as (endpoint, _), pytest.raises(kind, match=reason):
        connect(endpoint)
