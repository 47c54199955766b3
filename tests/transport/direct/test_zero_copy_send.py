"""Sending a payload's own pages."""

import os
import resource
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ps.transport import buffers
from ps.transport.direct import zero_copy_send

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has vmsplice")


@pytest.fixture
def pair():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as near,
        listener.accept()[0] as far,
    ):
        yield near, far


def block_of(size):
    block = buffers.new_send_block(size + 5)[5 : size + 5]
    block[:] = np.random.default_rng(size).integers(0, 256, size, np.uint8)
    return block


@pytest.mark.parametrize("size", [buffers.ZERO_COPY_BYTES, (3 << 20) + 1, 9 << 20])
def test_a_payload_arrives_whole(pair, size):
    near, far = pair
    payload = block_of(size)
    with ThreadPoolExecutor(1) as reader:
        received = reader.submit(far.recv, size, socket.MSG_WAITALL)
        rest = zero_copy_send.send(near, payload, lambda: None)
        near.shutdown(socket.SHUT_WR)
    assert len(rest) == 0
    assert received.result() == payload.tobytes()


def test_memory_that_its_owner_may_reuse_is_left_to_be_copied(pair):
    payload = np.ones(buffers.ZERO_COPY_BYTES, np.uint8)
    for view in (payload, payload[1:]):
        assert len(zero_copy_send.send(pair[0], view, lambda: None)) == len(view)


def test_pages_in_flight_outlive_their_block(pair):
    near, far = pair
    payload = block_of(buffers.ZERO_COPY_BYTES)[:32_000]
    expected = payload.tobytes()
    assert len(zero_copy_send.send(near, payload, lambda: None)) == 0
    del payload
    for _ in range(4):
        buffers.new_send_block(buffers.ZERO_COPY_BYTES + 5)[:] = 0
    assert far.recv(len(expected), socket.MSG_WAITALL) == expected


def test_with_no_descriptor_to_spare_the_payload_is_left_to_be_copied(pair):
    payload, limits = block_of(buffers.ZERO_COPY_BYTES), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        rest = zero_copy_send.send(pair[0], payload, lambda: None)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(rest) == len(payload)


def test_a_broken_connection_raises_and_leaks_no_pipe(pair):
    def pipes():
        with os.scandir("/proc/self/fd") as entries:
            return sum(os.readlink(entry.path).startswith("pipe:") for entry in entries)

    before = pipes()
    pair[0].shutdown(socket.SHUT_RDWR)
    with pytest.raises(ConnectionError):
        zero_copy_send.send(pair[0], block_of(1 << 20), lambda: None)
    assert pipes() <= before
