"""The contract of `Link` and `Handler`, on every transport."""

import logging
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ps import limits
from ps.errors import AuthError, LimitError, UnavailableError
from ps.transport import buffers, server_limits
from ps.transport.grpc import http2
from ps.transport.grpc import server as grpc_server
from tests.transport.echo import TOKEN, echo, eventually, exchange, noise

EDGES = [0, 1, 47, 48, 49, 16 << 10, (128 << 10) - 64, 128 << 10, 1 << 20, (4 << 20) + 1]
SIZES = st.sampled_from(EDGES) | st.integers(0, 300_000)


def test_messages_of_any_size_come_back_whole(serve, connect, kind):
    link = connect(serve().endpoint, kind)
    assert link.kind == kind

    @given(SIZES, SIZES, st.booleans(), st.sampled_from([None, 0, 1]))
    def check(length, size, in_scratch, spare):
        header, sent = noise(min(length, limits.HEADER_BYTES - 32), 1).tobytes(), noise(size, size)
        payload = sent
        if in_scratch:
            payload = link.scratch(size)
            payload[:] = sent
            assert payload.ctypes.data % 64 == 0 or not size
        into = None if spare is None else np.zeros(size + spare, np.uint8)
        link.send(header, payload, 20)
        got_header, got = link.receive(20, into)
        assert got_header == header
        assert np.array_equal(got, sent) and np.array_equal(payload, sent)
        assert (got is into) == (spare == 0 and kind != "shm")
        assert got is into or got.ctypes.data % 64 == 0 or not size

    check()


def test_a_message_larger_than_every_window_arrives(serve, connect, kind):
    payload = noise(70_000_001)
    link = connect(serve().endpoint, kind)
    for sent in (payload, payload[5:], payload[:9]):
        assert np.array_equal(exchange(link, payload=sent)[1], sent)


@pytest.mark.long
def test_a_message_may_exceed_protobufs_two_gigabytes(serve, connect, kind):
    payload = np.zeros(2**31 + 9, np.uint8)
    payload[-3:] = 7
    got = exchange(connect(serve().endpoint, kind), payload=payload, timeout=200)[1]
    assert len(got) == len(payload) and np.flatnonzero(got).tolist() == [
        2**31 + i for i in (6, 7, 8)
    ]


def test_a_handler_may_answer_from_its_own_memory(serve, connect, kind):
    server = serve(lambda header, payload, allocate: (b"", noise(50_000, 3)))
    assert np.array_equal(exchange(connect(server.endpoint, kind))[1], noise(50_000, 3))


def test_scratch_and_reply_outlive_the_link_and_can_be_sent_again(serve, connect, kind):
    server = serve()
    first = connect(server.endpoint, kind)
    scratch = first.scratch(500_000)
    scratch[:] = noise(500_000)
    reply = exchange(first, payload=scratch)[1]
    first.close()
    again = exchange(connect(server.endpoint, kind), payload=scratch)[1]
    server.close()
    assert np.array_equal(reply, noise(500_000)) and np.array_equal(again, reply)


def test_buffers_are_reused(serve, connect, kind):
    seen = []

    def handler(header, payload, allocate):
        seen.append((payload, allocate(len(payload))))
        return header, seen[-1][1]

    link = connect(serve(handler).endpoint, kind)
    replies = [exchange(link, payload=noise(size))[1] for size in (900_000, 950_000)]
    assert np.shares_memory(*replies)
    assert all(np.shares_memory(*pair) for pair in zip(*seen, strict=True))


def test_an_idle_connection_gives_back_huge_buffers(serve, connect, kind, monkeypatch):
    monkeypatch.setattr(buffers, "HUGE_SECONDS", 0.2)
    payload, process = np.ones(80 << 20, np.uint8), psutil.Process()
    link = connect(serve().endpoint, kind)
    before = process.memory_info().rss
    assert exchange(link, payload=payload)[1].all()
    eventually(lambda: process.memory_info().rss < before + (60 << 20))
    assert exchange(link)[0] == b"head"


def test_blocked_handlers_do_not_limit_the_number_of_workers(serve, connect, kind):
    barrier = threading.Barrier(80, timeout=20)

    def handler(header, payload, allocate):
        barrier.wait()
        return echo(header, payload, allocate)

    endpoint = serve(handler).endpoint
    links = [connect(endpoint, kind) for _ in range(80)]
    for number, link in enumerate(links):
        link.send(b"%d" % number, noise(10), 20)
    assert [int(link.receive(20)[0]) for link in links] == list(range(80))


def test_a_silent_server_times_out(serve, connect, kind):
    server = serve()
    link = connect(server.endpoint, kind)
    with pytest.raises(UnavailableError, match=r"127.0.0.1:\d+ did not answer in 0.1 s"):
        exchange(link, b"sleep 2", timeout=0.1)


