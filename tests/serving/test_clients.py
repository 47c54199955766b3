"""What a model server is to its clients: the protocol, security, monitoring and failover."""

import contextlib
import socket

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

import ps
from ps.arrays import aligned_bytes
from ps.protocol.v1.ps_pb2 import Bags, Frame, Parts, Pull, Reply, Request
from ps.serving.watcher import Watcher
from ps.transport.addresses import split_address
from tests import training
from tests.cluster.support import in_thread, wait_until
from tests.cluster.test_metrics import scrape
from tests.local import LocalCluster
from tests.serving.support import assert_caught_up, follow, reader_of, weights
from tests.shard.test_read_token import writes
from tests.training import IDS
from tests.transport.certificates import issue


@pytest.fixture(scope="module")
def server(saved):
    with ps.serve(saved, metrics_port=0) as server:
        yield server


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def channel_to(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


def test_every_kind_of_pull_gives_what_the_checkpoint_has(server, saved, transport):
    model = ps.load(saved)
    with reader_of(server, transport=transport) as reader:
        for wanted in (
            {"adam": IDS[[0, 0, 5]]},
            {"each": IDS.reshape(2, -1), "half": np.array(7), "mean": [10**9]},
            {"each": np.tile(IDS, 40)},  # This is too large for the short cut.
            {"adam": [], "each": [1]},
            {"adam": IDS, "split": [[3]], "lars": None, "scalar": None},
            {"each": training.some_bags(np.random.default_rng(1))},
        ):
            found = reader.pull_many(wanted), reader.pull_async(wanted).result()
            reader.pull("each", IDS[::-1])  # It must not overwrite an earlier result.
            np.testing.assert_equal(found, (model.pull_many(wanted),) * 2)
        with pytest.raises(ps.NotFoundError, match="did you mean 'adam'"):
            reader.pull("adan", [1])
        with pytest.raises(ps.InvalidError, match="has only the weights"):
            reader.state("adam", [1])
        with pytest.raises(ps.InvalidError, match="has only the weights"):
            list(reader.scan("adam", source="ema"))


def test_it_pools_bags_itself_and_rounds_on_the_wire(server, saved):
    bags, model = ps.Bags(np.stack([IDS[:100], IDS[100:200]]), pool="shards"), ps.load(saved)
    with reader_of(server) as reader, reader_of(server, wire="float16") as rounding:
        before = server.status()["bytes_out"]
        np.testing.assert_equal(reader.pull("each", bags), model.pull("each", bags))
        assert server.status()["bytes_out"] - before == 2 * 16 * 4
        np.testing.assert_equal(rounding.pull("each", IDS), model.pull("each", IDS).astype("f2"))


def test_every_write_is_refused(client, transport, tmp_path):
    client.create_table("items", 2, optimizer=ps.Adagrad(0.1))
    client.create_parameter("w", np.zeros(3), optimizer=ps.Sgd(0.1))
    client.save(tmp_path)
    with ps.serve(tmp_path) as server, reader_of(server, transport=transport) as reader:
        for write in writes(reader, tmp_path, tmp_path / "new"):
            with pytest.raises(ps.AuthError, match="model server"):
                write()
        assert weights(reader) == weights(client)
        with pytest.raises(ps.AuthError, match="token is wrong"):
            ps.connect(server.address, token="another", transport=transport)


def test_a_client_on_plain_grpc_follows_the_protos_comments(server, saved):
    with channel_to(server.address) as channel:
        exchange = channel.stream_stream(
            "/ps.v1.ParameterServer/Exchange", Frame.SerializeToString, Frame.FromString
        )

        def call(request, data=b""):
            frames = iter([Frame(request=request, size=len(data), data=data)])
            metadata = [("authorization", f"Bearer {server.token}")]
            return next(exchange(frames, metadata=metadata, timeout=20))

        view = call(Request(describe={})).reply.view
        assert [shard.address for shard in view.shards] == [server.address] and {*view.owners} == {
            0
        }
        to = {"cluster": view.cluster, "epoch": view.shards[0].epoch}
        pull = Pull(parts=Parts(bags=[Bags(name="each", ids=2, bags=3)]))
        keys = np.array([4, 5]).tobytes() + np.uint32([0, 2, 0, 0]).tobytes()
        data = call(Request(**to, map_version=view.map_version, pull=pull), keys).data
        expected = [np.zeros(16), ps.load(saved).pull("each", [4, 5]).sum(0), np.zeros(16)]
        np.testing.assert_equal(np.frombuffer(data, np.float32).reshape(3, 16), expected)
        assert call(Request(**to, map_version=1, pull=pull), keys).reply.status == Reply.RETRY


_NAMES = st.lists(st.sampled_from(["adam", "each", "split", "scalar", "absent"]), max_size=2)
_COUNTS = st.sampled_from([0, 1, 2, 2**40, 2**64 - 1])
_BAGS = st.builds(Bags, name=st.sampled_from(["each", "split"]), ids=_COUNTS, bags=_COUNTS)
_PARTS = st.builds(
    Parts,
    names=_NAMES,
    counts=st.lists(_COUNTS, max_size=2),
    whole=_NAMES,
    bags=st.lists(_BAGS, max_size=1),
)
_COLUMNS = st.sampled_from(["", "w", "m"])
_BODIES = st.one_of(
    st.fixed_dictionaries({"pull": st.builds(Pull, parts=_PARTS, column=_COLUMNS)}),
    st.builds(
        lambda n, c: {"read_rows": {"name": "".join(n), "columns": c}}, _NAMES, st.lists(_COLUMNS)
    ),
    st.builds(
        lambda n, b: {"list_ids": {"name": "".join(n), "buckets": b}},
        _NAMES,
        st.lists(st.integers(0, 5000)),
    ),
)


@given(
    _BODIES, st.sampled_from([0, 3, 8, 16, 24]).flatmap(lambda n: st.binary(min_size=n, max_size=n))
)
def test_no_request_makes_it_fail(server, body, data):
    service, payload = server._service, aligned_bytes(len(data))
    payload[:] = np.frombuffer(data, np.uint8)
    request = Request(map_version=service._model.catalog.version, **body)
    reply = Reply.FromString(service.handle(request.SerializeToString(), payload, aligned_bytes)[0])
    assert reply.status in (Reply.OK, Reply.INVALID, Reply.NOT_FOUND, Reply.LIMIT), reply


def test_it_is_healthy_only_once_it_has_a_model(saved, monkeypatch):
    port, start, states = free_port(), Watcher.start, []

    def note_health():
        with channel_to(f"127.0.0.1:{port}") as channel:
            reply = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(), timeout=20
            )
        states.append(reply.ServingStatus.Name(reply.status))

    monkeypatch.setattr(Watcher, "start", lambda self: (note_health(), start(self)))
    with ps.serve(saved, port=port):
        note_health()
        with pytest.raises(ps.LaunchError, match="cannot listen"):
            ps.serve(saved, port=port)
    assert states == ["NOT_SERVING", "SERVING"]


