"""Ctrl-C anywhere in a call leaves the client usable, and a push on all shards or on none."""

import signal
import threading
import time

import numpy as np
import pytest

import ps
from ps.client import call_queue
from ps.client.call_queue import CallQueue
from ps.transport import alarms
from tests.interrupts import interruptions, on_another_thread
from tests.local import LocalCluster

# An interrupt may strike a finalizer, or come before anything owns a new socket.
pytestmark = pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning", "ignore::ResourceWarning"
)

IDS = np.arange(24)


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(2) as own:
        yield own


def check_every_point(client, name, call, dim=1, **options):
    client.create_table(name, dim, optimizer=ps.Sgd(lr=1.0), init=ps.Zeros())
    step = {name: ps.GradientSlice(IDS, -np.ones((len(IDS), dim), np.float32))}
    wanted = {name: IDS}
    call(step, wanted)  # Whatever has to be compiled is compiled here.
    count = client.push_pull(step, wanted)[name][0, 0]
    gains = set()
    for _ in interruptions(lambda: call(step, wanted), **options):
        rows = on_another_thread(lambda: client.push_pull(step, wanted))[name]
        assert (rows == rows[0, 0]).all()
        gains.add(rows[0, 0] - count)
        count = rows[0, 0]
    return gains


@pytest.mark.parametrize(
    "kind", ["shm", *(pytest.param(k, marks=pytest.mark.long) for k in ("tcp", "grpc"))]
)
def test_a_push_with_a_pull(cluster, name, kind):
    with cluster.connect(transport=kind) as client:
        assert check_every_point(client, name, client.push_pull) == {1, 2}


@pytest.mark.long
def test_a_push_whose_pages_are_lent(cluster, name):
    with cluster.connect(transport="tcp") as client:
        assert check_every_point(client, name, client.push_pull, dim=32_768) == {1, 2}


@pytest.mark.parametrize(
    ("kind", "stride"),
    [("tcp", 7), *(pytest.param(k, 1, marks=pytest.mark.long) for k in ("shm", "tcp", "grpc"))],
)
def test_a_pull_that_has_to_connect(cluster, name, kind, stride):
    with cluster.connect(transport=kind) as client:
        options = {"prepare": client._session._caller.close, "stride": stride}
        gains = check_every_point(client, name, lambda _, w: client.pull_many(w), **options)
        assert gains == {1}


@pytest.mark.long
@pytest.mark.parametrize("options", [{"mode": "sync"}, {"max_staleness": 1}], ids=str)
def test_a_push_in_a_group(cluster, name, options):
    with cluster.connect(rank=0, workers=1, **options) as client:
        assert check_every_point(client, name, lambda step, _: client.push(step)) == {1, 2}


def test_finishing_an_earlier_push(cluster, name, monkeypatch):
    """The earlier push has reached one shard. Its worker must never forget the rest."""
    with cluster.connect() as client:
        client.create_table(name, 1, optimizer=ps.Sgd(lr=1.0), init=ps.Zeros())
        step = {name: ps.GradientSlice(IDS, -np.ones((len(IDS), 1), np.float32))}
        session, exchange = client._session, client._session._caller.exchange

        def halfway(version, messages, deadline, outcome=None):
            exchange(version, {0: messages[0]}, deadline, outcome)
            if outcome:
                raise ps.UnavailableError("shard 1 is cut off")

        def prepare():
            with monkeypatch.context() as patch, pytest.raises(ps.Error, match="applied in part"):
                patch.setattr(session._caller, "exchange", halfway)
                client.push(step)

        points = interruptions(lambda: session.settle(session.deadline()), prepare)
        for count, _ in enumerate(points, 1):
            assert (client.push_pull(step, {name: IDS})[name] == 2 * count).all()


@pytest.mark.parametrize("idle", [False, True], ids=["its thread runs", "its thread has ended"])
def test_a_future(idle, monkeypatch):
    monkeypatch.setattr(call_queue, "_IDLE_SECONDS", 0.0 if idle else 0.25)
    queue, done = CallQueue(), []

    def use():
        first = queue.submit(lambda: done.append(1))
        first.add_done_callback(lambda _: None)
        first.done()
        with queue:
            first.result()
        queue.submit(lambda: done.append(2)).result(30)

    def prepare():
        done.clear()
        while idle and queue._running:
            time.sleep(0.001)

    for _ in interruptions(use, prepare):
        on_another_thread(lambda: queue.submit(lambda: done.append(3)).result())
        assert done in ([3], [1, 3], [1, 2, 3])
        on_another_thread(lambda: (queue.__enter__(), queue.__exit__(None, None, None)))
    queue.close(lambda: None)


def test_an_interrupted_close_still_says_goodbye_once():
    closing = []

    def prepare():
        queue = CallQueue()
        queue.submit(lambda: None).add_done_callback(lambda future: future.exception())
        closing[:] = queue, []

    def close():
        queue, goodbyes = closing
        queue.close(lambda: goodbyes.append(True))

    for interrupt in interruptions(close, prepare):
        on_another_thread(close)
        on_another_thread(lambda: closing[0]._wait_until(0))
        # An interrupt of the goodbye itself is a wish not to wait for it.
        assert len(closing[1]) in ((0, 1) if struck(interrupt, "<lambda>") else (1,))


def struck(interrupt, function):
    trace = interrupt and interrupt.__traceback__
    while trace and trace.tb_frame.f_code.co_name != function:
        trace = trace.tb_next
    return trace is not None


def test_alarms_still_ring():
    def use():
        alarm = alarms.Alarm(lambda: None)
        alarm.set(0)
        alarm.close()

    def rings():
        rang = threading.Event()
        alarm = alarms.Alarm(rang.set)
        alarm.set(0)
        return rang.wait(20)

    for _ in interruptions(use):
        assert on_another_thread(rings)


def test_a_signal_handler_that_uses_the_client_is_refused_not_deadlocked():
    queue, refusals = CallQueue(), []

    def handler(*_):
        with pytest.raises(ps.Error, match="signal handler") as refusal, queue:
            pass
        refusals.append(refusal)

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with queue:
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert len(refusals) == 1
    assert on_another_thread(lambda: queue.submit(lambda: 7).result()) == 7
