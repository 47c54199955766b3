"""Polling for a model server's reply, which must not go on where it does not pay."""

import socket
from concurrent.futures import ThreadPoolExecutor

from ps.transport import busy_poll


def test_it_rests_after_late_replies_and_among_other_threads(monkeypatch):
    yields = []
    monkeypatch.setattr(busy_poll, "_SECONDS", 0.05)
    monkeypatch.setattr(busy_poll.BusyPoller, "_last_thread", 0)
    monkeypatch.setattr(busy_poll.os, "sched_yield", lambda: yields.append(None))

    def polls():
        yields.clear()
        poller.wait()
        return bool(yields)

    ours, theirs = socket.socketpair()
    with ours, theirs, ThreadPoolExecutor(1) as other:
        poller = busy_poll.BusyPoller(ours)
        assert not other.submit(polls).result() and not polls()
        assert [polls() for _ in range(105)] == [True] * 3 + [False] * 100 + [True, False]
        theirs.send(b"x")
        assert not any(polls() for _ in range(100))
        assert ours.recv(1) == b"x" and [polls() for _ in range(4)] == [True] * 3 + [False]
