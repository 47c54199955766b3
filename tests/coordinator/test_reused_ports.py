"""Another server takes the port of a shard that has died."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ps
from ps.protocol.peer import Peer
from ps.transport.addresses import split_address
from ps.transport.direct.server import DirectServer
from ps.transport.direct.wire import Wire
from ps.transport.server import Server
from tests.local import LocalCluster
from tests.training import counter, ones
from tests.transport.certificates import issue
from tests.transport.echo import TOKEN, echo

IDS = np.arange(200)


@pytest.fixture
def cluster():
    with LocalCluster(2) as cluster:
        with cluster.connect() as client:
            counter(client)
        yield cluster


@contextlib.contextmanager
def stranger_in_place_of(cluster, index, tls=None):
    endpoint = cluster.shards[index]._server.endpoint
    cluster.stop(index)
    host, port = split_address(endpoint.address)
    direct = split_address(endpoint.tcp)
    with (
        contextlib.closing(Server({TOKEN: echo}, host=host, port=port, tls=tls, direct=False)),
        contextlib.closing(
            DirectServer(socket.create_server(direct), Wire, str(direct[1]), {TOKEN: echo})
        ),
    ):
        yield


@pytest.mark.parametrize("transport", ["auto", "grpc", "tcp"])
@pytest.mark.parametrize("served_before", [False, True])
def test_a_client_waits_for_the_shard_and_loses_nothing(cluster, transport, served_before):
    with cluster.connect(transport=transport) as client, ThreadPoolExecutor(1) as pool:
        if served_before:
            client.push(ones(IDS))
        with stranger_in_place_of(cluster, 1):
            with (
                cluster.connect(transport=transport, timeout=0.5) as hasty,
                pytest.raises(ps.UnavailableError, match=r"shard 1.*another server.*token"),
            ):
                hasty.pull("count", IDS)
            pushed = pool.submit(client.push, ones(IDS))
            with pytest.raises(TimeoutError):
                pushed.result(0.2)
            cluster.start(1)
            pushed.result()
        assert (client.pull("count", IDS) == 1 + served_before).all()


def test_a_fault_of_tls_is_final_only_at_a_shard_that_never_answered(cluster, tmp_path):
    with cluster.connect(transport="grpc", timeout=1) as client:
        client.pull("count", IDS)
        with stranger_in_place_of(cluster, 1, ps.Tls(**issue(tmp_path))):
            with pytest.raises(ps.UnavailableError, match=r"shard 1.*another server.*TLS"):
                client.pull("count", IDS)
            with cluster.connect(transport="grpc") as new, pytest.raises(ps.AuthError, match="TLS"):
                new.pull("count", IDS)


def test_a_move_outlasts_a_stranger_at_its_source(cluster, monkeypatch):
    attempt, refusals = Peer.attempt, [ps.AuthError("the token is wrong")]

    def refused_once(peer, *arguments):
        if peer._name.startswith("the source") and refusals:
            raise refusals.pop()
        return attempt(peer, *arguments)

    monkeypatch.setattr(Peer, "attempt", refused_once)
    with cluster.connect() as client:
        client.push(ones(IDS))
        client.scale(3)
        assert not refusals and (client.pull("count", IDS) == 1).all()
