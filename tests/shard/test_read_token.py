"""The read token, which the servers enforce on every transport."""

import contextlib

import numpy as np
import pytest

import ps
from ps.arrays import NO_BYTES
from ps.cluster.launcher import resolve_config
from ps.protocol.v1.ps_pb2 import Describe, Push, Reply, Request
from ps.transport.network import Network
from tests.local import LocalCluster

IDS = np.arange(40)
READS = {"describe", "inspect", "pull", "list_ids", "read_rows", "list_changes"}
GRADIENTS = {"items": ps.GradientSlice(IDS, np.ones((len(IDS), 2))), "w": np.ones(3)}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with LocalCluster(2) as cluster, cluster.connect() as client:
        client.create_table("items", 2, optimizer=ps.Adagrad(0.1))
        client.create_parameter("w", np.zeros(3), optimizer=ps.Sgd(0.1))
        client.push(GRADIENTS)
        cluster.saved = client.save(tmp_path_factory.mktemp("saved"))["path"]
        yield cluster


def writes(client, saved, elsewhere):
    return [
        lambda: client.push(GRADIENTS),
        lambda: client.push_pull(GRADIENTS, {"w": None}),
        lambda: client.push_async(GRADIENTS).result(),
        lambda: client.assign("items", IDS, np.ones((len(IDS), 2))),
        lambda: client.assign("w", None, np.ones(3)),
        lambda: client.delete("items", IDS),
        lambda: client.create_table("new", 2, optimizer=None),
        lambda: client.create_parameter("new", np.ones(2), optimizer=None),
        lambda: client.alter("items", max_rows=1),
        lambda: client.drop("items"),
        lambda: client.save(elsewhere),
        lambda: client.restore(saved),
        lambda: client.erase(),
        lambda: client.scale(3),
    ]


def test_a_reader_can_read_everything_and_change_nothing(cluster, transport, tmp_path):
    with cluster.connect() as owner:
        before = owner.parameters(), owner.pull_many({"items": IDS, "w": None})
        with cluster.connect(token=cluster.read_token, transport=transport) as reader:
            for write in writes(reader, cluster.saved, tmp_path / "new"):
                with pytest.raises(ps.AuthError, match="read token") as refusal:
                    write()
                assert "may" not in str(refusal.value)  # Nothing is left in doubt.
            np.testing.assert_equal(reader.pull_many({"items": IDS, "w": None}), before[1])
            assert sorted(i for ids, _ in reader.scan("items") for i in ids) == IDS.tolist()
            assert reader.contains("items", [0, -1]).tolist() == [True, False]
            assert reader.state("items")["step"] == 1
            assert len(reader.status()["shards"]) == 2
        assert owner.parameters() == before[0]
    assert not (tmp_path / "new").exists()


def test_a_reader_cannot_hold_up_a_group(cluster):
    with pytest.raises(ps.AuthError, match="read token"):
        cluster.connect(token=cluster.read_token, mode="sync", rank=0, workers=2)


def test_every_other_request_is_refused_whatever_the_client(cluster, transport):
    kinds = {field.name for field in Request.DESCRIPTOR.oneofs_by_name["body"].fields}
    headers = [Request(**{kind: {}}).SerializeToString() for kind in kinds - READS]
    headers += [Request(push=Push(action=a)).SerializeToString() for a in Push.Action.values()]
    headers.append(Request(describe=Describe(client="c", acknowledged=[9])).SerializeToString())
    # Of several bodies the last one counts, for the check as for the handler.
    headers += [Request(pull={}).SerializeToString() + headers[0], b"", b"\xff"]
    network = Network(cluster.read_token, transport=transport)
    with cluster.connect() as client:
        shard = client._directory.view.shards[0].endpoint
    for endpoint in (shard, type(shard)(cluster.address)):
        with contextlib.closing(network.connect(endpoint, 20)) as link:
            for header in headers:
                link.send(header, NO_BYTES, 20)
                assert Reply.FromString(link.receive(20)[0]).status == Reply.FORBIDDEN


def test_the_default_read_token_lasts_as_long_as_the_token(monkeypatch):
    def read_token(**options):
        return resolve_config(options).settings.read_token

    monkeypatch.delenv("SHARDWELL_READ_TOKEN", raising=False)
    assert read_token(token="a") == read_token(token="a") != read_token(token="b")
    assert read_token(token="a", read_token="r") == "r"
    monkeypatch.setenv("SHARDWELL_READ_TOKEN", "e")
    assert read_token(token="a") == "e"
    with pytest.raises(ps.InvalidError, match="must differ"):
        read_token(token="e")
