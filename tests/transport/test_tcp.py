"""The options of TCP sockets."""

import socket
from pathlib import Path

import pytest

from ps.transport import tcp

DEFAULT = Path("/proc/sys/net/ipv4/tcp_congestion_control")


def algorithm(connection):
    return connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0")


@pytest.mark.skipif(
    not DEFAULT.exists() or DEFAULT.read_text().strip() != "bbr", reason="BBR is not the default"
)
def test_neither_end_of_a_direct_connection_ever_runs_bbr(serve, connect, monkeypatch):
    seen = []  # as soon as each end is connected
    monkeypatch.setattr(tcp, "tune", lambda connection: seen.append(algorithm(connection)))
    connect(serve().endpoint, "tcp")
    assert len(seen) == 2 and set(seen) <= {b"cubic", b"reno"}


def test_each_address_of_a_host_is_tried(monkeypatch):
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as listener:
        closed.bind(("127.0.0.1", 0))
        found = [
            socket.getaddrinfo(*each.getsockname(), type=socket.SOCK_STREAM)[0]
            for each in (closed, listener)
        ]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_: found)
        with tcp.connect("two", 1, 5) as connection:
            assert connection.getpeername() == listener.getsockname()
        found.pop()
        with pytest.raises(ConnectionRefusedError):
            tcp.connect("one", 1, 5)
