"""Malformed bytes for each of our frame parsers. The `long` variants try 100 times as many."""

import contextlib
import socket

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from ps import limits
from ps.errors import Error
from ps.transport import server_limits
from ps.transport.direct.wire import PREFIX
from ps.transport.framing import MalformedError
from ps.transport.grpc import frames, http2
from ps.transport.grpc.wire import GrpcWire
from tests.transport.direct.test_server import bare, greeted, until_closed
from tests.transport.echo import eventually, exchange, noise


@pytest.fixture(params=[1, pytest.param(100, marks=pytest.mark.long)])
def effort(request):
    return lambda examples: settings(max_examples=examples * request.param)


def oracle():
    """`Frame` with headers that take any fields, as the transport does not look inside them."""
    file = descriptor_pb2.FileDescriptorProto(name="frame.proto", syntax="proto3")
    file.message_type.add(name="Header")
    frame = file.message_type.add(name="Frame")
    frame.oneof_decl.add(name="header")
    for number, name in ((1, "request"), (2, "reply")):
        frame.field.add(
            name=name, number=number, type="TYPE_MESSAGE", type_name=".Header", oneof_index=0
        )
    frame.field.add(name="size", number=3, type="TYPE_UINT64")
    frame.field.add(name="data", number=4, type="TYPE_BYTES")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Frame"))


Frame = oracle()


def padded_varint(value, padding):
    plain = frames.varint(value)
    return plain[:-1] + bytes([plain[-1] | 0x80, 0]) if padding and len(plain) < 4 else plain


@st.composite
def fields(draw, depth=0):
    """A valid protobuf message, with fields known and unknown, in every wire type."""
    out = b""
    for _ in range(draw(st.integers(0, 5 if depth == 0 else 2))):
        number = draw(st.sampled_from([1, 2, 3, 4, 5, 2**29 - 1]))
        kind = draw(st.sampled_from([0, 1, 5] + [2, 2, 3] * (depth < 2)))
        out += padded_varint(number << 3 | kind, draw(st.booleans()))
        if kind == 0:
            out += padded_varint(draw(st.integers(0, 2**64 - 1)), draw(st.booleans()))
        elif kind == 2:
            body = draw(fields(depth + 1))
            out += padded_varint(len(body), draw(st.booleans())) + body
        elif kind == 3:
            out += draw(fields(depth + 1)) + frames.varint(number << 3 | 4)
        else:
            out += bytes(8 if kind == 1 else 4)
    return out


@st.composite
def damaged(draw, originals):
    data = bytearray(draw(originals))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.sampled_from([0, 1, 1, 2, 1000]))] = draw(st.binary(max_size=2))
    return bytes(data)


def assert_same(ours, theirs):
    role = theirs.WhichOneof("header")
    assert ours.role == {None: 0, "request": frames.REQUEST, "reply": frames.REPLY}[role]
    assert (ours.size, bytes(ours.data)) == (theirs.size, theirs.data)
    if role:
        header = getattr(theirs, role)
        assert type(header).FromString(ours.header) == header


def test_every_valid_frame_parses_as_protobuf_does(effort):
    @effort(150)
    @given(fields())
    def check(raw):
        assert_same(frames.parse(raw), Frame.FromString(raw))

    check()


def test_a_damaged_frame_is_refused_or_parses_as_protobuf_does(effort):
    @effort(200)
    @given(damaged(fields()) | st.binary())
    def check(raw):
        try:
            theirs = Frame.FromString(raw)
        except DecodeError:  # perhaps only inside a header, which is the handler's to refuse
            with contextlib.suppress(MalformedError):
                assert len(frames.parse(raw).data) <= len(raw)
        else:
            with contextlib.suppress(
                MalformedError
            ):  # protobuf lets some bad fields pass in groups
                assert_same(frames.parse(raw), theirs)

    check()


def test_deep_nesting_is_refused():
    with pytest.raises(MalformedError):
        frames.parse(b"\x2b" * 100_000 + b"\x2c" * 100_000)


MESSAGE = PREFIX.pack(0, 4, 8) + b"head" + bytes(44) + b"payload!"


@pytest.mark.parametrize("kind", ["tcp", "shm"])
def test_a_direct_server_survives_any_bytes(serve, connect, kind, effort, caplog, monkeypatch):
    monkeypatch.setattr(limits, "MESSAGE_BYTES", 1 << 20)
    handled = []
    endpoint = serve(lambda h, p, _: handled.append((h, p.tobytes())) or (h, p)).endpoint
    witness = connect(endpoint, kind)

    @effort(100)
    @given(damaged(st.just(MESSAGE)) | st.binary(max_size=200), st.booleans())
    def check(raw, with_token):
        handled.clear()
        with contextlib.ExitStack() as stack:
            if with_token:
                connection = stack.enter_context(greeted(endpoint, kind)).socket
            else:
                connection = stack.enter_context(bare(endpoint, kind))
            connection.settimeout(10)
            with contextlib.suppress(ConnectionError):
                connection.sendall(raw)
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_WR)
                until_closed(connection)
        for header, payload in handled:
            assert with_token and raw.startswith(PREFIX.pack(0, len(header), len(payload)) + header)
            assert raw.endswith(payload)
        assert np.array_equal(exchange(witness)[1], noise(100))

    check()
    assert not caplog.records
    eventually(lambda: server_limits.IN_FLIGHT.requests == server_limits.IN_FLIGHT.bytes == 0)


def response():
    """A good response in HTTP/2's rarer forms: padded, prioritised and continued."""
    block = b"\x88\x00\x12shardwell-protocol\x011"
    message = b"\0\0\0\0\x0c" + b"\x12\x02hi\x18\x04\x22\x04data"
    return b"".join(
        http2.frame(*frame)
        for frame in [
            (http2.SETTINGS, 0, 0, b"\0\4\0\1\0\0"),
            (http2.PING, 0, 0, bytes(8)),
            (http2.HEADERS, 0x28, 1, b"\2" + bytes(5) + block[:7] + bytes(2)),
            (http2.CONTINUATION, http2.END_HEADERS, 1, block[7:]),
            (http2.DATA, 0x8, 1, b"\3" + message[:7] + bytes(3)),
            (0x77, 0, 0, b"unknown"),
            (http2.WINDOW_UPDATE, 0, 1, b"\0\0\1\0"),
            (http2.DATA, 0, 1, message[7:]),
        ]
    )


def client_reads(raw):
    ours, theirs = socket.socketpair()
    with theirs, contextlib.closing(GrpcWire(ours)) as wire:
        theirs.sendall(raw)
        theirs.shutdown(socket.SHUT_WR)
        wire.call("server:1", "token")
        wire.send(b"", noise(5))
        header, payload = wire.receive()
        return header, payload.tobytes()


def test_the_grpc_client_survives_any_response(effort):
    assert client_reads(response()) == (b"hi", b"data")

    @effort(400)
    @given(damaged(st.just(response())))
    def check(raw):
        with contextlib.suppress(Error, ConnectionError):
            header, payload = client_reads(raw)
            assert len(header) + len(payload) < len(raw)

    check()