def test_the_metrics_need_the_token_and_have_the_figures(cluster, client):
    training.counter(client)
    client.push(training.ones(IDS))
    with follow(cluster, metrics_port=0) as server, reader_of(server) as reader:
        reader.pull("count", IDS)
        assert scrape(server.metrics_address, "another")[0] == 401
        text = scrape(server.metrics_address, server.token)[1].decode()
    families = text_string_to_metric_families(text)
    found = {s.name.removeprefix("shardwell_server_"): s.value for f in families for s in f.samples}
    expected = {"ready": 1, "failing": 0, "pulls_total": 1, "parameter_rows": len(IDS)}
    assert found.items() >= expected.items() and found["lag_seconds"] > 0
    with pytest.raises(ConnectionRefusedError):
        scrape(server.metrics_address, server.token)


def test_it_follows_and_serves_over_mutual_tls(tmp_path):
    tls = ps.Tls(**issue(tmp_path / "own"), mutual=True)
    with LocalCluster(1, tls=tls) as cluster, cluster.connect() as client:
        training.counter(client)
        with (
            follow(cluster, tls=tls, metrics_port=0) as server,
            reader_of(server, tls=tls) as reader,
        ):
            client.push(training.ones(IDS))
            assert_caught_up(reader, client)
            assert scrape(server.metrics_address, server.token, tls)[0] == 200
            for other in (None, ps.Tls(ca=tls.ca)):
                with pytest.raises(ps.AuthError):
                    reader_of(server, tls=other)
        with pytest.raises(ps.InvalidError, match=r"needs Tls\(cert="):
            ps.serve(client.save(tmp_path / "saved")["path"], tls=ps.Tls(ca=tls.ca))


