import socket
from types import SimpleNamespace

import pytest

from ps.transport.direct import busy_poller as vigil

TICK = 0.0001


@pytest.fixture
def polls(monkeypatch):
    """How often a connection yields after one request, on a clock that moves only then."""
    world = SimpleNamespace(now=100.0, yields=0, requests=0)

    def yield_():
        world.now += TICK
        world.yields += 1

    monkeypatch.setattr(vigil, "time", SimpleNamespace(perf_counter=lambda: world.now))
    monkeypatch.setattr(vigil, "os", SimpleNamespace(sched_yield=yield_))
    monkeypatch.setattr(vigil, "BACKLOG", world)

    def count(*, gap=TICK, asked=100, answered=100, others=0, arrived=False):
        near, far = socket.socketpair()
        with near, far:
            watch = vigil.BusyPoller(near)
            watch.answered(100)
            world.now, world.requests = world.now + gap, others
            if arrived:
                far.send(b"x")
            watch.asked(asked)
            watch.answered(answered)
        return world.yields

    return count


def test_it_polls_for_half_a_millisecond_between_brisk_small_requests(polls):
    assert polls() in (5, 6)


@pytest.mark.parametrize(
    "case",
    [{"gap": 0.01}, {"asked": 1 << 20}, {"answered": 1 << 20}, {"others": 1}, {"arrived": True}],
    ids=lambda case: next(iter(case)),
)
def test_it_spends_nothing_otherwise(polls, case):
    assert polls(**case) == 0
