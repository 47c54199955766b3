"""The direct protocol, seen from a bare socket."""

import contextlib
import fcntl
import os
import socket
import threading
import time

import numpy as np
import pytest

from ps import limits
from ps.errors import AuthError, LimitError, UnavailableError
from ps.protocol.transport import Endpoint
from ps.transport import server_limits
from ps.transport.addresses import join_address, split_address
from ps.transport.direct.shared_memory import SharedMemoryWire
from ps.transport.direct.wire import PREFIX, Wire
from ps.transport.security import handshake
from tests.transport.echo import TOKEN, eventually, exchange, noise


def bare(endpoint, kind):
    if kind == "tcp":
        return socket.create_connection(split_address(endpoint.tcp), 20)
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(20)
    connection.connect("\0" + endpoint.local)
    return connection


@contextlib.contextmanager
def greeted(endpoint, kind):
    wire = (Wire if kind == "tcp" else SharedMemoryWire)(bare(endpoint, kind))
    listener_name = str(split_address(endpoint.tcp)[1]) if kind == "tcp" else endpoint.local
    with contextlib.closing(wire):
        wire.alarm.set(20)
        handshake.answer(wire, TOKEN, listener_name)
        yield wire


def until_closed(connection):
    return b"".join(iter(lambda: connection.recv(1 << 20), b""))


@pytest.fixture(params=["tcp", "shm"])
def kind(request):
    return request.param


def test_a_message_may_arrive_byte_by_byte(serve):
    with greeted(serve().endpoint, "tcp") as wire:
        message = PREFIX.pack(0, 3, 5) + b"abc" + bytes(45) + b"12345"
        for byte in message:
            wire.write(bytes([byte]))
            time.sleep(0.001)
        assert wire.read(len(message)) == message


def test_strangers_time_out_and_cannot_fill_the_port(serve, connect, kind, monkeypatch):
    monkeypatch.setattr(server_limits, "HANDSHAKE_SECONDS", 1.0)
    monkeypatch.setattr(limits, "CONNECTIONS", 4)
    endpoint = serve().endpoint
    strangers = [bare(endpoint, kind) for _ in range(4)]
    link = connect(endpoint, kind)
    for stranger in strangers:
        with stranger:
            assert len(until_closed(stranger)) <= handshake.GREETING.size
    assert exchange(link)[0] == b"head"


def test_a_stalled_request_is_dropped_and_holds_up_nobody(serve, connect, kind, monkeypatch):
    monkeypatch.setattr(server_limits, "STALL_SECONDS", 0.3)
    endpoint = serve().endpoint
    with greeted(endpoint, kind) as wire:
        wire.write(PREFIX.pack(0, 100, 1000) + b"some")
        assert exchange(connect(endpoint, kind))[0] == b"head"
        assert until_closed(wire.socket) == b"" and not wire.alarm.rang
    eventually(lambda: server_limits.IN_FLIGHT.bytes == 0)


def test_a_client_that_does_not_read_its_reply_is_dropped(serve, monkeypatch):
    monkeypatch.setattr(server_limits, "STALL_SECONDS", 0.2)
    reply = np.zeros(60 << 20, np.uint8)
    with greeted(serve(lambda *_: (b"", reply)).endpoint, "tcp") as wire:
        wire.send(b"", noise(0))
        time.sleep(1)
        assert len(until_closed(wire.socket)) < len(reply) and not wire.alarm.rang


@pytest.mark.parametrize("sizes", [(0, limits.MESSAGE_BYTES + 1), (2**32 - 1, 0), (0, 2**64 - 1)])
def test_the_server_checks_sizes_itself(serve, kind, sizes):
    with greeted(serve().endpoint, kind) as wire:
        wire.write(PREFIX.pack(0, *sizes))
        with pytest.raises(LimitError, match="exceeds the limit"):
            wire.receive()


@pytest.mark.parametrize(
    ("size", "seals", "reason"),
    [
        (4096, 0, "sealed"),
        (99, fcntl.F_SEAL_SHRINK, "overruns"),
        (0, fcntl.F_SEAL_SHRINK, "unusable"),
    ],
)
def test_shared_memory_that_could_crash_the_server_is_refused(serve, size, seals, reason):
    with (
        greeted(serve().endpoint, "shm") as wire,
        open(os.memfd_create("test", os.MFD_ALLOW_SEALING)) as area,
    ):
        os.ftruncate(area.fileno(), size)
        fcntl.fcntl(area, fcntl.F_ADD_SEALS, seals)
        socket.send_fds(wire.socket, [PREFIX.pack(0, 0, 100) + bytes(48)], [area.fileno()])
        with pytest.raises(UnavailableError, match=reason):
            wire.receive()


def test_shared_payloads_are_never_copied(serve, connect):
    seen = []

    def handler(header, payload, allocate):
        seen.extend((payload, allocate(8)))
        return header, seen[1]

    link = connect(serve(handler).endpoint, "shm")
    scratch = link.scratch(8)
    reply = exchange(link, payload=scratch)[1]
    scratch[:], seen[1][:] = 5, 6
    assert seen[0].tolist() == [5] * 8 and reply.tolist() == [6] * 8


@contextlib.contextmanager
def mock_server(script):
    """Sends `script` to one client. Yields its endpoint, and a list that gets what it sent."""
    heard = []

    def run():
        with listener.accept()[0] as connection:
            connection.sendall(script)
            heard.append(until_closed(connection))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        address = join_address(*listener.getsockname())
        yield Endpoint(address, address), heard
        thread.join(20)


def test_a_server_without_the_token_neither_learns_it_nor_is_trusted(connect):
    greeting = handshake.GREETING.pack(handshake.MAGIC, handshake.VERSION, True, bytes(32))
    with (
        mock_server(greeting + b"x" * 32) as (endpoint, heard),
        pytest.raises(AuthError, match="prove"),
    ):
        connect(endpoint, "tcp")
    assert len(heard[0]) == handshake.ANSWER.size and TOKEN.encode() not in heard[0]


def test_a_proof_fits_only_its_own_port(serve):
    with contextlib.closing(Wire(bare(serve().endpoint, "tcp"))) as wire, pytest.raises(AuthError):
        handshake.answer(wire, TOKEN, "1")


def test_another_version_is_named(connect):
    greeting = handshake.GREETING.pack(handshake.MAGIC, 9, True, bytes(32))
    with mock_server(greeting) as (endpoint, _), pytest.raises(UnavailableError, match="version 9"):
        connect(endpoint, "tcp")