def test_a_client_fails_over_and_back_also_in_a_scan(saved, transport):
    expected = weights(ps.load(saved))
    with contextlib.ExitStack() as servers:
        first, second = (servers.enter_context(ps.serve(saved, token="t")) for _ in range(2))
        addresses = [f"127.0.0.1:{free_port()}", first.address, second.address]
        with ps.connect(addresses, transport=transport, timeout=2) as reader:
            assert weights(reader) == expected and second.status()["pulls"] == 0
            scan = reader.scan("adam", batch_rows=7)
            seen = [next(scan)[0]]
            first.close()
            assert sum(map(len, seen + [ids for ids, _ in scan])) == len(expected["adam"])
            assert weights(reader) == expected and reader.status()["address"] == second.address
            second.close()
            if transport == "tcp":
                with pytest.raises(ps.UnavailableError):
                    reader.pull("adam", IDS)
            servers.enter_context(ps.serve(saved, token="t", port=split_address(first.address)[1]))
            assert weights(reader) == expected


def test_servers_side_by_side_need_one_token(server, saved):
    with ps.serve(saved) as other:
        with pytest.raises(ps.InvalidError, match="different tokens"):
            ps.connect(f"{server.address}, {other.address}")
        with pytest.raises(ps.AuthError):
            ps.connect([server.address, other.address], token="neither")
        with ps.connect([server.address, other.address], token=other.token) as reader:
            assert reader.status()["address"] == other.address


def test_a_client_finds_its_way_behind_a_load_balancer(saved):
    """Each connection goes to a server at random, and the two have different versions."""
    front, random = socket.create_server(("127.0.0.1", 0)), np.random.default_rng(0)
    options = {"token": "t", "advertise": f"127.0.0.1:{front.getsockname()[1]}"}
    ports = [free_port(), free_port()]

    def copy(source, target):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def balance():
        while True:
            near = front.accept()[0]
            far = socket.create_connection(("127.0.0.1", ports[random.integers(2)]))
            in_thread(copy, near, far), in_thread(copy, far, near)

    with (
        front,
        ps.serve(saved, port=ports[0], **options),
        ps.serve(saved, port=ports[1], **options),
    ):
        balancer = in_thread(balance)
        for _ in range(6):
            with ps.connect(options["advertise"], token="t") as reader:
                np.testing.assert_equal(reader.pull("adam", IDS), ps.load(saved).pull("adam", IDS))
        front.shutdown(socket.SHUT_RDWR)
        wait_until(balancer.done)


def test_a_server_whose_own_address_leads_nowhere_is_reached_where_it_was_found(saved):
    port = free_port()
    with ps.serve(saved, port=port, advertise=f"127.0.0.1:{free_port()}"):
        reader = ps.connect(f"127.0.0.1:{port}", timeout=20)
        assert weights(reader) == weights(ps.load(saved))
        reader.close()


def test_a_cluster_is_not_taken_for_one_of_several_servers(cluster):
    with pytest.raises(ps.InvalidError, match=f"{cluster.address} is a cluster"):
        ps.connect(np.array([f"127.0.0.1:{free_port()}", cluster.address]))