def test_a_finished_calls_deadline_does_not_end_the_link(serve, connect, kind, monkeypatch):
    """Nor does the server's patience, or a ping: idle connections stay."""
    monkeypatch.setattr(server_limits, "STALL_SECONDS", 0.3)
    monkeypatch.setattr(server_limits, "HANDSHAKE_SECONDS", 0.5)
    monkeypatch.setattr(grpc_server, "PING_SECONDS", 0.25)
    monkeypatch.setattr(http2, "IDLE_POLL_SECONDS", 0.02)
    link = connect(serve().endpoint, kind, timeout=1)
    exchange(link, b"sleep 0.4", noise(2 << 20), timeout=1)
    time.sleep(2 if kind == "grpc" else 1.1)
    assert exchange(link)[0] == b"head"


def test_closing_the_server_ends_calls_under_way(serve, connect, kind):
    server = serve()
    link = connect(server.endpoint, kind)
    link.send(b"sleep 5", noise(1), 20)
    server.close()
    with pytest.raises(UnavailableError, match=r"127\.0\.0\.1"):
        link.receive(20)
    with pytest.raises(UnavailableError, match="cannot connect"):
        connect(server.endpoint, kind)


def test_closing_a_link_wakes_the_thread_that_waits_on_it(serve, connect, kind):
    link = connect(serve().endpoint, kind)
    link.send(b"sleep 5", noise(1), 20)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(link.receive, 20)
        time.sleep(0.05)
        link.close()
        assert isinstance(waiting.exception(), UnavailableError)


def test_ctrl_c_interrupts_a_wait(serve, connect, kind):
    link = connect(serve().endpoint, kind)
    link.send(b"sleep 5", noise(1), 20)
    timer = threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    previous, start = signal.signal(signal.SIGINT, signal.default_int_handler), time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            link.receive(20)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert time.monotonic() - start < 4


@pytest.mark.parametrize("token", ["wrong", TOKEN[:-1], TOKEN + "x", "x" * 1024, None])
def test_a_wrong_token_is_refused(serve, connect, kind, token):
    with pytest.raises(AuthError, match="SHARDWELL_TOKEN"):
        connect(serve().endpoint, kind, token=token)


def test_the_token_is_never_logged(serve, connect, kind, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    endpoint = serve().endpoint
    exchange(connect(endpoint, kind))
    with pytest.raises(AuthError) as refusal:
        connect(endpoint, kind, token=TOKEN + "x")
    assert TOKEN not in caplog.text + "".join(capfd.readouterr()) + str(refusal.value)


def test_a_failing_handler_ends_only_its_own_connection(serve, connect, kind, caplog):
    server = serve()
    other = connect(server.endpoint, kind)
    with pytest.raises(UnavailableError):
        exchange(connect(server.endpoint, kind), b"sleep never")
    assert "ValueError" in caplog.text
    assert exchange(other)[0] == b"head"
    eventually(lambda: server_limits.IN_FLIGHT.requests == server_limits.IN_FLIGHT.bytes == 0)


def test_oversized_requests_are_refused_before_they_are_sent(serve, connect, kind):
    link = connect(serve().endpoint, kind)
    with pytest.raises(LimitError, match="split the call"):
        link.scratch(limits.MESSAGE_BYTES + 1)
    with pytest.raises(LimitError, match="split the call"):
        link.send(b"", np.broadcast_to(np.uint8(0), limits.MESSAGE_BYTES + 1), 20)
    with pytest.raises(LimitError, match="fewer parameters"):
        link.send(bytes(limits.HEADER_BYTES), noise(0), 20)


def test_an_oversized_reply_is_refused(serve, connect, kind):
    server = serve(lambda header, payload, allocate: (header, allocate(limits.MESSAGE_BYTES + 1)))
    with pytest.raises(LimitError, match="split the call"):
        exchange(connect(server.endpoint, kind))


@pytest.mark.parametrize("limit", ["QUEUED_REQUESTS", "QUEUED_BYTES"])
def test_a_full_queue_refuses_and_recovers(serve, connect, kind, limit, monkeypatch):
    eventually(lambda: server_limits.IN_FLIGHT.requests == 0)
    monkeypatch.setattr(limits, limit, 1 if limit == "QUEUED_REQUESTS" else 30_000_000)
    entered, release = threading.Event(), threading.Event()

    def handler(header, payload, allocate):
        entered.set()
        release.wait(20)
        return echo(header, payload, allocate)

    endpoint, large = serve(handler).endpoint, np.zeros(30_000_000, np.uint8)
    first = connect(endpoint, kind)
    first.send(b"first", noise(10), 20)
    entered.wait(20)
    with pytest.raises(LimitError, match="queued requests"):
        exchange(connect(endpoint, kind), payload=large)
    release.set()
    assert first.receive(20)[0] == b"first"
    assert len(exchange(first, payload=large)[1]) == len(large)


def test_connections_are_limited(serve, connect, kind, monkeypatch):
    monkeypatch.setattr(limits, "CONNECTIONS", 2)
    endpoint = serve().endpoint
    links = [connect(endpoint, kind) for _ in range(2)]
    with pytest.raises(LimitError, match="limit of 2 connections"):
        connect(endpoint, kind)
    links[0].close()

    def has_room():
        try:
            return exchange(connect(endpoint, kind))[0] == b"head"
        except LimitError:
            return False

    eventually(has_room)
