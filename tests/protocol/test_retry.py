"""The attempts, pauses and errors of calls to a scripted server, on a clock that is not real."""

import itertools
from types import SimpleNamespace

import pytest

from ps.arrays import NO_BYTES
from ps.errors import InvalidError, UnavailableError
from ps.layout import Layout
from ps.protocol.caller import Caller
from ps.protocol.deadline import Deadline
from ps.protocol.messages import Message
from ps.protocol.peer import Peer
from ps.protocol.transport import Endpoint
from ps.protocol.v1.ps_pb2 import Reply
from ps.protocol.view import ShardInfo, View

ENDPOINT = Endpoint("server:1")
SILENT, BROKEN, OK = "silent", "broken", Reply()
WAIT, RETRY = Reply(status=Reply.WAIT, message="busy"), Reply(status=Reply.RETRY, message="moved")

both = pytest.mark.parametrize("kind", [Peer, Caller])


class Script:
    """Stands in for a clock, a transport and a link. A WAIT takes a second, and others no time."""

    def __init__(self, *events, then=OK):
        self._events = itertools.chain(events, itertools.repeat(then))
        self.now, self.timeouts, self.pauses = 0.0, [], []

    def call(self, kind, seconds):
        deadline = Deadline(self, seconds)
        if kind is Peer:
            return Peer(self, ENDPOINT, "the peer").call(Message(b""), deadline)
        view = View("cluster", Layout.even(1), (ShardInfo(ENDPOINT, 1),), {})
        directory = SimpleNamespace(view=view, refresh=lambda _: None)
        return Caller(self, directory).exchange(1, {0: Message(b"")}, deadline)[0]

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.pauses.append(seconds)
        self.now += seconds

    def connect(self, endpoint, timeout):
        return self

    def send(self, header, payload, timeout):
        self.timeouts.append(timeout)

    def receive(self, timeout, into=None):
        event = next(self._events)
        if isinstance(event, str):
            self.now += (timeout + 1e-6) * (event == SILENT)
            raise UnavailableError(event)
        self.now += event.status == Reply.WAIT
        return event.SerializeToString(), NO_BYTES

    def transfer_seconds(self):
        return 0.0

    def close(self):
        pass


@both
def test_failures_are_followed_by_growing_pauses_and_a_wait_by_none(kind):
    script = Script(BROKEN, WAIT, RETRY, WAIT, *[BROKEN] * 5)
    assert script.call(kind, 60).reply == OK
    assert script.pauses == [0.005, 0.01, 0.02, 0.04, 0.08, 0.1, 0.1]


@pytest.mark.parametrize(("kind", "timeouts"), [(Peer, [6] * 5), (Caller, [5, 10, 20, 5, 10])])
def test_only_a_shard_gets_more_patience_after_timeouts_in_a_row(kind, timeouts):
    script = Script(SILENT, SILENT, WAIT, SILENT)
    script.call(kind, 600)
    assert script.timeouts == timeouts


@both
def test_a_refusal_is_not_repeated(kind):
    script = Script(Reply(status=Reply.INVALID, message="no"))
    with pytest.raises(InvalidError, match="no"):
        script.call(kind, 60)
    assert len(script.timeouts) == 1


@both
def test_progress_starts_the_deadline_afresh(kind):
    script = Script(*(Reply(status=Reply.WAIT, progress=n // 2) for n in range(10)), then=WAIT)
    with pytest.raises(UnavailableError, match="busy"):
        script.call(kind, 3)
    assert script.now == 11 + 3


@pytest.mark.parametrize(
    ("kind", "events", "message"),
    [
        (Peer, [SILENT], "gave up on the peer at server:1 after 3 s: silent"),
        (Peer, [WAIT, BROKEN], "gave up on the peer at server:1 after 3 s: broken"),
        (Peer, [BROKEN, WAIT], "gave up after 3 s: busy"),
        (Caller, [SILENT], "gave up after 3 s: shard 0 at server:1: silent"),
        (Caller, [BROKEN, WAIT], "gave up after 3 s: shard 0 at server:1: busy"),
        # The deadline cuts the last attempt short, so the one before it gives the reason.
        (Peer, [WAIT, SILENT], "gave up after 3 s: busy"),
        (Peer, [BROKEN, SILENT], "gave up on the peer at server:1 after 3 s: broken"),
        (Caller, [WAIT, SILENT], "gave up after 3 s: shard 0 at server:1: busy"),
    ],
)
def test_giving_up_names_the_cause(kind, events, message):
    with pytest.raises(UnavailableError) as failure:
        Script(*events, then=events[-1]).call(kind, 3)
    assert str(failure.value) == message
