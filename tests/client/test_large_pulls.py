"""A pull of very many rows takes little memory on a shard, and fails clearly on a worker."""

import contextlib
import resource

import numpy as np
import psutil
import pytest

import ps
from ps.client import pieces
from ps.shard import reads
from ps.tables import bags
from ps.tables.store import Store
from tests.local import LocalCluster

IDS = np.arange(3000).reshape(30, 100) % 2900
BAGS = ps.Bags(IDS.ravel(), [0, 0, 1500, 1700, 1700], weights=np.arange(3000) % 3, pool="shards")


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(2) as cluster:
        with cluster.connect() as client:
            client.create_table("t", 16, optimizer=ps.Adagrad(0.1, rowwise=True))
            client.create_table("averaged", 16, optimizer=ps.Sgd(0.1, ema=ps.Ema(0.5)))
            client.create_table("wide", 4096, optimizer=None)
            client.create_parameter("w", np.ones((2, 2)), optimizer=None)
            rows = ps.GradientSlice(IDS[::2], np.ones((15, 100, 16)))
            client.push({"t": rows, "averaged": rows})
        yield cluster


def test_pieces_give_the_same_bits_in_small_replies(cluster, transport, monkeypatch):
    def everything(client):
        return [
            *client.pull_many({"t": IDS, "w": None, "averaged": ps.Bags(IDS)}).values(),
            *client.push_pull({}, {"t": IDS}).values(),
            client.pull("averaged", IDS, source="ema"),
            *client.state("t", IDS).values(),
        ]

    def measured(*arguments):
        sizes.append(len(out := pull(*arguments)))
        return out

    pull, sizes = reads.pull, []
    with cluster.connect(transport=transport) as client:
        whole = everything(client)
        monkeypatch.setattr(pieces, "PIECE_BYTES", 20_000)
        monkeypatch.setattr(reads, "pull", measured)
        for found, expected in zip(everything(client), whole, strict=True):
            assert np.array_equal(found, expected)
    assert 0 < max(sizes) <= 20_000


def test_pooling_unseen_rows_a_few_at_a_time_gives_the_same_bits(cluster, monkeypatch):
    with cluster.connect() as client:
        whole = client.pull("t", BAGS)
        monkeypatch.setattr(bags, "_INITIAL_BYTES", 64)
        assert np.array_equal(client.pull("t", BAGS), whole)


@pytest.mark.parametrize("wanted", [IDS, ps.Bags(IDS, pool="shards")], ids=["rows", "bags"])
def test_a_shard_never_makes_all_unseen_rows_at_once(cluster, monkeypatch, wanted):
    monkeypatch.setattr(bags, "_INITIAL_BYTES", 4 << 20)
    initial, made = Store.initial, []
    monkeypatch.setattr(Store, "initial", lambda t, ids: made.append(len(ids)) or initial(t, ids))
    with cluster.connect() as client:
        client.pull("wide", wanted)
    assert 0 < max(made) * 4 * 4096 <= 4 << 20


@contextlib.contextmanager
def little_memory():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(
        resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 30), limits[1])
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def test_a_result_too_large_for_memory_is_a_limit(cluster, tmp_path):
    ids = np.zeros(300_000, np.int64)  # Their rows would take 5 GB.
    with cluster.connect() as client:
        saved = ps.load(client.save(tmp_path)["path"])
        calls = [
            lambda: saved.pull("wide", ids),
            lambda: client.pull("wide", ids),
            lambda: client.pull("wide", ps.Bags(ids[:, None])),
            lambda: client.push_pull({}, {"wide": ids}),
            lambda: client.pull_async({"wide": ids}).result(),
        ]
        for call in calls:
            with little_memory(), pytest.raises(ps.LimitError, match="no memory") as raised:
                call()
            assert isinstance(raised.value, MemoryError)  # as released programs expect
        assert client.pull("w").sum() == 4
