"""A timeout counts seconds without progress, once for all the shards of a call."""

import contextlib
import re
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from ps.arrays import NO_BYTES
from ps.errors import UnavailableError
from ps.protocol.caller import Caller, Outcome
from ps.protocol.clock import SYSTEM_CLOCK
from ps.protocol.deadline import Deadline, Transfers
from ps.protocol.messages import Message
from ps.protocol.peer import Peer
from ps.protocol.v1.ps_pb2 import Reply
from ps.tls import Tls
from ps.transport import server_limits
from ps.transport.grpc import server as grpc_server
from ps.transport.network import Network
from tests.transport.certificates import issue
from tests.transport.echo import TOKEN, exchange, noise
from tests.transport.relay import Relay, directory_of

OK = Reply().SerializeToString()
LARGE = noise(1_500_000)  # Socket buffers take all of it, so a send returns long before it is over.
RATE = 600_000


@pytest.fixture
def relay():
    with contextlib.ExitStack() as relays:
        yield lambda *given, **options: relays.enter_context(
            contextlib.closing(Relay(*given, **options))
        )


def side_by_side(check, cases):
    """These tests mostly wait, so their cases share the time."""
    with ThreadPoolExecutor(len(cases)) as pool:
        return list(pool.map(lambda case: check(*case), cases))


def test_a_slow_message_is_sent_once_and_uses_up_no_timeout(serve, relay, tmp_path, monkeypatch):
    monkeypatch.setattr(server_limits, "STALL_SECONDS", 2.0)
    encrypted = Tls(**issue(tmp_path, name="127.0.0.2"))

    def check(kind, asker, upward):
        seen = []

        def handler(header, payload, allocate):
            seen.append(len(payload))
            return OK, NO_BYTES if upward else LARGE

        tls = encrypted if kind == "auto" else None
        endpoint = relay(serve(handler, tls=tls).endpoint, bytes_per_second=RATE).endpoint
        network, message = Network(TOKEN, transport=kind, tls=tls), Message(b"")
        if upward:
            message = Message(b"", LARGE)
        deadline = Deadline(SYSTEM_CLOCK, 1.5)
        if asker is Peer:
            with contextlib.closing(Peer(network, endpoint, "the server")) as peer:
                answer = peer.call(message, deadline)
        else:
            with contextlib.closing(Caller(network, directory_of([endpoint]))) as caller:
                answer = caller.exchange(1, {0: message}, deadline)[0]
        assert seen == [len(message.payload)]
        assert np.array_equal(answer.payload, NO_BYTES if upward else LARGE)
        assert deadline.elapsed() > deadline.seconds and deadline.left() > 0

    cases = [(kind, Caller) for kind in ("tcp", "grpc", "auto")] + [("grpc", Peer)]
    side_by_side(check, [(*case, upward) for case in cases for upward in (False, True)])


def test_what_is_no_progress_still_times_out(serve, relay, connect, monkeypatch):
    monkeypatch.setattr(grpc_server, "PING_SECONDS", 0.2)

    def pinged():
        with pytest.raises(UnavailableError, match="did not answer"):
            exchange(connect(serve().endpoint, "grpc"), b"sleep 15", timeout=1.5)

    def stalled_reply():
        slow = relay(serve(lambda *_: (OK, LARGE)).endpoint, bytes_per_second=RATE)
        link = connect(slow.endpoint, "tcp")
        link.send(b"", NO_BYTES, 20)
        time.sleep(0.2)
        slow.frozen = True
        with pytest.raises(UnavailableError, match="did not answer"):
            link.receive(0.5)

    def sent_again_and_again():
        wait = Reply(status=Reply.WAIT, message="still busy").SerializeToString()
        slow = relay(serve(lambda *_: (wait, NO_BYTES)).endpoint, bytes_per_second=RATE)
        caller = Caller(Network(TOKEN, transport="tcp"), directory_of([slow.endpoint]))
        with contextlib.closing(caller), pytest.raises(UnavailableError, match="gave up after 1 s"):
            caller.exchange(1, {0: Message(b"", LARGE[:200_000])}, Deadline(SYSTEM_CLOCK, 1))

    side_by_side(lambda check: check(), [[pinged], [stalled_reply], [sent_again_and_again]])


def test_only_the_longest_try_is_excused():
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    deadline, left = Deadline(clock, 10), []
    transfers = Transfers(deadline)
    for seconds in (30, 4, 32, 8):
        clock.now += seconds
        transfers.add(seconds)
        left.append(deadline.left())
    assert left == [10, 6, -24, -32]


def test_frozen_shards_are_waited_for_together_and_only_they_are_named(serve, relay):
    frozen, healthy = list(range(1, 13)), [0, 13]
    huge = np.zeros(24 << 20, np.uint8)  # more than the buffers and gRPC's window take

    def check(kind, connected, payload):
        server = serve(lambda *_: (OK, NO_BYTES)).endpoint
        relays = [relay(server, host=f"127.0.0.{2 + shard}") for shard in range(14)]
        directory = directory_of([each.endpoint for each in relays])
        with contextlib.closing(Caller(Network(TOKEN, transport=kind), directory)) as caller:
            messages = dict.fromkeys(range(14), Message(b""))
            if connected:
                caller.exchange(1, messages, Deadline(SYSTEM_CLOCK, 30))
            for shard in frozen:
                relays[shard].frozen, messages[shard] = True, Message(b"", payload)
            deadline, outcome = Deadline(SYSTEM_CLOCK, 2), Outcome()
            with pytest.raises(UnavailableError, match="did not answer") as failure:
                caller.exchange(1, messages, deadline, outcome)
        assert deadline.elapsed() < len(frozen) * deadline.seconds / 2
        assert sorted(outcome.answers) == healthy
        assert [int(n) for n in re.findall(r"shard (\d+)", str(failure.value))] == frozen
        assert sorted(outcome.unsure) == (frozen if connected else [])

    stages = [(False, NO_BYTES), (True, NO_BYTES), (True, huge)]
    side_by_side(check, [(kind, *stage) for kind in ("tcp", "grpc") for stage in stages])
