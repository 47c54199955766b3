"""Our gRPC ends against stock ones, with the generated `Frame` as the oracle."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ps import limits
from ps.errors import UnavailableError
from ps.protocol.transport import Endpoint
from ps.protocol.v1.ps_pb2 import Frame, Reply, Request
from ps.transport import server_limits
from ps.transport.grpc import frames, health
from tests.transport.echo import TOKEN, eventually, exchange, noise

BEARER = (("authorization", f"Bearer {TOKEN}"),)
REQUEST = Request(cluster="c")
OK = Reply().SerializeToString()


def answer_ok(header, payload, allocate):
    assert Request.FromString(header) == REQUEST
    return OK, payload


@pytest.fixture
def channel_to():
    channels = []

    def start(server):
        channels.append(
            grpc.insecure_channel(server.endpoint.address, [("grpc.enable_http_proxy", 0)])
        )
        return channels[-1]

    yield start
    for channel in channels:
        channel.close()


def call(channel, sent, metadata=BEARER):
    method = channel.stream_stream("/ps.v1.ParameterServer/Exchange", None, Frame.FromString)
    raw = (each if isinstance(each, bytes) else each.SerializeToString() for each in sent)
    return method(raw, metadata=metadata, timeout=20)


def test_a_stock_client_exchanges_messages(serve, channel_to):
    data = noise(9_000_000).tobytes()
    sent = [
        Frame(request=REQUEST),
        Frame(request=REQUEST, size=len(data), data=data[:10]),
        Frame(),
        Frame(data=data[10:]),
        Frame(request=REQUEST, size=3),
        Frame(data=b"end"),
    ]
    got = list(call(channel_to(serve(answer_ok)), sent))
    assert [frame.size for frame in got if frame.HasField("reply")] == [0, len(data), 3]
    assert b"".join(frame.data for frame in got) == data + b"end"


def test_the_largest_header_fits_a_stock_client():
    pieces = frames.split(frames.REPLY, bytes(limits.HEADER_BYTES - 32), noise(5 << 20))
    assert max(len(opening) + len(data) for opening, data in pieces) < 4 << 20


@pytest.mark.parametrize(
    ("sent", "metadata", "code"),
    [
        ([Frame(request=REQUEST)], (), StatusCode.UNAUTHENTICATED),
        ([Frame(request=REQUEST)], (("authorization", TOKEN),), StatusCode.UNAUTHENTICATED),
        ([Frame(request=REQUEST, size=2**63)], BEARER, StatusCode.RESOURCE_EXHAUSTED),
        ([Frame(request=Request(cluster="c" * (4 << 20)))], BEARER, StatusCode.RESOURCE_EXHAUSTED),
        ([Frame(data=bytes(frames.FRAME_BYTES))], BEARER, StatusCode.RESOURCE_EXHAUSTED),
        ([Frame(data=b"no header")], BEARER, StatusCode.INVALID_ARGUMENT),
        ([Frame(reply=Reply())], BEARER, StatusCode.INVALID_ARGUMENT),
        ([Frame(request=REQUEST, size=1, data=b"12")], BEARER, StatusCode.INVALID_ARGUMENT),
        ([Frame(request=REQUEST, size=2, data=b"1")], BEARER, StatusCode.INVALID_ARGUMENT),
        ([Frame(request=REQUEST, size=2)] * 2, BEARER, StatusCode.INVALID_ARGUMENT),
        ([b"\xff"], BEARER, StatusCode.INVALID_ARGUMENT),
    ],
)
def test_refusals_are_statuses_and_reach_no_handler(serve, channel_to, sent, metadata, code):
    handled = []
    with pytest.raises(grpc.RpcError) as refusal:
        list(call(channel_to(serve(lambda *request: handled.append(request))), sent, metadata))
    assert refusal.value.code() == code and not handled


def test_a_stalled_request_is_dropped_and_holds_up_nobody(serve, connect, channel_to, monkeypatch):
    monkeypatch.setattr(server_limits, "STALL_SECONDS", 0.5)
    server, outbox = serve(), queue.SimpleQueue()
    outbox.put(Frame(request=REQUEST, size=1000, data=b"some"))
    stalled = call(channel_to(server), iter(outbox.get, None))
    assert exchange(connect(server.endpoint, "grpc"))[0] == b"head"
    assert stalled.code() == StatusCode.CANCELLED
    outbox.put(None)
    eventually(lambda: server_limits.IN_FLIGHT.bytes == 0)


def test_health_needs_no_token(serve, channel_to):
    server = serve()
    stub = health_pb2_grpc.HealthStub(channel_to(server))
    status, everything = health_pb2.HealthCheckResponse, health_pb2.HealthCheckRequest()
    watch = stub.Watch(everything, timeout=20)
    for healthy in (True, False, True):
        server.set_healthy(healthy)
        expected = status.SERVING if healthy else status.NOT_SERVING
        assert stub.Check(everything, timeout=20).status == next(watch).status == expected
    named = health_pb2.HealthCheckRequest(service="ps.v1.ParameterServer")
    assert stub.Check(named, timeout=20).status == status.SERVING
    with pytest.raises(grpc.RpcError) as refusal:
        stub.Check(health_pb2.HealthCheckRequest(service="other"), timeout=20)
    assert refusal.value.code() == StatusCode.NOT_FOUND


def test_silent_health_callers_are_dropped(serve, channel_to, monkeypatch):
    monkeypatch.setattr(health, "CALLERS", 2)
    monkeypatch.setattr(server_limits, "HANDSHAKE_SECONDS", 1.0)
    channel, done = channel_to(serve()), threading.Event()
    method = channel.stream_stream("/grpc.health.v1.Health/Check")
    silent = [method(iter(done.wait, True), timeout=20) for _ in range(3)]
    eventually(lambda: any(each.done() for each in silent))
    assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
    assert [each.code() for each in silent] == [StatusCode.CANCELLED] * 3
    done.set()


def test_our_client_follows_a_stock_servers_narrow_windows(connect):
    def stock(stream, context):
        context.send_initial_metadata((frames.ACCEPTED,))
        for first in stream:
            message = [Frame(reply=Reply(), size=first.size, data=first.data)]
            while sum(len(frame.data) for frame in message) < first.size:
                message.append(next(stream))
            yield from message

    method = grpc.stream_stream_rpc_method_handler(stock, Frame.FromString, Frame.SerializeToString)
    server = grpc.server(
        ThreadPoolExecutor(2),
        options=[("grpc.http2.bdp_probe", 0), ("grpc.http2.max_frame_size", 16384)],
    )
    endpoint = Endpoint(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    server.start()
    try:
        with pytest.raises(UnavailableError, match="not Shardwell's"):
            connect(endpoint)
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(frames.SERVICE, {"Exchange": method})]
        )
        link = connect(endpoint)
        for size in (0, 70_000, 5_000_000):
            header, payload = exchange(link, REQUEST.SerializeToString(), noise(size))
            assert header == OK and np.array_equal(payload, noise(size))
    finally:
        server.stop(None).wait()
